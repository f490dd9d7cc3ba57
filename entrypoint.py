"""What every platform starts. With no command it trains."""

import sys

from wellcar.cli import main

if __name__ == "__main__":
    sys.exit(main())

import sys

from wellcar.cli import main

sys.exit(main())

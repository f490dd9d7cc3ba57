"""Write scikit-learn's copy of the handwritten digits (Alpaydin and Kaynak, 1998) into data/, as 8 x 8 images."""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

Path("data").mkdir(exist_ok=True)
# The pixels run from 0 to 16, and the generator's from -1 to 1.
np.save("data/digits.npy", (load_digits().images[:, None] / 8 - 1).astype(np.float32))

"""Reads images and clips, and writes MP4."""

import numpy as np
from numpy.typing import NDArray

Frames = NDArray[np.uint8]  # [frames, height, width, 3]

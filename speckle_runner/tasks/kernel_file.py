"""Reading the file that `task.kernel` names."""

from pathlib import Path

import numpy as np

from speckle_runner.preprocessing.band_reader import read_single_band


def read_kernel(path: Path) -> np.ndarray:
    """Read a kernel. Grey levels have an arbitrary scale, so they are normalised to sum to 1."""
    kernel, dtype = read_single_band(path)
    if dtype.kind == "u" and path.suffix.lower() != ".npy" and kernel.any():
        return np.asarray(kernel / kernel.sum(dtype=np.float64))
    return kernel

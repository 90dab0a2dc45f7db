"""In-memory arrays, and NumPy, MATLAB, CSV and image files.

Image files are read and written by `images`, which is not exported here because it imports Pillow.
"""

from speckle_runner.io.arrays.csv import read_signal
from speckle_runner.io.arrays.files import read_mat, read_npy, read_npz, write_arrays, write_npy
from speckle_runner.io.arrays.source import ArrayLayout, ArraySink, ArraySource

__all__ = [
    "ArrayLayout",
    "ArraySink",
    "ArraySource",
    "read_mat",
    "read_npy",
    "read_npz",
    "read_signal",
    "write_arrays",
    "write_npy",
]

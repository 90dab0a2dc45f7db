"""NumPy and MATLAB files. Pickles are never loaded."""

import math
import warnings
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from speckle_runner.errors import FileFormatError
from speckle_runner.io.files import atomic_write, wrap_read_errors
from speckle_runner.runtime.memory import require_memory


def read_npy(path: Path) -> np.ndarray:
    """Memory-map a numeric `.npy` file, so that a corrupt header causes no allocation."""
    with wrap_read_errors(path, "a NumPy array"):
        array: np.ndarray = np.lib.format.open_memmap(path, mode="r")
        if array.dtype.kind not in "biufc" or array.size == 0:
            raise FileFormatError(f"contains no numbers (dtype {array.dtype}, shape {array.shape})")
        return array


def write_npy(path: Path, array: np.ndarray) -> None:
    """Write a `.npy` file atomically."""
    with atomic_write(path) as temporary_path:
        np.save(temporary_path, array)


def write_arrays(directory: Path, stem: str, arrays: np.ndarray | Mapping[str, Any]) -> None:
    """Write one array as `STEM.npy`, or named arrays as `STEM.npz`."""
    if isinstance(arrays, np.ndarray):
        write_npy(directory / f"{stem}.npy", arrays)
        return
    with atomic_write(directory / f"{stem}.npz") as temporary_path:
        np.savez(temporary_path, **arrays)


def read_npz(path: Path, names: Collection[str]) -> dict[str, np.ndarray]:
    """Read the arrays among `names` that an `.npz` file contains."""
    with zipfile.ZipFile(path) as archive:
        unpacked_bytes = sum(member.file_size for member in archive.infolist())
        require_memory(3 * unpacked_bytes, "reading the archive")
    with np.load(path, allow_pickle=False) as arrays:
        return {name: arrays[name] for name in names if name in arrays}


def import_matio() -> Any:
    """Import matio, which with SciPy, pandas and HDF5 would add half a second to every run."""
    import pandas as pd

    with warnings.catch_warnings():
        # On import, matio sets this deprecated option for the whole process.
        warnings.filterwarnings("ignore", ".*future.infer_string")
        with pd.option_context("future.infer_string", True):
            import matio
    return matio


def read_mat(path: Path, names: Collection[str]) -> dict[str, np.ndarray]:
    """Read the arrays among `names` from a MATLAB file of any version, in their MATLAB shapes."""
    matio = import_matio()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", matio.utils.matclass.MatReadWarning)
        variables = matio.load_from_mat(path, variable_names=list(names))
    return {name: to_dense_array(variables[name]) for name in names if name in variables}


def to_dense_array(values: Any) -> np.ndarray:
    """Convert an array-like or a SciPy sparse matrix to an array."""
    if hasattr(values, "toarray"):
        dense_bytes = math.prod(values.shape) * values.dtype.itemsize
        require_memory(dense_bytes, "converting a sparse matrix to a dense array")
        return np.asarray(values.toarray())
    array = np.asarray(values)
    # MATLAB's double-quoted strings are loaded with NumPy's variable-width string dtype.
    return np.array(array.tolist()) if array.dtype.kind == "T" else array

"""Loading `task.regions` with the axes of the input that it labels."""

from pathlib import Path

import numpy as np

from speckle_runner.errors import ParameterError
from speckle_runner.io.arrays.files import read_npy
from speckle_runner.io.formats import is_nifti
from speckle_runner.preprocessing.region_mask import read_region_mask
from speckle_runner.settings.base import TaskSettings
from speckle_runner.settings.tasks import Holography, Sar
from speckle_runner.tasks.volume import resolve_slice_axis


def load_region_labels(settings: TaskSettings, input_path: Path | None) -> np.ndarray | None:
    """Return labels of shape (height, width) or (slices, height, width), if the task has a mask."""
    if not isinstance(settings, Sar | Holography) or not settings.regions:
        return None
    path, band_axis = Path(settings.regions), None
    if input_path and is_nifti(input_path) and path.suffix.lower() in (".npy", ".mat"):
        reason = "has an ambiguous axis order beside a NIfTI input; save the mask as NIfTI"
        raise ParameterError("task.regions", settings.regions, reason)
    if isinstance(settings, Sar) and path.suffix.lower() == ".npy":
        shape = read_npy(path).shape
        band_axis = resolve_slice_axis(settings, shape) if len(shape) > 2 else None
    return read_region_mask(path, band_axis)

"""Reading and validating `task.regions`, the labels of a background and its targets."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from speckle_runner.errors import ParameterError
from speckle_runner.io.files import prefix_errors
from speckle_runner.io.open import open_raster
from speckle_runner.io.source import Source, Window

BACKGROUND_LABEL, MAX_LABEL = 1, 255
# Each target adds three columns to the table.
MAX_TARGET_COUNT = 32
# A file is converted in strips of this many rows, so that a pixel occupies one byte.
STRIP_HEIGHT = 512


def read_region_mask(path: Path, band_axis: int | None = None) -> np.ndarray:
    """Read a raster as uint8 labels, with a leading axis if it has several slices.

    Its nodata pixels are unused.
    """
    with prefix_errors(path), open_raster(path, band_axis=band_axis) as source:
        bands = range(source.band_count)
        if len(bands) == 1:
            return _read_labels(source, 0)
        if not any(source.get_band_info(band).colour for band in bands):
            return np.stack([_read_labels(source, band) for band in bands])
        # Annotation tools save labels as palette indices, which the source decodes to colours.
        with suppress(OSError), Image.open(path) as image:
            if image.mode == "P":
                return np.asarray(image)
        raise ParameterError("task.regions", str(path), "is in colour; expected integer labels")


def _read_labels(source: Source, band: int) -> np.ndarray:
    height, width = source.shape
    strips = (
        Window.from_shape((min(STRIP_HEIGHT, height - row), width)).translate(row, 0)
        for row in range(0, height, STRIP_HEIGHT)
    )
    return np.concatenate([convert_labels(source.read(band, strip)) for strip in strips])


def convert_labels(values: np.ndarray) -> np.ndarray:
    """Convert labels to uint8, with 0 for NaN, and reject any other value that does not fit."""
    values = np.nan_to_num(values)
    labels: np.ndarray = values.real.clip(0, MAX_LABEL).astype(np.uint8)
    if (invalid := values[labels != values]).size:
        reason = f"must contain integers from 0 to {MAX_LABEL}"
        raise ParameterError("task.regions", f"a mask with the value {invalid[0]:g}", reason)
    return labels


def count_region_pixels(labels: np.ndarray, shape: tuple[int, ...]) -> dict[int, int]:
    """Validate `labels` for a result of `shape`, and return the pixel count by nonzero label."""
    if labels.shape != shape:
        reason = f"must have the shape of the scene, {shape}"
        raise ParameterError("task.regions", f"a mask of shape {labels.shape}", reason)
    rows = (labels[index] for index in np.ndindex(shape[:-1]))
    histogram = sum(np.bincount(row, minlength=MAX_LABEL + 1) for row in rows)
    counts = {label: int(n) for label, n in enumerate(np.asarray(histogram)) if label and n}
    if BACKGROUND_LABEL not in counts or len(counts) > MAX_TARGET_COUNT + 1:
        raise ParameterError(
            "task.regions",
            f"a mask with {len(counts)} nonzero labels, from {min(counts, default=0)}",
            f"must have the label {BACKGROUND_LABEL} for the background, and up to "
            f"{MAX_TARGET_COUNT} higher labels for the targets",
        )
    return counts

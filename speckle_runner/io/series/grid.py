"""Alignment of the files of a series on a common pixel grid, where their extents may differ."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from speckle_runner.errors import InputError
from speckle_runner.io.source import Source, Window

# In pixels. Coordinates stored as text or in single precision have smaller rounding errors.
ALIGNMENT_TOLERANCE = 0.05
# Ground control points are imprecise, so only offsets above this fraction of the shorter side are
# rejected. The registration check detects smaller shifts from the pixel values.
MAX_GCP_OFFSET_FRACTION = 0.25
RESAMPLING_ADVICE = "Resample the acquisitions to one grid first, for example with gdalwarp -tap"


class Grid(NamedTuple):
    """The georeferencing of a source."""

    crs: object
    transform: np.ndarray
    """The 3 x 3 affine matrix from (column, row, 1) to (x, y, 1)."""


def compute_extents(sources: Mapping[str, Source]) -> dict[str, Window]:
    """Compute the extent of each source, relative to the top-left corner of their union."""
    grids = {name: _get_grid(source) for name, source in sources.items()}
    keys = {name: _get_grid_key(grids[name], source) for name, source in sources.items()}
    majority_key = Counter(keys.values()).most_common(1)[0][0]
    reference = next(name for name in sources if keys[name] == majority_key)
    offsets = {}
    for name, source in sources.items():
        try:
            offsets[name] = _compute_offset(
                grids[name], source, grids[reference], sources[reference]
            )
        except InputError as error:
            raise InputError(
                f"{name} is not on the grid of {reference}: {error}. {RESAMPLING_ADVICE}"
            ) from None
    top, left = map(min, zip(*offsets.values(), strict=True))
    return {
        name: Window.from_shape(sources[name].shape).translate(row - top, column - left)
        for name, (row, column) in offsets.items()
    }


def intersect_windows(first: Window, second: Window) -> Window | None:
    """Return the intersection of two windows, or None if it is empty."""
    rows, columns = (
        slice(max(a.start, b.start), min(a.stop, b.stop))
        for a, b in zip(first, second, strict=True)
    )
    return Window(rows, columns) if min(Window(rows, columns).shape) > 0 else None


def _get_grid(source: Source) -> Grid | None:
    if not (geotransform := source.get_geotransform()):
        return None
    crs, coefficients = geotransform
    return Grid(crs, np.reshape((*coefficients, 0, 0, 1), (3, 3)))


def _get_grid_key(grid: Grid | None, source: Source) -> tuple[object, ...]:
    """Return a key that is usually equal for sources on one grid, to identify the outlier."""
    if grid is None:
        return source.shape
    origin = np.linalg.inv(grid.transform)[:2, 2]
    return str(grid.crs), *grid.transform[:2, :2].astype("f4").flat, *(origin.round(1) % 1).round(1)


def _measure_gcp_offset(source: Source, reference: Source) -> float:
    """Return the distance between the image centres in pixels, or 0 without control points."""
    fits = []
    for points in map(np.array, (source.get_control_points(), reference.get_control_points())):
        if len(points) < 3:
            return 0
        centred = np.c_[points[:, :2] - np.divide(source.shape[::-1], 2), np.ones(len(points))]
        fits.append(np.linalg.lstsq(centred, points[:, 2:], rcond=None)[0])
    fit, reference_fit = fits
    return float(np.hypot(*(fit[2] - reference_fit[2]) @ np.linalg.pinv(reference_fit[:2])))


def _compute_offset(
    grid: Grid | None, source: Source, reference_grid: Grid | None, reference: Source
) -> tuple[int, int]:
    """Return the (row, column) of the top-left pixel of `source` on the grid of `reference`."""
    if grid is None and reference_grid is None:
        if source.shape != reference.shape:
            raise InputError(
                f"it has shape {source.shape}, not {reference.shape}, and no georeferencing"
            )
        distance = _measure_gcp_offset(source, reference)
        if distance > MAX_GCP_OFFSET_FRACTION * min(source.shape):
            raise InputError(f"its control points imply an offset of {distance:.0f} pixels")
        return 0, 0
    if grid is None or reference_grid is None:
        raise InputError("only one of the two is georeferenced")
    if grid.crs != reference_grid.crs:
        raise InputError(f"its CRS is {grid.crs}, not {reference_grid.crs}")
    to_reference = np.linalg.solve(reference_grid.transform, grid.transform)
    if abs(to_reference[:2, :2] - np.eye(2)).max() * max(source.shape) > ALIGNMENT_TOLERANCE:
        pixel_sizes = (
            " by ".join(f"{step:.9g}" for step in transform.diagonal()[:2])
            for transform in (grid.transform, reference_grid.transform)
        )
        raise InputError("its pixel size is {}, not {}, or it is rotated".format(*pixel_sizes))
    offset = to_reference[1::-1, 2]
    if (fraction := abs(offset - offset.round()).max()) > ALIGNMENT_TOLERANCE:
        raise InputError(f"it is offset by {fraction:.2f} of a pixel")
    return round(offset[0]), round(offset[1])

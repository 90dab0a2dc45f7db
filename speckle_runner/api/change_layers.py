"""The change products of a series as xarray objects."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from speckle_runner.runner.metrics.change_detection import ChangeMaps

type SeriesLayers = tuple[Sequence[int], Any]
"""The frame indices of one series, and its NumPy or dask array of shape (4, height, width)."""


def wrap_change_layers(
    template: xr.DataArray, series: Sequence[SeriesLayers]
) -> dict[str, xr.DataArray]:
    """Return each field of `ChangeMaps` like `template`, without the dimension of the dates.

    The spatial dimensions of `template` are last, and frame indices enumerate the others. A frame
    that belongs to no series, such as a ratio of polarisations, is NaN.
    """
    frame_shape = template.shape[:-2] or (1,)
    indices = [np.unravel_index(frames, frame_shape) for frames, _ in series]
    time_axes = [
        axis for axis in range(len(frame_shape)) if any(np.ptp(index[axis]) for index in indices)
    ]
    template = template.isel({template.dims[axis]: 0 for axis in time_axes}, drop=True)
    shape = template.shape[:-2]
    stacks = [np.full_like(series[0][1], np.nan)] * math.prod(shape)
    for index, (_, stack) in zip(indices, series, strict=True):
        first_frame = np.delete(np.array(index)[:, 0], time_axes)
        stacks[int(np.ravel_multi_index(first_frame, shape)) if shape else 0] = stack
    layers = {}
    for name, planes in zip(ChangeMaps._fields, np.stack(stacks, 1), strict=True):
        layer = xr.DataArray(planes.reshape(template.shape), template.coords, template.dims)
        layer.attrs, layer.encoding = (
            {key: value for key, value in metadata.items() if key == "grid_mapping"}
            for metadata in (template.attrs, template.encoding)
        )
        layers[name] = layer.rename(template.name)
    return layers

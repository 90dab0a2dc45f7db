"""The acquisition time of each frame of a container variable, from its CF time coordinate."""

from collections.abc import Mapping
from datetime import datetime

import numpy as np

from speckle_runner.io.containers.variables import Variable

type FrameTimes = Mapping[tuple[int, ...], datetime]


def read_frame_times(
    variables: Mapping[str, Variable], variable: Variable, frame_axes: tuple[int, ...]
) -> FrameTimes:
    """Map each index along `frame_axes` to its time. The result is empty without a coordinate.

    The coordinate is that of one of these axes, or else an auxiliary or scalar coordinate.
    """
    dims = [variable.dims[axis] for axis in frame_axes]
    shape = tuple(variable.shape[axis] for axis in frame_axes)
    for path in (*dims, *variable.get_text_attribute("coordinates").split(), "time"):
        coordinate = variables.get(path)
        if coordinate is None or len(coordinate.shape) > 1:
            continue
        dim = (*coordinate.dims, "")[0] or path
        axis = dims.index(dim) if dim in dims else None
        if coordinate.shape not in ([(), (1,)] if axis is None else [(shape[axis],)]):
            continue
        if times := _decode_times(coordinate):
            return {frame: times[0 if axis is None else frame[axis]] for frame in np.ndindex(shape)}
    return {}


def _decode_times(coordinate: Variable) -> list[datetime]:
    """Return the values of `coordinate`, or none unless all are times of the standard calendar."""
    if coordinate.dtype.kind == "M":
        values = np.ravel(coordinate.data).astype("datetime64[us]")
        return [] if np.isnat(values).any() else list(values.tolist())
    unit, _, epoch = coordinate.get_text_attribute("units").partition(" since ")
    if not epoch or coordinate.dtype.kind not in "iuf":
        return []
    import pandas as pd

    try:
        offsets = (
            np.ravel(coordinate.read((slice(None),) * len(coordinate.shape)))
            * pd.Timedelta(f"1 {unit}").to_timedelta64()
        )
        times = pd.DatetimeIndex(pd.to_datetime(epoch, utc=True).tz_localize(None) + offsets)
    except (ValueError, OverflowError):
        return []
    return [] if times.hasnans else list(times.round("us").to_pydatetime())

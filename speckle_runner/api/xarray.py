"""Despeckling of xarray objects, which preserves their type, their metadata and lazy evaluation.

Variables, dimensions and acquisitions are identified by the same rules as in a NetCDF file.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import xarray as xr

from speckle_runner.api.change_layers import SeriesLayers, wrap_change_layers
from speckle_runner.api.dask import CubeJob, despeckle_cube
from speckle_runner.api.result import Result
from speckle_runner.api.types import XarrayObject
from speckle_runner.errors import InputError, ParameterError
from speckle_runner.io.band_names import BandType, classify_band_name
from speckle_runner.io.containers.sink import get_value_changes
from speckle_runner.io.containers.source import ContainerSource
from speckle_runner.io.containers.variables import ContainerStore, Cube, Variable
from speckle_runner.io.metadata import drop_stale_metadata
from speckle_runner.io.series.discovery import get_series_keys
from speckle_runner.io.source import BandInfo, Encoding
from speckle_runner.io.valid_pixels import evaluate_expression
from speckle_runner.settings.series import Series

type DuckArray = Any
"""A NumPy or dask array. Dask is optional, and the two share no static type."""

DEFAULT_VARIABLE_NAME = "data"
PASS_THROUGH_TYPES = (BandType.AUXILIARY, BandType.RATIO)
CF_ENCODING_KEYS = ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned")
"""The attributes that xarray moves to `encoding` when it applies them."""
FILL_TOLERANCE = 1e-6
"""A bound on the relative error of scaling a float32 value, and of inverting that."""
BAND_PACKING_KEYS = {"scales": "scale", "offsets": "offset"}
"""rioxarray's per-band attributes, and the corresponding fields of `Encoding`."""
RANGE_KEYS = ("valid_range", "valid_min", "valid_max")
# The other encoding keys describe the input's packing on disk, and would clip or round the result.
PRESERVED_ENCODING_KEYS = ("grid_mapping", "coordinates")


def despeckle_xarray(
    data: XarrayObject, job: CubeJob, variables: Sequence[str] | None
) -> Result[XarrayObject]:
    """Despeckle `data`, or only its `variables`. Intervals have the new dimension `bound`."""
    if missing := [name for name in variables or () if name not in getattr(data, "data_vars", ())]:
        raise ParameterError(
            "variables", variables, f"the input is not a Dataset with a variable named {missing[0]}"
        )
    outputs: dict[Hashable, list[xr.DataArray]] = {}
    layers: dict[str, dict[Hashable, xr.DataArray]] = defaultdict(dict)
    for name in variables or [""]:
        outputs |= _despeckle_variables(data, job, name, layers)
    estimates = {name: estimate for name, (estimate, *_) in outputs.items()}
    intervals = {
        name: xr.concat(bounds, xr.Variable("bound", ["lower", "upper"]))
        for name, (_, *bounds) in outputs.items()
        if bounds
    }
    if isinstance(data, xr.DataArray):
        return Result(
            next(iter(estimates.values())),
            next(iter(intervals.values()), None),
            layers={key: next(iter(arrays.values())) for key, arrays in layers.items()},
        )
    return Result(
        data.assign(estimates),
        xr.Dataset(intervals, attrs=data.attrs) if intervals else None,
        layers={key: xr.Dataset(arrays) for key, arrays in layers.items()},
    )


def _despeckle_variables(
    data: XarrayObject, job: CubeJob, selected: str, layers: dict[str, dict[Hashable, xr.DataArray]]
) -> dict[Hashable, list[xr.DataArray]]:
    """Return the estimate and any bounds of `selected`, or else of each backscatter variable.

    Any change products are added to `layers`, by their name and then by that of the variable.
    """
    arrays: dict[Hashable, xr.DataArray]
    if isinstance(data, xr.DataArray):
        selected = str(data.name or DEFAULT_VARIABLE_NAME)
        arrays = {selected: data}
    else:
        arrays = dict(data.data_vars)
    by_path = {str(name): array for name, array in arrays.items()}
    coordinates = {
        str(name): array
        for name, array in data.coords.items()
        if array.dims == (name,) or (name == "time" and array.ndim <= 1)
    }
    variables = {path: _build_variable(path, a) for path, a in (coordinates | by_path).items()}
    requested = [selected] if selected else []
    source = ContainerSource(ContainerStore(variables, {}), requested, job.task.band_axis)
    stacks = [_to_frame_stack(by_path, source, cube) for cube in source.cubes]
    # The cube index and the frame index of each band. A series may span several variables.
    locations = [
        (index, frame) for index, stack in enumerate(stacks) for frame in range(len(stack))
    ]
    infos = [
        _apply_band_attributes(source.get_band_info(band), by_path, frame)
        for band, (_, frame) in enumerate(locations)
    ]
    solved: dict[int, list[tuple[list[int], DuckArray]]] = defaultdict(list)
    series_by_cube: dict[int, list[SeriesLayers]] = defaultdict(list)
    for group in _group_bands(source, infos, bool(selected), job):
        frames_by_cube = {
            index: [frame for _, frame in members]
            for index, members in groupby((locations[band] for band in group), itemgetter(0))
        }
        parts = [_select_frames(stacks[index], frames) for index, frames in frames_by_cube.items()]
        band_infos = [infos[band] for band in group]
        group_job = job._replace(stored_dtype=source.get_dtype(group[0]))
        outputs, start = despeckle_cube(_concatenate_stacks(parts), band_infos, group_job), 0
        for index, frames in frames_by_cube.items():
            solved[index].append((frames, outputs[:, start : start + len(frames)]))
            start += len(frames)
        if job.layer_count:
            index, frames = next(iter(frames_by_cube.items()))
            series_by_cube[index].append((frames, outputs[0, start:]))
    if not solved:
        raise InputError("no variable is named as backscatter; pass the DataArray to despeckle")
    results: dict[Hashable, list[xr.DataArray]] = defaultdict(list)
    for index, groups in solved.items():
        path = source.cubes[index].variable.path
        name, array = next(name for name in arrays if str(name) == path), by_path[path]
        for output in range(job.result_count):
            parts = [(frames, outputs[output]) for frames, outputs in groups]
            stack = _merge_frames(parts, stacks[index])
            results[name].append(_wrap_like(array, source.cubes[index], stack))
        if series := series_by_cube[index]:
            template = _move_spatial_axes_last(array, source.cubes[index])
            for key, layer in wrap_change_layers(template, series).items():
                layers[key][name] = layer.transpose(*array.dims, missing_dims="ignore")
    return results


def _build_variable(path: str, array: xr.DataArray) -> Variable:
    """Describe `array` as it was stored, before any decoding by xarray, without loading it."""
    applied = {key: array.encoding[key] for key in CF_ENCODING_KEYS if key in array.encoding}
    attrs, dtype = applied | array.attrs, array.dtype
    if applied and dtype.kind in "iuf":
        dtype = np.dtype(array.encoding.get("dtype", dtype))
    if dtype.kind == "f" and "dtype" not in array.encoding:
        # Computations discard `encoding`, which leaves a packed range without its scale.
        packed_keys = [key for key in RANGE_KEYS if np.asarray(attrs.get(key)).dtype.kind in "iu"]
        attrs = {key: attrs[key] for key in attrs if key not in packed_keys}
    values = np.broadcast_to(np.zeros((), dtype if dtype.kind in "biufc" else bool), array.shape)
    if array.ndim == 1 and array.dtype.kind in "OSUT":
        values = np.array(array.values, str)
    elif array.ndim <= 1 and array.dtype.kind == "M":
        values = array.values
    return Variable(path, values, tuple(map(str, array.dims)), attrs)


def _get_band_items(array: xr.DataArray, key: str) -> list[Any] | None:
    """Return the items of one of rioxarray's per-band tuples, along the coordinate `band`."""
    items = array.attrs.get(key)
    if "band" not in array.coords or not isinstance(items, tuple | list | np.ndarray):
        return None
    # Indexing leaves the tuples unchanged, but the coordinate keeps the one-based band numbers.
    numbers = np.ravel(array["band"].values)
    if numbers.dtype.kind in "iu" and 0 < numbers.min() <= numbers.max() <= len(items):
        return [items[number - 1] for number in numbers]
    return list(items) if len(items) == len(numbers) else None


def _apply_band_attributes(info: BandInfo, arrays: dict[str, xr.DataArray], frame: int) -> BandInfo:
    """Apply rioxarray's per-band tuples, and omit the packing that xarray has applied."""
    array, encoding = arrays[info.name], info.encoding
    if array.encoding.keys() & {"scale_factor", "add_offset"}:
        info = info._replace(encoding=Encoding(encoding.fill_values))
    if "band" not in array.coords or array.ndim != 2 + array["band"].ndim:
        return info
    if units := _get_band_items(array, "units"):
        info = info._replace(unit=str(units[frame] or ""))
    labels = _get_band_items(array, "long_name")
    if labels and labels[frame] and "band" in array.dims and array["band"].dtype.kind in "iu":
        info = info._replace(frame=labels[frame], frame_labels=(labels[frame],), long_name="")
    for key, field in BAND_PACKING_KEYS.items():
        if items := _get_band_items(array, key):
            info = info._replace(encoding=info.encoding._replace(**{field: items[frame]}))
    return info


def _apply_band_packing(
    decoded: xr.DataArray, array: xr.DataArray, common_offset: float
) -> xr.DataArray:
    """Apply the `scales` and `offsets` that rioxarray sets if they differ between bands."""
    for key in filter(array.attrs.__contains__, BAND_PACKING_KEYS):
        if not (items := _get_band_items(array, key)):
            raise InputError(
                f"attrs['{key}'] has an item for each band of a file, but no coordinate band "
                "identifies them. Open the file with mask_and_scale=True"
            )
        band = array["band"].variable
        factors = xr.Variable(band.dims, np.reshape(np.array(items, np.float32), band.shape))
        if key == "scales":
            decoded = (decoded - np.float32(common_offset)) * factors + np.float32(common_offset)
        else:
            decoded = decoded + factors
    return decoded


def _group_bands(
    source: ContainerSource, infos: Sequence[BandInfo], is_selected: bool, job: CubeJob
) -> list[list[int]]:
    """Group the bands that are solved jointly. A group is one array, so it has one dtype kind."""

    def is_backscatter(info: BandInfo) -> bool:
        # The name of a DataArray or of a selected variable is ignored.
        info = BandInfo(frame=info.frame) if is_selected else info
        return not info.is_auxiliary and classify_band_name(info) not in PASS_THROUGH_TYPES

    bands = [band for band, info in enumerate(infos) if is_backscatter(info)]
    is_joint = isinstance(job.task, Series) or job.task.volume
    keys = get_series_keys(source, bands, False) if is_joint else bands
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for band, key in zip(bands, keys, strict=True):
        groups[key, source.get_dtype(band).kind].append(band)
    return list(groups.values())


def _move_spatial_axes_last(array: xr.DataArray, cube: Cube) -> xr.DataArray:
    return array.transpose(*(array.dims[axis] for axis in (*cube.frame_axes, *cube.plane_axes)))


def _to_frame_stack(
    arrays: dict[str, xr.DataArray], source: ContainerSource, cube: Cube
) -> DuckArray:
    """Return the decoded values, of shape (frames, height, width)."""

    def read_band(name: str) -> tuple[xr.DataArray, Encoding]:
        variable = source.store.variables[name]
        fill_value, *_ = *variable.encoding.fill_values, np.nan
        return _to_raw_values(arrays[name], variable).fillna(fill_value), variable.encoding

    array, variable = arrays[cube.variable.path], cube.variable
    decoded = _apply_band_packing(_decode_values(array, variable), array, variable.encoding.offset)
    if expression := source.valid_expressions[cube]:
        decoded = decoded.where(evaluate_expression(expression, read_band))
    return _move_spatial_axes_last(decoded, cube).data.reshape(-1, *cube.plane_shape)


def _select_frames(stack: DuckArray, frames: list[int]) -> DuckArray:
    return stack if len(frames) == len(stack) else stack[frames]


def _concatenate_stacks(stacks: list[DuckArray]) -> DuckArray:
    return stacks[0] if len(stacks) == 1 else np.concatenate(stacks)


def _merge_frames(parts: list[tuple[list[int], DuckArray]], input_stack: DuckArray) -> DuckArray:
    """Sort (frame indices, values) pairs into one stack; copy other frames from `input_stack`."""
    solved_frames = [frame for frames, _ in parts for frame in frames]
    stacks = [values for _, values in parts]
    if copied_frames := sorted(set(range(len(input_stack))) - set(solved_frames)):
        stacks.append(input_stack[copied_frames].real.astype(np.float32))
    if len(stacks) == 1:
        return stacks[0]
    return np.concatenate(stacks)[np.argsort(solved_frames + copied_frames)]


def _wrap_like(array: xr.DataArray, cube: Cube, stack: DuckArray) -> xr.DataArray:
    """Give `stack` the dimensions, coordinates and still valid metadata of `array`."""
    template = _move_spatial_axes_last(array, cube)
    result = template.copy(deep=False, data=stack.reshape(template.shape)).transpose(*array.dims)
    attrs = drop_stale_metadata(array.attrs, get_value_changes(cube.variable))
    result.attrs = {key: attrs[key] for key in attrs if key not in BAND_PACKING_KEYS}
    result.encoding = {
        key: array.encoding[key] for key in PRESERVED_ENCODING_KEYS if key in array.encoding
    }
    return result


def _to_raw_values(array: xr.DataArray, variable: Variable) -> xr.DataArray:
    """Invert the scale and offset that xarray has applied. Values that it masked remain NaN."""
    if not array.encoding.keys() & {"scale_factor", "add_offset"}:
        return array.astype(variable.dtype) if array.dtype.kind in "iu" else array
    fill_values, scale, offset, *_ = variable.encoding
    raw_values = (array - offset) / scale
    if variable.dtype.kind in "iu":
        return raw_values.round()
    for fill_value in fill_values:  # The inverse has rounding errors.
        tolerance = FILL_TOLERANCE * (abs(fill_value) + abs(offset / scale))
        raw_values = raw_values.where(~(abs(raw_values - fill_value) <= tolerance), fill_value)
    return raw_values


def _decode_values(array: xr.DataArray, variable: Variable) -> xr.DataArray:
    """Apply the part of the encoding that xarray has not applied; for rioxarray, all of it."""
    attrs = {key: value for key, value in variable.attrs.items() if key in array.attrs}
    unapplied = replace(variable, attrs=attrs).encoding
    encoding = variable.encoding._replace(fill_values=unapplied.fill_values)
    if unapplied == Encoding() and "_Unsigned" not in attrs:
        return array
    is_computed = "dtype" not in array.encoding and "source" not in array.encoding

    def decode_block(raw_values: np.ndarray) -> np.ndarray:
        variable.check_valid_range(raw_values, is_computed)
        return encoding.decode_values(np.array(raw_values))

    decoded: xr.DataArray = xr.apply_ufunc(
        decode_block,
        raw_array := _to_raw_values(array, variable),
        dask="parallelized",
        output_dtypes=[np.promote_types(raw_array.dtype, np.float32)],
    )
    return decoded

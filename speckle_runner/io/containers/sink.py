"""Writing a result in the container format of its source, with its coordinates and metadata."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from speckle_runner.errors import InputError
from speckle_runner.io.band_names import make_amplitude_name, replace_domain_name
from speckle_runner.io.containers import nisar
from speckle_runner.io.containers.georeferencing import (
    find_other_grid_scopes,
    match_spatial_axes,
    shift_georeferencing,
)
from speckle_runner.io.containers.variables import (
    Attributes,
    ContainerStore,
    Cube,
    FrameIndex,
    Variable,
    to_text,
)
from speckle_runner.io.files import atomic_write, check_disk_space
from speckle_runner.io.metadata import DOMAIN_UNITS, Change, drop_stale_metadata
from speckle_runner.io.source import BandSelection, Patch, Sink, Window

MAX_COPY_ELEMENTS = 2**22
"""The number of elements that are copied at a time: 32 MB of float64."""


class ContainerSink(NamedTuple):
    """A sink for the bands of the modified variables. The others are already copied."""

    targets: Sequence[tuple[Any, Cube, FrameIndex]]
    """For each band: the output array, or None if it is copied, and its frame in that array."""
    selection: BandSelection

    def write(self, index: int, window: Window, patch: Patch) -> None:
        """Write one window of one band, as `Sink.write` does."""
        array, cube, frame = self.targets[index]
        if array is None:
            return
        is_signed = self.selection.bands[index] in self.selection.signed
        if patch.zero_fill_mask is not None and is_signed:
            patch.values[patch.zero_fill_mask] = 0
        array[cube.get_index(frame, window)] = cube.orient_frame(patch.values)


@contextmanager
def open_container_sink(
    path: Path,
    store: ContainerStore,
    bands: Sequence[tuple[Cube, FrameIndex]],
    selection: BandSelection,
    grid_cubes: Sequence[Cube],
    omitted: Collection[Variable],
) -> Iterator[Sink]:
    """Open a sink that crops each variable to the window, and drops unselected `omitted` ones."""
    selected = [bands[band] for band in selection.bands]
    modified = {bands[band][0].variable for band in selection.bands if band not in selection.copied}
    combined = {bands[band][0].variable for band in selection.combined}
    complex_valued = {bands[band][0].variable for band in selection.complex_valued}
    domains = {bands[band][0].variable: domain for band, domain in selection.domains.items()}
    result_types = {v: np.complex64 if v in complex_valued else np.float32 for v in modified}
    cube, window = selected[0][0], selection.window
    is_cropped = window.shape != cube.plane_shape
    dropped = set(omitted) - {other.variable for other, _ in selected}

    def is_on_selected_grid(name: str) -> bool:
        return not all(
            nisar.is_on_other_grid(name, variable) for variable in modified or [cube.variable]
        )

    kept = [v for v in store.variables.values() if v not in dropped and is_on_selected_grid(v.path)]
    rewritten = dict(nisar.rewrite_variables(kept, window, is_cropped))
    kept = [v for v in kept if v not in rewritten or rewritten[v].size]
    indices = _select_indices(kept, selected, grid_cubes, window)
    shapes = {
        v: rewritten[v].shape if v in rewritten else tuple(map(len, indices[v])) for v in kept
    }
    item_sizes = {v: np.dtype(result_types.get(v, v.data.dtype)).itemsize for v in kept}
    check_disk_space(path, sum(item_sizes[v] * math.prod(shapes[v]) for v in kept))

    uncropped_scopes = find_other_grid_scopes(store, cube)

    def update_attributes(
        scope: str, attrs: Attributes, changes: Change = Change.NONE
    ) -> dict[str, Any]:
        if dropped or len(selected) < len(bands):
            changes |= Change.BANDS
        if not is_cropped or scope in uncropped_scopes:
            return drop_stale_metadata(attrs, changes)
        shifted = shift_georeferencing(attrs, store, cube, window)
        return drop_stale_metadata(attrs, changes | Change.EXTENT) | shifted

    groups = {g: update_attributes(g, a) for g, a in store.groups.items() if is_on_selected_grid(g)}
    assert store.open_writer
    with atomic_write(path) as temporary_path, store.open_writer(temporary_path, groups) as create:
        arrays, paths = {}, {variable.path for variable in kept}
        for variable in kept:
            shape, name, changes = shapes[variable], variable.path, Change.NONE
            if variable in modified:
                changes = get_value_changes(variable)
            if variable in domains:
                changes |= Change.SCALING
            attrs = update_attributes(name, variable.attrs, changes)
            if len(shape) == 1 and shape != variable.shape:  # SNAP reads these as the extent.
                attrs = {key: attrs[key] for key in attrs if key not in ("valid_min", "valid_max")}
            if variable in combined:
                name, attrs["units"] = make_amplitude_name(name), "amplitude"
                name += "_from_iq" * (name in paths)
            if variable in domains:
                name = _relabel_domain(name, attrs, domains[variable], paths)
            array = create(
                replace(variable, path=name, attrs=attrs), shape, result_types.get(variable)
            )
            if variable in modified:
                arrays[variable] = array
            elif variable in rewritten or not shape:
                array[...] = rewritten[variable] if variable in rewritten else variable.data[...]
            elif all(shape):
                _copy_variable(variable, indices[variable], array)
        targets = [
            (arrays.get(cube.variable), cube, _to_output_frame(cube, frame, indices[cube.variable]))
            for cube, frame in selected
        ]
        yield ContainerSink(targets, selection)


def get_value_changes(variable: Variable) -> Change:
    """Return how the despeckled `variable` differs from its stored values."""
    return Change.STORAGE | (Change.SCALING if variable.encoding.is_scaled else Change.NONE)


def _relabel_domain(path: str, attrs: dict[str, Any], domain: str, used_paths: set[str]) -> str:
    """Make `attrs` describe values in `domain`, and reserve a path that names no other domain."""
    attrs["units"] = DOMAIN_UNITS[domain]
    if domain != "intensity":  # CF defines the backscatter coefficient as a ratio of powers.
        attrs.pop("standard_name", None)
    for key in attrs.keys() & {"long_name", "description"}:
        if replace_domain_name(text := to_text(attrs[key]), domain).lower() != text.lower():
            del attrs[key]
    group, slash, name = path.rpartition("/")
    new_path = f"{group}{slash}{replace_domain_name(name, domain)}"
    if new_path.casefold() == path.casefold():
        return path
    # The variables of a Zarr store are directories, on a file system that may ignore case.
    if new_path.casefold() in map(str.casefold, used_paths):
        new_path = f"{path}_as_{domain}"
    used_paths.add(new_path)
    return new_path


def _select_indices(
    variables: Sequence[Variable],
    selected: Sequence[tuple[Cube, FrameIndex]],
    grid_cubes: Sequence[Cube],
    window: Window,
) -> dict[Variable, list[Sequence[int]]]:
    """Return, for each variable, the indices that the result keeps along each axis."""
    window_ranges = [range(span.start, span.stop) for span in window]
    indices: dict[Variable, list[Sequence[int]]] = {v: list(map(range, v.shape)) for v in variables}
    by_dim: dict[str, Sequence[int]] = {}
    for cube in (cube for cube in grid_cubes if cube.variable in indices):
        by_axis: dict[int, Sequence[int]] = dict(zip(cube.plane_axes, window_ranges, strict=True))
        if frames := {frame for other, frame in selected if other == cube}:
            frame_indices = [sorted(set(values)) for values in zip(*frames, strict=True)]
            by_axis |= dict(zip(cube.frame_axes, frame_indices, strict=True))
            if math.prod(map(len, frame_indices)) != len(frames):
                raise InputError(
                    f"the selected bands of {cube.variable.path} do not form a rectangular subarray"
                )
        for axis, kept in by_axis.items():
            indices[cube.variable][axis] = kept
            if (dim := cube.variable.dims[axis]) and by_dim.setdefault(dim, kept) != kept:
                raise InputError(f"the selected bands differ between variables along {dim}")
    for variable in variables:
        for axis, dim in enumerate(variable.dims):
            indices[variable][axis] = by_dim.get(dim, indices[variable][axis])
        for axis, plane_axis in match_spatial_axes(variable, selected[0][0]).items():
            indices[variable][axis] = window_ranges[plane_axis]
    return indices


def _to_output_frame(cube: Cube, frame: FrameIndex, indices: Sequence[Sequence[int]]) -> FrameIndex:
    """Convert a frame index of the source to one of the result, which keeps only `indices`."""
    return tuple(indices[axis].index(i) for axis, i in zip(cube.frame_axes, frame, strict=True))


def _copy_variable(variable: Variable, indices: Sequence[Sequence[int]], target: Any) -> None:
    """Copy the raw values at `indices`, in chunks of at most `MAX_COPY_ELEMENTS`."""
    lengths = [len(kept) for kept in indices]
    # Axes before `split_axis` are iterated one index at a time, and `split_axis` in chunks.
    has_gaps = [kept[-1] - kept[0] >= len(kept) for kept in indices]
    split_axis = next(
        axis
        for axis in range(len(indices))
        if math.prod(lengths[axis + 1 :]) <= MAX_COPY_ELEMENTS and not any(has_gaps[axis + 1 :])
    )
    inner_size = math.prod(lengths[split_axis + 1 :])
    chunk_length = 1 if has_gaps[split_axis] else MAX_COPY_ELEMENTS // inner_size
    inner_slices = [slice(kept[0], kept[-1] + 1) for kept in indices[split_axis + 1 :]]
    for target_index in np.ndindex(*lengths[:split_axis]):
        source_index = [indices[axis][index] for axis, index in enumerate(target_index)]
        for start in range(0, lengths[split_axis], chunk_length):
            chunk = indices[split_axis][start : start + chunk_length]
            values = variable.data[(*source_index, slice(chunk[0], chunk[-1] + 1), *inner_slices)]
            target[(*target_index, slice(start, start + len(chunk)))] = values

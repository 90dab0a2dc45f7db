"""The source for NetCDF, Zarr and HDF5, and the selection of its image variables."""

import logging
import re
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import override

import numpy as np

from speckle_runner.errors import FileFormatError, InputError, ParameterError
from speckle_runner.io.arrays.source import infer_layout
from speckle_runner.io.band_names import BandType, classify_band_name, get_channel_name
from speckle_runner.io.containers import nisar
from speckle_runner.io.containers.georeferencing import read_geotransform
from speckle_runner.io.containers.sink import open_container_sink
from speckle_runner.io.containers.times import read_frame_times
from speckle_runner.io.containers.variables import (
    ContainerStore,
    Cube,
    FrameIndex,
    Variable,
    to_text,
)
from speckle_runner.io.files import wrap_read_errors
from speckle_runner.io.formats import HDF5_SUFFIXES, is_zarr
from speckle_runner.io.source import (
    BandInfo,
    BandSelection,
    Encoding,
    Geotransform,
    Sink,
    Source,
    Window,
)
from speckle_runner.io.valid_pixels import evaluate_expression, is_supported_expression

logger = logging.getLogger(__name__)

SPATIAL_DIM = re.compile(
    r"[xy]|[xy]coordinates|lat(itude)?|lon(gitude)?|rows?|col(umn)?s?|lines?|samples?|pixels?"
    r"|azimuth(_time)?|(slant_?|ground_?)?range(_time)?|zerodopplertime|northing|easting",
    re.I,
)
MAP_AXES = (
    re.compile(r"y|ycoordinates|lat(itude)?|northing|projection_y_coordinate|grid_latitude", re.I),
    re.compile(r"x|xcoordinates|lon(gitude)?|easting|projection_x_coordinate|grid_longitude", re.I),
)
"""The names, `axis` attributes and standard names of the row and of the column coordinate."""
BAND_DIM = re.compile(r"t|times?|dates?|bands?|pol\w*|channels?|frames?|variable", re.I)
TIME_DIM = re.compile(r"t|\w*times?|\w*dates?|frames?", re.I)
CHANNEL_DIM = re.compile(r"bands?|pol\w*|channels?|variable", re.I)
STANDARD_NAME_MODIFIER = re.compile(
    r"\w+ +(detection_minimum|number_of_observations|standard_error|status_flag)"
)
MIN_IMAGE_SIDE = 5
"""Narrower arrays are tables, such as bounds, state vectors or quaternions."""
DEFAULT_BAND_TYPES = (BandType.BACKSCATTER, BandType.DOUBTFUL, BandType.I, BandType.Q)
"""The variables that are selected without `task.variables`."""
RADAR_BAND_TYPES = (
    BandType.BACKSCATTER,
    BandType.I,
    BandType.Q,
    BandType.CROSS_TERM,
    BandType.RATIO,
)
MAX_LISTED_VARIABLES = 12
SAMPLED_ROW_FRACTIONS = (0.1, 0.3, 0.5, 0.7, 0.9)
"""The positions of the rows against which a valid range is checked."""


class ContainerSource(Source):
    """The image variables on one grid, with a band for each index along non-spatial dimensions.

    `requested` names the variables. If it is empty, the backscatter variables determine the grid,
    and the other variables on that grid pass through. Only variables within `group` are selected.
    """

    def __init__(
        self,
        store: ContainerStore,
        requested: Sequence[str],
        band_axis: int | None,
        group: str = "",
    ) -> None:
        self.store, self.suffix = store, store.suffix
        images = [v for v in _list_images(store) if not group or v.path.startswith(f"{group}/")]
        named = _select_by_name(images, requested)
        self._selected = named or _select_backscatter(images)
        logger.debug("selected variables: %s", [variable.path for variable in self._selected])
        cubes = [_build_cube(store, variable, band_axis) for variable in self._selected]
        if len({cube.grid for cube in cubes}) > 1:
            raise InputError(
                f"has several grids, and a run processes one; {_format_choices(self._selected)}"
            )
        self.shape = cubes[0].plane_shape
        self.grid_cubes = list(_iter_cubes_on_grid(store, images, cubes[0].grid, band_axis))
        self.cubes = cubes if named else self.grid_cubes
        self._bands = [
            (cube, frame) for cube in self.cubes for frame in np.ndindex(cube.frame_shape)
        ]
        self.band_count = len(self._bands)
        self._band_infos = [info for cube in self.cubes for info in self._iter_band_infos(cube)]
        self.valid_expressions = {cube: self._find_valid_expression(cube) for cube in self.cubes}
        """For each cube, the expression that is true at its valid pixels, or an empty string."""

    @override
    def get_dtype(self, band: int) -> np.dtype:
        return self._bands[band][0].variable.dtype

    @override
    def get_band_info(self, band: int) -> BandInfo:
        return self._band_infos[band]

    @override
    def read(self, band: int, window: Window) -> np.ndarray:
        cube, frame = self._bands[band]
        values = cube.variable.encoding.decode_values(_read_frame(cube, frame, window))

        def read_band(name: str) -> tuple[np.ndarray, Encoding]:
            operand = self._list_operands(cube)[name]
            raw_values = _read_frame(operand, frame[: len(operand.frame_axes)], window)
            return raw_values, operand.variable.encoding

        if expression := self.valid_expressions[cube]:
            values[np.logical_not(evaluate_expression(expression, read_band))] = np.nan
        return values

    @override
    def get_series_key(self, band: int, is_single_acquisition: bool) -> Hashable:
        # The time axis is the one so named, or else the first that is not named as a channel axis.
        cube, frame = self._bands[band]
        dims = [cube.variable.dims[axis].rpartition("/")[2] for axis in cube.frame_axes]
        time_axes = [axis for axis, dim in enumerate(dims) if TIME_DIM.fullmatch(dim)]
        if not dims or (is_single_acquisition and not time_axes):
            return None
        non_channel_axes = [axis for axis, dim in enumerate(dims) if not CHANNEL_DIM.fullmatch(dim)]
        time_axis = (time_axes or non_channel_axes or [0])[0]
        return cube.variable.path, frame[:time_axis] + frame[time_axis + 1 :]

    @override
    def get_geotransform(self) -> Geotransform | None:
        return read_geotransform(self.store, self.cubes[0])

    @override
    def open_sink(self, path: Path, selection: BandSelection) -> AbstractContextManager[Sink]:
        # Unselected backscatter is omitted, because it could be mistaken for despeckled data.
        omitted = {cube.variable for cube in self.cubes}
        omitted.update(filter(_is_radar_data, _list_images(self.store)))
        return open_container_sink(
            path, self.store, self._bands, selection, self.grid_cubes, omitted
        )

    def check_valid_ranges(self) -> None:
        """Check the valid range of each selected variable against some rows of its first frame."""
        rows = (int(fraction * self.shape[0]) for fraction in SAMPLED_ROW_FRACTIONS)
        windows = [Window.from_shape((1, self.shape[1])).translate(row, 0) for row in rows]
        for cube, frame in self._bands:
            variable = cube.variable
            if variable.encoding.valid_range and variable in self._selected and not any(frame):
                variable.check_valid_range(np.array([_read_frame(cube, frame, w) for w in windows]))

    def _list_operands(self, cube: Cube) -> dict[str, Cube]:
        """Return the cubes that an expression for `cube` can read, by name."""
        return {
            other.variable.name: other
            for other in self.grid_cubes
            if other.variable.group == cube.variable.group
            and other.frame_shape in ((), cube.frame_shape)
        }

    def _find_valid_expression(self, cube: Cube) -> str:
        operands = self._list_operands(cube)
        if "mask" in operands and nisar.is_subswath_mask(operands["mask"].variable):
            return nisar.VALID_SAMPLES_EXPRESSION if _is_radar_data(cube.variable) else ""
        expression = cube.variable.get_text_attribute("valid_pixel_expression")
        return expression if is_supported_expression(expression, operands) else ""

    def _iter_band_infos(self, cube: Cube) -> Iterator[BandInfo]:
        variable, info = cube.variable, _build_band_info(cube.variable)
        is_auxiliary = info.is_auxiliary or (
            variable not in self._selected and classify_band_name(info) is BandType.UNKNOWN
        )
        info = info._replace(encoding=variable.encoding, is_auxiliary=is_auxiliary)
        times = read_frame_times(self.store.variables, variable, tuple(cube.frame_axes))
        axis_labels = [self._get_axis_labels(variable, axis) for axis in cube.frame_axes]
        for frame in np.ndindex(cube.frame_shape):
            labels = tuple(names[i] for names, i in zip(axis_labels, frame, strict=True))
            yield info._replace(frame=" ".join(labels), frame_labels=labels, time=times.get(frame))

    def _get_axis_labels(self, variable: Variable, axis: int) -> list[str]:
        """Return a string coordinate, such as polarisations, or else `DIM 1`, `DIM 2` and so on."""
        dim, length = variable.dims[axis], variable.shape[axis]
        coordinate = self.store.variables.get(dim)
        if coordinate and coordinate.dtype.kind in "OSUT" and coordinate.shape[:1] == (length,):
            return ["".join(map(to_text, np.ravel(text))) for text in coordinate.data[:]]
        return [f"{dim.rpartition('/')[2] or 'frame'} {index + 1}" for index in range(length)]


def _read_frame(cube: Cube, frame: FrameIndex, window: Window) -> np.ndarray:
    with wrap_read_errors(Path(cube.variable.path), "an array"):
        return cube.orient_frame(cube.variable.read(cube.get_index(frame, window)))


def _build_band_info(variable: Variable) -> BandInfo:
    unit, long_name, standard_name = map(
        variable.get_text_attribute, ("units", "long_name", "standard_name")
    )
    # A modifier after the standard name, such as `status_flag`, denotes ancillary data.
    is_flag = not variable.attrs.keys().isdisjoint(("flag_values", "flag_masks"))
    is_auxiliary = is_flag or bool(STANDARD_NAME_MODIFIER.fullmatch(standard_name))
    if "backwards_scattering" in standard_name and unit in ("", "1") and not is_auxiliary:
        unit = "intensity"
    return BandInfo(variable.path, unit=unit, is_auxiliary=is_auxiliary, long_name=long_name)


def _list_images(store: ContainerStore) -> list[Variable]:
    """List the numeric variables that have two long axes and are not coordinates."""
    coordinates = {
        store.find_variable(name, variable.group)
        for variable in store.variables.values()
        for key in ("coordinates", "bounds")
        for name in variable.get_text_attribute(key).split()
    }
    return [
        variable
        for variable in store.variables.values()
        if sum(side >= MIN_IMAGE_SIDE for side in variable.shape) >= 2
        and variable.dtype.kind in "biufc"
        and variable not in coordinates
    ]


def _is_radar_data(variable: Variable) -> bool:
    has_radar_name = classify_band_name(_build_band_info(variable)) in RADAR_BAND_TYPES
    return (has_radar_name or variable.dtype.kind == "c") and not variable.is_metadata


def _select_by_name(images: list[Variable], requested: Sequence[str]) -> list[Variable]:
    """Return the requested variables, or none if no name matches: they may be coordinate labels."""
    matches_by_name = {
        name: [image for image in images if _build_band_info(image).matches_name(name)]
        for name in requested
    }
    if not any(matches_by_name.values()):
        return []
    selected = []
    for name, matches in matches_by_name.items():
        exact_matches = [match for match in matches if match.path == name.strip("/")]
        matches = exact_matches or [m for m in matches if not m.is_metadata] or matches
        if len(matches) != 1:
            raise ParameterError(
                "task.variables",
                name,
                f"matches {len(matches) or 'no'} variables; {_format_choices(matches or images)}",
            )
        selected.append(matches[0])
    return list(dict.fromkeys(selected))


def _select_backscatter(images: list[Variable]) -> list[Variable]:
    """Return the variables that are complex or named as backscatter, or the only candidate."""
    band_types = {
        image: classify_band_name(_build_band_info(image))
        for image in images
        if not image.is_metadata
    }
    if backscatter := [
        image
        for image, band_type in band_types.items()
        if band_type in DEFAULT_BAND_TYPES or image.dtype.kind == "c"
    ]:
        return backscatter
    unknown = [image for image, band_type in band_types.items() if band_type is BandType.UNKNOWN]
    for candidates in (unknown, images):
        if len(candidates) == 1:
            return candidates
    if not images:
        raise FileFormatError("contains no image variable")
    raise InputError(f"no variable is named as backscatter; {_format_choices(unknown or images)}")


def _format_choices(variables: Sequence[Variable]) -> str:
    listed = ", ".join(
        f"{variable.path} ({' x '.join(map(str, variable.shape))})"
        for variable in variables[:MAX_LISTED_VARIABLES]
    )
    unlisted_count = len(variables) - MAX_LISTED_VARIABLES
    remainder = f" and {unlisted_count} more" if unlisted_count > 0 else ""
    # The example is the first variable, or both parts of the first complex channel.
    first, *_ = infos = list(map(_build_band_info, variables))
    example = [first]
    if classify_band_name(first) in (BandType.I, BandType.Q):
        example = [info for info in infos if get_channel_name(info) == get_channel_name(first)]
    paths = (i.name if re.fullmatch(r"[\w/.-]+", i.name, re.A) else repr(i.name) for i in example)
    return f"choose from {listed}{remainder}, as in task.variables=[{','.join(paths)}]"


def _build_cube(store: ContainerStore, variable: Variable, band_axis: int | None) -> Cube:
    """Identify the two spatial axes by their coordinates, their names, or else the shape."""
    names = [dim.rpartition("/")[2] for dim in variable.dims]
    aliases = [[name] for name in names]
    for axis_aliases, dim in zip(aliases, variable.dims, strict=True):
        if coordinate := store.variables.get(dim):
            axis_aliases += map(coordinate.get_text_attribute, ("axis", "standard_name"))
    rows, columns = (
        [axis for axis, words in enumerate(aliases) if any(map(pattern.fullmatch, words))]
        for pattern in MAP_AXES
    )
    if len(rows) == len(columns) == 1 and rows != columns and band_axis is None:
        return Cube(variable, (*rows, *columns))
    spatial_axes = [axis for axis, name in enumerate(names) if SPATIAL_DIM.fullmatch(name)]
    non_band_axes = [axis for axis, name in enumerate(names) if not BAND_DIM.fullmatch(name)]
    candidates = [axes for axes in (spatial_axes, non_band_axes) if len(axes) == 2]
    if len(names) == 2:
        return Cube(variable, (0, 1))
    if candidates and band_axis is None:
        return Cube(variable, tuple(candidates[0]))
    return Cube(variable, infer_layout(variable.shape, band_axis).plane_axes)


def _iter_cubes_on_grid(
    store: ContainerStore, images: list[Variable], grid: tuple[object, ...], band_axis: int | None
) -> Iterator[Cube]:
    for variable in images:
        with suppress(InputError):  # A variable with ambiguous axes is not on any grid.
            if (cube := _build_cube(store, variable, band_axis)).grid == grid:
                yield cube


def _open_store(path: Path) -> AbstractContextManager[ContainerStore]:
    """Open a NetCDF, HDF5 or Zarr container, importing only the library of its format."""
    if is_zarr(path):
        from speckle_runner.io.containers.zarr import open_store
    elif path.suffix.lower() in HDF5_SUFFIXES:
        from speckle_runner.io.containers.hdf5 import open_store
    else:
        from speckle_runner.io.containers.netcdf import open_store
    return open_store(path)


@contextmanager
def open_container(
    path: Path, requested: Sequence[str], band_axis: int | None, subdataset: str | None = None
) -> Iterator[ContainerSource]:
    """Open the `requested` variables of a container. `subdataset` is a group or one variable."""
    with _open_store(path) as store:
        if not subdataset or subdataset in store.groups:
            source = ContainerSource(store, requested, band_axis, subdataset or "")
        elif requested:
            reason = f"cannot be combined with a subdataset name, which selects {subdataset}"
            raise ParameterError("task.variables", list(requested), reason)
        else:
            source = ContainerSource(store, [subdataset], band_axis)
            source.is_subdataset = True
        source.check_valid_ranges()
        yield source


def list_frequency_groups(path: Path, requested: Sequence[str]) -> list[str]:
    """List the frequency groups of a NISAR product that have every `requested` variable."""
    with _open_store(path) as store:
        images = list(filter(_is_radar_data, _list_images(store)))
    return [
        group
        for group in filter(nisar.FREQUENCY_GROUP.fullmatch, store.groups)
        if (infos := [_build_band_info(image) for image in images if image.group == group])
        and all(any(info.matches_name(name) for info in infos) for name in requested)
    ]

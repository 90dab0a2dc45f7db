"""The CRS, coordinates and geotransform of a container's grid, and their shift to a window."""

import json
import re
from collections import ChainMap
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from speckle_runner.io.containers.variables import (
    Attributes,
    ContainerStore,
    Cube,
    Variable,
    list_ancestors,
    to_text,
)
from speckle_runner.io.source import Geotransform, Window

if TYPE_CHECKING:
    from rasterio.crs import CRS

COORDINATE_PREFIXES = (
    re.compile(r"y\b|y_|ycoord|lat|north|row|line|azimuth|zerodopplertime$|validsamples", re.I),
    re.compile(r"x\b|x_|xcoord|lon|east|col|sample|pixel|(slant|ground)?_?range", re.I),
)
"""The name prefixes of row and column coordinates, for files without named dimensions."""
GRID_MAPPING_NAMES = ("crs", "spatial_ref", "projection")
"""The conventional names of a grid mapping that no attribute references."""
CRS_KEYS = (
    *("crs_wkt", "spatial_ref", "wkt", "epsg_code", "crs"),
    *("proj:wkt2", "proj:code", "proj:epsg"),
)
WGS84_INVERSE_FLATTENING = 298.257223563
TRANSFORM_INDICES = {
    **dict.fromkeys(("GeoTransform", "geotransform"), ((1, 2, 0), (4, 5, 3))),
    **dict.fromkeys(("transform", "spatial:transform", "proj:transform"), ((0, 1, 2), (3, 4, 5))),
    "i2m": ((0, 2, 4), (1, 3, 5)),
}
"""The index of each element of the 2 x 3 affine matrix, in GDAL's, rasterio's and SNAP's order."""
NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
PIXEL_KEYS = {"col": 0, "samp_off": 0, "row": 1, "line_off": 1}
"""The axis of each pixel position in the JSON of rioxarray's `gcps` and `rpcs`."""


def match_spatial_axes(variable: Variable, cube: Cube) -> dict[int, int]:
    """Map the axes of `variable` that run along the rows of `cube` to 0, and its columns to 1."""
    grid_dims = cube.grid[2:]
    axes = {
        i: grid_dims.index(dim) for i, dim in enumerate(variable.dims) if dim and dim in grid_dims
    }
    if axes or all((*grid_dims, *variable.dims)):
        return axes
    if variable.shape == cube.plane_shape:
        return {0: 0, 1: 1}
    for axis, prefix in enumerate(COORDINATE_PREFIXES):
        has_length = variable.shape[:1] == (cube.plane_shape[axis],)
        if has_length and prefix.match(variable.name) and not variable.is_metadata:
            return {0: axis}
    return {}


def _read_coordinates(store: ContainerStore, cube: Cube, axis: int) -> np.ndarray | None:
    """Read the pixel centres along the rows (`axis` 0) or the columns (1), in metres if in km."""
    dim = cube.variable.dims[cube.plane_axes[axis]]
    for variable in store.variables.values():
        is_vector = len(variable.shape) == 1 and variable.dtype.kind in "iuf"
        is_candidate = is_vector and (not dim or variable.name == dim.rpartition("/")[2])
        if is_candidate and match_spatial_axes(variable, cube) == {0: axis}:
            unit = 1000 if variable.get_text_attribute("units") == "km" else 1
            raw_values = variable.read(slice(None)).astype(float)
            return np.asarray(
                unit * (raw_values * variable.encoding.scale + variable.encoding.offset)
            )
    return None


def list_scopes(store: ContainerStore, variable: Variable) -> dict[str, Attributes]:
    """Return the attributes that may georeference `variable`, by path and in order of priority."""
    names = re.findall(r"[^\s:]+", variable.get_text_attribute("grid_mapping"))[:1]
    mappings = (store.find_variable(name, variable.group) for name in names or GRID_MAPPING_NAMES)
    scopes = {scope.path: scope.attrs for scope in (*mappings, variable) if scope}
    return scopes | {group: store.groups.get(group, {}) for group in list_ancestors(variable.group)}


def find_other_grid_scopes(store: ContainerStore, cube: Cube) -> set[str]:
    """Return the paths whose attributes georeference only grids other than that of `cube`."""
    own_paths: set[str] = set()
    other_paths: set[str] = set()
    for variable in store.variables.values():
        if len(variable.shape) > 1:
            # A tie-point grid is positioned in the pixels of the image.
            is_own = match_spatial_axes(variable, cube) or "subsampling_x" in variable.attrs
            (own_paths if is_own else other_paths).update(list_scopes(store, variable))
    return other_paths - own_paths


def read_geotransform(store: ContainerStore, cube: Cube) -> Geotransform | None:
    """Derive the geotransform from evenly spaced coordinates, or else read it from an attribute."""
    variable, scopes = cube.variable, list_scopes(store, cube.variable)
    attrs = ChainMap(*(dict(scope) for scope in scopes.values()))
    x_coordinate = store.variables.get(variable.dims[cube.plane_axes[1]])
    if x_coordinate and re.fullmatch(
        "degrees?_?e(ast)?", x_coordinate.get_text_attribute("units"), re.I
    ):
        attrs.setdefault("grid_mapping_name", "latitude_longitude")
    crs, matrix = _parse_crs(attrs), np.zeros((2, 3))
    for index, axis in enumerate((1, 0)):
        centres = _read_coordinates(store, cube, axis) if crs or all(variable.dims) else None
        if centres is None:
            matrices = (_parse_transform(key, attrs.get(key))[1] for key in TRANSFORM_INDICES)
            return next(((crs, m.ravel().tolist()) for m in matrices if m.size), None)
        step = (centres[-1] - centres[0]) / (len(centres) - 1)
        if not step or not np.allclose(np.diff(centres), step, rtol=0.5, atol=0):
            return None
        matrix[index, [index, 2]] = step, centres[0] - step / 2
    return crs, matrix.ravel().tolist()


def _parse_crs(attrs: Attributes) -> "CRS | None":
    """Parse WKT, an EPSG code or CF parameters. Equivalent definitions give equal objects."""
    import pyproj
    from rasterio.crs import CRS

    parameters = {key: to_text(v) if isinstance(v, bytes) else v for key, v in attrs.items()}
    if isinstance(definitions := attrs.get("_CRS"), dict):  # GDAL's convention for Zarr.
        parameters |= definitions
    if parameters.get("inverse_flattening") == WGS84_INVERSE_FLATTENING:
        parameters.setdefault("horizontal_datum_name", "World Geodetic System 1984")
    for key in (*CRS_KEYS, "grid_mapping_name"):
        with suppress(KeyError, pyproj.exceptions.CRSError):
            text = str(parameters[key])
            crs = pyproj.CRS(text) if key in CRS_KEYS else pyproj.CRS.from_cf(parameters)
            if crs.equals("EPSG:4326", ignore_axis_order=True):
                return CRS.from_epsg(4326)
            return CRS.from_user_input(crs.to_epsg() or crs.to_wkt())
    return None


def _parse_transform(key: str, attribute: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return an attribute's numbers and their 2 x 3 matrix; both are empty if it is malformed."""
    is_text = isinstance(attribute, str | bytes)
    with suppress(ValueError, TypeError):
        numbers = np.array(re.findall(NUMBER, to_text(attribute)) if is_text else attribute, float)
        if numbers.shape in ((6,), (9,)):
            return numbers, numbers[np.array(TRANSFORM_INDICES[key])]
    return np.empty(0), np.empty(0)


def shift_georeferencing(
    attrs: Attributes, store: ContainerStore, cube: Cube, window: Window
) -> dict[str, Any]:
    """Return those of `attrs` that locate pixels of `cube`, with their origin moved to `window`."""
    shifted: dict[str, Any] = {}
    corner = window.columns.start, window.rows.start
    for key in TRANSFORM_INDICES.keys() & attrs:
        numbers, matrix = _parse_transform(key, attrs[key])
        if not matrix.size:
            continue
        offsets = list(corner)
        for index, axis in enumerate((1, 0)):
            # GDAL stores rows from south to north, but its transform starts in the north.
            centres, step = _read_coordinates(store, cube, axis), matrix[index, index]
            if centres is not None and abs(centres[-1] - matrix[index, 2]) < abs(step):
                offsets[index] = len(centres) - window[axis].stop
        numbers[np.array(TRANSFORM_INDICES[key])[:, 2]] = matrix @ [*offsets, 1]
        shifted[key] = numbers.tolist()
        if isinstance(attrs[key], str | bytes):
            shifted[key] = re.sub(NUMBER, "%r", to_text(attrs[key])) % tuple(shifted[key])
    for key in {"gcps", "rpcs"} & attrs.keys():
        is_text = isinstance(attrs[key], str | bytes)
        text = re.sub(
            rf'"({"|".join(PIXEL_KEYS)})":\s*({NUMBER})',
            lambda match: f'"{match[1]}": {float(match[2]) - corner[PIXEL_KEYS[match[1]]]}',
            to_text(attrs[key]) if is_text else json.dumps(attrs[key], default=np.ndarray.tolist),
        )
        shifted[key] = text if is_text else json.loads(text)
    if {"offset_x", "offset_y", "subsampling_x"} <= attrs.keys():  # A SNAP tie-point grid.
        shifted |= {
            "offset_x": attrs["offset_x"] - corner[0],
            "offset_y": attrs["offset_y"] - corner[1],
        }
    return shifted

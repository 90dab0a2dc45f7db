"""The data model of NetCDF, Zarr, HDF5 and xarray, and its decoding by the CF conventions."""

import base64
import logging
import posixpath
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from speckle_runner.errors import InputError
from speckle_runner.io.metadata import FILL_KEY
from speckle_runner.io.source import Encoding, Window

logger = logging.getLogger(__name__)

CACHE_BYTES = 64 * 2**20
"""The size of the cache of decoded chunks, which holds one row of chunks of a wide scene."""
COMPLEX_FIELD_NAMES = (("r", "i"), ("real", "imag"), ("re", "im"))
MAX_FILL_VALUE_COUNT = 16
"""A valid range that excludes more distinct values than this removes measurements, not fill."""
MAX_EXCLUDED_RATIO = 3
"""The limit on the number of such values for each valid one, in a range that a file declares."""

type Attributes = Mapping[str, Any]
type ArrayIndex = slice | tuple[int | slice, ...]
type FrameIndex = tuple[int, ...]
"""An index along the non-spatial axes of a variable."""
type VariableFactory = Callable[[Variable, tuple[int, ...], type | None], Any]
"""Creates a writable array like a variable, of a shape and of an optional result type."""


@dataclass(frozen=True, eq=False)
class Variable:
    """One array of a container."""

    path: str
    """The path from the root group, without a leading slash."""
    data: Any
    """The format library's array, which has `shape`, `dtype` and indexing, and decodes nothing."""
    dims: tuple[str, ...]
    """The path of each dimension and of its coordinate variable; empty for an unnamed dimension."""
    attrs: Attributes
    default_fill_value: object = None
    """The nodata value of the format itself, which `_FillValue` overrides."""

    @property
    def name(self) -> str:
        """The last component of `path`."""
        return posixpath.basename(self.path)

    @property
    def group(self) -> str:
        """The path of the parent group, which is empty for the root."""
        return posixpath.dirname(self.path)

    @property
    def is_metadata(self) -> bool:
        """Whether it is in a `metadata` group, where NISAR has tables named `sigma0` and `HH`."""
        return "metadata" in self.group.lower().split("/")

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The length of each dimension."""
        return tuple(self.data.shape)

    @cached_property
    def dtype(self) -> np.dtype:
        """The dtype that `read` returns."""
        dtype: np.dtype = np.dtype(self.data.dtype)
        if dtype.names in COMPLEX_FIELD_NAMES:
            return np.promote_types(dtype[0], np.complex64)
        kind = {"true": "u", "false": "i"}.get(self.get_text_attribute("_Unsigned").lower())
        return np.dtype(f"{kind}{dtype.itemsize}") if kind and dtype.kind in "iu" else dtype

    def read(self, index: ArrayIndex) -> np.ndarray:
        """Read raw values, as a writable array of `dtype`."""
        return np.require(_merge_complex_fields(self.data[index]), self.dtype, ["C", "W"])

    def get_text_attribute(self, key: str) -> str:
        """Return an attribute as a string, which is empty if the attribute is missing."""
        return to_text(self.attrs.get(key, ""))

    @cached_property
    def encoding(self) -> Encoding:
        """The fill values, packing and valid range, as in sections 2.5.1 and 8.1 of CF."""
        attrs = {"_FillValue": self.default_fill_value, **self.attrs}
        fill_keys = filter(FILL_KEY.fullmatch, attrs)
        fill_values = [value for key in fill_keys for value in self._parse_raw_values(attrs[key])]
        scale, *_ = _parse_numbers(attrs.get("scale_factor")) or [1]
        offset, *_ = _parse_numbers(attrs.get("add_offset")) or [0]
        encoding = Encoding(tuple(dict.fromkeys(fill_values)), float(scale), float(offset))
        bounds = self._parse_raw_values(attrs.get("valid_range")) or [
            *(self._parse_raw_values(attrs.get("valid_min")) or [-np.inf]),
            *(self._parse_raw_values(attrs.get("valid_max")) or [np.inf]),
        ]
        finite_bounds = list(filter(np.isfinite, bounds))
        # Floating-point bounds of packed integers violate CF, and may be packed or unpacked.
        is_packed = encoding.is_scaled and self.dtype.kind != "f"
        is_ambiguous = is_packed and float in map(type, finite_bounds)
        if not finite_bounds or is_ambiguous or self.dtype.kind == "c":
            return encoding
        return encoding._replace(valid_range=(bounds[0], bounds[-1]))

    def check_valid_range(self, raw_values: np.ndarray, is_computed: bool = False) -> None:
        """Reject a range that predates a computation, and log one that excludes measurements.

        xarray keeps attributes through arithmetic, such as a conversion to dB, and saves them.
        `is_computed` is True if `raw_values` do not come directly from a file.
        """
        if not self.encoding.valid_range or raw_values.dtype.kind != "f":
            return
        low, high = self.encoding.valid_range
        valid_count = np.count_nonzero((raw_values >= low) & (raw_values <= high))
        excluded_count = len(np.unique(raw_values[(raw_values < low) | (raw_values > high)]))
        if excluded_count <= MAX_FILL_VALUE_COUNT:
            return
        fraction = excluded_count / (excluded_count + valid_count)
        message = f"{self.path}: the valid range [{low:g}, {high:g}] excludes {fraction:.1%} of the"
        if is_computed or excluded_count > MAX_EXCLUDED_RATIO * valid_count:
            raise InputError(
                f"{message} values, and may predate a computation. Remove the attributes "
                "valid_range, valid_min and valid_max, after masking any invalid values"
            )
        logger.warning("%s values, which become nodata", message)

    def _parse_raw_values(self, attribute: object) -> list[Any]:
        """Parse an attribute in the variable's stored type, to which `_Unsigned` applies too."""
        numbers = _parse_numbers(attribute)
        if self.dtype.kind in "iu" and self.dtype != self.data.dtype:
            return [np.array(n).astype(self.dtype).item() if type(n) is int else n for n in numbers]
        return numbers


def _parse_numbers(attribute: object) -> list[Any]:
    """Return the numbers in an attribute. JSON has no NaN, so Zarr stores hold some as text."""
    if isinstance(attribute, str | bytes):
        with suppress(ValueError):
            return [float(word) for word in attribute.split()]
        with suppress(ValueError):  # xarray's encoding in Zarr 3.
            return [np.frombuffer(base64.b64decode(attribute, validate=True), "<f8").item()]
    values = _merge_complex_fields(attribute).ravel()
    if values.dtype.kind == "U" and values.size == 2:  # The same encoding of a complex number.
        return [complex(*(part for text in values for part in _parse_numbers(text) or [np.nan]))]
    return list(values.tolist()) if values.dtype.kind in "iufc" else []


def _merge_complex_fields(array_like: object) -> np.ndarray:
    values = np.asarray(array_like)
    if (fields := values.dtype.names) not in COMPLEX_FIELD_NAMES:
        return values
    merged = np.empty(values.shape, np.promote_types(values.dtype[0], np.complex64))
    merged.real, merged.imag = (values[field] for field in fields)
    return merged


def to_text(value: object) -> str:
    """Convert an attribute to a string. The libraries return text as `str` or as `bytes`."""
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else str(value)


def list_ancestors(group: str) -> list[str]:
    """List `group` and its parents, nearest first, in which CF searches for a name."""
    return [group, *list_ancestors(posixpath.dirname(group))] if group.strip("/") else [""]


class ContainerStore(NamedTuple):
    """An open container."""

    variables: Mapping[str, Variable]
    """The variables of all groups, by path."""
    groups: Mapping[str, Attributes]
    """The attributes of each group, by path."""
    suffix: str = ""
    open_writer: (
        Callable[[Path, Mapping[str, Attributes]], AbstractContextManager[VariableFactory]] | None
    ) = None
    """Creates a container of the same format at a path, with the given groups."""

    def find_variable(self, reference: str, group: str) -> Variable | None:
        """Resolve an absolute path, a relative path or a name from `group` (CF section 2.7)."""
        paths = (posixpath.join("/", parent, reference) for parent in list_ancestors(group))
        matches = (self.variables.get(posixpath.normpath(path).lstrip("/")) for path in paths)
        return next(filter(None, matches), None)


class Cube(NamedTuple):
    """A variable, viewed as a stack of 2-D frames."""

    variable: Variable
    plane_axes: tuple[int, ...]
    """The row axis and the column axis."""

    @property
    def plane_shape(self) -> tuple[int, int]:
        """The height and the width of a frame."""
        height, width = (self.variable.shape[axis] for axis in self.plane_axes)
        return height, width

    @property
    def grid(self) -> tuple[object, ...]:
        """The spatial shape and dimension names, which are equal for cubes on the same grid."""
        return *self.plane_shape, *(self.variable.dims[axis] for axis in self.plane_axes)

    @property
    def frame_axes(self) -> list[int]:
        """The non-spatial axes."""
        return [axis for axis in range(len(self.variable.shape)) if axis not in self.plane_axes]

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """The lengths of the non-spatial axes."""
        return tuple(self.variable.shape[axis] for axis in self.frame_axes)

    def get_index(self, frame: FrameIndex, window: Window) -> ArrayIndex:
        """Return the array index of a window of one frame."""
        indices: tuple[int | slice, ...] = (*frame, *window)
        by_axis = dict(zip((*self.frame_axes, *self.plane_axes), indices, strict=True))
        return tuple(by_axis[axis] for axis in sorted(by_axis))

    def orient_frame(self, values: np.ndarray) -> np.ndarray:
        """Convert a frame between the variable's axis order and (row, column), either way."""
        return np.ascontiguousarray(values.T if self.plane_axes[0] > self.plane_axes[1] else values)

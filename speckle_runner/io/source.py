"""The interfaces of a format: a source that is read by window, and a sink for its result."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

if TYPE_CHECKING:
    from rasterio.crs import CRS

type Geotransform = tuple[CRS | str | None, Sequence[float]]
"""A CRS, or its WKT, and the six affine coefficients in rasterio's order."""

MAX_EXACT_RAW_VALUE = 2**20
"""A larger raw integer cannot be recovered from its decoded value in float32."""


class Window(NamedTuple):
    """A rectangle of pixels that can index a 2-D array. Both slices have a start and a stop."""

    rows: slice
    columns: slice

    @staticmethod
    def from_shape(shape: tuple[int, int]) -> "Window":
        """Return the window that covers an array of `shape`."""
        return Window(slice(0, shape[0]), slice(0, shape[1]))

    @property
    def shape(self) -> tuple[int, int]:
        """The height and the width in pixels."""
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start

    def translate(self, row_offset: int, column_offset: int) -> "Window":
        """Return this window shifted by the offsets, in pixels."""
        rows, columns = self
        return Window(
            slice(rows.start + row_offset, rows.stop + row_offset),
            slice(columns.start + column_offset, columns.stop + column_offset),
        )

    def pad(self, halo: int, shape: tuple[int, int]) -> "Window":
        """Return this window enlarged by `halo` pixels on each side, within an array of `shape`."""
        rows, columns = (
            slice(max(0, span.start - halo), min(length, span.stop + halo))
            for span, length in zip(self, shape, strict=True)
        )
        return Window(rows, columns)

    def relative_to(self, outer: "Window") -> "Window":
        """Return the same pixels in coordinates whose origin is the corner of `outer`."""
        return self.translate(-outer.rows.start, -outer.columns.start)

    def to_absolute(self, outer: "Window") -> "Window":
        """Invert `relative_to`, for a window whose origin is the corner of `outer`."""
        return self.translate(outer.rows.start, outer.columns.start)


class BandSelection(NamedTuple):
    """The zero-based bands and the window of a source that a result contains."""

    bands: Sequence[int]
    window: Window
    copied: Collection[int] = ()
    """The members of `bands` that pass through with their exact values."""
    signed: Collection[int] = ()
    """The bands in dB and the ratio bands, in which zero is a valid value."""
    combined: Collection[int] = ()
    """The I bands whose result is the amplitude of I + iQ."""
    complex_valued: Collection[int] = ()
    """The bands whose result is complex."""
    looks: Mapping[int, float] = {}
    """The number of looks of each despeckled band's measurements."""
    domains: Mapping[int, str] = {}
    """The radiometric domain of each band that is converted to `task.output_domain`."""


class Encoding(NamedTuple):
    """The mapping from raw values in a file to physical values."""

    fill_values: tuple[complex, ...] = ()
    """The raw values that mark nodata."""
    scale: float = 1.0
    offset: float = 0.0
    is_log10: bool = False
    """Whether the scaled value is the base-10 logarithm of the physical value, as SNAP allows."""
    valid_range: tuple[float, float] | None = None
    """Raw values outside this closed interval are nodata."""

    @property
    def is_scaled(self) -> bool:
        """Whether the scale or the offset changes the raw values."""
        return (self.scale, self.offset) != (1, 0)

    def decode_values(self, raw_values: np.ndarray) -> np.ndarray:
        """Return floating-point values with NaN for nodata; `raw_values` may be overwritten."""
        masks = [is_fill_value(raw_values, fill) for fill in self.fill_values if fill == fill]
        if self.valid_range:
            masks.append((raw_values < self.valid_range[0]) | (raw_values > self.valid_range[1]))
        values = raw_values.astype(np.promote_types(raw_values.dtype, np.float32), copy=False)
        for nodata_mask in masks:
            values[nodata_mask] = np.nan
        if self.is_scaled:
            values = values * self.scale + self.offset
        return 10**values if self.is_log10 else values

    def match_nodata(self, values: np.ndarray, nodata: float, dtype: np.dtype) -> np.ndarray:
        """Return the mask of decoded `values` whose raw value, of `dtype`, is the user's `nodata`.

        A number that cannot be mistaken for a valid raw integer also matches decoded values.
        """
        raw_value = np.array([nodata], np.promote_types(dtype, np.float32))
        mask = is_fill_value(values, self.decode_values(raw_value).item())
        is_raw = dtype.kind in "iu" and nodata % 1 == 0 and abs(nodata) < MAX_EXACT_RAW_VALUE
        if self.is_scaled and not (is_raw and np.iinfo(dtype).min <= nodata <= np.iinfo(dtype).max):
            mask |= is_fill_value(values, nodata)
        return mask


class BandInfo(NamedTuple):
    """The metadata of one band."""

    name: str = ""
    """The band description, or the path of the container variable."""
    frame: str = ""
    """The TIFF page, or the label along the variable's non-spatial dimensions, such as a date."""
    unit: str = ""
    encoding: Encoding = Encoding()
    colour: str = ""
    """`red`, `green`, `blue` or `alpha` for a channel of a colour image."""
    white_level: int | None = None
    """The value of white if it is below the maximum of the dtype, as in 12-bit images."""
    is_auxiliary: bool = False
    """Whether the file's metadata exclude that the band is backscatter."""
    long_name: str = ""
    """The `long_name` attribute of the container variable."""
    frame_labels: tuple[str, ...] = ()
    """The parts of `frame`, one for each non-spatial dimension."""
    time: datetime | None = None
    """The value of the container variable's time coordinate."""

    @property
    def label(self) -> str:
        """The name followed by the frame."""
        return f"{self.name} {self.frame}".strip()

    def matches_name(self, query: str) -> bool:
        """Return whether `query` is the name, the end of the path or a label, ignoring case."""
        query, labels = query.strip("/").casefold(), (self.frame, *self.frame_labels)
        return f"/{self.name.casefold()}".endswith(f"/{query}") or query in map(
            str.casefold, labels
        )


class Patch(NamedTuple):
    """The pixels of a window, with rows and columns as the last two axes."""

    values: np.ndarray
    """Nodata pixels are NaN."""
    zero_fill_mask: np.ndarray | None = None
    """The nodata pixels that are untagged zeros in the source, and stay zero in the result."""
    static_values: np.ndarray | None = None
    """The values of pixels that are NaN in `values` but are copied to the result; else NaN."""


class Sink(Protocol):
    """A writer of a result. Windows arrive in any order, and each pixel of a band arrives once."""

    def write(self, index: int, window: Window, patch: Patch) -> None:
        """Write one window of one band.

        Parameters
        ----------
        index : int
            Zero-based index into `BandSelection.bands`.
        window : Window
            Position relative to `BandSelection.window`.
        patch : Patch
            Pixels of shape `window.shape`. The sink may overwrite `patch.values`.
        """


class Source(ABC):
    """Bands of equal shape from a file, a simulation or a user's array. Indices start at 0.

    Attributes
    ----------
    band_count : int
        Number of bands.
    shape : tuple of int
        Height and width of each band, in pixels.
    suffix : str
        Suffix of the file that `open_sink` writes.
    file_stem : str
        Stem of the file name, which may be the only name of a single band.
    is_subdataset : bool
        Whether the user selected exactly these bands with a subdataset name.
    """

    band_count: int
    shape: tuple[int, int]
    suffix: str
    file_stem: str = ""
    is_subdataset: bool = False

    @abstractmethod
    def get_dtype(self, band: int) -> np.dtype:
        """Return the dtype of the band's raw values in the file."""

    @abstractmethod
    def read(self, band: int, window: Window) -> np.ndarray:
        """Read one window of one band.

        Parameters
        ----------
        band : int
            Zero-based band index.
        window : Window
            The pixels to read.

        Returns
        -------
        numpy.ndarray
            A new floating-point array of shape `window.shape`, with the file's scale and offset
            applied and with NaN for nodata.
        """

    @abstractmethod
    def open_sink(self, path: Path, selection: BandSelection) -> AbstractContextManager[Sink]:
        """Open a sink for a result with the layout of this source.

        Parameters
        ----------
        path : pathlib.Path
            The output path, which is created atomically when the context exits without an error.
        selection : BandSelection
            The bands and the window that the result contains.

        Returns
        -------
        contextlib.AbstractContextManager
            A context manager that yields the `Sink`.
        """

    def get_tags(self, band: int | None = None) -> Mapping[str, str]:
        """Return the text tags of a band, or else of the file. There are none by default."""
        return {}

    def get_band_info(self, band: int) -> BandInfo:
        """Return the metadata of a band, which are empty by default."""
        return BandInfo()

    def get_geotransform(self) -> Geotransform | None:
        """Return the CRS and the affine map from pixel corners to its coordinates, if any."""
        return None

    def get_control_points(self) -> Sequence[tuple[float, float, float, float]]:
        """Return (column, row, x, y) of each control point of a source without a geotransform."""
        return ()

    def get_control_point_crs(self) -> "CRS | None":
        """Return the CRS of the control points' x and y, if it is known."""
        return None

    def get_series_key(self, band: int, is_single_acquisition: bool) -> Hashable:
        """Return a key that is equal for bands that differ only in acquisition time.

        The key is None if the layout does not determine it. If `is_single_acquisition`, the file
        is one of several in a series, and need not have a time axis.
        """
        return None


def is_fill_value(values: np.ndarray, fill_value: complex) -> np.ndarray:
    """Return the mask of `values` that equal `fill_value`, in the precision of `values`.

    In complex data, a real `fill_value` may fill the real part alone or both parts.
    """
    with np.errstate(over="ignore"):
        mask: np.ndarray = values == fill_value
        if values.dtype.kind == "c" and not fill_value.imag:
            mask = mask | (values == complex(fill_value.real, fill_value.real))
    return mask


def get_full_scale(dtype: np.dtype) -> int:
    """Return the raw value of white: the maximum of an unsigned `dtype`, and otherwise 1."""
    return int(np.iinfo(dtype).max) if dtype.kind == "u" else 1

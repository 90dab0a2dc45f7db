"""Reading of the selected bands of a source, with untagged nodata masked."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from speckle_runner.errors import InputError, ParameterError
from speckle_runner.io.arrays.csv import read_signal
from speckle_runner.io.arrays.files import read_npy
from speckle_runner.io.arrays.images import read_grey_levels
from speckle_runner.io.files import prefix_errors
from speckle_runner.io.formats import PILLOW_SUFFIXES, TIFF_SUFFIXES
from speckle_runner.io.open import open_raster
from speckle_runner.io.source import BandSelection, Patch, Source, Window, get_full_scale
from speckle_runner.models.problem import Conversion
from speckle_runner.preprocessing.nodata import ZERO_FILL_HALO, ZeroBorder, detect_zero_fill
from speckle_runner.preprocessing.radiometry.domains import Domain, from_intensity, to_intensity
from speckle_runner.preprocessing.static_pixels import STATIC_PIXEL_HALO, StaticPixelDetector
from speckle_runner.runtime.memory import check_solver_memory
from speckle_runner.settings.insar import Insar
from speckle_runner.settings.polsar import Polsar
from speckle_runner.settings.tasks import Sar, Signal

MAX_VALID_MAGNITUDE = 9e36
"""Larger values are fill: the limits of float32 and float64, and NetCDF's default of 9.97e36."""
STRIP_PIXEL_COUNT = 2**23
"""Pixels per read while a band is scanned for its zero border: 32 MB of float32."""


class BandReader:
    """Reads the bands and the window of a source that `settings` select.

    Window arguments are relative to the selected window. Band arguments are zero-based indices
    in the source.

    Parameters
    ----------
    source : Source
        The raster to read.
    settings : Sar
        Supplies `bands`, `variables`, `window`, `nodata` and `scale`.
    is_radar : bool
        False for the restoration tasks, whose input is solved in one piece, in double precision,
        and has no zero border.
    """

    def __init__(self, source: Source, settings: Sar, is_radar: bool = True) -> None:
        self.source, self.settings, self.is_radar = source, settings, is_radar
        self.has_explicit_bands = bool(settings.bands or settings.variables or source.is_subdataset)
        """Whether the user selected the bands, in which case none is classified as auxiliary."""
        window = get_selected_window(settings, source.shape, source)
        self.shape = window.shape
        self.selection = BandSelection(_get_selected_bands(source, settings), window)
        self._quadrature_bands: Mapping[int, int] = {}
        self._zero_borders: dict[int, ZeroBorder] = {}

    def combine_iq_pairs(self, pairs: Mapping[int, int]) -> None:
        """Read each I band (a key of `pairs`) as I + iQ from now on, and deselect its Q band."""
        self._quadrature_bands = pairs
        bands = [band for band in self.selection.bands if band not in pairs.values()]
        self.selection = self.selection._replace(bands=bands, combined=set(pairs))

    def get_dtype(self, band: int) -> np.dtype:
        """Return the dtype in the source, or complex64 for a combined I/Q pair."""
        if band in self._quadrature_bands:
            return np.dtype(np.complex64)
        return self.source.get_dtype(band)

    def read_unprocessed(self, band: int, window: Window) -> np.ndarray:
        """Read the values of a pass-through band: unscaled, with zeros kept as data."""
        values = self.source.read(band, self._to_source_window(window))
        if self.settings.nodata:
            self._mask_nodata(band, values, self.settings.nodata)
        return values.real

    def read(
        self, band: int, window: Window, static_detector: StaticPixelDetector | None = None
    ) -> Patch:
        """Read a window, multiplied by `task.scale`, with NaN for nodata and for static pixels.

        Both are detected with a halo, so that the result is independent of the tiling.
        """
        halo = STATIC_PIXEL_HALO if static_detector and static_detector.graphics else ZERO_FILL_HALO
        requested = self._to_source_window(window)
        padded = requested.pad(halo, self.source.shape)
        values, core = self._read_values(band, padded), requested.relative_to(padded)
        zero_fill_mask = None
        if self.is_radar:
            zero_fill_mask = detect_zero_fill(
                values, lambda: self._get_zero_border(band).compute_mask(*padded)
            )
        static_values, scale = None, self.settings.scale
        if static_detector:
            static_mask = static_detector.compute_mask(values if scale == 1 else values * scale)
            if static_mask[core].any():
                static_values = np.where(static_mask[core], values[core], np.nan)
                values[static_mask] = np.nan
        if zero_fill_mask is not None:
            values[zero_fill_mask] = np.nan
            zero_fill_mask = zero_fill_mask[core]
            if static_values is not None:
                static_values[zero_fill_mask] = np.nan
        values = values[core]
        return Patch(values if scale == 1 else values * scale, zero_fill_mask, static_values)

    def to_intensity(self, values: np.ndarray, domain: Domain) -> torch.Tensor:
        """Convert values returned by `read` to intensity, and reject those that overflow."""
        dtype = np.float32 if self.is_radar else np.float64
        with np.errstate(over="ignore"):
            intensity: np.ndarray = to_intensity(values, domain).astype(dtype, copy=False)
        if (overflow_mask := np.isinf(intensity)).any():
            value = str(values[overflow_mask][0].real / self.settings.scale).removesuffix(".0")
            advice = f"set task.nodata={value}" if self.is_radar else "replace them with NaN"
            raise InputError(
                f"contains infinite values, or values whose intensity overflows {intensity.dtype}; "
                f"if they are fill values, {advice}"
            )
        return torch.from_numpy(intensity)

    def from_intensity(self, intensity: np.ndarray, domain: Domain) -> np.ndarray:
        """Convert intensity back to the domain and the scale of the source."""
        return np.asarray(from_intensity(intensity, domain) / self.settings.scale)

    def make_display_conversion(self, band: int, domain: Domain, power: float) -> Conversion:
        """Return the map from intensity to `intensity ** power`, scaled so that white is 1.

        The result is comparable to a ground-truth image. Integers are normalised by the range of
        their dtype, and log-compressed values are compared as they are displayed.
        """
        info = self.source.get_band_info(band)
        white_level = info.white_level or get_full_scale(self.get_dtype(band))
        if str(domain) == "log":
            return lambda intensity: self.from_intensity(intensity, domain) / white_level
        is_scaled = domain == "db" or self.settings.scale != 1
        white = 1.0 if is_scaled else float(to_intensity(np.array(float(white_level)), domain))
        return lambda intensity: (intensity / white) ** power

    def _to_source_window(self, window: Window) -> Window:
        return window.to_absolute(self.selection.window)

    def _read_values(self, band: int, source_window: Window) -> np.ndarray:
        """Read real or I + iQ values, with NaN for all nodata except untagged zeros."""
        values = self._read_masked(band, source_window)
        if band not in self._quadrature_bands:
            return values
        real, imaginary = values, self._read_masked(self._quadrature_bands[band], source_window)
        if 0 in (self.settings.nodata, *self.source.get_band_info(band).encoding.fill_values):
            # SNAP tags zero as nodata in both bands, but one component of a valid pixel can be 0.
            valid_mask = ~(np.isnan(real) & np.isnan(imaginary))
            real, imaginary = (
                np.where(valid_mask & np.isnan(part), 0, part) for part in (real, imaginary)
            )
        return np.asarray(real + 1j * imaginary)

    def _read_masked(self, band: int, source_window: Window) -> np.ndarray:
        """Read one source band, with NaN for `task.nodata` and for extreme values."""
        values = self.source.read(band, source_window)
        if self.settings.nodata is not None:
            self._mask_nodata(band, values, self.settings.nodata)
        # Outside radar scenes, +inf is an overflow rather than a fill value, and is rejected later.
        extreme_mask = abs(values.real) > MAX_VALID_MAGNITUDE
        values[extreme_mask if self.is_radar else extreme_mask & (values != np.inf)] = np.nan
        return values

    def _mask_nodata(self, band: int, values: np.ndarray, nodata: float) -> None:
        encoding = self.source.get_band_info(band).encoding
        values[encoding.match_nodata(values, nodata, self.source.get_dtype(band))] = np.nan

    def _get_zero_border(self, band: int) -> ZeroBorder:
        """Scan the whole band on first use. Only scenes with zeros in dark areas need this."""
        if band not in self._zero_borders:
            height, width = self.source.shape
            strip_height = max(1, STRIP_PIXEL_COUNT // width)
            windows = (
                Window(slice(top, min(top + strip_height, height)), slice(0, width))
                for top in range(0, height, strip_height)
            )
            strips = (self._read_values(band, window) for window in windows)
            self._zero_borders[band] = ZeroBorder.from_strips(strips, self.source.shape)
        return self._zero_borders[band]


def get_selected_window(
    settings: Sar | Polsar | Insar,
    shape: tuple[int, int],
    source: Source | None = None,
    source_origin: tuple[int, int] = (0, 0),
) -> Window:
    """Return `task.window` or `task.bbox` in a scene of `shape`; by default, its full extent.

    `source` supplies the georeferencing. Its first pixel is at `source_origin` in the scene.
    """
    if settings.bbox:
        from speckle_runner.io.gdal.map_coordinates import find_bbox_window

        extent = Window.from_shape(shape).translate(-source_origin[0], -source_origin[1])
        return find_bbox_window(source, settings.bbox, settings.bbox_crs, extent).relative_to(
            extent
        )
    column, row, width, height = settings.window or (0, 0, *shape[::-1])
    if row + height > shape[0] or column + width > shape[1]:
        raise ParameterError(
            "task.window",
            settings.window,
            "[column,row,width,height] exceeds the scene, "
            f"which has {shape[1]} columns and {shape[0]} rows",
        )
    return Window.from_shape((height, width)).translate(row, column)


def _get_selected_bands(source: Source, settings: Sar) -> list[int]:
    """Return zero-based indices. `task.bands` indexes the bands that `task.variables` selects."""
    bands = list(range(source.band_count))
    if settings.variables:
        infos = [source.get_band_info(band) for band in bands]
        matches = {
            # An exact name takes precedence, since `VH` is also the end of `VV/VH`.
            name: [band for band in bands if infos[band].name.casefold() == name.casefold()]
            or [band for band in bands if infos[band].matches_name(name)]
            for name in settings.variables
        }
        if missing := [name for name, matching in matches.items() if not matching]:
            names = ", ".join(dict.fromkeys(info.name for info in infos if info.name))
            hint = f"the bands are {names}" if names else "the bands have no names: use task.bands"
            raise ParameterError(
                "task.variables", settings.variables, f"no band is named {missing[0]}; {hint}"
            )
        bands = list(dict.fromkeys(band for matching in matches.values() for band in matching))
    if max(settings.bands or [0]) > len(bands):
        raise ParameterError(
            "task.bands", settings.bands, f"must not exceed the band count, {len(bands)}"
        )
    return [bands[number - 1] for number in settings.bands] if settings.bands else bands


def read_single_band(path: Path) -> tuple[np.ndarray, np.dtype]:
    """Return a single-band raster, or the luma of a colour image, and its dtype in the file."""
    with prefix_errors(path), open_raster(path) as source:
        check_solver_memory(source.shape)
        dtype, band_count = source.get_dtype(0), source.band_count
        if band_count == 1:
            return source.read(0, Window.from_shape(source.shape)), dtype
        is_image = path.suffix.lower() in (*PILLOW_SUFFIXES, *TIFF_SUFFIXES)
        if is_image and any(source.get_band_info(band).colour for band in range(band_count)):
            return read_grey_levels(path).astype(np.float64), dtype
        raise InputError(f"has {band_count} bands, but this task requires a single band")


def read_signal_file(path: Path, settings: Signal) -> tuple[np.ndarray, np.dtype]:
    """Return the 1-D signal in a CSV or NPY file, and its dtype."""
    csv_options = {key: getattr(settings, key) for key in ("column", "separator", "decimal")}
    if path.suffix.lower() != ".npy":
        values = read_signal(path, **csv_options)
    elif given_keys := [key for key, value in csv_options.items() if value is not None]:
        key = given_keys[0]
        raise ParameterError(f"task.{key}", csv_options[key], "applies only to CSV files, not NPY")
    else:
        values = read_npy(path)
    if values.size != max(values.shape, default=1):
        raise InputError(f"an array of shape {values.shape} is not a signal: expected one axis")
    return np.ravel(values), values.dtype

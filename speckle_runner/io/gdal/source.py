"""The source for rasters that GDAL reads. Its result is a GeoTIFF."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import override

import numpy as np
from rasterio.crs import CRS
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import RasterioError
from rasterio.io import DatasetReader
from rasterio.windows import Window as GdalWindow

from speckle_runner.errors import FileFormatError
from speckle_runner.io.arrays.images import is_transparency
from speckle_runner.io.gdal.georeferencing import Georeferencing
from speckle_runner.io.gdal.geotiff_sink import open_geotiff_sink
from speckle_runner.io.gdal.open import get_white_level
from speckle_runner.io.source import (
    BandInfo,
    BandSelection,
    Encoding,
    Geotransform,
    Sink,
    Source,
    Window,
)

COLOURS = ("red", "green", "blue")
NITF_UNITS = {"I": "real", "Q": "imaginary", "M": "amplitude", "P": "phase"}
SAMPLE_WINDOW_SIDE = 128
"""The side of the windows that are read to distinguish transparency from data."""


@dataclass(frozen=True)
class GdalBand:
    """One band of a GDAL dataset."""

    get_dataset: Callable[[], DatasetReader]
    """Called for each window, so that a stack need not keep all its pages open."""
    number: int
    """GDAL's one-based band number."""
    dtype: np.dtype
    info: BandInfo
    tags: Mapping[str, str]
    has_mask: bool = False
    alpha_band: int | None = None
    """The number of the band whose zeros mark nodata in this one."""
    palette: np.ndarray | None = None
    """The value of each palette index."""
    read_valid_mask: Callable[[Window], np.ndarray] | None = None
    """Evaluates SNAP's valid-pixel expression in a window."""

    def read(self, window: Window) -> np.ndarray:
        """Read a window, as `Source.read` does."""
        dataset, gdal_window = self.get_dataset(), GdalWindow.from_slices(*window)
        with _wrap_rasterio_errors():
            values = dataset.read(self.number, window=gdal_window)
            if self.dtype == np.int8:  # ENVI has no signed byte type.
                values = values.view(np.int8)
            values = self.info.encoding.decode_values(values)
            if self.read_valid_mask:
                values[~self.read_valid_mask(window)] = np.nan
            if self.has_mask:
                values[dataset.read_masks(self.number, window=gdal_window) == 0] = np.nan
            # GDAL applies alpha only in 8- and 16-bit files, and only without a nodata tag.
            if self.alpha_band:
                values[dataset.read(self.alpha_band, window=gdal_window) == 0] = np.nan
        if self.palette is not None:
            valid_mask = ~np.isnan(values)
            values[valid_mask] = self.palette.take(values[valid_mask].astype(int), mode="clip")
        return values


def list_bands(get_dataset: Callable[[], DatasetReader]) -> list[GdalBand]:
    """List the bands of a dataset. A colour palette expands to three bands, as in an RGB image."""
    dataset, bands = get_dataset(), []
    roles, (white_level, is_inverted) = dataset.colorinterp, get_white_level(dataset)
    alpha_band = roles.index(ColorInterp.alpha) + 1 if ColorInterp.alpha in roles else None
    if alpha_band and not all(map(is_transparency, _read_sample_windows(dataset, alpha_band))):
        roles, alpha_band = [ColorInterp.undefined] * len(roles), None
    band_metadata = zip(
        *(dataset.indexes, dataset.dtypes, dataset.descriptions, dataset.units, roles),
        *(dataset.nodatavals, dataset.scales, dataset.offsets, dataset.mask_flag_enums),
        strict=True,
    )
    for number, dtype_name, name, unit, role, nodata, scale, offset, flags in band_metadata:
        is_alpha = number == alpha_band
        if is_inverted and white_level and not is_alpha:
            scale, offset = -scale, offset + scale * white_level
        if (dataset.driver, name) == ("GPKG", "Height"):  # The default name of any float band.
            name = ""
        colour = role.name if role.name in (*COLOURS, "alpha") else ""
        encoding = Encoding(() if nodata is None else (nodata,), scale, offset)
        unit = unit or NITF_UNITS.get(dataset.tags(number).get("NITF_ISUBCAT", ""))
        info = BandInfo(name or "", "", unit or "", encoding, colour, white_level, is_alpha)
        dtype = np.dtype(np.complex64 if dtype_name.startswith("complex_int") else dtype_name)
        has_mask = not flags or (MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags)
        channels: list[tuple[BandInfo, np.ndarray | None]] = [(info, None)]
        if role == ColorInterp.palette and not is_inverted:
            table = np.array(list(dataset.colormap(number).values()))[:, :3].T
            info, dtype = info._replace(white_level=None), np.dtype(np.uint8)
            colours = [""] if (table == table[0]).all() else COLOURS
            channels = [(info._replace(colour=c), table[i]) for i, c in enumerate(colours)]
        tags, mask_band = dataset.tags(number), None if is_alpha else alpha_band
        bands += [
            GdalBand(get_dataset, number, dtype, channel_info, tags, has_mask, mask_band, palette)
            for channel_info, palette in channels
        ]
    return bands


def _read_sample_windows(dataset: DatasetReader, band_number: int) -> Iterator[np.ndarray]:
    """Yield three small windows along the diagonal of a band."""
    side = SAMPLE_WINDOW_SIDE
    for fraction in (0.5, 0.25, 0.75):
        row, column = (int(fraction * max(0, length - side)) for length in dataset.shape)
        with _wrap_rasterio_errors():
            values = dataset.read(band_number, window=GdalWindow(column, row, side, side))
        yield values


@contextmanager
def _wrap_rasterio_errors() -> Iterator[None]:
    try:
        yield
    except RasterioError as error:
        raise FileFormatError(f"cannot be read ({error.__cause__ or error})") from error


class GdalSource(Source):
    """The bands of one or more GDAL datasets on the same grid."""

    suffix = ".tif"

    def __init__(
        self,
        bands: Sequence[GdalBand],
        georeferencing: Georeferencing,
        tags: Mapping[str, str],
    ) -> None:
        self.bands, self.georeferencing, self.tags = bands, georeferencing, tags
        self.band_count, self.shape = len(bands), bands[0].get_dataset().shape

    @override
    def get_dtype(self, band: int) -> np.dtype:
        return self.bands[band].dtype

    @override
    def get_tags(self, band: int | None = None) -> Mapping[str, str]:
        return self.tags if band is None else self.bands[band].tags

    @override
    def get_band_info(self, band: int) -> BandInfo:
        return self.bands[band].info

    @override
    def read(self, band: int, window: Window) -> np.ndarray:
        return self.bands[band].read(window)

    @override
    def get_geotransform(self) -> Geotransform | None:
        transform = self.georeferencing.transform
        return None if transform is None else (self.georeferencing.crs, transform[:6])

    @override
    def get_control_points(self) -> Sequence[tuple[float, float, float, float]]:
        points = self.georeferencing.control_points
        return [(point.col, point.row, point.x, point.y) for point in points]

    @override
    def get_control_point_crs(self) -> CRS | None:
        return self.georeferencing.crs

    @override
    def open_sink(self, path: Path, selection: BandSelection) -> AbstractContextManager[Sink]:
        band_tags = [self.bands[band].tags for band in selection.bands]
        return open_geotiff_sink(path, self, selection, self.georeferencing, self.tags, band_tags)


def build_gdal_source(dataset: DatasetReader, path: Path | None = None) -> GdalSource:
    """Build the source of an open dataset. `path` is its file, unless it is remote."""
    if dataset.count == 0:
        raise FileFormatError("has no raster bands; convert the required subdataset to GeoTIFF")
    if dataset.driver in ("NITF", "PDS4") and len(names := dataset.subdatasets) > 1:
        raise FileFormatError(
            f"has {len(names)} images; convert each with gdal_translate, as in "
            f"gdal_translate {names[0]} first.tif"
        )
    bands = list_bands(lambda: dataset)
    return GdalSource(bands, Georeferencing.from_dataset(dataset, path), dataset.tags())

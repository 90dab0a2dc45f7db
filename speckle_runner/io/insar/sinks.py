"""The files of an interferometric result: complex coherences, and real rasters beside them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import override

import numpy as np

from speckle_runner.io.arrays.source import ArrayLayout, ArraySink, create_npy
from speckle_runner.io.files import atomic_write, check_disk_space
from speckle_runner.io.source import BandInfo, BandSelection, Encoding, Patch, Sink, Source, Window

SNAPHU_CONFIGURATION = """\
INFILE {name}.int
LINELENGTH {width}
INFILEFORMAT COMPLEX_DATA
CORRFILE {name}.cor
CORRFILEFORMAT FLOAT_DATA
OUTFILE {name}.unw
OUTFILEFORMAT FLOAT_DATA
STATCOSTMODE SMOOTH
"""


@dataclass
class CoherenceSink(Sink):
    """Joins the planes of an estimate, which arrive in order for each window.

    The planes are the real parts of `count` coherences, their imaginary parts, and one more plane.
    """

    count: int
    complex_sinks: Sequence[Sink]
    modulus_sinks: Sequence[Sink]
    last_plane_sink: Sink
    _real_parts: dict[int, np.ndarray] = field(default_factory=dict)

    @override
    def write(self, index: int, window: Window, patch: Patch) -> None:
        part, band = divmod(index, self.count)
        if part == 0:
            self._real_parts[band] = patch.values
        elif part == 1:
            values = self._real_parts.pop(band) + 1j * patch.values
            for sink in self.modulus_sinks:
                sink.write(band, window, patch._replace(values=np.minimum(abs(values), 1)))
            for sink in self.complex_sinks:
                sink.write(band, window, patch._replace(values=values.copy()))
        else:
            self.last_plane_sink.write(0, window, patch)


@dataclass(frozen=True)
class ResultFiles:
    """The layout of the result of images on the grid of `source`, cropped to `crop`."""

    source: Source
    crop: Window
    band_names: Sequence[str]
    """One name for a pair, and one for each image of a stack."""

    @property
    def suffix(self) -> str:
        """`.npy` for an array, and `.tif` for every other format."""
        return ".npy" if self.source.suffix == ".npy" else ".tif"

    @property
    def last_plane_name(self) -> str:
        """The name of the plane that follows the complex coherences."""
        return "amplitude" if len(self.band_names) == 1 else "temporal_coherence"

    def list_paths(self, path: Path) -> list[Path]:
        """List the complex coherence, its modulus, the last plane, and any files for SNAPHU."""
        root = path.parents[1]
        paths = [path, *(root / name / path.name for name in ("coherence", self.last_plane_name))]
        if len(self.band_names) == 1:
            # SNAPHU's configuration cannot quote a file name.
            stem = "_".join(path.stem.replace("#", " ").split())
            paths += [root / "snaphu" / f"{stem}.{suffix}" for suffix in ("int", "cor", "conf")]
        return paths

    @contextmanager
    def open_sink(self, path: Path) -> Iterator[Sink]:
        """Open a sink for the planes of an estimate, which writes all of `list_paths(path)`."""
        _, modulus_path, last_path, *snaphu_paths = self.list_paths(path)
        with ExitStack() as stack:
            enter = stack.enter_context
            complex_sinks = [enter(self._open_raster(path, self.band_names, np.complex64))]
            modulus_sinks = [enter(self._open_raster(modulus_path, self.band_names, np.float32))]
            last_sink = enter(self._open_raster(last_path, [self.last_plane_name], np.float32))
            if snaphu_paths:
                complex_path, real_path, config_path = snaphu_paths
                complex_sinks.append(enter(_open_raw(complex_path, self.crop.shape, np.complex64)))
                modulus_sinks.append(enter(_open_raw(real_path, self.crop.shape, np.float32)))
                text = SNAPHU_CONFIGURATION.format(name=config_path.stem, width=self.crop.shape[1])
                enter(atomic_write(config_path)).write_text(text, "utf-8")
            yield CoherenceSink(len(self.band_names), complex_sinks, modulus_sinks, last_sink)

    @contextmanager
    def _open_raster(self, path: Path, names: Sequence[str], dtype: type) -> Iterator[Sink]:
        if self.suffix == ".tif":
            with _ResultSource(self.source, names, np.dtype(dtype)).open_crop(
                path, self.crop
            ) as sink:
                yield sink
            return
        shape = (*[len(names)] * (len(names) > 1), *self.crop.shape)
        with create_npy(path, np.dtype(dtype), shape) as map_array:
            yield ArraySink(ArrayLayout(shape), map_array)


@dataclass
class _RawSink(Sink):
    """Writes a headerless row-major file, with zero at nodata."""

    path: Path
    width: int
    dtype: np.dtype

    @override
    def write(self, index: int, window: Window, patch: Patch) -> None:
        with self.path.open("rb+") as file:
            for row, values in enumerate(np.nan_to_num(patch.values), window.rows.start):
                file.seek((row * self.width + window.columns.start) * self.dtype.itemsize)
                file.write(values.astype(self.dtype).tobytes())


@contextmanager
def _open_raw(path: Path, shape: tuple[int, int], dtype: type) -> Iterator[Sink]:
    check_disk_space(path, shape[0] * shape[1] * np.dtype(dtype).itemsize)
    with atomic_write(path) as temporary_path:
        temporary_path.touch()
        yield _RawSink(temporary_path, shape[1], np.dtype(dtype))


class _ResultSource(Source):
    """Describes a result's bands to the GeoTIFF sink. Their nodata value is 0."""

    suffix = ".tif"

    def __init__(self, source: Source, names: Sequence[str], dtype: np.dtype) -> None:
        self.source, self.names, self.dtype = source, names, dtype
        self.band_count, self.shape = len(names), source.shape

    @override
    def get_dtype(self, band: int) -> np.dtype:
        return self.dtype

    @override
    def get_band_info(self, band: int) -> BandInfo:
        return BandInfo(self.names[band], encoding=Encoding((0,)))

    @override
    def read(self, band: int, window: Window) -> np.ndarray:
        return np.full(window.shape, np.nan, self.dtype)

    def open_crop(self, path: Path, crop: Window) -> AbstractContextManager[Sink]:
        """Open the sink of all bands in `crop`."""
        bands = range(self.band_count)
        complex_bands = bands if self.dtype.kind == "c" else ()
        selection = BandSelection(bands, crop, signed=complex_bands, complex_valued=complex_bands)
        return self.open_sink(path, selection)

    @override
    @contextmanager
    def open_sink(self, path: Path, selection: BandSelection) -> Iterator[Sink]:
        from rasterio.crs import CRS
        from rasterio.transform import Affine

        from speckle_runner.io.gdal.georeferencing import Georeferencing
        from speckle_runner.io.gdal.geotiff_sink import open_geotiff_sink
        from speckle_runner.io.gdal.open import configure_gdal
        from speckle_runner.io.gdal.source import GdalSource

        georeferencing = Georeferencing()
        tags: Mapping[str, str] = {}
        if isinstance(self.source, GdalSource):
            georeferencing = self.source.georeferencing
            tags = {key: text for key, text in self.source.tags.items() if key == "AREA_OR_POINT"}
        elif geotransform := self.source.get_geotransform():
            crs, coefficients = geotransform
            georeferencing = Georeferencing(crs and CRS.from_user_input(crs), Affine(*coefficients))
        band_tags: list[Mapping[str, str]] = [{}] * self.band_count
        with ExitStack() as stack:
            if not isinstance(self.source, GdalSource):  # Otherwise the source has configured GDAL.
                stack.enter_context(configure_gdal())
            yield stack.enter_context(
                open_geotiff_sink(path, self, selection, georeferencing, tags, band_tags)
            )

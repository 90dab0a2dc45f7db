"""The sources for TIFF files: a GeoTIFF, a multi-page stack or a plain image."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import override

import numpy as np
import tifffile
from rasterio.io import DatasetReader

from speckle_runner.errors import FileFormatError
from speckle_runner.io.arrays.images import apply_orientation
from speckle_runner.io.arrays.source import ArrayLayout, ArraySink, ArraySource, preallocate_file
from speckle_runner.io.files import atomic_write, check_disk_space
from speckle_runner.io.gdal.dimap import apply_snap_metadata
from speckle_runner.io.gdal.georeferencing import Georeferencing
from speckle_runner.io.gdal.open import open_dataset, open_with_drivers
from speckle_runner.io.gdal.source import GdalBand, GdalSource, build_gdal_source, list_bands
from speckle_runner.io.gdal.tiff_metadata import (
    Calibration,
    TiffMetadata,
    format_page_input,
    read_tiff_metadata,
)
from speckle_runner.io.source import BandSelection, Sink, Source, Window
from speckle_runner.runtime.memory import require_memory

MAX_CLASSIC_TIFF_BYTES = 2**32 - 2**27
"""More pixel data than this requires BigTIFF. The margin is for the IFDs."""


@contextmanager
def open_tiff(path: Path, page: int | None = None) -> Iterator[Source]:
    """Open all pages of a TIFF, or only the IFD with the one-based number `page`."""
    with open_dataset(path, ["GTiff"]) as dataset:
        if page is not None:
            with open_with_drivers(f"GTIFF_DIR:{page}:{path.absolute()}", ["GTiff"]) as subdataset:
                yield build_gdal_source(subdataset)
            return
        metadata, source = read_tiff_metadata(path), build_gdal_source(dataset, path)
        if metadata.page_count > len(metadata.page_offsets):
            has_channels = source.band_count > 1 and not metadata.is_planar
            map_array = partial(tifffile.memmap, path, mode="r")
            yield TiffArraySource(map_array, band_axis=-1 if has_channels else 0)
        elif metadata.page_count > 1 or metadata.page_offsets[0] != metadata.first_offset:
            yield _build_stack_source(path, metadata, source)
        elif (metadata.orientation or 1) > 1 and not source.georeferencing:
            yield _build_oriented_source(source, metadata.orientation)
        else:
            if metadata.dimap_document:
                source.bands = apply_snap_metadata(source.bands, metadata.dimap_document)
            yield source


class TiffArraySource(ArraySource):
    """TIFF pixels whose page layout or orientation GDAL does not support. The result is a TIFF."""

    suffix = ".tif"

    @override
    def open_sink(self, path: Path, selection: BandSelection) -> AbstractContextManager[Sink]:
        return open_tiff_stack_sink(path, self.layout.apply_selection(selection))


class TiffStackSource(GdalSource):
    """A stack without georeferencing. The result also has pages, as ImageJ and Pillow expect."""

    layout: ArrayLayout
    calibration: Calibration

    @override
    def get_series_key(self, band: int, is_single_acquisition: bool) -> tuple[int, ...] | None:
        # The time axis is the one named T, or else the first that is not a channel axis.
        axes = self.calibration.axes
        time_axis = axes.index("T") if "T" in axes else int(axes.startswith("C"))
        return self.layout.get_index_without_axis(time_axis, band)

    @override
    def open_sink(self, path: Path, selection: BandSelection) -> AbstractContextManager[Sink]:
        return open_tiff_stack_sink(path, self.layout.apply_selection(selection), self.calibration)


def _build_stack_source(path: Path, metadata: TiffMetadata, first_page: GdalSource) -> GdalSource:
    @lru_cache(maxsize=1)  # An evicted dataset is closed.
    def open_page(offset: int) -> DatasetReader:
        return open_with_drivers(f"GTIFF_DIR:off:{offset}:{path.absolute()}", ["GTiff"])

    bands: list[GdalBand] = []
    first_key = _get_georeferencing_key(open_page(metadata.page_offsets[0]))
    for number, offset in enumerate(metadata.page_offsets, 1):
        if _get_georeferencing_key(open_page(offset)) not in (None, first_key):
            raise FileFormatError(
                "its pages differ in georeferencing; pass one at a time, as "
                + format_page_input(path, 1)
            )
        for band in list_bands(partial(open_page, offset)):
            # Writers often set the nodata tag on the first page only.
            encoding = band.info.encoding
            fill_values = encoding.fill_values or first_page.get_band_info(0).encoding.fill_values
            encoding = encoding._replace(fill_values=fill_values)
            info = band.info._replace(frame=f"page {number}", encoding=encoding)
            bands.append(replace(band, info=info))
    if first_page.georeferencing or metadata.page_count == 1:
        return GdalSource(bands, first_page.georeferencing, first_page.tags)
    samples_per_pixel, remainder = divmod(len(bands), metadata.page_count)
    if remainder:
        raise FileFormatError("has both greyscale and colour pages")
    stack = TiffStackSource(bands, Georeferencing(), first_page.tags)
    stack.calibration = metadata.calibration
    if samples_per_pixel == 1:
        stack.layout = ArrayLayout((*metadata.stack_shape, *stack.shape))
    elif metadata.is_planar:
        stack.layout = ArrayLayout((*metadata.stack_shape, samples_per_pixel, *stack.shape))
    else:
        shape = (*metadata.stack_shape, *stack.shape, samples_per_pixel)
        stack.layout = ArrayLayout(shape, len(shape) - 1)
    return stack


def _get_georeferencing_key(dataset: DatasetReader) -> tuple[object, ...] | None:
    """Return a page's georeferencing in a form that supports equality, or None if it has none."""
    if not (georeferencing := Georeferencing.from_dataset(dataset)):
        return None
    points = [(p.row, p.col, p.x, p.y) for p in georeferencing.control_points]
    return georeferencing.crs, georeferencing.transform, points


def _build_oriented_source(source: GdalSource, orientation: int | None) -> TiffArraySource:
    """Read all of `source` into memory, and apply the Orientation tag."""
    bands = range(source.band_count)
    require_memory(16 * len(bands) * math.prod(source.shape), "applying the Orientation tag")
    planes = [source.read(band, Window.from_shape(source.shape)) for band in bands]
    values = apply_orientation(np.stack(planes, -1) if len(planes) > 1 else planes[0], orientation)
    band_axis = 2 if len(planes) > 1 else None
    band_infos = [source.get_band_info(band) for band in bands]
    return TiffArraySource(lambda: values, source.get_dtype(0), band_axis, band_infos)


@contextmanager
def open_tiff_stack_sink(
    path: Path, layout: ArrayLayout, calibration: Calibration | None = None
) -> Iterator[Sink]:
    """Open a sink that writes a float32 TIFF with a page per band, or per set of channels."""
    byte_count = 4 * math.prod(layout.shape)
    check_disk_space(path, byte_count)
    has_channels = layout.band_axis is not None and layout.shape[-1] > 1
    is_colour = has_channels and layout.shape[-1] in (3, 4)
    is_bigtiff = byte_count > MAX_CLASSIC_TIFF_BYTES
    exceeds_imagej = is_bigtiff or has_channels
    with atomic_write(path) as temporary_path:
        data_range = tifffile.imwrite(
            temporary_path,
            shape=layout.shape,
            dtype=np.float32,
            photometric="rgb" if is_colour else "minisblack",
            planarconfig="contig" if has_channels else None,
            bigtiff=is_bigtiff,
            returnoffset=True,
            **(calibration.to_imwrite_options(layout.shape, exceeds_imagej) if calibration else {}),
        )
        assert data_range  # Uncompressed data are contiguous, so they have an offset.
        preallocate_file(temporary_path)
        yield ArraySink(
            layout, lambda: np.memmap(temporary_path, np.float32, "r+", data_range[0], layout.shape)
        )

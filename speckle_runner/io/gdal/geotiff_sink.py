"""Writing a result as a GeoTIFF, with the georeferencing, band names and tags of its source."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import override

import numpy as np
import rasterio
from rasterio.enums import ColorInterp
from rasterio.errors import RasterioIOError
from rasterio.io import DatasetWriter
from rasterio.windows import Window as GdalWindow

from speckle_runner.io.band_names import make_amplitude_name, replace_domain_name
from speckle_runner.io.files import atomic_write, check_disk_space
from speckle_runner.io.gdal.georeferencing import Georeferencing
from speckle_runner.io.metadata import DOMAIN_UNITS, LOOKS_TAG, Change, drop_stale_metadata
from speckle_runner.io.source import BandSelection, Patch, Sink, Source, Window

MAX_BLOCK_SIDE = 256
MAX_EMBEDDED_CONTROL_POINTS = 10_922
"""GDAL writes a larger number of control points to the `.aux.xml` sidecar."""
WRITE_ERROR = "the GeoTIFF was not written completely; the disk may be full"


class GeoTiffSink(Sink):
    """A sink for a GeoTIFF, whose single nodata tag must not be a valid value of any band."""

    def __init__(self, dataset: DatasetWriter, source: Source, selection: BandSelection) -> None:
        self.dataset, self.selection = dataset, selection
        self.nodata = _get_common_nodata(source, selection, np.dtype(dataset.dtypes[0]))
        # A despeckled intensity is never zero, so untagged zero fill can become the nodata value.
        self._may_tag_zero = not (selection.copied or selection.signed)
        self._has_zero_fill = self._has_nan = False

    @override
    def write(self, index: int, window: Window, patch: Patch) -> None:
        values = patch.values.astype(self.dataset.dtypes[0], copy=False)
        is_signed = self.selection.bands[index] in self.selection.signed
        if is_signed and self.nodata is not None:
            nodata = values.real.dtype.type(self.nodata)
            values.real[values.real == nodata] = np.nextafter(nodata, np.inf)
        keeps_zero_fill = is_signed or (self._may_tag_zero and self.nodata is None)
        if patch.zero_fill_mask is not None and keeps_zero_fill:
            values[patch.zero_fill_mask] = 0
            self._has_zero_fill |= not is_signed and bool(patch.zero_fill_mask.any())
        if (missing_mask := np.isnan(values)).any():
            self._has_nan = True
            values[missing_mask] = np.nan if self.nodata is None else self.nodata
        try:
            self.dataset.write(values, index + 1, window=GdalWindow.from_slices(*window))
        except RasterioIOError as error:  # Its own message only refers to its cause.
            raise OSError(f"{WRITE_ERROR} ({error.__cause__ or error})") from error

    def write_nodata_tag(self) -> None:
        """Set the nodata tag, after all pixels are written."""
        if self.nodata is None and (self._has_zero_fill or self._has_nan):
            self.nodata = 0.0 if self._has_zero_fill else np.nan
        if self.nodata is not None:  # Setting None would make GDAL write a sidecar.
            self.dataset.nodata = self.nodata


def _get_common_nodata(source: Source, selection: BandSelection, dtype: np.dtype) -> float | None:
    """Return the source's nodata value, if all bands share it and it stays unambiguous."""
    encodings = [source.get_band_info(band).encoding for band in selection.bands]
    distinct_fill_values = {encoding.fill_values for encoding in encodings}
    if selection.domains:  # The value may be valid in the new domain.
        return None
    if len(distinct_fill_values) > 1 or len(fill_values := distinct_fill_values.pop()) != 1:
        return None
    nodata = float(fill_values[0].real)
    is_scaled = any(encoding.is_scaled for encoding in encodings)
    with np.errstate(over="ignore"):
        is_representable = float(dtype.type(nodata).real) == nodata
    return nodata if is_representable and not (is_scaled and selection.copied) else None


@contextmanager
def open_geotiff_sink(
    path: Path,
    source: Source,
    selection: BandSelection,
    georeferencing: Georeferencing,
    tags: Mapping[str, str],
    band_tags: Sequence[Mapping[str, str]],
) -> Iterator[Sink]:
    """Open a sink that writes float32, or float64 if a copied band needs it to stay exact."""
    needs_float64 = any(
        not np.can_cast(source.get_dtype(band), np.float32) for band in selection.copied
    )
    dtype, (height, width) = np.dtype("f8" if needs_float64 else "f4"), selection.window.shape
    if selection.complex_valued:
        dtype = np.promote_types(dtype, np.complex64)
    # Blocks are no larger than a small raster needs, in the multiples of 16 that TIFF requires.
    block_height, block_width = (
        min(MAX_BLOCK_SIDE, 16 * math.ceil(side / 16)) for side in (height, width)
    )
    byte_count = len(selection.bands) * dtype.itemsize * block_height * block_width
    byte_count *= math.ceil(height / block_height) * math.ceil(width / block_width)
    check_disk_space(path, byte_count)
    rows, columns = selection.window
    georeferencing = georeferencing.shift_origin(rows.start, columns.start)
    # With AREA_OR_POINT=Point, GDAL shifts control points by half a pixel in the wrong direction
    # when it writes them. Its shift is therefore disabled, and the correct one is applied here.
    points = georeferencing.control_points
    has_centred_points = tags.get("AREA_OR_POINT", "").lower() == "point" and bool(points)
    if has_centred_points and len(points) <= MAX_EMBEDDED_CONTROL_POINTS:
        points = georeferencing.shift_origin(0.5, 0.5).control_points
        georeferencing = replace(georeferencing, control_points=points)
    profile = {"driver": "GTiff", "dtype": dtype.name, "count": len(selection.bands)}
    profile |= {"height": height, "width": width, "bigtiff": "if_safer", "interleave": "band"}
    profile |= {"tiled": True, "blockxsize": block_width, "blockysize": block_height}
    profile |= georeferencing.to_profile()
    with atomic_write(path, sidecar_suffix=".aux.xml") as temporary_path:
        with (
            rasterio.Env(GTIFF_POINT_GEO_IGNORE=has_centred_points),
            rasterio.open(temporary_path, "w", **profile) as dataset,
        ):
            dataset.update_tags(ns="GEOLOCATION", **georeferencing.geolocation)
            _write_metadata(dataset, source, selection, [tags, *band_tags])
            yield (sink := GeoTiffSink(dataset, source, selection))
            sink.write_nodata_tag()
        # GDAL only logs a failure to flush its last blocks, for example on a full disk.
        with rasterio.open(temporary_path, driver="GTiff"):
            if temporary_path.stat().st_size < byte_count:
                raise OSError(WRITE_ERROR)


def _write_metadata(
    dataset: DatasetWriter,
    source: Source,
    selection: BandSelection,
    tags: Sequence[Mapping[str, str]],
) -> None:
    """Write band names, units and `tags`: those of the dataset, and then those of each band."""
    infos = [source.get_band_info(band) for band in selection.bands]
    changes = Change.STORAGE
    if selection.domains or any(info.encoding.is_scaled for info in infos):
        changes |= Change.SCALING
    if selection.window.shape != source.shape:
        changes |= Change.EXTENT
    if len(set(selection.bands)) + len(selection.combined) < source.band_count:
        changes |= Change.BANDS
    for number, entries in enumerate(tags):
        dataset.update_tags(number, **drop_stale_metadata(entries, changes))
    for index, band in enumerate(selection.bands):
        if band in selection.combined:
            name = make_amplitude_name(infos[index].name)
            infos[index] = infos[index]._replace(name=name, unit="amplitude")
        if band in selection.looks:
            dataset.update_tags(index + 1, **{LOOKS_TAG: f"{selection.looks[band]:.4g}"})
        if domain := selection.domains.get(band):
            name = replace_domain_name(infos[index].name, domain)
            infos[index] = infos[index]._replace(name=name, unit=DOMAIN_UNITS[domain])
    dataset.descriptions = [info.name for info in infos]
    dataset.units = [info.unit for info in infos]
    colours = [info.colour for info in infos]
    if "alpha" in colours[1:] or colours[:3] == ["red", "green", "blue"]:
        dataset.colorinterp = [
            ColorInterp[colour or ("undefined" if index else "gray")]
            for index, colour in enumerate(colours)
        ]

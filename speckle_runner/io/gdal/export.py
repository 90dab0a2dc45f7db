"""The last stage of a GeoTIFF result: warping, integer scaling, provenance tags and COG layout."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.shutil
from affine import Affine
from rasterio import warp
from rasterio._err import CPLE_BaseError
from rasterio.crs import CRS
from rasterio.enums import Resampling
from rasterio.errors import RasterioError
from rasterio.io import DatasetReader, DatasetWriter

from speckle_runner.errors import ParameterError
from speckle_runner.io.files import atomic_write, check_disk_space, make_temporary_path, remove_path
from speckle_runner.io.gdal.georeferencing import Georeferencing
from speckle_runner.io.gdal.geotiff_sink import MAX_BLOCK_SIDE, WRITE_ERROR
from speckle_runner.io.gdal.map_coordinates import LONGITUDE_LATITUDE, PixelGrid, parse_crs
from speckle_runner.io.gdal.open import configure_gdal
from speckle_runner.io.metadata import LOOKS_TAG, Change, drop_stale_metadata
from speckle_runner.io.source import Window

DB_STEP, INT16_NODATA = 0.01, -32768
MAX_WARP_ENLARGEMENT, MIN_WARP_PIXEL_LIMIT = 100, 10**8
"""A larger grid than both of these limits results from a pixel size in the wrong unit."""
COG_OPTIONS = {
    "compress": "DEFLATE",
    "level": 1,  # Higher levels are slower, and do not shrink floating-point data further.
    "predictor": "NO",  # tifffile needs an extra package for the floating-point predictor.
    "interleave": "BAND",
    "bigtiff": "IF_SAFER",
    "num_threads": "ALL_CPUS",
}


@dataclass(frozen=True)
class ExportOptions:
    """The settings `cog`, `task.output_crs`, `task.output_pixel_size` and `task.output_dtype`."""

    cog: bool = True
    crs: str | None = None
    pixel_size: float | None = None
    dtype: str = "float32"


def export_geotiff(path: Path, options: ExportOptions, tags: Mapping[str, str]) -> None:
    """Replace the GeoTIFF that a sink wrote at `path` with its final form, which has `tags`.

    Parameters
    ----------
    path : pathlib.Path
        The file. It is deleted if the export fails, since it is not the requested result.
    options : ExportOptions
        The grid, the dtype and the layout.
    tags : mapping of str to str
        Additional tags of the dataset. The looks of its bands take precedence over `LOOKS_TAG`.
    """
    try:
        with configure_gdal(), ExitStack() as exit_stack:
            current = path
            if options.crs or options.pixel_size:
                current, previous = exit_stack.enter_context(_reserve_path(path)), current
                _warp_raster(previous, current, options)
            if options.dtype == "int16":
                current, previous = exit_stack.enter_context(_reserve_path(path)), current
                _quantize_db(previous, current)
            _write_final_file(current, path, options.cog, tags)
    except BaseException as error:
        _remove_raster(path)
        if isinstance(error, RasterioError | CPLE_BaseError):
            raise OSError(f"{WRITE_ERROR} ({error.__cause__ or error})") from error
        raise


def _write_final_file(source: Path, path: Path, is_cog: bool, tags: Mapping[str, str]) -> None:
    # Control points are copied as they are stored. See `open_geotiff_sink`.
    with rasterio.Env(GTIFF_POINT_GEO_IGNORE=_has_control_points(source)):
        with rasterio.open(source, "r+", driver="GTiff") as dataset:
            looks = [dataset.tags(number).get(LOOKS_TAG) for number in dataset.indexes]
            band_tags = {LOOKS_TAG: ",".join(filter(None, looks))} if any(looks) else {}
            dataset.update_tags(**{**tags, **band_tags})
        if is_cog or source != path:
            check_disk_space(path, 2 * source.stat().st_size)  # With temporary overviews.
            # Class labels, phases and indices must not be averaged.
            resampling = "AVERAGE" if all(looks) else "NEAREST"
            options: dict[str, Any] = {"driver": "GTiff", "tiled": True, "interleave": "BAND"}
            if is_cog:
                options = {"driver": "COG", "overview_resampling": resampling, **COG_OPTIONS}
            with (
                # GDAL would compress its temporary overviews, which doubles the time of the copy.
                rasterio.Env(COG_TMP_COMPRESSION="NONE"),
                atomic_write(path, sidecar_suffix=".aux.xml") as temporary_path,
            ):
                rasterio.shutil.copy(source, temporary_path, **options)


def _has_control_points(path: Path) -> bool:
    with rasterio.open(path, driver="GTiff") as dataset:
        return bool(dataset.gcps[0])


def compute_target_grid(
    grid: PixelGrid, window: Window, crs_name: str | None, pixel_size: float | None
) -> tuple[CRS, Affine, tuple[int, int]]:
    """Return the CRS, the transform and the shape of the north-up grid that covers `window`.

    Its edges are multiples of the pixel size, so that results with one pixel size are aligned. By
    default a pixel keeps its area, rounded to two significant digits of its side.
    """
    if not (grid.is_georeferenced and grid.crs):
        key, value = ("output_crs", crs_name) if crs_name else ("output_pixel_size", pixel_size)
        raise ParameterError(f"task.{key}", value, "requires a georeferenced input with a CRS")
    if crs_name == "utm":
        longitude, latitude = grid.compute_outline(window, LONGITUDE_LATITUDE).mean(1)
        crs = CRS.from_epsg((32601 if latitude >= 0 else 32701) + int((longitude + 180) % 360 // 6))
    else:
        crs = parse_crs("task.output_crs", crs_name) if crs_name else grid.crs
    outline, pixel_count = grid.compute_outline(window, crs), math.prod(window.shape)
    x, y = outline - outline[:, :1]
    area = abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2
    size = pixel_size or float(f"{math.sqrt(area / pixel_count):.2g}")
    left, bottom = np.floor(outline.min(1) / size + 1e-6)
    right, top = np.ceil(outline.max(1) / size - 1e-6)
    height, width = int(top - bottom), int(right - left)
    is_too_large = height * width > max(MAX_WARP_ENLARGEMENT * pixel_count, MIN_WARP_PIXEL_LIMIT)
    if is_too_large or size**2 > area:
        raise ParameterError(
            "task.output_pixel_size",
            size,
            f"gives {height:,} x {width:,} pixels; its unit is the {crs.units_factor[0]} of {crs}",
        )
    return crs, Affine(size, 0, left * size, 0, -size, top * size), (height, width)


def _warp_raster(source_path: Path, path: Path, options: ExportOptions) -> None:
    """Resample despeckled bands bilinearly, and all others by their nearest neighbour."""
    with rasterio.open(source_path, "r+", driver="GTiff") as source:
        grid = PixelGrid(Georeferencing.from_dataset(source), source.shape)
        crs, transform, shape = compute_target_grid(
            grid, Window.from_shape(source.shape), options.crs, options.pixel_size
        )
        # In the target's CRS, the spline is continuous across the antimeridian.
        if points := grid.project_control_points(crs):
            source.gcps = points, crs
        nodata = np.nan if source.nodata is None else source.nodata
        profile = {"crs": crs, "transform": transform, "dtype": source.dtypes[0], "nodata": nodata}
        spline = {"SRC_METHOD": "GCP_TPS"} if points else {}
        with _create_like(source, path, shape, profile, Change.EXTENT) as target:
            target.update_tags(AREA_OR_POINT="Area")
            for number in source.indexes:
                is_despeckled = LOOKS_TAG in source.tags(number)
                warp.reproject(
                    rasterio.band(source, number),
                    rasterio.band(target, number),
                    resampling=Resampling.bilinear if is_despeckled else Resampling.nearest,
                    **spline,
                )


def _quantize_db(source_path: Path, path: Path) -> None:
    with (
        rasterio.Env(GTIFF_POINT_GEO_IGNORE=_has_control_points(source_path)),
        rasterio.open(source_path, driver="GTiff") as source,
    ):
        profile = Georeferencing.from_dataset(source).to_profile()
        profile |= {"dtype": "int16", "nodata": INT16_NODATA}
        with _create_like(source, path, source.shape, profile, Change.NONE) as target:
            target.scales = [DB_STEP] * source.count
            for _, window in target.block_windows():
                values = np.ma.masked_invalid(source.read(window=window, masked=True))
                steps = (values / DB_STEP).round().clip(INT16_NODATA + 1, -INT16_NODATA - 1)
                target.write(steps.filled(INT16_NODATA).astype(np.int16), window=window)


@contextmanager
def _create_like(
    source: DatasetReader,
    path: Path,
    shape: tuple[int, int],
    profile: Mapping[str, Any],
    changes: Change,
) -> Iterator[DatasetWriter]:
    """Create a tiled GeoTIFF with the bands of `source`, and the metadata that stay true."""
    check_disk_space(path, source.count * math.prod(shape) * np.dtype(profile["dtype"]).itemsize)
    layout = {"tiled": True, "blockxsize": MAX_BLOCK_SIDE, "blockysize": MAX_BLOCK_SIDE}
    options = {**profile, **layout, "interleave": "band", "bigtiff": "if_safer"}
    with rasterio.open(path, "w", "GTiff", shape[1], shape[0], source.count, **options) as target:
        for number in (0, *source.indexes):
            target.update_tags(number, **drop_stale_metadata(source.tags(number), changes))
        target.descriptions = [name or "" for name in source.descriptions]
        target.units = [unit or "" for unit in source.units]
        target.colorinterp = source.colorinterp
        yield target


@contextmanager
def _reserve_path(path: Path) -> Iterator[Path]:
    """Yield a hidden path beside `path` for an intermediate raster, and delete it afterwards."""
    temporary_path = make_temporary_path(path)
    try:
        yield temporary_path
    finally:
        _remove_raster(temporary_path)


def _remove_raster(path: Path) -> None:
    remove_path(path)
    remove_path(Path(f"{path}.aux.xml"))

"""Sinks for maps that cover the common grid of a series, such as its change products."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from speckle_runner.io.arrays.source import ArrayLayout, ArraySource, open_npy_sink
from speckle_runner.io.source import BandInfo, BandSelection, Sink, Source, Window


@contextmanager
def open_map_sink(
    source: Source, window: Window, stem: Path, band_names: Sequence[str]
) -> Iterator[tuple[Sink, Path]]:
    """Open `STEM.tif` if `source` is a GDAL raster or is georeferenced, and otherwise `STEM.npy`.

    `window` is the map's extent in the pixels of `source`, which it may exceed.
    """
    # The Python API imports this module, and must work without GDAL.
    from rasterio.crs import CRS
    from rasterio.transform import Affine

    from speckle_runner.io.gdal.georeferencing import Georeferencing
    from speckle_runner.io.gdal.geotiff_sink import open_geotiff_sink
    from speckle_runner.io.gdal.source import GdalSource

    shape, tags = (len(band_names), *window.shape), {}
    if isinstance(source, GdalSource):
        georeferencing = source.georeferencing
        tags = {key: value for key, value in source.tags.items() if key == "AREA_OR_POINT"}
    elif geotransform := source.get_geotransform():
        crs, coefficients = geotransform
        georeferencing = Georeferencing(crs and CRS.from_user_input(crs), Affine(*coefficients))
    else:
        path = Path(f"{stem}.npy")
        with open_npy_sink(path, ArrayLayout(shape if shape[0] > 1 else shape[1:])) as sink:
            yield sink, path
        return
    template = ArraySource(
        lambda: np.broadcast_to(np.float32(0), shape), None, 0, [*map(BandInfo, band_names)]
    )
    path, selection = Path(f"{stem}.tif"), BandSelection(range(len(band_names)), window)
    band_tags: list[dict[str, str]] = [{} for _ in band_names]
    with open_geotiff_sink(path, template, selection, georeferencing, tags, band_tags) as sink:
        yield sink, path

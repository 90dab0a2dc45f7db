"""Small synthetic scenes, and helpers that despeckle a file without writing a report."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import rasterio
import torch
from rasterio.transform import Affine
from scipy import ndimage

import speckle_runner as sr
from speckle_runner.io.open import open_raster
from speckle_runner.io.source import Window
from speckle_runner.runner.pipeline import Pipeline
from speckle_runner.tasks.registry import load

REFLECTIVITY = np.where(np.indices((64, 96))[1] < 48, 0.05, 0.2)
GEOREFERENCING = {"crs": "EPSG:32633", "transform": Affine(10, 0, 500_000, 0, -10, 5_000_000)}


class DespeckleResult(NamedTuple):
    path: Path
    diagnostics: dict

    @property
    def bands(self):
        with rasterio.open(self.path) as file:
            return np.ma.masked_invalid(file.read(masked=True))


def despeckle_file(name, **settings):
    with load(sr.Sar(**settings), Path(name)) as scene:
        path = Path("results", f"result{scene.suffix}")
        with scene.open_sink(path) as sink:
            Pipeline(scene, sr.Lee(), torch.device("cpu"), 0).run(sink)
    # Every georeferenced scene has a footprint; the other diagnostics describe its bands.
    return DespeckleResult(path, {k: v for k, v in scene.diagnostics.items() if k != "footprint"})


def read_all_bands(name):
    with open_raster(Path(name)) as source:
        window = Window.from_shape(source.shape)
        return np.array([source.read(band, window) for band in range(source.band_count)])


def add_speckle(rng, reflectivity=REFLECTIVITY, looks=4.4):
    return (reflectivity * rng.gamma(looks, 1 / looks, reflectivity.shape)).astype(np.float32)


def apply_lee(values, domain="intensity"):
    return sr.despeckle(values, "lee", domain=domain)


def to_db(values):
    with np.errstate(divide="ignore"):
        return 10 * np.log10(values)


def simulate_terrain(rng, shape=REFLECTIVITY.shape):
    """Return a multiscale random elevation map, from about 200 to 600 m."""
    scales = [s * ndimage.gaussian_filter(rng.normal(size=shape), s) * s for s in (1, 2, 4, 8)]
    return 400 + 60 * sum(scales) / sum(scales).std()


def write_raster(
    name,
    *bands,
    driver="GTiff",
    georeferencing=GEOREFERENCING,
    dtype=None,
    attributes=(),
    **options,
):
    height, width = bands[0].shape
    dtype = dtype or bands[0].dtype
    with rasterio.open(
        name, "w", driver, width, height, len(bands), dtype=dtype, **georeferencing, **options
    ) as file:
        for attribute, value in dict(attributes).items():
            setattr(file, attribute, value)
        file.update_tags(MISSION="S1A")
        file.write(np.stack(bands))
    return name


def write_named_bands(name, **bands):
    return write_raster(name, *bands.values(), attributes={"descriptions": tuple(bands)})

from pathlib import Path

import numpy as np
import pytest

import speckle_runner as sr
from speckle_runner.io.arrays.images import LUMA_WEIGHTS, read_image
from speckle_runner.io.open import find_rasters
from speckle_runner.preprocessing.band_reader import read_single_band
from tests.support.scenes import (
    add_speckle,
    despeckle_file,
    read_all_bands,
    write_raster,
)


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize(("driver", "name"), [("PNG", "s.png"), ("GTiff", "s.tif")])
def test_colour_image_keeps_channels_and_bit_depth(rng, dtype, driver, name):
    white_level = np.iinfo(dtype).max
    channels = rng.integers(1, white_level, (3, 40, 48), dtype)
    options = {"photometric": "rgb"} if driver == "GTiff" else {}
    write_raster(name, *channels, driver=driver, georeferencing={}, **options)
    np.testing.assert_array_equal(read_all_bands(name), channels)
    luma = np.tensordot(LUMA_WEIGHTS, channels, 1)
    np.testing.assert_allclose(read_image(Path(name)) * white_level, luma, atol=0.51)
    np.testing.assert_allclose(read_single_band(Path(name))[0], luma, atol=0.51)
    result = despeckle_file(name)
    estimate = np.moveaxis(np.load(result.path), -1, 0) if driver == "PNG" else result.bands
    # Without the file's colour metadata, uniform integers would be classified as a phase.
    expected = sr.despeckle(channels, "lee", bands=[1, 2, 3])
    np.testing.assert_allclose(estimate, expected, rtol=1e-5)


def test_globs_and_directories_find_any_raster_format(rng):
    intensity = add_speckle(rng)
    write_raster("a.ntf", intensity, driver="NITF", georeferencing={})
    write_raster("b.mli", intensity, driver="ENVI", suffix="ADD")
    write_raster("c.rtc", intensity)
    Path("notes.txt").touch()
    write_raster("d.gpkg", intensity, driver="GPKG")
    assert not despeckle_file("d.gpkg", domain="intensity").diagnostics
    assert [path.name for path in find_rasters(".")] == ["a.ntf", "b.mli", "d.gpkg"]
    for pattern in ("*.ntf", "b*", "*.rtc"):
        (path,) = find_rasters(pattern)
        np.testing.assert_array_equal(read_all_bands(path), [intensity])

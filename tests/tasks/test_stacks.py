"""Multi-frame files in the task `sar`."""

import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image
from rasterio.transform import Affine

import speckle_runner as sr
from tests.support.scenes import (
    GEOREFERENCING,
    REFLECTIVITY,
    add_speckle,
    apply_lee,
    despeckle_file,
    write_raster,
)


def test_fourth_speckled_frame_is_not_alpha(rng):
    frames = np.rint([60 * np.sqrt(add_speckle(rng, looks=1)) for _ in range(4)]).astype("u1")
    frames[3, 10, 10] = 0
    Image.fromarray(np.moveaxis(frames, 0, -1)).save("s.png")
    tiff = despeckle_file(write_raster("s.tif", *frames), domain="amplitude").bands.filled(np.nan)
    png = np.moveaxis(np.load(despeckle_file("s.png", domain="amplitude").path), -1, 0)
    np.testing.assert_allclose(
        [tiff, png], [[apply_lee(f, "amplitude") for f in frames]] * 2, rtol=1e-5
    )


def test_scattered_transparency_is_alpha(rng):
    grey, is_transparent = (
        (300 * np.sqrt(add_speckle(rng, REFLECTIVITY / 2))).astype("u1"),
        rng.random(REFLECTIVITY.shape) < 0.3,
    )
    Image.fromarray(np.dstack([grey, 255 * (~is_transparent).astype("u1")])).save("s.png")
    result = np.load(despeckle_file("s.png", domain="amplitude").path)
    np.testing.assert_array_equal(np.isnan(result), is_transparent)


@pytest.mark.parametrize("kind", ["imagej", "ome"])
def test_hyperstack_keeps_its_axes_and_pixel_size(rng, kind):
    stack = add_speckle(rng, np.broadcast_to(REFLECTIVITY, (3, 2, *REFLECTIVITY.shape)))
    tifffile.imwrite("s.tif", stack, resolution=(2.5, 4), metadata={"axes": "TCYX"}, **{kind: True})
    with tifffile.TiffFile(despeckle_file("s.tif", domain="intensity").path) as file:
        assert (file.series[0].axes, file.pages[0].resolution) == ("TCYX", (2.5, 4))
        assert file.is_imagej == (kind == "imagej")
        np.testing.assert_allclose(file.asarray()[2, 0], apply_lee(stack[2, 0]), rtol=1e-5)


def test_pages_with_different_georeferencing_are_rejected(rng):
    translated = GEOREFERENCING | {"transform": Affine(10, 0, 600_000, 0, -10, 5_000_000)}
    write_raster("s.tif", add_speckle(rng))
    write_raster("s.tif", add_speckle(rng), APPEND_SUBDATASET="YES")
    assert len(despeckle_file("s.tif", domain="intensity").bands) == 2
    write_raster("s.tif", add_speckle(rng), georeferencing=translated, APPEND_SUBDATASET="YES")
    with pytest.raises(sr.InputError, match="differ in georeferencing"):
        despeckle_file("s.tif", domain="intensity")


def test_long_stack_has_a_separate_band_table(run_cli, rng):
    tifffile.imwrite("s.tif", add_speckle(rng, np.ones((33, 32, 32))))
    cli_result = run_cli("task=sar solver=lee input=s.tif task.domain=intensity")
    bands = pd.read_csv(cli_result.output_directory / cli_result.metrics.band_table[0])
    assert bands.band.tolist() == [f"band{n}" for n in range(1, 34)]
    assert bands.looks[0] == cli_result.metrics.looks[0]
    assert cli_result.metrics.filter(like="_band").empty
    assert len(list((cli_result.output_directory / "images").iterdir())) == 12


def test_frames_of_a_stack_share_one_domain(rng):
    frames = [np.rint(3000 * add_speckle(rng, looks=n)).astype("u2") for n in (1.5, 2.5, 1.5)]
    np.save("s.npy", frames)
    result = np.load(despeckle_file("s.npy").path)
    np.testing.assert_allclose(result, [apply_lee(f, "intensity") for f in frames], rtol=1e-5)

import logging
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import speckle_runner as sr
from speckle_runner.io.arrays.images import read_image
from tests.support.scenes import (
    REFLECTIVITY,
    add_speckle,
    apply_lee,
    despeckle_file,
    read_all_bands,
    write_raster,
)


@pytest.mark.parametrize(
    ("stack_shape", "options"),
    [
        ((3,), {"photometric": "minisblack", "compression": "zlib"}),
        ((2, 3), {"imagej": True}),
        ((5,), {"imagej": True, "truncate": True}),
    ],
)
def test_stack_result_keeps_every_page(rng, stack_shape, options):
    stack = add_speckle(rng, np.broadcast_to(REFLECTIVITY, (*stack_shape, *REFLECTIVITY.shape)))
    tifffile.imwrite("s.tif", stack, **options)
    path = despeckle_file("s.tif", domain="intensity").path
    assert tifffile.imread(path).shape == stack.shape
    with Image.open(path) as pages:
        pages.seek(np.prod(stack_shape) - 1)
        np.testing.assert_allclose(
            pages, apply_lee(stack.reshape(-1, *REFLECTIVITY.shape)[-1]), rtol=1e-5
        )


def test_thumbnails_are_skipped_and_mismatched_pages_are_rejected(rng):
    intensity = add_speckle(rng)
    for name, subfile_type in (("thumbnail.tif", 1), ("mismatched.tif", 0)):
        with tifffile.TiffWriter(name) as file:
            file.write(intensity[::4, ::4], subfiletype=subfile_type)
            file.write(intensity)
    np.testing.assert_array_equal(read_all_bands("thumbnail.tif"), [intensity])
    with pytest.raises(sr.InputError, match=r"GTIFF_DIR:2:.*mismatched\.tif"):
        read_all_bands("mismatched.tif")
    np.testing.assert_array_equal(read_all_bands("GTIFF_DIR:2:mismatched.tif"), [intensity])
    tifffile.imwrite("two.tif", np.zeros((2, 9, 9), "u1"))
    with pytest.raises(sr.InputError, match="2 pages"):
        read_image(Path("two.tif"))


def test_12_bit_min_is_white_and_float64_tiffs_are_scaled(rng):
    levels = rng.integers(0, 4096, (9, 7), np.uint16)
    write_raster("twelve.tif", levels, nbits=12, georeferencing={})
    tifffile.imwrite("double.tif", levels / 4095)
    for name in ("twelve.tif", "double.tif"):
        np.testing.assert_array_equal(read_image(Path(name)), levels / 4095)
    for raw_values in (levels, levels.astype("u1")):
        white_level = np.iinfo(raw_values.dtype).max
        tifffile.imwrite("inverted.tif", white_level - raw_values, photometric="miniswhite")
        np.testing.assert_array_equal(read_all_bands("inverted.tif"), [raw_values])
        np.testing.assert_array_equal(read_image(Path("inverted.tif")), raw_values / white_level)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_tiff_orientation_matches_png_orientation(rng, orientation):
    levels, exif = rng.integers(0, 256, (9, 7), np.uint8), Image.Exif()
    exif[0x0112] = orientation
    for name in ("s.png", "s.tif"):
        Image.fromarray(levels).save(name, exif=exif)
    np.testing.assert_array_equal(read_all_bands("s.tif"), read_all_bands("s.png"))


def test_reading_leaves_the_tifffile_logger_unchanged(rng):
    read_all_bands(write_raster("s.tif", add_speckle(rng)))
    logger = logging.getLogger("tifffile")
    assert (logger.level, logger.filters) == (logging.NOTSET, [])

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import speckle_runner as sr
from speckle_runner.io.arrays.source import ArraySource
from speckle_runner.io.files import check_disk_space, find_files
from speckle_runner.io.source import Window
from speckle_runner.preprocessing.band_reader import BandReader
from tests.support.scenes import (
    REFLECTIVITY,
    add_speckle,
    apply_lee,
    despeckle_file,
    to_db,
    write_raster,
)

TOP_ROWS_MASK = np.indices(REFLECTIVITY.shape)[0] < 10


@pytest.mark.parametrize(
    ("domain", "fill"),
    [
        ("db", np.float32("-inf")),
        ("intensity", np.finfo("f4").min),
        ("intensity", np.finfo("f4").max),
        ("db", np.finfo("f8").min),
        ("intensity", np.float32(9.96921e36)),
    ],
)
def test_extreme_values_are_fill(rng, domain, fill):
    f = to_db(add_speckle(rng)) if domain == "db" else add_speckle(rng)
    output = despeckle_file(
        write_raster("s.tif", np.where(TOP_ROWS_MASK, fill, f)), domain=domain
    ).bands[0]
    np.testing.assert_array_equal(output.mask, TOP_ROWS_MASK)
    np.testing.assert_allclose(
        output[10:], apply_lee(np.where(TOP_ROWS_MASK, np.nan, f), domain)[10:], rtol=1e-4
    )


@pytest.mark.parametrize("fill", [-9999, -9999 - 9999j])
def test_tagged_complex_fill_is_nodata(rng, fill):
    field = np.where(TOP_ROWS_MASK, fill, rng.normal(size=(64, 192)).view(complex)).astype("c8")
    np.testing.assert_array_equal(
        despeckle_file(write_raster("s.tif", field, nodata=-9999)).bands[0].mask, TOP_ROWS_MASK
    )


@pytest.mark.parametrize("tag", [None, -32768])
def test_zero_db_is_data(rng, tag):
    f = np.rint(to_db(add_speckle(rng, 5 * REFLECTIVITY, 100))).astype("i2")
    f[20:45, 60:90] = 0
    output = despeckle_file(write_raster("s.tif", f, nodata=tag), domain="db").bands[0]
    assert not np.ma.is_masked(output)
    assert abs(output[:, 52:]).max() < 1


@pytest.mark.parametrize("zero_fraction", [0.6, 0.75, 0.9])
def test_zeros_in_dark_area_are_data_and_border_is_fill(rng, zero_fraction):
    rows, columns = np.indices((200, 200))
    levels = np.where(
        columns < 120, rng.random(rows.shape) > zero_fraction, rng.poisson(30, rows.shape)
    )
    border = (columns < 15 + rows // 10) | (rows < 3)
    reader = BandReader(ArraySource(lambda: np.where(border, 0, levels)), sr.Sar())
    fill_mask = reader.read(0, Window.from_shape(reader.shape)).zero_fill_mask
    assert fill_mask[border].all()
    # A zero adjacent to the border is indistinguishable from it.
    assert not fill_mask[3:, 45:].any()
    assert fill_mask[~border].mean() < 0.01
    window = Window(slice(50, 90), slice(10, 130))
    np.testing.assert_array_equal(reader.read(0, window).zero_fill_mask, fill_mask[window])


def test_zero_border_does_not_mask_zeros_of_other_bands(rng):
    mask = (np.indices(REFLECTIVITY.shape)[1] > 40).astype("f4")
    output = despeckle_file(
        write_raster("s.tif", add_speckle(rng) * ~TOP_ROWS_MASK, mask), domain="intensity"
    ).bands
    np.testing.assert_array_equal(output[0].mask, TOP_ROWS_MASK)
    np.testing.assert_array_equal(output[1].filled(-1), mask)


@pytest.mark.parametrize(
    ("encode", "settings"),
    [
        (lambda f: np.where(TOP_ROWS_MASK, np.float32(-1234567.9), f), {"domain": "intensity"}),
        (lambda f: np.where(TOP_ROWS_MASK, np.float32(-99.99), to_db(f)), {"domain": "db"}),
        (lambda f: np.where(TOP_ROWS_MASK, 65535, 1000 * f).astype("u2"), {}),
        (lambda f: np.where(TOP_ROWS_MASK, -32768, 100 * to_db(f)).astype("i2"), {}),
        (lambda f: np.where(TOP_ROWS_MASK, np.nan, 100 * to_db(5 * f)), {"domain": "intensity"}),
        (lambda f: np.where(TOP_ROWS_MASK, np.nan, 10 * to_db(f)), {}),
    ],
)
def test_settings_recommended_by_errors_succeed(rng, encode, settings):
    values, settings = encode(add_speckle(rng)), dict(settings)
    write_raster("s.tif", values)
    for _ in range(3):
        try:
            output = despeckle_file("s.tif", **settings).bands[0]
            break
        except sr.InputError as error:
            for key, value in re.findall(r"task\.(\w+)=(\S+)", str(error)):
                settings[key] = value if key == "domain" else float(value)
    np.testing.assert_array_equal(output.mask, TOP_ROWS_MASK)
    if "scale" in settings:
        assert 1 < settings["scale"] * np.std(values[10:]) < 10  # The typical range in dB.


def test_file_errors_show_control_characters_and_distinct_sizes(monkeypatch):
    with pytest.raises(sr.InputError, match=r"'scene\.tif\\r'"):
        find_files("input", "scene.tif\r")
    usage = shutil.disk_usage(".")._replace(free=2_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match=r"needs 2\.1 MB, and 2\.0 MB"):
        check_disk_space(Path("s.tif"), 2_000_001)


def test_diagonal_border_is_fill_including_corners(rng):
    border = np.indices(REFLECTIVITY.shape).sum(0) < 26
    f = np.where(border, 0, add_speckle(rng))
    np.testing.assert_array_equal(
        despeckle_file(write_raster("s.tif", f), domain="intensity").bands[0].mask, border
    )


@pytest.mark.parametrize("fill", ["1e+20", "-1e+30"])
def test_large_untagged_fill_is_not_classified_as_cross_term(rng, fill):
    write_raster("s.tif", np.where(TOP_ROWS_MASK, np.float32(fill), to_db(add_speckle(rng))))
    with pytest.raises(sr.InputError, match=re.escape(f"task.nodata={fill}")):
        despeckle_file("s.tif")
    np.testing.assert_array_equal(
        despeckle_file("s.tif", nodata=float(fill)).bands[0].mask, TOP_ROWS_MASK
    )


def test_masked_unsigned_array_is_amplitude(rng):
    f = np.ma.masked_array(np.rint(500 * np.sqrt(add_speckle(rng))).astype("u2"), TOP_ROWS_MASK)
    np.testing.assert_array_equal(
        apply_lee(f, None), apply_lee(f.astype("f4").filled(np.nan), "amplitude")
    )

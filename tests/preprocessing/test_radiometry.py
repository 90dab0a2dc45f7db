"""Detection of the domain, and log compression."""

import numpy as np
import pytest
from scipy import ndimage

import speckle_runner as sr
from speckle_runner.preprocessing.radiometry.domain_detection import detect_unsigned_domain
from tests.support.speckle import AMPLITUDE, draw_speckle


@pytest.mark.parametrize(
    ("encode", "looks", "dtype", "domain"),
    [
        (lambda f: 200 * np.sqrt(f), 1, "u1", "amplitude"),
        (lambda f: 500 * np.sqrt(f), 4, "u1", "amplitude"),
        (lambda f: 3 * np.sqrt(f), 1, "u1", "amplitude"),
        (lambda f: 250 * np.sqrt(f), 300, "u1", "amplitude"),
        (lambda f: 900 * np.sqrt(f), 1, "u2", "amplitude"),
        (lambda f: 5000 * f, 1, "u2", "intensity"),
        (lambda f: 5000 * f, 2, "u2", "intensity"),
        (lambda f: 5000 * f, 3, "u2", "intensity"),
        (lambda f: 5000 * f, 4, "u2", "intensity"),
        (lambda f: 900 * np.sqrt(f), 2, "u2", "amplitude"),
        (lambda f: 200 + 25 * np.log(f), 1, "u1", "log"),
        (lambda f: 220 + 30 * np.log(f), 4, "u1", "log"),
        (lambda f: 30_000 + 2000 * np.log(f), 1, "u2", "log"),
    ],
)
def test_domain_of_unsigned_values_is_detected(rng, encode, looks, dtype, domain):
    values = np.rint(encode(AMPLITUDE**2 * draw_speckle(rng, looks))).clip(0, np.iinfo(dtype).max)
    assert detect_unsigned_domain([values], np.dtype(dtype)) == domain


@pytest.mark.parametrize("roughness", [0.3, 0.5, 0.7])
def test_urban_amplitude_is_not_detected_as_intensity(rng, roughness):
    texture = np.exp(roughness * rng.normal(size=AMPLITUDE.shape))
    values = np.rint(300 * texture * np.sqrt(draw_speckle(rng, 4)))
    assert detect_unsigned_domain([values], np.dtype("u2")) == "amplitude"


def test_log_compressed_image_keeps_its_displayed_mean(rng):
    ground_truth = np.kron([[0.02, 0.2, 2]], np.ones((96, 64)))
    displayed = np.rint(
        170 + 28 * np.log(ground_truth * draw_speckle(rng, 1, ground_truth.shape))
    ).clip(0, 255)
    actual = sr.despeckle(displayed.astype(np.uint8))
    for before, after in zip(np.split(displayed, 3, 1), np.split(actual, 3, 1), strict=True):
        assert after[:, 4:-4].mean() == pytest.approx(before.mean(), abs=2)
        assert after[:, 4:-4].std() < 0.08 * before.std()
    np.testing.assert_allclose(sr.despeckle(displayed / 255, domain="log") * 255, actual, atol=0.05)


def test_dark_log_compressed_scene_is_not_detected_as_intensity(rng):
    levels = np.linspace(20, 70, 192) + 38 * np.log(draw_speckle(rng, 1))
    assert detect_unsigned_domain([np.rint(levels).clip(0, 255)], np.dtype("u1")) == "log"


def test_bright_thin_layers_do_not_hide_log_compression(rng):
    profile = np.linspace(80, 130, 192)
    profile[144:168] = np.resize([230] * 3 + [130] * 3, 24)
    levels = profile[:, None] + 20 * np.log(draw_speckle(rng, 1))
    assert detect_unsigned_domain([np.rint(levels).clip(0, 255)], np.dtype("u1")) == "log"


@pytest.mark.parametrize("solver", ["learned", "lee"])
def test_anechoic_cysts_and_attenuation_keep_the_local_grey_level(rng, solver):
    rows, columns = np.indices(AMPLITUDE.shape)
    is_cyst = np.hypot(rows % 64 - 32, columns % 64 - 32) < 20
    levels = 200 - 0.4 * rows - 170 * is_cyst + 18 * np.log(draw_speckle(rng, 1))
    displayed = levels.clip(0, 255).astype("u1")
    change = ndimage.uniform_filter(sr.despeckle(displayed, solver) - displayed, 15)
    assert abs(change[~ndimage.maximum_filter(is_cyst, 21)]).max() < 10


def test_log_compressed_point_targets_keep_their_peak(rng):
    displayed = (90 + 18 * np.log(draw_speckle(rng, 1, (96, 96)))).clip(0, 255).astype("u1")
    displayed[16::32, 16::32] = [200, 220, 240]
    actual = sr.despeckle(displayed, domain="log")
    np.testing.assert_allclose(actual[16::32, 16::32], displayed[16::32, 16::32], atol=6)


def test_log_compressed_image_without_speckle_keeps_its_mean():
    displayed = 255 * AMPLITUDE[40:120, 60:140]
    actual = sr.despeckle(displayed, domain="log", bands=[1])
    assert actual.mean() == pytest.approx(displayed.mean(), abs=0.5)

"""Minimum quality of the default despeckler, with estimated noise, for each type of noise."""

import numpy as np
import pytest
from scipy import ndimage
from skimage import data

import speckle_runner as sr
from speckle_runner.datasets.builtin import load_camera
from speckle_runner.runner.metrics.full_reference import compute_psnr

AMPLITUDE = 0.05 + 0.9 * load_camera()[40:168, 60:188]
COLUMNS = np.arange(128)


def draw_white_speckle(rng, looks, shape=AMPLITUDE.shape):
    return rng.gamma(looks, 1 / looks, shape)


def draw_correlated_speckle(looks, bandwidth, shape=AMPLITUDE.shape):
    return sr.simulate(np.ones(shape), sr.Sar(looks, "intensity", bandwidth=bandwidth))


def sample_lattice(rng):
    f = np.full(AMPLITUDE.shape, np.nan)
    f[::2, ::2] = (AMPLITUDE**2 * draw_white_speckle(rng, 20))[::2, ::2]
    return f


# Each minimum PSNR is about 0.2 dB below the measured value.
NOISE_TYPES = {
    "one look": (lambda rng: AMPLITUDE**2 * draw_white_speckle(rng, 1), 24.9),
    "thirty looks": (lambda rng: AMPLITUDE**2 * draw_white_speckle(rng, 30), 34.2),
    "correlated": (lambda rng: AMPLITUDE**2 * draw_correlated_speckle(4, 0.5), 26.1),
    "oversampled": (lambda rng: AMPLITUDE**2 * draw_correlated_speckle(1, 0.2), 19.5),
    "mosaic": (
        lambda rng: AMPLITUDE**2 * draw_white_speckle(rng, np.where(COLUMNS < 70, 30, 1)),
        24.4,
    ),
    "subtracted": (
        lambda rng: np.maximum((AMPLITUDE**2 + 0.06) * draw_white_speckle(rng, 4) - 0.06, 0),
        25.7,
    ),
    "saturated": (lambda rng: np.minimum(AMPLITUDE**2 * draw_white_speckle(rng, 2), 0.9), 26.6),
    "quantised": (
        lambda rng: (np.rint(6 * AMPLITUDE * draw_white_speckle(rng, 2) ** 0.5) / 6) ** 2,
        26.0,
    ),
    "lattice": (sample_lattice, 25.8),
}


def despeckle_intensity(f):
    return sr.despeckle(f, domain="intensity")


@pytest.mark.parametrize("noise_type", NOISE_TYPES)
def test_default_solver_reaches_min_psnr_and_preserves_mean(rng, noise_type):
    simulate_noise, min_psnr = NOISE_TYPES[noise_type]
    f = simulate_noise(rng)
    u = sr.restore(f) if noise_type == "lattice" else despeckle_intensity(f)
    assert compute_psnr(np.sqrt(u), AMPLITUDE) > min_psnr
    assert min(abs(u.mean() / mean - 1) for mean in (np.mean(AMPLITUDE**2), np.nanmean(f))) < 0.03


@pytest.mark.parametrize("looks", [1, 4])
def test_saturation_does_not_bias_mean(rng, looks):
    u = despeckle_intensity(np.minimum(0.6 * draw_white_speckle(rng, looks), 1))
    assert u.mean() == pytest.approx(0.6, rel=0.03)


@pytest.mark.parametrize("factors", [(4, 4), (3, 1)])
def test_despeckling_commutes_with_upsampling(rng, factors):
    f, block = (AMPLITUDE**2 * draw_white_speckle(rng, 4))[:64, :64], np.ones(factors)
    expected = np.kron(despeckle_intensity(f), block)
    np.testing.assert_allclose(despeckle_intensity(np.kron(f, block)), expected, rtol=1e-3)


def test_tiled_result_of_upsampled_scene_matches_untiled(rng, set_tile_size):
    f = np.kron(
        np.tile(AMPLITUDE[:24] ** 2, 3) * draw_white_speckle(rng, 4, (24, 384)), np.ones((3, 3))
    )
    untiled = despeckle_intensity(f)
    set_tile_size(256)
    assert abs(10 * np.log10(despeckle_intensity(f) / untiled)).max() < 0.05


def test_fine_texture_with_weak_speckle_is_not_degraded(rng):
    u = (data.grass()[300:428, 300:428] / 255) ** 2 + 0.005
    f = u * draw_white_speckle(rng, 100)
    assert np.std(np.log(despeckle_intensity(f) / u)) < 1.03 * np.std(np.log(f / u))


def test_coherent_point_target_keeps_its_peak(rng):
    frequency = np.fft.fftfreq(96)
    window = (abs(frequency) < 0.42) * np.exp(-2j * np.pi * 0.3 * frequency)
    field = rng.normal(size=(96, 96, 2)).view(complex)[..., 0]
    field[40, 50] += 120
    field = np.fft.ifft2(np.fft.fft2(field) * np.outer(window, window))
    assert abs(20 * np.log10(sr.despeckle(field).max() / abs(field).max())) < 1


def test_urban_scene_keeps_its_mean(rng):
    ground = np.exp(2 * ndimage.gaussian_filter(rng.normal(size=AMPLITUDE.shape), 1))
    roofs = ground * rng.pareto(1.1, AMPLITUDE.shape) * 5 * (rng.random(AMPLITUDE.shape) < 0.02)
    f = (ground + ndimage.uniform_filter(roofs, 2)) * draw_white_speckle(rng, 8)
    assert despeckle_intensity(f).mean() == pytest.approx(f.mean(), rel=0.03)


def test_dark_water_and_adjacent_land_are_both_smoothed(rng):
    looks = (np.where(COLUMNS < 64, 20, 0.1) + 1) * draw_white_speckle(
        rng, 1, (10, *AMPLITUDE.shape)
    )
    u = despeckle_intensity(np.maximum(looks - 1, 0).mean(0))
    land, water = (part.std() / part.mean() for part in (u[:, :56], u[:, 72:]))
    assert max(land, water) < 0.035

"""Estimation of the noise from pixel values."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from skimage import data

import speckle_runner as sr
from speckle_runner.networks.noise_maps import estimate_noise_maps
from speckle_runner.preprocessing.noise_estimation import estimate_band_noise
from speckle_runner.preprocessing.signal_noise import estimate_signal_noise
from speckle_runner.runner.metrics.no_reference import NoReferenceMetrics
from tests.support.speckle import AMPLITUDE, draw_speckle


def estimate_noise(f):
    return estimate_band_noise([torch.from_numpy(f)], None, allow_decimation=True)


def estimate_maps(f):
    looks, _, noise_floor = estimate_noise_maps(torch.from_numpy(f).float()[None, None])
    return looks[0, 0].numpy(), noise_floor[0, 0].numpy()


@pytest.mark.parametrize(("looks", "bandwidth"), [(1, None), (4, None), (1, 0.7), (4, 0.47)])
def test_looks_and_correlation_of_homogeneous_speckle_are_estimated(looks, bandwidth):
    f = sr.simulate(np.ones((256, 256)), sr.Sar(looks, "intensity", bandwidth=bandwidth))
    noise = estimate_noise(f)
    assert noise.summary.looks == pytest.approx(looks, rel=0.12)
    assert noise.summary.correlation[1] == pytest.approx(
        np.corrcoef(f[:, 1:].ravel(), f[:, :-1].ravel())[0, 1], abs=0.07
    )
    assert noise.get_diagnostics()["noise_floor"] == 0


def test_texture_is_not_counted_as_speckle(rng):
    texture = ndimage.gaussian_filter(rng.normal(size=AMPLITUDE.shape), 0.7)
    f = np.exp(0.4 * texture / texture.std()) * draw_speckle(rng, 8)
    assert f.mean() ** 2 / f.var() < 3.5
    assert estimate_noise(f).summary.looks == pytest.approx(8, rel=0.25)


def test_looks_of_weak_speckle_are_estimated_on_fine_texture(rng):
    u = (data.grass()[:192, :192] / 255) ** 2 + 0.005
    assert 50 < estimate_noise(u * draw_speckle(rng, 100)).summary.looks < 200


def test_looks_map_follows_mosaic(rng):
    looks, _ = estimate_maps(AMPLITUDE**2 * draw_speckle(rng, np.where(np.arange(192) < 96, 1, 12)))
    assert np.median(looks[:, :80]) == pytest.approx(1, rel=0.1)
    assert np.median(looks[:, 112:]) == pytest.approx(12, rel=0.15)


def test_subtracted_noise_floor_is_estimated(rng):
    f = np.maximum((AMPLITUDE**2 + 0.08) * draw_speckle(rng, 4) - 0.08, 1e-4)
    assert np.median(estimate_maps(f)[1]) == pytest.approx(0.08, rel=0.35)


def test_looks_are_estimated_on_a_lattice_of_valid_pixels(rng):
    f = np.full(AMPLITUDE.shape, np.nan)
    f[::2, ::2] = (AMPLITUDE * draw_speckle(rng, 10))[::2, ::2]
    assert estimate_noise(f).summary.looks == pytest.approx(10, rel=0.25)


def test_constant_areas_do_not_bias_looks(rng):
    f = np.where(np.arange(192) < 130, 3, draw_speckle(rng, 4))
    assert estimate_noise(f).summary.looks == pytest.approx(4, rel=0.25)
    assert estimate_noise(np.full((40, 40), 3.0)).summary.looks > 1e5


@pytest.mark.parametrize("spacing", [4, 8, None])
def test_looks_are_estimated_from_sparse_samples(rng, spacing):
    rows, columns = np.indices(AMPLITUDE.shape)
    valid_mask = (
        (rows % spacing == 1) & (columns % spacing == 2)
        if spacing
        else rng.random(rows.shape) < 0.02
    )
    f = np.where(valid_mask, draw_speckle(rng, 4), np.nan)
    assert estimate_noise(f).summary.looks == pytest.approx(4, rel=0.35)


@pytest.mark.parametrize("shape", [(3, 300), (4, 300), (300, 5), (7, 300)])
def test_looks_of_narrow_images_are_estimated(rng, shape):
    assert estimate_noise(draw_speckle(rng, 4, shape)).summary.looks == pytest.approx(4, rel=0.2)


@pytest.mark.parametrize("period", [2, 5.3, 20, None])
@pytest.mark.parametrize("looks", [4, 100])
def test_looks_of_periodic_or_piecewise_constant_signals_are_estimated(rng, period, looks):
    steps = np.exp(rng.normal(size=40)).repeat(25)
    u = 1.1 + np.cos(2 * np.pi * np.arange(1000) / period) if period else steps
    assert estimate_signal_noise(u * draw_speckle(rng, looks, 1000)).looks == pytest.approx(
        looks, rel=0.3
    )


def test_restoration_reduces_error_of_sine(rng):
    u = 1.1 + np.sin(np.arange(600) / 3)
    f = u * draw_speckle(rng, 100, 600)
    assert np.std(sr.restore(f) - u) < np.std(f - u)


def test_complex_scene_has_one_look(run_cli, rng):
    np.save("s.npy", AMPLITUDE[:64, :64] * rng.normal(size=(64, 64, 2)).view(complex)[..., 0])
    assert run_cli("task=sar input=s.npy solver=lee").metrics.looks[0] == 1


def test_no_reference_metrics_detect_oversmoothing_and_unchanged_input(rng):
    u = AMPLITUDE**2
    f = u * draw_speckle(rng, 4)

    def compute_metrics(estimate):
        metrics = NoReferenceMetrics(f.shape, estimate_noise(f))
        metrics.add_tile(torch.from_numpy(f).float(), torch.from_numpy(estimate).float(), 0, 0)
        return metrics.compute_columns()

    perfect, unchanged, oversmoothed = map(compute_metrics, (u, f, ndimage.gaussian_filter(f, 6)))
    assert perfect["ratio_structure"] == pytest.approx(1, abs=0.15)
    assert unchanged["ratio_structure"] == 0
    assert unchanged["enl_after"] == unchanged["enl_before"] == oversmoothed["enl_before"]
    assert oversmoothed["ratio_structure"] > 3

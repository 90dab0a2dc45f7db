"""The residual tests of the Gamma solvers, and their fallbacks."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from scipy import ndimage

import speckle_runner as sr
from speckle_runner.models.noise import Noise
from speckle_runner.models.problem import Step
from speckle_runner.operators.convolution import Convolution, make_gaussian_kernel
from speckle_runner.priors.base import DenoiserOutput
from speckle_runner.solvers.gamma import learned
from speckle_runner.solvers.gamma.fallback import check_step
from speckle_runner.solvers.goodness_of_fit import compute_fit_test, restore_removed_signal
from speckle_runner.tasks.sar import draw_speckle

SHAPE = (64, 64)


def draw_gamma(looks, rng, shape=SHAPE):
    return torch.from_numpy(rng.gamma(looks, 1 / looks, shape))


def draw_texture(std_db, rng, shape=SHAPE):
    return torch.from_numpy(10 ** (std_db * rng.standard_normal(shape) / 10))


def compute_rmse_db(estimate, expected):
    return float((10 * torch.as_tensor(estimate).div(expected).log10()).square().mean().sqrt())


def assert_accepted(f, u, noise):
    output = DenoiserOutput(u)
    assert restore_removed_signal(f, output, noise) is output
    assert not compute_fit_test(f, u, noise).is_failed


@pytest.mark.parametrize("looks", [0.5, 1, 4.4, 1e5])
@pytest.mark.parametrize("shape", [(4001,), (61, 67), (2, 45, 45)])
def test_ground_truth_has_unit_deviance(rng, looks, shape):
    u = draw_texture(5, rng, shape).float()
    f = u * draw_gamma(looks, rng, shape).float()
    f[..., 10:20] = torch.nan
    assert_accepted(f, u, Noise(looks))
    assert compute_fit_test(f, u, Noise(looks)).value == pytest.approx(1, abs=0.1)


def test_correlated_speckle_is_accepted(rng):
    f = torch.from_numpy(draw_speckle(sr.Sar(L=4, bandwidth=0.2), (256, 256), rng))
    assert_accepted(f, torch.ones_like(f), Noise(4, (0.9, 0.9)))


def test_nominal_looks_are_accepted(rng):
    f = draw_gamma(3.7, rng)
    assert_accepted(f, torch.ones_like(f), Noise(4.4))


def test_noise_floor_is_accepted(rng):
    f = (4 * draw_gamma(4, rng) - 3).clamp_min(1e-6)
    assert_accepted(f, torch.ones_like(f), Noise(4, floor=3.0))
    assert compute_fit_test(f, torch.ones_like(f), Noise(4)).is_failed


def test_blurred_seam_in_map_of_looks_is_accepted(rng):
    f = torch.cat([draw_gamma(1, rng), draw_gamma(30, rng)], 1)
    looks = torch.where(torch.arange(128) < 58, 1.0, 30.0)
    assert_accepted(f, torch.ones_like(f), Noise(looks))


@pytest.mark.parametrize("looks", [10, 1000])
def test_removed_texture_is_restored_locally_with_intervals(rng, looks):
    truth = torch.cat([draw_texture(4, rng), torch.ones(SHAPE)], 1)
    f, u = truth * draw_gamma(looks, rng, truth.shape), torch.ones_like(truth)
    f[:8, :8] = torch.nan
    assert compute_fit_test(f, u, Noise(looks)).is_failed
    estimate, spread = restore_removed_signal(f, DenoiserOutput(u, 0.01 * u), Noise(looks))
    rough = np.s_[8:, :60]
    errors = [compute_rmse_db(values[rough], truth[rough]) for values in (estimate, f)]
    assert errors[0] < 1.15 * errors[1]
    coverage = ((estimate / truth).log().abs() < 2.2 * spread)[rough].double().mean()
    assert 0.8 < coverage < 0.98
    assert (estimate[:, 84:] == 1).all()
    assert (estimate[:8, :8] == 1).all()
    assert not compute_fit_test(f, estimate, Noise(looks)).is_failed


def test_removed_point_target_is_restored_without_its_neighbours(rng):
    f = draw_gamma(4, rng)
    f[30, 30] = 100
    estimate, _ = restore_removed_signal(f, DenoiserOutput(torch.ones_like(f)), Noise(4))
    assert estimate[30, 30] == 100
    assert (estimate != 1).sum() == 1


def test_oversmoothed_deblurring_falls_back_to_richardson_lucy(rng):
    truth, blur = draw_texture(4, rng), Convolution(make_gaussian_kernel(0.6), SHAPE)
    f = blur.apply(truth) * draw_gamma(1000, rng)
    step = check_step(Step(1, blur.apply(f)), f, Noise(1000), blur)
    assert not step.fit_test.is_failed
    assert compute_rmse_db(step.estimate, truth) < 0.7 * compute_rmse_db(f, truth)


@pytest.mark.parametrize(("given_looks", "status"), [(13, "ok"), (200, "poor_fit")])
def test_deblurring_with_far_too_many_looks_is_poor_fit(image, rng, given_looks, status):
    f = ndimage.gaussian_filter(image + 0.1, 2) * rng.gamma(10, 0.1, SHAPE)
    kernel = make_gaussian_kernel(2).numpy()
    with nullcontext() if status == "ok" else pytest.warns(RuntimeWarning, match="deviance"):
        assert sr.restore(f, kernel=kernel, looks=given_looks, full=True).table.status[0] == status


def test_custom_prior_is_tested_but_not_altered(rng):
    f = (draw_texture(6, rng) * draw_gamma(20, rng)).numpy()
    solver = sr.Learned(prior=lambda s, noise: s.mean().expand_as(s))
    with pytest.warns(RuntimeWarning, match="poor_fit"):
        estimate = sr.despeckle(f, solver, domain="intensity", looks=20, bands=[1])
    np.testing.assert_allclose(estimate, f.mean(), rtol=1e-4)


def test_given_looks_discard_false_noise_floor(rng):
    truth = draw_texture(20, rng)
    f = truth * draw_gamma(50, rng)
    estimate = sr.despeckle(f.numpy(), domain="intensity", looks=50, bands=[1])
    assert compute_rmse_db(estimate, truth) < 2.5 * compute_rmse_db(f, truth)


def test_nominal_looks_above_actual_ones_restore_no_speckle(rng, monkeypatch):
    f = draw_gamma(4, rng).numpy()
    estimate = sr.despeckle(f, domain="intensity", looks=10)
    monkeypatch.setattr(learned, "check_step", lambda step, *_: step)
    np.testing.assert_array_equal(estimate, sr.despeckle(f, domain="intensity", looks=10))


def test_intervals_cover_speckled_point_targets(rng):
    truth = np.ones((96, 96))
    truth[6::12, 6::12] = 100
    f = truth * draw_gamma(4, rng, truth.shape).numpy()
    lower, upper = sr.despeckle(f, domain="intensity", looks=4, uncertainty=True).intervals
    assert np.mean(((lower < truth) & (truth < upper))[truth > 1]) > 0.8
    assert np.median(upper / lower) < 2

"""Regression thresholds on each solver's PSNR, about 0.2 dB below its measured value."""

import numpy as np
import pytest

import speckle_runner as sr
from speckle_runner.datasets.builtin import load_camera, make_steps
from speckle_runner.operators.convolution import make_gaussian_kernel
from speckle_runner.runner.metrics.full_reference import compute_psnr

SHORT_RUN = {"T": 20, "T_inner": 50}


def get_test_id(value):
    return getattr(value, "name", None)


@pytest.mark.parametrize(
    ("task", "solver", "min_psnr"),
    [
        (sr.Ormm(rate=0.1), sr.Auto(), 18.2),
        (sr.Ormm(rate=0.1), sr.Auto("tv"), 17.1),
        (sr.Ormm(rate=0.1, block=16), sr.Em(), 16.2),
        (sr.Ormm(rate=0.05, block=64, complex=True), sr.Vamp(), 15.9),
        (sr.Ormm(), sr.Auto(), 26.8),
        (sr.Grmm(rate=0.25, block=16, sigma_z=1), sr.Auto(), 22.0),
        (sr.Brmm(), sr.Auto(), 31.1),
        (sr.Ormm(), sr.Average(), 11.8),
        (sr.Ormm(rate=0.25, block=16), sr.DipM3(**SHORT_RUN), 13.8),
        (sr.Ormm(block=16), sr.DipM2(**SHORT_RUN), 15.6),
        (sr.Ormm(rate=0.25), sr.DnCnn(), 17.8),
        (sr.Ormm(), sr.DnCnn(), 20.5),
        (sr.Brmm(), sr.DnCnn(), 18.0),
        (sr.Grmm(rate=0.25), sr.IstaNet(), 21.1),
        (sr.Ormm(), sr.IstaNet(), 24.9),
        (sr.Ormm(), sr.IstaNetPlus(), 25.2),
    ],
    ids=get_test_id,
)
def test_multilook_psnr_exceeds_threshold(image, task, solver, min_psnr):
    assert compute_psnr(sr.reconstruct(sr.simulate(image, task), solver), image) > min_psnr


def test_dipm3_mean_psnr_exceeds_threshold_on_brmm(image):
    """Rounding alone moves the PSNR of a single seed by 0.3 dB."""
    measurements = (sr.simulate(image, sr.Brmm(), seed=seed) for seed in range(2))
    estimates = [sr.reconstruct(measured, sr.DipM3(**SHORT_RUN)) for measured in measurements]
    assert np.mean([compute_psnr(estimate, image) for estimate in estimates]) > 20.4


def test_istanet_plus_psnr_exceeds_threshold_at_low_rate():
    """The crop has no large black areas, on which the weights for this rate fail."""
    ground_truth = load_camera()[128:192, 128:192]
    measured = sr.simulate(ground_truth, sr.Ormm(rate=0.25))
    assert compute_psnr(sr.reconstruct(measured, "istanet_plus"), ground_truth) > 22.4


@pytest.mark.parametrize(
    ("task", "solver", "min_psnr"),
    [
        (sr.Sar(1), sr.BcdLog(), 20.2),
        (sr.Sar(1), sr.Bcd(), 20.2),
        (sr.Sar(1), sr.Lee(), 18.9),
        (sr.Sar(4), sr.BcdLog(R="wavelet"), 22.7),
        (sr.Sar(4, bandwidth=0.5), sr.Learned(), 21.9),
        (sr.Sar(4, bandwidth=0.5), sr.BcdLog(), 21.2),
    ],
    ids=get_test_id,
)
def test_despeckling_psnr_exceeds_threshold(image, task, solver, min_psnr):
    u = sr.despeckle(sr.simulate(image, task), solver, domain="amplitude", looks=task.L)
    assert compute_psnr(u, image) > min_psnr


def test_single_look_mean_psnr_exceeds_threshold(image):
    """The PSNR of a single seed has a standard deviation of 0.2 dB."""
    measurements = (sr.simulate(image, sr.Sar(1), seed=seed) for seed in range(8))
    estimates = [sr.despeckle(f, domain="amplitude", looks=1) for f in measurements]
    assert np.mean([compute_psnr(estimate, image) for estimate in estimates]) > 21.8


@pytest.mark.parametrize(
    ("task", "solver", "min_psnr"),
    [
        (sr.Inpainting(10), sr.Learned(), 22.4),
        (sr.Inpainting(10), sr.Bcd(), 21.7),
        (sr.Inpainting(10, keep=0.2), sr.Bcd(), 18.4),
        (sr.Deblur(10), sr.Learned(), 19.6),
        (sr.Deblur(10), sr.Bcd(), 19.3),
        (sr.Signal(10), sr.Bcd(), 31.7),
    ],
    ids=get_test_id,
)
def test_restoration_psnr_exceeds_threshold(image, task, solver, min_psnr):
    ground_truth = image if task.dimensions == 2 else make_steps()
    kernel = make_gaussian_kernel(task.sigma).numpy() if isinstance(task, sr.Deblur) else None
    u = sr.restore(sr.simulate(ground_truth, task), solver, kernel=kernel, looks=task.L)
    assert compute_psnr(u, ground_truth) > min_psnr


def test_sparse_inpainting_mean_psnr_exceeds_threshold(image):
    """The PSNR of a single seed varies by 1 dB with the sampling mask."""
    measurements = [sr.simulate(image, sr.Inpainting(10, keep=0.2), seed=seed) for seed in range(8)]
    assert np.mean([compute_psnr(sr.restore(f, looks=10), image) for f in measurements]) > 18.8


def test_signal_mean_psnr_exceeds_threshold():
    """The PSNR of a single seed varies by 1 dB with the cross-validation folds for ϑ."""
    ground_truth = make_steps()
    noises = [np.random.default_rng(seed).gamma(10, 0.1, ground_truth.shape) for seed in range(16)]
    assert (
        np.mean(
            [
                compute_psnr(sr.restore(ground_truth * noise, looks=10), ground_truth)
                for noise in noises
            ]
        )
        > 30.45
    )

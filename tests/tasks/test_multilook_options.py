"""Simulation of σ_w, of a matrix for each look, and of a user's blur kernel."""

import numpy as np
import pytest
from scipy import ndimage

import speckle_runner as sr
from speckle_runner.runner.metrics.full_reference import compute_psnr

UNIFORM_IMAGE = np.full((64, 64), 0.5)


def test_sigma_w_scales_speckle_but_not_additive_noise():
    task = sr.Ormm(block=8, L=20, sigma_w=3, sigma_z=1)
    assert sr.simulate(UNIFORM_IMAGE, task)["y"].var() == pytest.approx(1.5**2 + 1, rel=0.03)


def test_saved_sigma_w_reproduces_estimate_at_equal_noise_ratio(image):
    scaled, unit = (
        sr.reconstruct(sr.simulate(image[:16, :16], task), "average")
        for task in (sr.Ormm(block=8, sigma_w=4, sigma_z=0.4), sr.Ormm(block=8, sigma_z=0.1))
    )
    np.testing.assert_allclose(scaled, unit, rtol=1e-4)


def test_each_look_measures_correlated_speckle_through_its_own_matrix():
    task = sr.Ormm(block=8, L=3, rate=1, alpha=0.6, matrix_per_look=True)
    measurements = sr.simulate(UNIFORM_IMAGE, task)
    a = measurements["A"]
    np.testing.assert_allclose(a @ a.swapaxes(1, 2), [np.eye(64)] * 3, atol=1e-5)
    assert np.abs(a[0] - a[1]).max() > 0.1
    speckle = np.einsum("lmn,bml->lbn", a, measurements["y"]).reshape(3, -1) / 0.5
    expected = [[1, 0.6, 0.36], [0.6, 1, 0.6], [0.36, 0.6, 1]]
    np.testing.assert_allclose(np.cov(speckle), expected, atol=0.07)


@pytest.mark.parametrize("shape", [(3, 4), (11, 1), (5,), (2, 2, 3)])
def test_kernel_matrix_equals_zero_padded_convolution(rng, shape):
    kernels, block = rng.standard_normal(shape), rng.random((4, 4))
    np.save("kernel.npy", kernels)
    a = sr.simulate(block, sr.Brmm(L=2, block=4, kernel="kernel.npy"))["A"]
    expected = [ndimage.convolve(block, k, mode="constant") for k in np.array(kernels, ndmin=3)]
    np.testing.assert_allclose((a @ block.ravel()).reshape(-1, 4, 4), expected, atol=1e-12)


def test_motion_blur_from_image_file_is_inverted(image, save_png):
    save_png("kernel.png", np.eye(3))
    measurements = sr.simulate(image[:32, :32], sr.Brmm(block=8, kernel="kernel.png"))
    assert measurements["A"].sum(1).max() == pytest.approx(1)
    estimate = sr.reconstruct(measurements, sr.Auto(prior="tv"))
    assert compute_psnr(estimate, image[:32, :32]) > 25


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (np.zeros((3, 3)), "is zero"),
        (np.ones((3, 3, 3)), "task.L=2"),
        (np.array([[1, np.nan]]), "finite"),
        (np.array([[1, 1j]]), "task.complex"),
    ],
)
def test_invalid_kernel_is_rejected(kernel, message):
    np.save("kernel.npy", kernel)
    with pytest.raises(sr.InputError, match=message):
        sr.simulate(UNIFORM_IMAGE, sr.Brmm(L=2, block=4, kernel="kernel.npy"))


def test_matrix_per_look_is_rejected_by_fast_operator_and_trained_baselines():
    with pytest.raises(sr.InputError, match=r"task\.operator"):
        sr.Ormm(operator="fast", matrix_per_look=True)
    with pytest.raises(sr.InputError, match="matrix_per_look"):
        sr.DnCnn().check_task(sr.Ormm(matrix_per_look=True))

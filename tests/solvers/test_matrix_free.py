"""The multilook solvers with user-defined, matrix-free operators."""

import numpy as np
import pytest
import torch
from scipy import fft

import speckle_runner as sr
from speckle_runner.operators.base import FunctionOperator
from speckle_runner.operators.sensing import matrix_free
from speckle_runner.runner.metrics.full_reference import compute_psnr
from tests.support.multilook import draw_normal, make_beam_gains, solve_problem


def make_operator(kind, shape):
    generator = torch.Generator().manual_seed(0)
    phases = torch.exp(2j * torch.pi * torch.rand(shape, generator=generator))
    mask = torch.rand(shape, generator=generator) < 0.5
    if kind == "weighted":
        mask = mask * (0.3 + torch.rand(shape, generator=generator))
    if kind == "blur":  # This operator supports only float32.
        taps = torch.outer(*2 * [torch.tensor([1.0, 4, 1]) / 6])[None, None]

        def apply_blur(x):
            return torch.nn.functional.conv2d(x[None], taps, padding=1)[0]

        return FunctionOperator(apply_blur, apply_blur, shape)
    return FunctionOperator(
        lambda x: mask * torch.fft.fft2(phases * x, norm="ortho"),
        lambda y: phases.conj() * torch.fft.ifft2(mask * y, norm="ortho"),
        shape,
    )


@pytest.mark.parametrize(
    ("kind", "method"), [("coded", "vamp"), ("weighted", "vamp"), ("blur", "em")]
)
def test_matrix_free_operator_matches_stored_matrix(image, rng, monkeypatch, kind, method):
    x = image[16:40, 16:46]
    operator = make_operator(kind, x.shape)
    fields = torch.from_numpy(x * draw_normal(rng, 16, *x.shape, is_complex=kind != "blur"))
    y = np.stack([operator.apply(w.float() if kind == "blur" else w) for w in fields])
    measurements = {"y": y + 0.1 * draw_normal(rng, *y.shape, is_complex=kind != "blur")}
    dense_estimate = sr.reconstruct(measurements, operator=operator)
    monkeypatch.setattr(matrix_free, "MAX_STORED_ENTRIES", 0)
    estimate, diagnostics = solve_problem(measurements, operator=operator)
    assert diagnostics["method"] == method
    assert diagnostics["sigma_z"] == pytest.approx(0.1, rel=0.25)
    assert compute_psnr(estimate, x) > compute_psnr(dense_estimate, x) - 0.5 > 19


def make_filter_operator(response, gains=1.0):
    response, gains = torch.from_numpy(response).float(), torch.tensor(gains).float()
    return FunctionOperator(
        lambda x: torch.fft.ifft2(response * torch.fft.fft2(gains * x)),
        lambda y: gains * torch.fft.ifft2(response * torch.fft.fft2(y)),
        response.shape,
    )


def simulate_looks(operator, x, rng, looks=4):
    fields = torch.from_numpy(x * draw_normal(rng, looks, *x.shape, is_complex=True))
    return {"y": np.stack([operator.apply(field) for field in fields]).astype(np.complex64)}


@pytest.fixture
def diameter(monkeypatch):
    """Disable operator storage, and return twice the radial frequency on a 32 x 32 grid."""
    monkeypatch.setattr(matrix_free, "MAX_STORED_ENTRIES", 0)
    return 2 * np.hypot(fft.fftfreq(32)[:, None], fft.fftfreq(32))


def test_noiseless_matrix_free_blur_preserves_mean(image, rng, diameter):
    x, operator = image[::2, ::2], make_filter_operator(np.exp(-(diameter**2) / 0.1))
    estimate, diagnostics = solve_problem(simulate_looks(operator, x, rng), operator=operator)
    assert estimate.mean() == pytest.approx(x.mean(), rel=0.08)
    assert diagnostics["misfit"] < 0.25


def test_signal_at_low_gain_pixels_is_not_fitted_as_noise(rng, diameter):
    gains = make_beam_gains(32).reshape(32, 32)
    operator = make_filter_operator(np.exp(-(diameter**2) / 2), gains)
    estimate, diagnostics = solve_problem(
        simulate_looks(operator, 1.1 - gains, rng, 8), operator=operator
    )
    assert diagnostics["sigma_z"] == 0
    assert estimate.mean() == pytest.approx(1.1 - gains.mean(), rel=0.04)


def test_incorrect_matrix_free_operator_is_rejected(image, rng, diameter):
    x, coded = image[::2, ::2], make_operator("coded", (32, 32))
    shifted = FunctionOperator(
        lambda x: coded.apply(x).roll(1, 0), lambda y: coded.adjoint(y.roll(-1, 0)), coded.shape
    )
    narrow, wide = make_filter_operator(diameter < 0.4), make_filter_operator(diameter < 0.8)
    for true_operator, given_operator in ((coded, shifted), (narrow, wide), (wide, narrow)):
        with pytest.raises(sr.InputError, match="y is inconsistent with A"):
            solve_problem(simulate_looks(true_operator, x, rng), operator=given_operator)


def test_incorrect_adjoint_or_shape_is_rejected(rng):
    operator, y = make_operator("coded", (8, 8)), draw_normal(rng, 3, 8, 8, is_complex=True)
    with pytest.raises(sr.InputError, match="not the adjoint"):
        sr.reconstruct({"y": y}, operator=FunctionOperator(operator.apply, operator.apply, (8, 8)))
    with pytest.raises(sr.InputError, match=r"\(L, 8, 8\)"):
        sr.reconstruct({"y": y.T}, operator=operator)
    with pytest.raises(sr.InputError, match="with the look axis first"):
        sr.reconstruct({"y": 1.0}, operator=operator)

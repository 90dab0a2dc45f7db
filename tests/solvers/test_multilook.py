"""Accuracy and applicability of the multilook solvers."""

import numpy as np
import pytest
import torch
from PIL import Image

import speckle_runner as sr
from speckle_runner.models.multilook.likelihood import Likelihood
from speckle_runner.runner.metrics.full_reference import compute_psnr
from speckle_runner.solvers.multilook.baselines import build_scaled_gradient
from speckle_runner.tasks.multilook.measurement_file import build_problem
from tests.support.multilook import (
    BLOCK_PIXELS,
    BLOCK_SIDE,
    draw_normal,
    draw_orthonormal_matrix,
    make_beam_gains,
    make_blur_matrix,
    make_lowpass_matrix,
    simulate_measurements,
    solve_problem,
)


def make_binning_matrix(rng):
    pairs = np.kron(np.eye(BLOCK_SIDE // 2), [1, 1])
    return np.kron(pairs, pairs)


MATRICES = {
    "random": draw_orthonormal_matrix,
    "random, 25 %": lambda rng: draw_orthonormal_matrix(rng, BLOCK_PIXELS // 4),
    "random, 5 %": lambda rng: draw_orthonormal_matrix(rng, 51, n=1024),
    "random, large": lambda rng: draw_orthonormal_matrix(rng, 256, n=1024),
    "gaussian": lambda rng: 50 * draw_normal(rng, BLOCK_PIXELS // 2, BLOCK_PIXELS),
    "binary": lambda rng: 1.0 * (rng.random((BLOCK_PIXELS // 2, BLOCK_PIXELS)) < 0.5),
    "complex": lambda rng: draw_orthonormal_matrix(rng, is_complex=True),
    "per look": lambda rng: np.stack(
        [draw_orthonormal_matrix(rng, BLOCK_PIXELS // 4) for _ in range(30)]
    ),
    "beam": lambda rng: draw_normal(rng, 256, 1024) * make_beam_gains(32),
    "random gains": lambda rng: (
        draw_normal(rng, BLOCK_PIXELS // 2, BLOCK_PIXELS)
        * np.exp(draw_normal(rng, BLOCK_PIXELS) / 2)
    ),
    "dead pixels": lambda rng: draw_orthonormal_matrix(rng) * (rng.random(BLOCK_PIXELS) > 0.1),
    "square": lambda rng: draw_orthonormal_matrix(rng, BLOCK_PIXELS),
    "tall": lambda rng: draw_normal(rng, 2 * BLOCK_PIXELS, BLOCK_PIXELS),
    "aperture": make_lowpass_matrix,
    "aperture, 6 %": lambda rng: make_lowpass_matrix(rng, BLOCK_SIDE // 4),
    "binning": make_binning_matrix,
    "mask": lambda rng: np.eye(BLOCK_PIXELS)[rng.random(BLOCK_PIXELS) < 0.5],
    "blur": make_blur_matrix,
}
SOLVERS = {
    "auto": sr.Auto(),
    "tv": sr.Auto("tv"),
    "vamp": sr.Vamp(),
    "em": sr.Em(),
    "rms": sr.Rms(),
}
# By matrix type and looks: the final method of `auto`, and each solver's PSNR minus 0.4 dB.
MIN_PSNR = {
    ("random", 30): ("em", {"auto": 25.1, "tv": 24.0, "vamp": 24.9}),
    ("random, 25 %", 30): ("em", {"auto": 21.3, "tv": 20.6, "vamp": 21.3}),
    ("random, 5 %", 30): ("em", {"auto": 15.1, "tv": 14.3, "vamp": 15.1}),
    ("random, large", 30): ("vamp", {"auto": 20.7, "vamp": 20.7, "em": 20.5}),
    ("gaussian", 30): ("em", {"auto": 25.4, "vamp": 25.0}),
    ("binary", 30): ("em", {"auto": 25.1, "vamp": 24.9}),
    ("complex", 30): ("em", {"auto": 27.0, "tv": 25.9, "vamp": 26.8}),
    ("per look", 30): ("em", {"auto": 20.9, "vamp": 20.8}),
    ("beam", 30): ("vamp", {"auto": 20.1, "vamp": 20.1, "em": 20.0}),
    ("random gains", 30): ("em", {"auto": 24.1, "tv": 23.8, "vamp": 24.0}),
    ("dead pixels", 30): ("em", {"auto": 24.6, "tv": 23.9, "vamp": 24.8}),
    ("square", 30): ("em", {"auto": 29.6, "tv": 27.7, "rms": 23.3}),
    ("tall", 30): ("em", {"auto": 29.4, "rms": 23.4}),
    ("aperture", 30): ("em", {"auto": 23.2, "tv": 22.1}),
    ("aperture, 6 %", 30): ("em", {"auto": 19.5, "tv": 19.1}),
    ("binning", 30): ("em", {"auto": 21.7, "tv": 20.7}),
    ("mask", 30): ("em", {"auto": 21.9, "tv": 20.9}),
    ("blur", 30): ("em", {"auto": 29.5, "tv": 27.5, "rms": 23.2}),
    ("random, 25 %", 1): ("em", {"auto": 14.7, "tv": 13.5, "vamp": 14.5}),
    ("random", 4): ("em", {"auto": 19.8, "tv": 18.6, "vamp": 19.7}),
    ("aperture", 1): ("em", {"auto": 15.9, "tv": 12.3}),
    ("aperture", 4): ("em", {"auto": 19.2, "tv": 16.5}),
}


@pytest.mark.parametrize(("kind", "looks"), MIN_PSNR)
def test_solvers_reach_minimum_psnr_for_each_matrix_type(image, rng, kind, looks):
    method, min_psnrs = MIN_PSNR[kind, looks]
    measurements = simulate_measurements(image, MATRICES[kind](rng), rng, looks)
    for name, min_psnr in min_psnrs.items():
        estimate, diagnostics = solve_problem(measurements, SOLVERS[name])
        assert compute_psnr(estimate, image) > min_psnr, name
        if name == "auto":
            assert (diagnostics["method"], diagnostics["effective_looks"]) == (method, looks)
            assert diagnostics["misfit"] < 0.25
            assert estimate.mean() == pytest.approx(
                image.mean(), rel=0.1 if "%" in kind else 0.05 + 0.1 / looks
            )


def test_rms_matches_pseudoinverse_reference(image, rng):
    measurements = simulate_measurements(
        image[:16, :16], draw_normal(rng, 300, BLOCK_PIXELS, is_complex=True), rng, 5, 1.0
    )
    fields = np.linalg.pinv(measurements["A"]) @ measurements["y"][0]
    expected = np.sqrt(np.mean(abs(fields) ** 2, 1)).reshape(16, 16)
    np.testing.assert_allclose(sr.reconstruct(measurements, "rms"), expected, rtol=1e-4)


def test_brmm_input_preview_matches_scene_mean(run_cli, image, image_path):
    result = run_cli(f"task=brmm solver=rms images={image_path}")
    preview = (
        np.asarray(Image.open(result.output_directory / "images" / "photo_input.png").convert("L"))
        / 255
    )
    assert preview.mean() == pytest.approx(image.mean(), rel=0.25)


def test_sigma_z_is_fitted_for_ill_conditioned_matrix(run_cli, image, image_path, rng):
    np.savez("scan.npz", **simulate_measurements(image, make_blur_matrix(rng), rng, sigma_z=0.003))
    result = run_cli(f"task=multilook input=scan.npz reference={image_path}")
    assert result.metrics.sigma_z[0] == pytest.approx(0.003, rel=0.03)
    assert result.metrics.psnr[0] > 23


def test_solvers_reject_unsupported_matrix(image, rng):
    measurements = simulate_measurements(image, make_lowpass_matrix(rng), rng)
    for solver in ("vamp", "rms", "dncnn", "istanet"):
        with pytest.raises(sr.InputError, match="solver=auto"):
            sr.reconstruct(measurements, solver)


@pytest.mark.parametrize("solver", ["auto", "em", sr.DipM3(T=3, T_inner=5)])
@pytest.mark.parametrize("looks", [1, 20])
def test_solvers_separate_black_and_saturated_blocks(solver, looks):
    image = np.kron([[0.0, 1], [1, 0]], np.ones((BLOCK_SIDE, BLOCK_SIDE)))
    estimate = sr.reconstruct(sr.simulate(image, sr.Ormm(block=BLOCK_SIDE, L=looks)), solver)
    assert estimate[image == 1].mean() > 2 * estimate[image == 0].mean()


def test_zero_image_gives_zero_estimate():
    assert sr.reconstruct(sr.simulate(np.zeros((32, 32)), sr.Ormm(block=8))).max() == 0


def test_dipm3_outperforms_dipm2_and_initial_estimate(image):
    measurements = sr.simulate(image, sr.Brmm())
    initial_psnr, dipm2_psnr, dipm3_psnr = (
        compute_psnr(sr.reconstruct(measurements, solver), image)
        for solver in ("average", sr.DipM2(T=20, T_inner=50), sr.DipM3(T=20, T_inner=50))
    )
    assert dipm3_psnr > max(initial_psnr, dipm2_psnr) + 1


@pytest.mark.parametrize(
    ("solver", "task"),
    [
        *((s, sr.Ormm(rate=r)) for s in ("dncnn", "istanet", "istanet_plus") for r in (0.25, 0.5)),
        ("istanet", sr.Grmm(rate=0.25)),
        ("dncnn", sr.Brmm()),
    ],
)
def test_trained_baselines_improve_initial_estimate_at_any_scale(image, solver, task):
    measurements = sr.simulate(image[:60], task)
    estimate = sr.reconstruct(measurements | {"y": 1e4 * measurements["y"]}, solver) / 1e4
    assert (
        compute_psnr(estimate, image[:60])
        > compute_psnr(sr.reconstruct(measurements, "average"), image[:60]) + 2
    )


def test_unrolled_gradient_has_exact_jacobian_diagonal(image):
    problem = build_problem(sr.simulate(image[16:20, 24:28], sr.Ormm(block=4)))
    x = torch.linspace(0.7, 1.3, 16).view(4, 4)
    diagonal = (
        torch.autograd.functional.jacobian(build_scaled_gradient(problem), x).view(16, 16).diag()
    )

    def compute_gradient(x):
        d, q, _ = Likelihood(problem.reduced).terms(x.view(1, 16).square())
        return 2 * x.flatten() * (d - q)[0]

    steps = 0.01 * torch.eye(16).view(16, 4, 4)
    differences = (
        torch.stack(
            [compute_gradient(x + step) - compute_gradient(x - step) for step in steps]
        ).diag()
        / 0.02
    )
    torch.testing.assert_close(diagonal, differences, atol=5e-3, rtol=5e-3)


def test_rms_ignores_empty_looks(image, rng):
    measurements = simulate_measurements(
        image, draw_normal(rng, BLOCK_PIXELS, BLOCK_PIXELS), rng, 8
    )
    padded = measurements | {"y": np.dstack([measurements["y"], 0 * measurements["y"]])}
    np.testing.assert_allclose(
        sr.reconstruct(padded, "rms"), sr.reconstruct(measurements, "rms"), 1e-5
    )

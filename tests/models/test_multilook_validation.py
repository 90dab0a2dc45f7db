"""Handling and rejection of measurements that deviate from the basic multilook model."""

import numpy as np
import pytest
from scipy import linalg

import speckle_runner as sr
from speckle_runner.errors import ModelMismatchError
from speckle_runner.runner.metrics.full_reference import compute_psnr
from speckle_runner.tasks.multilook.measurement_file import build_problem
from tests.support.multilook import (
    BLOCK_PIXELS,
    draw_normal,
    draw_orthonormal_matrix,
    make_beam_gains,
    make_blur_matrix,
    simulate_measurements,
    solve_problem,
)


def make_markov_transform(alpha):
    return lambda w: w @ linalg.cholesky(linalg.toeplitz(alpha ** np.arange(w.shape[-1])))


def draw_scatterers(rng, count=15):
    x = np.full((64, 64), 0.02)
    x.flat[rng.choice(x.size, count)] = 1
    return x


# A transform of the speckle of 20 looks, and the expected number of independent looks.
LOOK_TRANSFORMS = {
    "markov": (make_markov_transform(0.9), 20),
    "unequal": (lambda w: w * np.sqrt(np.linspace(0.1, 1.9, 20)), 20),
    "common component": (lambda w: (w + w.mean(-1, keepdims=True) * 3) / 1.75**0.5, 20),
    "repeated": (lambda w: np.tile(w, 3), 20),
    "mixtures": (lambda w: np.dstack([w, (w + np.roll(w, 1, -1)) / 2**0.5]), 20),
    "empty": (lambda w: np.dstack([0 * w[..., :7], w]), 20),
    "nearly empty": (lambda w: np.dstack([1e-9 * w[:, ::-1], w]), 20),
    "rescaled copies": (lambda w: np.tile(w, 14) * np.repeat(np.linspace(0.99, 1.01, 14), 20), 20),
    "identical": (lambda w: np.repeat(w[..., :1], 20, -1), 1),
}


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("transform_name", LOOK_TRANSFORMS)
def test_dependent_looks_match_equivalent_independent_looks(image, transform_name, is_complex):
    transform_looks, looks = LOOK_TRANSFORMS[transform_name]
    results = []
    for transform in (transform_looks, lambda w: w[..., :looks]):
        rng = np.random.default_rng(0)
        a = draw_orthonormal_matrix(rng, is_complex=is_complex)
        results.append(
            solve_problem(
                simulate_measurements(image, a, rng, 20, transform_looks=transform),
                sr.Auto(views=1),
            )
        )
    (dependent, diagnostics), (independent, _) = results
    assert diagnostics["effective_looks"] == pytest.approx(looks, rel=0.02)
    assert compute_psnr(dependent, image) > compute_psnr(independent, image) - 0.3


def test_simulated_looks_have_requested_correlation():
    y = sr.simulate(np.ones((32, 32)), sr.Ormm(block=8, alpha=0.7))["y"]
    assert np.mean(y[..., 1:] * y[..., :-1]) == pytest.approx(0.7, abs=0.04)
    assert np.mean(y**2) == pytest.approx(1, abs=0.04)


def test_missing_looks_do_not_bias_block_mean(image, rng):
    measurements = simulate_measurements(image, draw_orthonormal_matrix(rng), rng)
    measurements["y"][:8, :, 20:] = 0
    assert solve_problem(measurements)[0][:32].mean() == pytest.approx(image[:32].mean(), rel=0.03)


@pytest.mark.parametrize(
    "draw_matrix",
    [draw_orthonormal_matrix, lambda rng: draw_normal(rng, BLOCK_PIXELS // 2, BLOCK_PIXELS) / 16],
)
def test_noise_in_duplicate_looks_is_estimated_and_not_amplified(image, rng, draw_matrix):
    measurements = simulate_measurements(
        image, draw_matrix(rng), rng, 10, 0.1, transform_looks=lambda w: np.tile(w, 2)
    )
    (estimate, diagnostics), (known_noise_estimate, _) = (
        solve_problem(measurements),
        solve_problem(measurements | {"sigma_z": 0.1}),
    )
    assert diagnostics["sigma_z"] == pytest.approx(0.1, rel=0.15)
    assert compute_psnr(estimate, image) > compute_psnr(known_noise_estimate, image) - 0.6


def test_sparse_scene_is_not_classified_as_correlated_looks(rng):
    for count, side in ((1, 16), (3, 16), (15, 64)):
        x = np.zeros((side, side))
        x.flat[rng.choice(x.size, count)] = 1
        assert (
            build_problem(
                simulate_measurements(x, draw_orthonormal_matrix(rng), rng, 50)
            ).reduced.looks
            == 50
        )


@pytest.mark.parametrize("gains", [1.0, make_beam_gains()])
def test_sigma_z_is_fitted_for_gaussian_matrix(image, rng, gains):
    a = draw_normal(rng, BLOCK_PIXELS // 2, BLOCK_PIXELS) * gains
    fitted = [
        build_problem(simulate_measurements(image, a, rng, 30, z)).reduced.sigma_z for z in (0, 3)
    ]
    assert fitted == [0, pytest.approx(3, rel=0.1)]


@pytest.mark.parametrize("rows", [26, 64, 128])
def test_scene_is_not_fitted_as_noise_with_column_gains(rng, rows):
    inverse_beam_scene = np.tile(1.1 - make_beam_gains().reshape(16, 16), (4, 4))
    measurements = simulate_measurements(
        inverse_beam_scene, draw_orthonormal_matrix(rng, rows) * make_beam_gains(), rng, 50
    )
    assert build_problem(measurements).reduced.sigma_z == 0


@pytest.mark.parametrize("operator", ["dense", "fast"])
def test_auto_selects_em_for_point_scatterers(rng, operator):
    x = draw_scatterers(rng)
    measurements = sr.simulate(x, sr.Ormm(rate=0.25, operator=operator))
    estimate, diagnostics = solve_problem(measurements)
    assert diagnostics["method"] == "em"
    assert diagnostics["misfit"] <= 0.25
    assert compute_psnr(estimate, x) > 41
    assert (
        37 < compute_psnr(solve_problem(measurements, sr.Vamp())[0], x) < compute_psnr(estimate, x)
    )


def test_estimate_inconsistent_with_data_is_rejected(rng):
    measurements = sr.simulate(draw_scatterers(rng), sr.Ormm(rate=0.25))
    with pytest.raises(ModelMismatchError, match="the estimate is inconsistent with y"):
        solve_problem(measurements, sr.Vamp(T=2))


def test_auto_selects_em_for_shadows_at_few_looks(rng):
    x = np.where(np.add.outer(np.arange(64), np.arange(64)) % 32 < 12, 0.05, 0.7)
    measurements = simulate_measurements(x, draw_normal(rng, 512, 1024, is_complex=True), rng, 4)
    (estimate, diagnostics), (vamp_estimate, _) = (
        solve_problem(measurements),
        solve_problem(measurements, sr.Vamp()),
    )
    assert diagnostics["method"] == "em"
    assert compute_psnr(estimate, x) > compute_psnr(vamp_estimate, x)


MODEL_ERRORS = {
    "different Gaussian A": lambda arrays, rng: {"A": draw_normal(rng, *arrays["A"].shape)},
    "permuted rows": lambda arrays, rng: {"y": arrays["y"][:, ::-1]},
    "blur instead of random A": lambda arrays, rng: {"A": make_blur_matrix(rng)[::2]},
    "unmodelled noise": lambda arrays, rng: {
        "y": arrays["y"] + 12 * draw_normal(rng, *arrays["y"].shape),
        "sigma_z": 0,
    },
}


@pytest.mark.parametrize("looks", [4, 30])
@pytest.mark.parametrize("error_name", MODEL_ERRORS)
def test_data_inconsistent_with_every_scene_are_rejected(image, rng, error_name, looks):
    measurements = simulate_measurements(
        np.tile(image, (1, 2)), draw_normal(rng, 192, BLOCK_PIXELS), rng, looks
    )
    measurements |= (
        {"y": measurements["y"][:, :128], "A": measurements["A"][:128]}
        if "blur" in error_name
        else {}
    )
    with pytest.raises(ModelMismatchError, match="y is inconsistent with A"):
        sr.reconstruct(measurements | MODEL_ERRORS[error_name](measurements, rng), sr.Auto(views=1))


@pytest.mark.parametrize(
    ("rows", "n"), [(128, BLOCK_PIXELS), (256, 1024), (BLOCK_PIXELS, BLOCK_PIXELS)]
)
def test_incorrect_orthonormal_matrix_is_rejected(image, rng, rows, n):
    measurements = simulate_measurements(image, draw_orthonormal_matrix(rng, rows, n=n), rng, 50)
    with pytest.raises(ModelMismatchError, match="not the matrix that generated y"):
        sr.reconstruct(measurements | {"A": draw_orthonormal_matrix(rng, rows, n=n)})


@pytest.mark.parametrize("shape", [(64, BLOCK_PIXELS), (4, 64, BLOCK_PIXELS)])
@pytest.mark.parametrize("looks", [1, 4])
def test_incorrect_gaussian_matrix_is_rejected_at_low_rate_and_few_looks(rng, shape, looks):
    x = np.tile(np.linspace(0.1, 0.9, 64), (64, 1))
    shape = shape if len(shape) == 2 else (looks, *shape[1:])
    measurements = simulate_measurements(x, draw_normal(rng, *shape), rng, looks)
    with pytest.raises(ModelMismatchError, match="not the matrix that generated y"):
        solve_problem(measurements | {"A": draw_normal(rng, *shape)})


def test_excessive_sigma_z_and_outlier_are_rejected(image, rng):
    measurements = simulate_measurements(
        image, draw_normal(rng, BLOCK_PIXELS // 2, BLOCK_PIXELS), rng, 16
    )
    with pytest.raises(ModelMismatchError, match="sigma_z is too large"):
        solve_problem(measurements | {"sigma_z": 2 * measurements["y"].std()})
    measurements["y"][3, 5, 7] = 1000 * measurements["y"].std()
    with pytest.raises(ModelMismatchError, match="outliers"):
        solve_problem(measurements)


@pytest.mark.parametrize("background", [0, 0.01])
def test_scatterers_with_correlated_looks_are_accepted(rng, background):
    x = np.where(draw_scatterers(rng) == 1, 1, background)
    assert (
        compute_psnr(
            solve_problem(
                simulate_measurements(
                    x,
                    draw_normal(rng, 64, BLOCK_PIXELS),
                    rng,
                    2,
                    transform_looks=make_markov_transform(0.8),
                )
            )[0],
            x,
        )
        > 26
    )


@pytest.mark.parametrize("seed", [3, 4, 5])
def test_scatterers_on_zero_background_are_preserved(seed):
    rng = np.random.default_rng(seed)
    x = 1.0 * (draw_scatterers(rng) == 1)
    assert (
        compute_psnr(
            solve_problem(
                simulate_measurements(
                    x,
                    draw_normal(rng, 64, BLOCK_PIXELS),
                    rng,
                    2,
                    transform_looks=make_markov_transform(0.8),
                )
            )[0],
            x,
        )
        > 27
    )


DETECTORS = {
    "magnitude": np.abs,
    "intensity": np.square,
    "complex dtype": lambda y: np.abs(y) + 0j,
    "dark frame subtracted": lambda y: np.abs(y) - 0.02,
    "decibels": lambda y: 20 * np.log10(np.abs(y)),
}


@pytest.mark.parametrize("detect", DETECTORS.values(), ids=DETECTORS)
def test_detected_values_are_rejected_with_reason(run_cli, image, rng, detect):
    measurements = simulate_measurements(image, draw_orthonormal_matrix(rng), rng, 1)
    np.savez("scan.npz", **measurements | {"y": detect(measurements["y"])})
    result = run_cli("task=multilook input=scan.npz")
    assert result.exit_code == 1
    assert "magnitudes" in result.metrics.reason[0]


def test_slightly_perturbed_matrix_is_accepted(image, rng):
    measurements = simulate_measurements(
        image, draw_normal(rng, BLOCK_PIXELS // 2, BLOCK_PIXELS), rng, 50
    )
    estimate, _ = solve_problem(
        measurements
        | {"A": measurements["A"] + 0.05 * draw_normal(rng, BLOCK_PIXELS // 2, BLOCK_PIXELS)}
    )
    assert compute_psnr(estimate, image) > compute_psnr(solve_problem(measurements)[0], image) - 0.5


@pytest.mark.parametrize("looks", [1, 2, 30])
@pytest.mark.parametrize("amplitude", [0.0, 1e-3, 0.5])
def test_uniform_and_dark_scenes_have_low_misfit(run_cli, amplitude, looks):
    np.save("flat.npy", np.full((32, 32), amplitude))
    result = run_cli(f"images=flat.npy task.block=16 task.L={looks} task.sigma_z=0.01")
    assert result.metrics.status[0] == "ok"
    assert result.metrics.misfit[0] < 0.25

"""Accuracy and invariances of the polarimetric solvers, on arrays."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import speckle_runner as sr
from speckle_runner.tasks.polsar.simulation import (
    PAULI,
    compute_matrix_scores,
    draw_covariances,
    draw_looks,
)

# (matrix, looks): the minimum channel PSNR and the maximum divergence on the `image` fixture.
# The margins, 0.4 dB and 20 %, allow for a retrained despeckler.
QUALITY_LIMITS = {
    ("C3", 1): (27.7, 0.52),
    ("C3", 4): (32.0, 0.15),
    ("C2", 1): (24.6, 0.40),
    ("C4", 2): (31.1, 0.37),
}
MAX_BIAS = 0.03
SURFACE = np.array([[0.35, 0, 0.3], [0, 0.05, 0], [0.3, 0, 0.6]], complex)
DIHEDRAL = np.array([[0.55, 0, -0.35j], [0, 0.1, 0], [0.35j, 0, 0.35]])


def tile_matrix(matrix, size=48):
    return np.tile(matrix, (size, size, 1, 1))


def compute_span(matrices):
    return np.trace(matrices, axis1=-2, axis2=-1).real


def compute_relative_error(first, second):
    return np.linalg.norm(first - second, axis=(-2, -1)) / np.linalg.norm(second, axis=(-2, -1))


def assert_positive_definite(matrices):
    np.testing.assert_array_equal(matrices, matrices.conj().swapaxes(-1, -2))
    assert np.linalg.eigvalsh(matrices.astype(complex)).min() > 0
    np.linalg.cholesky(matrices)


def test_simulated_looks_have_wishart_moments(rng):
    measured = draw_looks(tile_matrix(DIHEDRAL, 150), 3, rng)
    np.testing.assert_allclose(measured.mean((0, 1)), DIHEDRAL, atol=0.01)
    assert measured[..., 0, 0].real.var() == pytest.approx(0.55**2 / 3, rel=0.05)


@pytest.mark.parametrize(("matrix", "looks"), QUALITY_LIMITS)
def test_wishart_meets_quality_limits(matrix, looks, image, rng):
    ground_truth = draw_covariances(image, matrix, rng)
    measured = draw_looks(ground_truth, looks, rng)
    estimate = sr.despeckle_covariance(measured)
    assert_positive_definite(estimate)
    scores = compute_matrix_scores(estimate, ground_truth)
    min_psnr, max_divergence = QUALITY_LIMITS[matrix, looks]
    assert scores["psnr_channels"] > min_psnr
    assert scores["divergence"] < max_divergence
    assert abs(compute_span(estimate).mean() / compute_span(measured).mean() - 1) < MAX_BIAS


def test_wishart_is_invariant_to_basis_and_scale(image, rng):
    measured = draw_looks(draw_covariances(image, "C3", rng), 3, rng)
    estimate = sr.despeckle_covariance(measured)
    unitary = np.linalg.qr(rng.standard_normal((3, 3, 2)).view(complex)[..., 0])[0]
    for change in (PAULI, 1e-6 * unitary):
        changed = sr.despeckle_covariance(change @ measured @ change.conj().T)
        assert compute_relative_error(changed, change @ estimate @ change.conj().T).max() < 0.005


def test_edge_between_equal_powers_stays_sharp(rng):
    ground_truth = np.hstack([tile_matrix(SURFACE), tile_matrix(DIHEDRAL)])
    errors = compute_relative_error(
        sr.despeckle_covariance(draw_looks(ground_truth, 2, rng)), ground_truth
    ).mean(0)
    assert errors[46:50].max() < 0.25
    assert errors[:40].mean() < 0.08


@pytest.mark.parametrize("looks", [36, 100])
def test_wishart_beats_boxcar_at_many_looks(looks, rng):
    measured = draw_looks(tile_matrix(SURFACE), looks, rng)
    default, boxcar = (sr.despeckle_covariance(measured, name) for name in ("wishart", "boxcar"))
    assert (
        compute_relative_error(default, SURFACE).mean()
        < compute_relative_error(boxcar, SURFACE).mean() / 2
    )


def test_point_target_keeps_its_power_and_phase(rng):
    measured, target = draw_looks(tile_matrix(SURFACE), 1, rng), np.array([14, 0, 14 * np.exp(2j)])
    measured[20, 30] = np.outer(target, target.conj())
    estimate = sr.despeckle_covariance(measured)
    assert compute_relative_error(estimate[20, 30], measured[20, 30]) < 0.03
    assert compute_relative_error(estimate[20, 32], SURFACE) < 0.5


def test_weak_channel_target_keeps_its_signature(rng):
    measured = draw_looks(tile_matrix(SURFACE), 4, rng)
    measured[20, 30, 1, 1] += 12
    assert (
        compute_relative_error(sr.despeckle_covariance(measured)[20, 30], measured[20, 30]) < 0.15
    )


def test_urban_texture_keeps_the_mean_of_each_element(rng):
    measured = draw_looks(SURFACE + DIHEDRAL * rng.lognormal(0, 1.6, (64, 64, 1, 1)), 4, rng)
    change = (sr.despeckle_covariance(measured) - measured).mean((0, 1))
    assert abs(change).max() < MAX_BIAS * compute_span(measured).mean()


@pytest.mark.parametrize("solver", ["wishart", "boxcar"])
def test_duplicate_and_zero_channels_give_definite_matrices(solver, rng):
    channels = rng.standard_normal((40, 40, 4, 2)).view(complex)[..., 0]
    channels[..., 2], channels[:20, :, 3] = channels[..., 1], 0
    estimate = sr.despeckle_covariance(channels, solver)
    assert_positive_definite(estimate)
    np.testing.assert_allclose(estimate[..., 1, 2], estimate[..., 1, 1], rtol=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_extreme_dynamic_range_gives_definite_matrices(seed):
    rng = np.random.default_rng(seed)
    size = 2 + seed % 3
    gains = rng.lognormal(0, 3, (8, 8, size)).repeat(5, 0).repeat(5, 1)
    channels = gains * rng.standard_normal((40, 40, size, 2)).view(complex)[..., 0]
    channels[rng.random((40, 40)) < 0.02] *= 1e3
    channels[rng.random((40, 40)) < 0.3 * seed] = np.nan
    estimate = sr.despeckle_covariance(channels * 10.0 ** (6 * seed - 10))
    assert_positive_definite(estimate[~np.isnan(channels[..., 0])])


def compute_error_db(estimate, expected):
    return np.sqrt(np.mean((10 * np.log10(estimate.real / expected)) ** 2))


@pytest.mark.parametrize(("few", "many"), [(1, 8), (2, 16)])
def test_each_part_of_a_mosaic_is_despeckled_with_its_looks(few, many, rng):
    measured = draw_looks(tile_matrix(SURFACE, 64), many, rng)
    measured[:, :22] = draw_looks(tile_matrix(SURFACE, 64), few, rng)[:, :22]
    result = sr.despeckle_covariance(measured, full=True)
    assert compute_error_db(result.estimate[:, :22, 0, 0], 0.35) < 0.6
    assert result.table.looks_low[0] == pytest.approx(few, rel=0.15)
    assert result.table.looks_high[0] == pytest.approx(many, rel=0.15)


def test_white_texture_is_not_mistaken_for_speckle(rng):
    texture = rng.lognormal(0, 0.6, (48, 48))
    measured = draw_looks(SURFACE * texture[..., None, None], 16, rng)
    result = sr.despeckle_covariance(measured, full=True)
    assert result.table.looks[0] == pytest.approx(16, rel=0.15)
    assert result.table.status[0] == "ok"
    errors = [compute_error_db(c[..., 0, 0], 0.35 * texture) for c in (result.estimate, measured)]
    assert errors[0] < errors[1]


@pytest.mark.parametrize("solver", ["wishart", "boxcar"])
def test_weak_channel_keeps_its_mean_power(solver, rng):
    measured = draw_looks(tile_matrix(np.diag([1, 1e-7, 1])), 4, rng)
    estimate = sr.despeckle_covariance(measured, solver)
    assert estimate[..., 1, 1].real.mean() == pytest.approx(1e-7, rel=MAX_BIAS)


def test_weak_channel_keeps_its_own_structure(rng):
    ground_truth = tile_matrix(np.diag([1, 1e-5, 1]))
    ground_truth[16:32, 16:32, 1, 1] *= 10
    estimate = sr.despeckle_covariance(draw_looks(ground_truth, 4, rng))
    assert compute_error_db(estimate[..., 1, 1], ground_truth[..., 1, 1]) < 1


def simulate_fringes(phase, rng):
    first, noise = rng.standard_normal((2, *phase.shape, 2)).view(complex)[..., 0]
    return np.stack([first, (0.8 * first + 0.6 * noise) * np.exp(-1j * phase)], -1)


@pytest.mark.parametrize("period", [3, 10, 30])
def test_interferometric_pair_is_rejected(period, rng):
    phase = np.tile(2 * np.pi * np.arange(64) / period, (64, 1))
    with pytest.raises(sr.InputError, match=r"fringes.*task=insar"):
        sr.despeckle_covariance(simulate_fringes(phase, rng))


def test_local_fringes_are_kept(rng):
    phase = np.zeros((96, 96))
    phase[32:64, 32:64] = 2 * np.pi * np.arange(32) / 8
    estimate = sr.despeckle_covariance(simulate_fringes(phase, rng))[..., 0, 1]
    assert np.angle(estimate * np.exp(-1j * phase))[36:60, 36:60].std() < 0.3


def test_boxcar_equals_the_window_mean(rng):
    measured = draw_looks(tile_matrix(SURFACE, 12), 1, rng)
    estimate = sr.despeckle_covariance(measured, sr.Boxcar(window=3))
    np.testing.assert_allclose(estimate[5, 7], measured[4:7, 6:9].mean((0, 1)), atol=1e-4)
    np.testing.assert_allclose(estimate[0, 0], measured[:2, :2].mean((0, 1)), atol=1e-4)


@pytest.mark.parametrize("solver", ["wishart", "boxcar"])
def test_nodata_is_preserved_and_does_not_bias_neighbours(solver, rng):
    measured = draw_looks(tile_matrix(SURFACE), 4, rng)
    measured[:, :20], measured[30:, 40:, 0, 1] = 0, np.nan
    estimate = sr.despeckle_covariance(measured, solver)
    assert not estimate[:, :20].any()
    assert np.isnan(estimate[30:, 40:]).all()
    assert_positive_definite(estimate[:30, 20:])
    assert compute_span(estimate[:, 20]).mean() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("shape", [(1, 1), (1, 30), (5, 7)])
def test_tiny_scenes_give_definite_matrices(shape, rng):
    assert_positive_definite(
        sr.despeckle_covariance(draw_looks(np.tile(SURFACE, (*shape, 1, 1)), 2, rng))
    )


def test_noise_free_scene_is_unchanged(image, rng):
    ground_truth = draw_covariances(image, "C3", rng)
    assert (
        compute_relative_error(sr.despeckle_covariance(ground_truth, looks=1e5), ground_truth).max()
        < 0.02
    )


def test_zero_channel_does_not_imply_a_single_look(run_cli, rng):
    np.save("c2.npy", draw_looks(tile_matrix(np.eye(2)), 6, rng) * np.diag([1, 0]))
    looks = run_cli("task=polsar solver=boxcar input=c2.npy").metrics.looks[0]
    assert looks == pytest.approx(6, rel=0.15)


def test_sparse_indefinite_matrices_are_repaired(rng):
    measured = draw_looks(tile_matrix(SURFACE), 1, rng)
    measured[::9, ::9, 1, 1] = -0.2
    assert_positive_definite(sr.despeckle_covariance(measured))


def test_tiled_result_agrees_with_untiled(set_tile_size, image, rng):
    measured = draw_looks(draw_covariances(np.tile(image[:32], 6), "C2", rng), 2, rng)
    untiled = sr.despeckle_covariance(measured)
    set_tile_size(128)
    errors = compute_relative_error(sr.despeckle_covariance(measured), untiled)
    assert 0 < errors.max() < 0.02


def test_upsampled_scene_is_solved_at_native_resolution(rng):
    measured = draw_looks(tile_matrix(SURFACE), 1, rng).repeat(2, 0).repeat(2, 1)
    assert compute_relative_error(sr.despeckle_covariance(measured), SURFACE).mean() < 0.1


def test_manual_example_runs():
    page, namespace = (Path(__file__).parents[2] / "docs/polsar.md").read_text("utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], namespace)
    assert namespace["smooth"].shape == (64, 64, 3, 3)


def convert_powers_to_db(c):
    c[..., range(3), range(3)] = 10 * np.log10(c[..., range(3), range(3)].real)
    return c


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (np.triu, "not Hermitian, since element 12"),
        (convert_powers_to_db, "is negative, as in dB"),
        (lambda c: c * (3 - 2 * np.eye(3)), "cross terms are too large"),
        (lambda c: c[..., 0].real, "not a covariance.*task=sar"),
        (lambda c: np.ones((9, 9, 5, 5)), "p from 2 to 4"),
        (lambda c: np.vstack([c, np.full_like(c, -9999)]), "set nodata=-9999"),
        (lambda c: np.vstack([c, tile_matrix(-9999 * np.eye(3), 16)[:1]]), "set nodata=-9999"),
        (lambda c: np.vstack([c, np.full_like(c[:1], -99 - 99j)]), "set nodata=-99"),
        (lambda c: c[..., [0, 0, 1], [0, 1, 1]], "channel 1 has no phase"),
        (lambda c: c * np.nan, "no valid data"),
    ],
)
def test_invalid_covariance_is_rejected_with_its_cause(corrupt, message, rng):
    with pytest.raises(sr.InputError, match=message):
        sr.despeckle_covariance(corrupt(draw_looks(tile_matrix(SURFACE, 16), 4, rng)))


def test_simulation_is_scored_previewed_and_reloadable(run_cli, image_path):
    cli_result = run_cli(
        f"task=polsar task.L=4 task.matrix=T3 images={image_path} save_measurements=true"
    )
    boxcar = run_cli(f"task=polsar task.L=4 task.matrix=T3 images={image_path} solver=boxcar")
    assert cli_result.metrics.psnr[0] > boxcar.metrics.psnr[0] + 2
    assert cli_result.metrics.divergence[0] < boxcar.metrics.divergence[0] / 2
    with Image.open(cli_result.output_directory / "images/photo_pauli-estimate.png") as preview:
        assert (preview.mode, preview.size) == ("RGB", (64, 64))
    assert "pauli input" in (cli_result.output_directory / "report.html").read_text()
    reloaded = run_cli(f"task=polsar input={cli_result.output_directory / 'measurements'}")
    assert reloaded.metrics.looks[0] == pytest.approx(4, rel=0.25)
    assert (reloaded.load_array("photo").dtype, reloaded.load_array("photo").shape) == (
        "complex64",
        (64, 64, 3, 3),
    )
    assert (
        np.median(
            compute_relative_error(reloaded.load_array("photo"), cli_result.load_array("photo"))
        )
        < 0.05
    )
    assert "task.L=2.5: must be an integer" in run_cli("task=polsar task.L=2.5").stderr

"""Accuracy, change preservation and invariances of the series solvers, on arrays."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy import ndimage

import speckle_runner as sr
from speckle_runner.datasets.builtin import load_camera
from speckle_runner.preprocessing.coregistration import (
    bandpass_log_intensity,
    detect_misregistration,
)
from speckle_runner.runtime import tensor_store
from speckle_runner.tasks.series import acquisitions
from speckle_runner.tasks.series.simulation import simulate_changes

# Quality limits. The first two are relative to the error of single-image despeckling.
MAX_ERROR_RATIO_OF_EIGHT = 0.85
MAX_ERROR_RATIO_WITHOUT_GAIN = 1.001
MAX_GHOST_DB = 1.5
MAX_BIAS = 0.05

SCENE = 0.05 + load_camera()[40:232:2, 40:232:2]


def compute_log_rmse(estimate, ground_truth):
    return np.sqrt(np.nanmean(np.log(estimate / ground_truth) ** 2))


def add_speckle(u, rng, looks=4):
    return (u * rng.gamma(looks, 1 / looks, u.shape)).astype(np.float32)


def despeckle_stack(f, solver="temporal", **options):
    return sr.despeckle_series(f, solver, domain="intensity", **options)


def despeckle_each(f):
    return sr.despeckle(f, domain="intensity", band_axis=0)


def test_temporal_beats_single_image_despeckling_and_quegan(rng):
    u = simulate_changes(SCENE, 8, rng) ** 2
    f = add_speckle(u, rng, looks=1)
    estimate = despeckle_stack(f)
    assert compute_log_rmse(estimate, u) < MAX_ERROR_RATIO_OF_EIGHT * compute_log_rmse(
        despeckle_each(f), u
    )
    assert compute_log_rmse(estimate, u) < compute_log_rmse(despeckle_stack(f, "quegan"), u)
    np.testing.assert_allclose(estimate.mean((1, 2)), f.mean((1, 2)), rtol=MAX_BIAS)


def test_ship_and_flood_stay_in_their_acquisitions(rng):
    u = np.full((6, 64, 64), 0.1)
    ship, flood = np.s_[10:13, 10:16], np.s_[30:50, 30:50]
    u[1][ship], u[4][flood] = 30, 0.005
    decibels = 10 * np.log10(despeckle_stack(add_speckle(u, rng)) / u)
    for event in (ship, flood):
        assert abs(decibels[:, *event].mean((1, 2))).max() < MAX_GHOST_DB


@pytest.mark.parametrize("count", [2, 3, 6])
def test_strong_changes_leave_no_ghost_in_other_acquisitions(rng, count):
    u = np.full((count, 64, 64), 0.1)
    u[0, 8:11, 8:16], u[0, 20, 40], u[0, 30:50, 30:50] = 1000, 100, 0.003
    decibels = 10 * np.log10(despeckle_stack(add_speckle(u, rng)) / u)[1:]
    assert abs(decibels[:, ndimage.binary_dilation(u[0] != u[1])]).max() < MAX_GHOST_DB


def test_flood_has_no_ground_texture(rng):
    ground = np.exp(1.5 * ndimage.gaussian_filter(rng.normal(size=(64, 64)), 1))
    u = np.array([ground] * 6)
    u[2, 8:56, 8:56] = 0.05
    water = despeckle_stack(add_speckle(u, rng))[2, 16:48, 16:48]
    assert np.std(10 * np.log10(water)) < 0.3


def test_intervals_have_90_percent_coverage(rng):
    u = simulate_changes(SCENE, 6, rng) ** 2
    f = add_speckle(u, rng, looks=2)
    f[0, :20] = np.nan
    lower, upper = despeckle_stack(f, uncertainty=True).intervals
    np.testing.assert_array_equal(np.isnan(lower), np.isnan(f))
    assert ((lower < u) & (u < upper))[~np.isnan(f)].mean() == pytest.approx(0.9, abs=0.04)


def test_region_with_one_acquisition_equals_the_single_image_estimate(rng):
    f = add_speckle(np.array([SCENE] * 2), rng)
    f[1, :, 40:] = np.nan
    np.testing.assert_allclose(
        despeckle_stack(f)[0, :, 40:], despeckle_each(f)[0, :, 40:], rtol=1e-3
    )


@pytest.mark.parametrize(("count", "coherence"), [(2, 0), (2, 1), (4, 0.5), (4, 1)])
def test_short_or_coherent_series_is_no_worse_than_single_images(rng, count, coherence):
    u = simulate_changes(SCENE, count, rng) ** 2
    common, *independent = rng.normal(size=(count + 1, *SCENE.shape, 2))
    common_fraction = np.sqrt(coherence)
    f = u * (
        (np.sqrt(common_fraction) * common + np.sqrt(1 - common_fraction) * np.array(independent))
        ** 2
    ).mean(-1)
    assert compute_log_rmse(
        despeckle_stack(f), u
    ) < MAX_ERROR_RATIO_WITHOUT_GAIN * compute_log_rmse(despeckle_each(f), u)


@pytest.mark.parametrize(("strength", "bright_tail"), [(0.22, 0), (0.35, 0.15)])
def test_urban_texture_is_not_treated_as_coherent_speckle(rng, strength, bright_tail):
    texture = rng.normal(size=SCENE.shape)
    u = np.array([np.exp(strength * (texture + bright_tail * texture**2))] * 6)
    f = u * rng.gamma(8, 1 / 8, u.shape)
    assert compute_log_rmse(despeckle_stack(f), u) < 1.1 * compute_log_rmse(
        np.broadcast_to(f.mean(0), u.shape), u
    )


def test_duplicate_acquisition_counts_once(rng):
    f = add_speckle(np.array([SCENE[:48, :48]] * 3), rng)
    np.testing.assert_allclose(
        despeckle_stack(f[[0, 0, 0]]), despeckle_each(f[[0, 0, 0]]), rtol=1e-5
    )
    np.testing.assert_allclose(despeckle_stack(f[:1]), despeckle_each(f[:1]), rtol=1e-5)
    np.testing.assert_allclose(despeckle_stack(f[[0, 1, 2, 0]])[:3], despeckle_stack(f), rtol=1e-5)


def test_no_tensor_is_created_on_the_default_device(rng):
    f = add_speckle(np.array([SCENE[:32, :32]] * 4), rng)
    with torch.device("meta"):
        result = despeckle_stack(f, device="cpu")
    np.testing.assert_allclose(result, despeckle_stack(f, device="cpu"), rtol=1e-5)


def test_temporal_is_invariant_to_order_and_scale(rng):
    f = add_speckle(np.array([SCENE[:48, :48]] * 3), rng)
    np.testing.assert_allclose(
        despeckle_stack(1e6 * f[::-1])[::-1], 1e6 * despeckle_stack(f), rtol=0.02
    )


def test_step_in_an_even_length_series_is_symmetric_under_time_reversal(rng):
    u = np.array([SCENE[:48, :48]] * 6)
    u[2:, 20:25, 20:25] *= 3
    f = add_speckle(u, rng)
    np.testing.assert_allclose(despeckle_stack(f[::-1])[::-1], despeckle_stack(f), rtol=0.02)


def test_per_acquisition_nodata_is_preserved_without_seams(rng):
    u = np.ones((5, 64, 64)) * np.array([0.1, 1, 0.1, 0.1, 1])[:, None, None]
    f = add_speckle(u, rng)
    f[1, :, 32:], f[2, 20:30], f[3], f[:, :5, :5] = np.nan, np.nan, np.nan, np.nan
    estimate = despeckle_stack(f)
    np.testing.assert_array_equal(np.isnan(estimate), np.isnan(f))
    assert abs(np.log(estimate[0, 8:].mean(0) / 0.1)).max() < 0.12


def test_quegan_equals_its_formula(rng):
    f = add_speckle(np.array([SCENE] * 3), rng)
    means = ndimage.uniform_filter(f, (1, 5, 5))
    expected, inner = means * (f / means).mean(0), np.s_[:, 2:-2, 2:-2]
    np.testing.assert_allclose(despeckle_stack(f, sr.Quegan(5))[inner], expected[inner], rtol=1e-4)


def test_tiling_and_cache_limits_do_not_change_the_result(rng, monkeypatch, set_tile_size):
    f = add_speckle(np.array([np.hstack([SCENE[:40]] * 3)] * 3), rng)
    untiled = despeckle_stack(f)
    set_tile_size(96)
    monkeypatch.setattr(acquisitions, "MAX_CACHE_BYTES", 40_000)
    monkeypatch.setattr(tensor_store, "MAX_IN_MEMORY_BYTES", 40_000)
    assert compute_log_rmse(despeckle_stack(f), untiled) < 0.005


def test_upsampled_series_is_solved_at_native_resolution(rng):
    u = np.array([SCENE[:48, :48]] * 4)
    f = add_speckle(u, rng)
    upsampled = f.repeat(3, 1).repeat(3, 2)
    upsampled[0, :, :31] = np.nan
    assert compute_log_rmse(despeckle_stack(upsampled)[:, ::3, ::3], u) < 1.1 * compute_log_rmse(
        despeckle_stack(f), u
    )


@pytest.mark.parametrize("index", [0, 2])
def test_shifted_acquisition_is_despeckled_separately(rng, index):
    u = np.array([SCENE] * 4)
    u[index] = np.roll(SCENE, (3, -5), (0, 1))
    f = add_speckle(u, rng)
    result = despeckle_stack(f, full=True)
    assert result.table.registration.dropna().to_dict() == {
        index: "shifted by 3 rows and -5 columns; despeckled separately"
    }
    np.testing.assert_allclose(result.estimate[index], despeckle_each(f)[index], rtol=1e-4)
    others = np.delete(result.estimate, index, 0)
    np.testing.assert_allclose(others, despeckle_stack(np.delete(f, index, 0)), rtol=1e-4)
    np.testing.assert_allclose(result.layers["mean"], others.mean(0), rtol=1e-4)


def test_series_without_an_aligned_majority_is_rejected(rng):
    f = add_speckle(np.array([np.roll(SCENE, 4 * index, 1) for index in range(3)]), rng)
    with pytest.raises(sr.InputError, match=r"not co-registered.* shifted by 0 rows"):
        despeckle_stack(f, "quegan")
    assert despeckle_stack(f, "quegan", check_registration=False).shape == f.shape


@pytest.mark.parametrize(
    ("axis", "description"), [(0, "flipped vertically"), (1, "flipped horizontally")]
)
def test_flipped_acquisition_is_reported(rng, axis, description):
    u = np.array([SCENE, np.flip(SCENE, axis), SCENE, SCENE])
    table = despeckle_stack(add_speckle(u, rng), "quegan", full=True).table
    assert table.registration[1].startswith(description)


def test_mixed_orbits_and_disjoint_footprints_are_registered(rng):
    slope = np.gradient(ndimage.gaussian_filter(rng.normal(size=SCENE.shape), 2), axis=1)
    orbits = np.array([np.exp(0.7 * sign * slope / slope.std()) for sign in (-1, -1, 1, 1)])
    slices = np.array([np.where(np.indices(SCENE.shape)[1] < 48, 0.05, 0.2)] * 4)
    slices[2, :48] = slices[3, 48:] = np.nan
    for u in (orbits, slices):
        assert "registration" not in despeckle_stack(add_speckle(u, rng), "quegan", full=True).table


def test_static_texture_is_kept_and_looks_are_measured(rng):
    looks = np.array([1, 4, 4, 20, 100])[:, None, None]
    u = np.array([np.exp(1.2 * rng.normal(size=(48, 48)))] * len(looks))
    f = add_speckle(u, rng, looks)
    result = despeckle_stack(f, full=True)
    assert compute_log_rmse(result.estimate[-1], u[-1]) < 1.1 * compute_log_rmse(f[-1], u[-1])
    assert compute_log_rmse(result.estimate, u) < 0.15
    # The others' speckle masks that of the best acquisition, whose looks are a lower bound.
    np.testing.assert_allclose(result.table.looks[:-1], looks.ravel()[:-1], rtol=0.2)
    assert 30 < result.table.looks.iloc[-1] < 120


def test_coherent_speckle_on_a_flat_scene_is_removed(rng):
    common, *independent = rng.normal(size=(5, 64, 64, 2))
    f = ((np.sqrt(0.7) * common + np.sqrt(0.3) * np.array(independent)) ** 2).mean(-1)
    assert compute_log_rmse(despeckle_stack(f), 1) < 0.2


def test_unrelated_images_equal_single_image_quality(rng):
    u = np.array([SCENE[:64, :64], SCENE[32:, 32:].T, SCENE[:64, 32:][::-1]])
    f = add_speckle(u, rng)
    error = compute_log_rmse(despeckle_stack(f, check_registration=False), u)
    assert error < 1.1 * compute_log_rmse(despeckle_each(f), u)


def test_other_calibration_of_an_acquisition_counts_once(rng):
    f = add_speckle(np.array([SCENE[:48, :48]] * 2), rng)
    gain = np.linspace(1.2, 1.4, 48)
    estimate, expected = despeckle_stack(np.concatenate([f, gain * f])), despeckle_stack(f)
    np.testing.assert_allclose(estimate, np.concatenate([expected, gain * expected]), rtol=1e-3)


def test_small_lasting_step_is_kept_and_mapped(rng):
    u, square = np.ones((16, 48, 48)), np.s_[20:25, 20:25]
    u[9:, *square] = 2
    result = despeckle_stack(add_speckle(u, rng, looks=8), full=True)
    decibels = 10 * np.log10(result.estimate[:, *square]).mean((1, 2))
    assert abs(decibels[:9]).max() < 0.75
    assert decibels[9:].min() > 2
    layers = {name: np.median(values[square]) for name, values in result.layers.items()}
    assert layers["step_date"] == 9
    assert layers["step_db"] == pytest.approx(3, abs=0.75)
    assert layers["step_probability"] > 0.9
    is_static = ~ndimage.binary_dilation(u[0] != u[-1], iterations=2)
    assert (result.layers["step_probability"][is_static] > 0.9).mean() < 0.001


def test_heavy_tailed_variation_leaves_no_bright_points_but_a_target_remains(rng):
    u = np.ones((8, 48, 48))
    u[3, 24, 24] = 20
    variation = np.exp(0.6 * ndimage.gaussian_filter(rng.normal(size=u.shape), (0, 1, 1)))
    outliers = np.where(rng.random(u.shape) < 0.01, 1.7, 1)
    estimate = despeckle_stack(add_speckle(u * variation * outliers, rng, looks=70))
    contrast = estimate / ndimage.median_filter(estimate, (1, 3, 3))
    assert contrast[3, 24, 24] > 10
    assert (contrast > 1.4).sum() < 0.1 * (outliers > 1).sum()


def test_intervals_cover_texture_that_is_too_weak_to_restore(rng):
    u = np.array([np.exp(0.07 * rng.normal(size=(48, 48)))] * 5)
    lower, upper = despeckle_stack(add_speckle(u, rng, looks=15), uncertainty=True).intervals
    assert ((lower < u) & (u < upper)).mean() > 0.85


def test_static_texture_is_kept_next_to_nodata(rng):
    u = np.array([np.exp(0.5 * rng.normal(size=(48, 64)))] * 6)
    f = add_speckle(u, rng)
    f[:, :, 32:] = np.nan
    assert compute_log_rmse(despeckle_stack(f)[:, :, 26:32], u[:, :, 26:32]) < 0.25


def test_every_plane_of_a_stack_is_an_acquisition(rng):
    f = add_speckle(np.array([SCENE[:48, :48]] * 3), rng)
    f[1] = 20 + np.indices((48, 48)).sum(0) / 4 + rng.normal(0, 0.01, (48, 48))
    table = despeckle_stack(f, "quegan", check_registration=False, full=True).table
    assert table.date.tolist() == [1, 2, 3]


def test_straight_coast_is_not_detected_as_a_shift(rng):
    coast = np.where(np.indices((96, 96))[1] < 48, 0.02, 0.4)
    f = torch.from_numpy(add_speckle(np.array([coast] * 200), rng, looks=1))
    assert not any(
        detect_misregistration(bandpass_log_intensity(a), bandpass_log_intensity(b))
        for a, b in pairwise(f)
    )


def test_moving_ship_is_not_detected_as_a_shift(rng):
    u = np.full((4, 64, 64), 0.01)
    for index, acquisition in enumerate(u):
        acquisition[10 * index + 5 :, 20:][:3, :8] = 10
    assert np.isfinite(despeckle_stack(add_speckle(u, rng), "quegan")).all()


def test_simulation_scores_each_acquisition_and_is_reloadable(run_cli, image_path):
    cli_result = run_cli(
        f"task=series task.dates=3 task.L=4 images={image_path} save_measurements=true"
    )
    assert cli_result.metrics.date.tolist() == [1, 2, 3]
    assert cli_result.metrics.psnr.min() > 24
    measurements = cli_result.output_directory / "measurements"
    reloaded = run_cli(f"task=series task.L=4 task.domain=amplitude input={measurements}")
    np.testing.assert_allclose(
        reloaded.load_array("photo"), cli_result.load_array("photo"), rtol=1e-3
    )

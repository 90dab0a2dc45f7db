"""Accuracy and invariances of the interferometric solvers, on arrays."""

import numpy as np
import pytest
import torch
from scipy import fft

import speckle_runner as sr
from speckle_runner.models import InsarProblem, Noise
from speckle_runner.numerics.patch_spectra import filter_patch_spectra
from speckle_runner.numerics.phase import compute_lag_products, find_residues, integrate_frequencies
from speckle_runner.preprocessing.fringes import has_coherence
from speckle_runner.solvers.insar.fringe import compute_phase_fit_test
from speckle_runner.solvers.insar.pilot import fit_median_pilot
from tests.support.interferometry import compute_phase_rmse, draw_images, draw_speckle, make_ramp


def test_unit_gain_reproduces_the_image(rng):
    image = torch.from_numpy(draw_speckle((21, 37), rng).astype("c8"))
    for overlap in (2, 4):
        torch.testing.assert_close(filter_patch_spectra(image, torch.ones_like, 16, overlap), image)


def test_integrated_frequencies_restore_a_wrapped_phase():
    rows, columns = np.indices((30, 41))
    image = np.exp(1j * (0.03 * rows**2 - 1.5 * columns)).astype("c8")
    products = compute_lag_products(torch.from_numpy(image))
    ratio = integrate_frequencies(*(p.angle() for p in products)).numpy() / image
    np.testing.assert_allclose(ratio, ratio[0, 0], atol=1e-3)


def test_vortex_is_one_residue():
    rows, columns = torch.meshgrid(torch.arange(8.0), torch.arange(8.0), indexing="ij")
    assert find_residues(torch.complex(rows - 2.5, columns - 4.5)).nonzero().tolist() == [[2, 4]]


@pytest.mark.parametrize(("period", "bandwidth"), [(4, 1), (40, 1), (12, 0.6)])
def test_pair_beats_the_reference_filters(period, bandwidth, rng):
    phase = make_ramp(period, 64)
    in_band = abs(fft.fftfreq(64)) < bandwidth / 2 + 1e-9
    images = fft.ifft2(fft.fft2(draw_images(0 * phase, 0.6, rng)) * np.outer(in_band, in_band))
    images[1] *= np.exp(-1j * phase)
    result = sr.filter_interferogram(images, full=True)
    errors = [
        compute_phase_rmse(sr.filter_interferogram(images, solver), phase)
        for solver in (sr.Boxcar(3), sr.Boxcar(9), sr.Goldstein(1), sr.Goldstein(3))
    ]
    assert compute_phase_rmse(result.estimate, phase) < min(errors)
    assert result.layers["coherence"].mean() == pytest.approx(0.6, abs=0.06)
    assert result.table.status[0] == "ok"
    assert result.table.residues[0] == 0 < result.table.residues_before[0]


def test_fringes_between_frequency_bins_are_detected(rng):
    rows, columns = np.indices((64, 64))
    images = draw_images(np.pi / 256 * (rows**2 + columns**2), 0.6, rng)
    interferograms = torch.from_numpy(images[:1] * images[1:].conj())
    assert has_coherence(interferograms, 2.3, 64**2)


def test_median_pilot_keeps_its_frequency_at_the_last_row_and_column():
    image = torch.from_numpy(np.exp(1j * (make_ramp(4, 24) + make_ramp(5, 24).T)).astype("c8"))
    ratio = (fit_median_pilot(10 * image, 1.0) / image).numpy()
    np.testing.assert_allclose(ratio, ratio[0, 0], atol=0.02)


def test_pair_is_invariant_to_the_gain_of_each_image(rng):
    images = draw_images(make_ramp(10, 32), 0.8, rng)
    result = sr.filter_interferogram(images, full=True)
    scaled = sr.filter_interferogram(images * np.array([1e4, 1e2j])[:, None, None], full=True)
    np.testing.assert_allclose(scaled.estimate, -1j * result.estimate, atol=0.2)
    assert scaled.layers["amplitude"].mean() == pytest.approx(1e3, rel=0.1)


@pytest.mark.parametrize("count", [2, 4])
def test_incoherent_area_has_low_coherence_and_its_measured_phase(count, rng):
    images = draw_images(make_ramp(8, 96), np.where(np.arange(96) < 24, 0.8, 0), rng, count)
    estimate = sr.filter_interferogram(images).reshape(-1, 96, 96)[-1]
    is_measured = abs(np.angle(estimate * images[0].conj() * images[-1])) < 1e-4
    assert abs(estimate[:, 32:]).mean() < 0.15
    assert is_measured[:, 40:].mean() > 0.9
    assert is_measured[:, :24].mean() < 0.01


def test_coherent_speckle_is_no_persistent_scatterer(rng):
    speckle = draw_speckle((7, 64, 64), rng)
    images = 0.6**0.5 * speckle[0] + 0.4**0.5 * speckle[1:]
    estimate = sr.filter_interferogram(images)
    assert (abs(estimate[-1]) > 0.85).sum() <= 1


@pytest.mark.parametrize("count", [2, 4])
def test_identical_images_have_unit_coherence(count, rng):
    estimate = sr.filter_interferogram(np.tile(draw_speckle((32, 32), rng), (count, 1, 1)))
    assert abs(estimate - 1).mean() < 0.03


@pytest.mark.parametrize("count", [2, 8])
def test_persistent_scatterer_keeps_its_phase(count, rng):
    images = draw_images(np.zeros((40, 40)), 0.6, rng, count)
    images[:, 20, 21] = 12 * np.exp(-2j * np.arange(count))
    estimate = sr.filter_interferogram(images).reshape(-1, 40, 40)[-1]
    assert abs(estimate[20, 21] - np.exp(2j * (count - 1))) < 0.3
    assert abs(np.angle(estimate[20, 23])) < 0.5


def test_stack_beats_emi_which_beats_the_boxcar(rng):
    phase = make_ramp(200, 48) + (np.arange(48)[:, None] > 20) * 0.1
    images = draw_images(phase, 0.7, rng, 7)
    results = [
        sr.filter_interferogram(images, s, full=True) for s in ("fringe", "emi", sr.Boxcar(9))
    ]
    errors = [compute_phase_rmse(result.estimate[-1], 6 * phase) for result in results]
    assert errors == sorted(errors)
    assert errors[0] < 0.35
    np.testing.assert_allclose(results[0].estimate[0], 1)
    assert 0.7 < results[0].layers["temporal_coherence"].mean() <= 1


@pytest.mark.parametrize("solver", ["fringe", "emi", "goldstein", "boxcar"])
@pytest.mark.parametrize("count", [2, 4])
def test_nodata_is_kept_for_each_image(solver, count, rng):
    images = draw_images(np.full((37, 45), 0.5), 0.9, rng, count)
    images[0, :5], images[1, :, 25:], images[0, 20, 10] = 0, np.nan, 0
    estimate = sr.filter_interferogram(images, solver).reshape(-1, 37, 45)
    assert not estimate[:, :5].any()
    assert np.isnan(estimate[int(count > 2), 5:, 25:]).all()
    assert abs(estimate[-1, 20, 10]) > 0.3
    assert compute_phase_rmse(estimate[-1, 5:, : 25 if count == 2 else 45], (count - 1) / 2) < 0.4


@pytest.mark.parametrize("shape", [(2, 1, 9), (3, 5, 7)])
def test_tiny_scenes_give_finite_results(shape, rng):
    assert np.isfinite(sr.filter_interferogram(draw_speckle(shape, rng))).all()


@pytest.mark.parametrize("count", [2, 3])
def test_tiles_leave_no_seam_in_the_phase(count, set_tile_size, rng):
    images = draw_images(make_ramp(9, 352)[:24], 0.8, rng, count)
    untiled = sr.filter_interferogram(images)
    set_tile_size(128)
    differences = abs(np.angle(sr.filter_interferogram(images) * untiled.conj()))
    assert 0 < differences.max() < 0.05


def test_wrong_phase_fails_the_fit_test(rng):
    problem = InsarProblem(torch.from_numpy(draw_images(np.zeros((32, 32)), 0.8, rng)), Noise(1.0))
    correct, wrong = (
        torch.tensor(v).view(3, 1, 1).expand(3, 32, 32) for v in ([1.0, 0, 1], [0.0, 1, 1])
    )
    assert not compute_phase_fit_test(problem, correct).is_failed
    assert compute_phase_fit_test(problem, wrong).is_failed


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (abs, "real-valued.*task=series"),
        (lambda z: z[:1], "at least 2 co-registered"),
        (lambda z: np.stack([z[0], np.roll(z[1], 5, 1)]), "no coherence anywhere"),
        (lambda z: np.moveaxis(z, 0, -1), r"shape \(images, height, width\)"),
        (lambda z: z * np.array([1, np.nan])[:, None, None], "no pixel is valid"),
    ],
)
def test_invalid_input_is_rejected_with_its_cause(convert, message, rng):
    with pytest.raises(sr.InputError, match=message):
        sr.filter_interferogram(convert(draw_images(np.zeros((48, 48)), 0.8, rng)))


def test_batch_of_tensors_gives_tensors(rng):
    images = torch.from_numpy(draw_images(np.ones((16, 20)), 0.9, rng))
    estimate = sr.filter_interferogram(torch.stack([images, images.flip(0)]), "boxcar")
    assert (estimate.shape, estimate.dtype) == ((2, 16, 20), torch.complex64)
    torch.testing.assert_close(estimate[0], estimate[1].conj())


@pytest.mark.parametrize(("solver", "count"), [("fringe", 2), ("fringe", 3), ("emi", 3)])
def test_solver_ignores_default_device(solver, count, rng):
    images = draw_images(np.ones((16, 16)), 0.9, rng, count)
    expected = sr.filter_interferogram(images, solver, device="cpu")
    with torch.device("meta"):
        np.testing.assert_array_equal(
            sr.filter_interferogram(images, solver, device="cpu"), expected
        )


def test_long_stack_with_an_incoherent_image_is_linked(rng):
    images = draw_images(np.full((32, 32), 0.3), 0.9, rng, 30)
    images[10] = draw_speckle((32, 32), rng)
    estimate = sr.filter_interferogram(images)
    assert compute_phase_rmse(estimate[-1], 29 * 0.3) < 0.5
    assert abs(estimate[10]).mean() < 0.15

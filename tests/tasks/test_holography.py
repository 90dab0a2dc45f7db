"""The holography task, with given and estimated apertures."""

import numpy as np
import pytest
import torch
from scipy import fft
from scipy.io import savemat

import speckle_runner as sr
from speckle_runner.datasets.builtin import load_camera
from speckle_runner.models.multilook.aperture_likelihood import ApertureLikelihood
from speckle_runner.models.multilook.likelihood import Likelihood
from speckle_runner.runner.metrics.full_reference import compute_psnr
from speckle_runner.tasks.multilook.measurement_file import build_problem
from tests.support.multilook import draw_normal, solve_problem

SHAPE = (96, 105)
ROW_FREQUENCIES, COLUMN_FREQUENCIES = fft.fftfreq(SHAPE[0])[:, None], fft.fftfreq(SHAPE[1])
DIAMETER = 2 * np.hypot(ROW_FREQUENCIES, COLUMN_FREQUENCIES)
APERTURES = {
    "round": 1.0 * (DIAMETER <= 0.9),
    "ring": 1.0 * (DIAMETER <= 1) * (DIAMETER > 0.35),
    "off-centre": 1.0 * (np.hypot(ROW_FREQUENCIES - 0.2, COLUMN_FREQUENCIES + 0.15) < 0.25),
    "tapered": (DIAMETER < 0.9) * (0.7 + 0.3 * np.cos(np.pi * DIAMETER / 0.9)),
    "defocused": (DIAMETER < 0.8) * np.exp(20j * DIAMETER**2),
}


@pytest.fixture
def scene():
    return load_camera()[20:212:2, 30:240:2].clip(0.02)


def simulate_hologram(u, mask, rng, looks=4, sigma_z=0.1):
    y = fft.ifft2(mask * fft.fft2(np.sqrt(u) * draw_normal(rng, looks, *u.shape, is_complex=True)))
    y += sigma_z * draw_normal(rng, *y.shape, is_complex=True)
    return {"y": y, "aperture": fft.fftshift(mask), "sigma_z": sigma_z}


# The PSNR of the intensity, minus 0.4 dB.
MIN_PSNR = {"round": 22.3, "ring": 22.5, "off-centre": 19.8, "tapered": 22.1, "defocused": 21.7}


@pytest.mark.parametrize("kind", APERTURES)
def test_psnr_with_given_and_estimated_aperture_and_noise(scene, rng, kind):
    measurements = simulate_hologram(scene, APERTURES[kind], rng)
    known_model_estimate, diagnostics = solve_problem(measurements)
    assert compute_psnr(known_model_estimate**2, scene) > MIN_PSNR[kind]
    assert known_model_estimate.mean() == pytest.approx(np.sqrt(scene).mean(), rel=0.03)
    assert diagnostics["misfit"] < 0.15
    # The power spectrum does not determine the aperture's phase.
    array_names = ("y", "aperture") if kind == "defocused" else ("y",)
    estimate, diagnostics = solve_problem({name: measurements[name] for name in array_names})
    assert diagnostics["sigma_z"] == pytest.approx(0.1, rel=0.06)
    assert compute_psnr(estimate**2, scene) > compute_psnr(known_model_estimate**2, scene) - (
        0.7 if kind == "tapered" else 0.3
    )


def test_aperture_likelihood_matches_factorization(scene, rng):
    u = scene[:64:2, :64:2]
    measurements = sr.simulate(u, sr.Holography(L=8, aperture=0.8, sigma_z=0.1))
    reduced = build_problem(measurements).reduced
    v = torch.from_numpy(u / reduced.unit**2).float().view(1, -1)
    d, q, _ = Likelihood(reduced).terms(v)
    s, noise_floor = ApertureLikelihood(reduced).compute_noisy_intensity(
        v, torch.Generator().manual_seed(0)
    )
    assert (s / ((v + noise_floor) * q / d)).log().square().mean().sqrt() < 0.1


def test_simulation_has_expected_spectrum():
    task = sr.Holography(L=200, aperture=0.8, inner=0.3, sigma_z=0.5)
    measurements = sr.simulate(np.full((20, 30), 0.5), task)
    diameter = 2 * np.hypot(fft.fftfreq(20)[:, None], fft.fftfreq(30))
    passband_mask = (diameter <= 0.8) & (diameter >= 0.3)
    np.testing.assert_array_equal(measurements["aperture"], fft.fftshift(passband_mask))
    power = np.mean(abs(fft.fft2(measurements["y"], norm="ortho")) ** 2, 0)
    np.testing.assert_allclose(power, 0.5 * passband_mask + 0.25, rtol=0.3)


def test_saved_hologram_reproduces_simulation(run_cli, image_path):
    simulated = run_cli(
        f"task=holography task.alpha=0.8 task.sigma_z=0.1 images={image_path}",
        "save_measurements=true",
    )
    saved_path = simulated.output_directory / "measurements" / "photo.npz"
    reloaded = run_cli(f"task=holography input={saved_path} reference={image_path}")
    assert reloaded.metrics.psnr[0] == pytest.approx(simulated.metrics.psnr[0], abs=1e-3)
    assert simulated.metrics.psnr[0] > 20
    amplitude = run_cli(f"task=multilook input={saved_path}").load_array("photo")
    np.testing.assert_allclose(amplitude, simulated.load_array("photo"), atol=1e-5)


def test_mat_and_npy_holograms_match_array_input(run_cli, scene, rng):
    measurements = simulate_hologram(scene, APERTURES["round"], rng)
    expected = sr.reconstruct({"y": measurements["y"]})
    savemat("stacked.mat", {"y": np.moveaxis(measurements["y"], 0, -1)})
    np.save("bare.npy", 1e-6 * measurements["y"])
    np.testing.assert_allclose(
        run_cli("task=holography input=stacked.mat").load_array("stacked"), expected, atol=1e-3
    )
    np.testing.assert_allclose(
        1e6 * run_cli("task=holography input=bare.npy").load_array("bare"), expected, atol=5e-3
    )


@pytest.mark.parametrize(
    ("modify_arrays", "message"),
    [
        (lambda arrays: {"aperture": fft.ifftshift(arrays["aperture"])}, "fftshift"),
        (lambda arrays: {"aperture": np.ones(SHAPE)}, "different measurement"),
        (lambda arrays: {"aperture": arrays["aperture"].T}, "y has shape"),
        (lambda arrays: {"aperture": 0 * arrays["aperture"]}, "passes no frequency"),
        (lambda arrays: {"y": abs(arrays["y"])}, "phase"),
        (lambda arrays: {"A": np.eye(4)}, "only one"),
    ],
)
def test_invalid_hologram_is_rejected_with_reason(scene, rng, modify_arrays, message):
    measurements = simulate_hologram(scene, APERTURES["round"], rng)
    with pytest.raises(sr.InputError, match=message):
        sr.reconstruct(measurements | modify_arrays(measurements))


@pytest.mark.parametrize("sigma_z", [0, 0.05])
def test_aperture_disjoint_from_signal_is_rejected(scene, sigma_z):
    measurements = dict(sr.simulate(scene[:32, :32], sr.Holography(aperture=0.5, sigma_z=sigma_z)))
    measurements["aperture"] = fft.ifftshift(measurements["aperture"])
    with pytest.raises(sr.InputError, match="fftshift"):
        sr.reconstruct(measurements)


def test_aperture_is_estimated_from_cropped_noiseless_hologram(scene, rng):
    measurements, crop = (
        simulate_hologram(scene, APERTURES["round"], rng, sigma_z=0),
        np.s_[..., 10:80, 15:90],
    )
    full_estimate, cropped = (
        solve_problem({"y": y})[0] ** 2 for y in (measurements["y"], measurements["y"][crop])
    )
    assert cropped.mean() == pytest.approx(full_estimate[crop].mean(), rel=0.05)
    assert compute_psnr(cropped, scene[crop]) > compute_psnr(full_estimate[crop], scene[crop]) - 1


@pytest.mark.parametrize("seed", range(3))
def test_compact_object_has_flat_aperture_and_no_noise(seed):
    u = np.where(np.hypot(*(np.indices(SHAPE) - 50)) < 12, 1, 0.01)
    y = simulate_hologram(u, np.ones(SHAPE), np.random.default_rng(seed), 1, 0)["y"]
    problem = build_problem({"y": y})
    assert (problem.operator.mask == 1).all()
    assert problem.reduced.sigma_z == 0


@pytest.mark.parametrize(
    ("mask", "sigma_z"),
    [
        (np.exp(-(DIAMETER**2) / 2), 0),
        (np.exp(-2 * DIAMETER**2), 0.1),
        (np.exp(-8 * (np.roll(DIAMETER, (20, -9), (0, 1)) ** 2)), 0),
        (np.sqrt(1 / (1 + 4 * DIAMETER**2)), 0),
    ],
)
def test_taper_is_not_mistaken_for_noise(scene, rng, mask, sigma_z):
    problem = build_problem({"y": simulate_hologram(scene, mask, rng, 4, sigma_z)["y"]})
    assert np.sqrt(np.mean((problem.operator.mask.numpy() - mask) ** 2)) < 0.05
    assert problem.reduced.sigma_z == pytest.approx(sigma_z, abs=0.01)


def test_illumination_envelope_keeps_mean_intensity(scene, rng):
    mask = np.sqrt(0.7 + 0.3 * np.sin(2 * np.pi * ROW_FREQUENCIES)) * np.ones(SHAPE)
    y = simulate_hologram(scene, mask, rng, 1, 0)["y"]
    assert build_problem({"y": y}).reduced.unit ** 2 == pytest.approx(np.mean(abs(y) ** 2), 0.02)


def test_integer_aperture_is_normalized(scene, rng):
    measurements = simulate_hologram(scene, APERTURES["round"], rng)
    problem = build_problem(measurements | {"aperture": np.uint8(255 * measurements["aperture"])})
    np.testing.assert_array_equal(problem.operator.mask, APERTURES["round"])


def test_constant_offset_is_removed(scene, rng):
    y = simulate_hologram(scene, APERTURES["round"], rng)["y"]
    np.testing.assert_array_equal(build_problem({"y": y}).y.view(y.shape), y.astype("c8"))
    np.testing.assert_allclose(build_problem({"y": y + 0.3 - 1j}).y.view(y.shape), y, atol=0.015)


def test_field_without_speckle_is_rejected(scene):
    with pytest.raises(sr.ModelMismatchError, match="specular"):
        sr.reconstruct({"y": np.sqrt(scene) * np.exp(0.5j)})


def test_estimated_aperture_is_saved_and_reusable(run_cli, scene, rng):
    y = simulate_hologram(scene[:48, :48], np.ones((48, 48)), rng, 2, 0)["y"]
    np.save("looks.npy", y := fft.ifft2(fft.fft2(y) * (abs(fft.fftfreq(48)) < 0.3)))
    result = run_cli("task=holography input=looks.npy")
    aperture = np.load(result.output_directory / "aperture" / "looks.npy")
    assert np.mean(aperture != fft.fftshift(abs(fft.fftfreq(48)) < 0.3)) < 0.01
    repeated = sr.reconstruct({"y": y, "aperture": aperture}, full=True)
    np.testing.assert_allclose(repeated.estimate, result.load_array("looks"), atol=1e-4)
    assert not repeated.layers


@pytest.mark.parametrize("mask", [np.ones(SHAPE), APERTURES["round"]])
def test_interval_reaches_zero_below_noise_floor(rng, mask):
    is_object = np.hypot(*(np.indices(SHAPE) - 50)) < 25
    y = simulate_hologram(np.where(is_object, 1, 1e-4), mask, rng, 1)["y"]
    lower, upper = sr.reconstruct({"y": y}, uncertainty=True).intervals
    assert np.median(lower[~is_object]) < 1e-6 < 0.01 < np.median(upper[~is_object])
    assert np.median(lower[is_object]) > 0.8


def test_each_look_may_have_its_own_aperture(scene, rng):
    offsets = [(0.2, 0.2), (-0.2, 0.2), (0.2, -0.2), (0, 0)]
    masks = np.stack(
        [
            np.hypot(ROW_FREQUENCIES - row, COLUMN_FREQUENCIES - column) < 0.3
            for row, column in offsets
        ]
    )
    y, aperture = simulate_hologram(scene, masks, rng)["y"], fft.fftshift(masks, (1, 2))
    estimate, diagnostics = solve_problem(
        {"y": np.moveaxis(y, 0, -1), "aperture": np.moveaxis(aperture, 0, -1)}
    )
    shared_estimate, _ = solve_problem(simulate_hologram(scene, 1.0 * masks[3], rng))
    assert compute_psnr(estimate**2, scene) > compute_psnr(shared_estimate**2, scene) - 0.6
    assert np.mean(estimate**2) == pytest.approx(scene.mean(), rel=0.05)
    assert diagnostics["sigma_z"] == pytest.approx(0.1, rel=0.06)
    assert diagnostics["misfit"] < 0.15
    with pytest.raises(sr.ModelMismatchError, match="different measurement"):
        solve_problem({"y": y, "aperture": aperture[::-1], "sigma_z": 0.1})


def test_missing_or_incorrect_random_aperture_is_rejected(scene, rng):
    measurements = simulate_hologram(scene, rng.random(SHAPE) < 0.5, rng)
    with pytest.raises(sr.InputError, match="aperture"):
        solve_problem({"y": measurements["y"]})
    with pytest.raises(sr.InputError, match="different measurement"):
        solve_problem(measurements | {"aperture": rng.random(SHAPE) < 0.5})


@pytest.mark.parametrize(("shape", "looks"), [((48, 32), 60), ((48, 64), 48), ((64, 64), 20)])
def test_look_axis_is_inferred_from_scene(scene, rng, shape, looks):
    u = scene[: shape[0], 20 : 20 + shape[1]]
    y = simulate_hologram(u, np.ones(shape), rng, looks)["y"]
    for stack in (y, np.moveaxis(y, 0, -1)):
        assert build_problem({"y": stack}).grid.shape == shape


@pytest.mark.parametrize("seed", range(12))
def test_estimate_is_finite_for_any_shape_and_scale(seed):
    rng = np.random.default_rng(seed)
    u = rng.random(rng.choice([1, 2, 9, 31], 2)) ** rng.choice([0, 1, 12]) * (seed > 0)
    task = sr.Holography(
        int(rng.choice([1, 3])), rng.choice([0.1, 0.7, 2]), 0, rng.choice([0, 0.3])
    )
    measurements, scale = sr.simulate(u, task), 10.0 ** rng.integers(-12, 13)
    x = sr.reconstruct(
        measurements | {name: measurements[name] * scale for name in ("y", "sigma_z")}
    )
    assert x.shape == u.shape
    assert 0 <= x.min() <= x.max() < 10 * scale

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from scipy import ndimage

import speckle_runner as sr
from speckle_runner.models.noise import Noise
from speckle_runner.networks.loading import load_despeckler
from speckle_runner.operators.convolution import make_gaussian_kernel
from speckle_runner.priors.base import DenoiserInput
from speckle_runner.runner.metrics.full_reference import compute_psnr


def despeckle_intensity(f, looks=None):
    return sr.despeckle(f, domain="intensity", looks=looks)


def test_despeckler_outperforms_untrained_solvers(image):
    f = sr.simulate(image, sr.Sar())
    learned, *others = (
        compute_psnr(sr.despeckle(f, solver, domain="amplitude", looks=1), image)
        for solver in ("learned", "bcd_log", "lee")
    )
    assert learned > max(others) + 1


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_despeckler_is_scale_equivariant(image, scale):
    f = sr.simulate(image, sr.Sar(domain="intensity"))
    np.testing.assert_allclose(
        despeckle_intensity(scale * f) / scale, despeckle_intensity(f), rtol=1e-3
    )


@pytest.mark.parametrize("looks", [1, 4])
def test_point_targets_keep_peak_and_background(rng, looks):
    f = rng.gamma(looks, 1 / looks, (192, 192))
    f[31::63, 31::63] = 1000
    u = despeckle_intensity(f, looks)
    assert abs(10 * np.log10(u[f == 1000] / 1000)).max() < 1
    assert 0.5 < u[f < 1000].min() < np.percentile(u, 99.9) < 2


def test_step_of_60_db_is_preserved(rng):
    ground_truth = np.kron([[1, 1e6]], np.ones((96, 64)))
    u = despeckle_intensity(ground_truth * rng.gamma(1, 1, ground_truth.shape), 1)
    for half in np.split(u / ground_truth, 2, axis=1):
        assert np.median(half) == pytest.approx(1, abs=0.1)
        assert abs(10 * np.log10(half[:, 2:-2])).max() < 3


@pytest.mark.parametrize(("looks", "bandwidth"), [(1, None), (4, None), (1, 0.7), (4, 0.47)])
def test_flat_speckle_is_removed(looks, bandwidth):
    f = sr.simulate(np.ones((256, 256)), sr.Sar(looks, "intensity", bandwidth=bandwidth))
    u = despeckle_intensity(f)
    assert u.mean() == pytest.approx(f.mean(), rel=0.01)
    assert u.mean() ** 2 / u.var() > 100 * looks


def test_constant_zero_and_text_images_are_preserved(rng):
    np.testing.assert_allclose(despeckle_intensity(np.full((40, 40), 3.0)), 3, rtol=0.01)
    assert despeckle_intensity(np.zeros((40, 40))).max() < 1e-20
    page = Image.new("L", (128, 48), 255)
    ImageDraw.Draw(page).text((4, 8), "Speckle 42", font_size=24)
    text = np.asarray(page) / 255
    assert (
        compute_psnr(
            sr.despeckle(sr.simulate(text, sr.Sar(L=4)), domain="amplitude", looks=4), text
        )
        > 24
    )


def test_large_missing_regions_are_filled(rng):
    f = 5 * rng.gamma(10, 0.1, (128, 128))
    f[20:110, 20:110] = np.nan
    np.testing.assert_allclose(sr.restore(f, looks=10), 5, rtol=0.25)


def test_deblurring_supports_asymmetric_kernel(image, rng):
    kernel = np.zeros((7, 7))
    kernel[3, 3:], kernel[4:, 3] = 2, 1
    blurred = ndimage.convolve(image, kernel, mode="reflect")
    u = sr.restore(blurred * rng.gamma(200, 1 / 200, image.shape), kernel=kernel, looks=200)
    assert compute_psnr(u, image) > compute_psnr(blurred / kernel.sum(), image) + 4


def test_invalid_weight_file_is_rejected(run_cli, image_path):
    assert (
        "safetensors" in run_cli(f"task=sar images={image_path} solver.weights={image_path}").stderr
    )


@pytest.mark.parametrize(("flux", "sigma"), [(1e4, 2), (1e6, 2), (1e6, 1)])
def test_deblurring_preserves_point_source_flux(rng, flux, sigma):
    u = np.ones((64, 64))
    u[30, 33] = flux
    f = ndimage.gaussian_filter(u, sigma) * rng.gamma(30, 1 / 30, u.shape)
    estimate = sr.restore(f, kernel=make_gaussian_kernel(sigma).numpy())
    assert estimate[22:39, 25:42].sum() == pytest.approx(f[22:39, 25:42].sum(), rel=0.05)
    assert estimate[:16].mean() == pytest.approx(1, rel=0.05)


@pytest.mark.parametrize("shift", [(3, 3), (-5, 0), (0, 12)])
def test_deblurring_fills_border_hidden_by_shifted_kernel(rng, shift):
    kernel = np.roll(np.pad(np.ones((3, 3)) / 9, 13), shift, (0, 1))
    f = ndimage.convolve(np.full((64, 64), 2.0), kernel) * rng.gamma(10, 0.1, (64, 64))
    np.testing.assert_allclose(sr.restore(f, kernel=kernel), 2, rtol=0.25)


def test_format_1_weights_reproduce_stored_output():
    """The expected values are release 0.1.0's, for these seeded weights and this image."""
    expected = json.loads(
        (Path(__file__).parents[1] / "stored/format1_despeckler.json").read_text()
    )
    rng = np.random.default_rng(0)
    weights = {
        name: torch.tensor(rng.normal(size=shape) * 0.7 / shape[-1] ** 0.5).half()
        for name, shape in expected["shapes"].items()
    }
    save_file(weights, "old.safetensors")
    s = torch.tensor(rng.gamma(4, 0.25, (1, 1, 12, 12))).float()
    network = load_despeckler("old.safetensors", torch.device("cpu"))
    estimate, spread = network(DenoiserInput(s, Noise(4.0, (0.2, 0.5), 0.3)))
    np.testing.assert_allclose(estimate[0, 0].diagonal(), expected["diagonal"], atol=1e-4)
    assert spread is None


def test_self_ensemble_is_invariant_to_tiling(rng, set_tile_size):
    f, solver = rng.gamma(2, 0.5, (21, 333)), sr.Learned(views=2)
    untiled = sr.despeckle(f, solver, domain="intensity")
    set_tile_size(128)
    assert abs(10 * np.log10(sr.despeckle(f, solver, domain="intensity") / untiled)).max() < 0.05


def test_saturated_point_targets_are_preserved(rng):
    f = rng.gamma(4, 0.25, (96, 96))
    f[15::30, 15::20] = 255
    assert despeckle_intensity(f)[f == 255] == pytest.approx(255, rel=0.2)

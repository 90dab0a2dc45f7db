"""Custom priors, including the examples of docs/priors.md."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import ndimage

import speckle_runner as sr
from speckle_runner.operators.convolution import make_gaussian_kernel
from speckle_runner.runner.metrics.full_reference import compute_psnr

DOCS_PAGE = (Path(__file__).parents[2] / "docs/priors.md").read_text("utf-8")
CODE_BLOCKS = re.findall(r"```python\n(.*?)```", DOCS_PAGE, re.S)


@pytest.fixture(scope="module")
def docs_namespace():
    namespace = {}
    for block in CODE_BLOCKS:
        exec(block, namespace)
    return namespace


def test_non_local_means_recovers_compressed_image(docs_namespace, image):
    x = sr.reconstruct(sr.simulate(image, sr.Ormm()), sr.Auto(prior=docs_namespace["nlm"]))
    assert compute_psnr(x, image) > 24.6


def test_plain_function_is_accepted_as_prior(docs_namespace):
    assert compute_psnr(docs_namespace["x"], docs_namespace["image"] / 255) > 20


@pytest.mark.parametrize(("task", "min_psnr"), [(sr.Inpainting(10), 20.5), (sr.Deblur(10), 18.5)])
def test_gamma_tasks_accept_custom_prior(docs_namespace, image, task, min_psnr):
    kernel = make_gaussian_kernel(2).numpy() if isinstance(task, sr.Deblur) else None
    u = sr.restore(sr.simulate(image, task), sr.Learned(prior=docs_namespace["nlm"]), kernel=kernel)
    assert compute_psnr(u, image) > min_psnr


@pytest.mark.parametrize("looks", [1, 4, 100])
def test_gaussian_prior_passes_correct_sigma_and_preserves_mean(rng, looks):
    def denoise(image, sigma):
        assert image.std() == pytest.approx(sigma, rel=0.1)
        assert 0 <= image.min() < image.max() <= 1
        return ndimage.gaussian_filter(image, 8)

    f, solver = (
        7 * rng.gamma(looks, 1 / looks, (96, 96)),
        sr.Learned(prior=sr.GaussianPrior(denoise)),
    )
    u = sr.despeckle(f, solver, domain="intensity", looks=looks)
    assert u.mean() == pytest.approx(f.mean(), rel=0.03)


def test_gaussian_prior_passes_batched_tensor_to_module(rng):
    class GlobalMean(torch.nn.Module):
        def forward(self, x, sigma):
            return x.mean((2, 3), keepdim=True).expand_as(x)

    solver = sr.Learned(prior=sr.GaussianPrior(GlobalMean()))
    u = sr.despeckle(rng.gamma(9, 1 / 9, (40, 48)), solver, domain="intensity")
    np.testing.assert_allclose(u, 1, rtol=0.05)


def test_config_selects_prior_by_name(run_cli, image_path):
    Path("mine").mkdir()
    Path("mine/my_priors.py").write_text(CODE_BLOCKS[0])
    result = run_cli(
        f"--config-dir mine task=sar task.L=4 images={image_path} solver.prior=my_priors.nlm"
    )
    assert result.metrics.psnr[0] > 22


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ("bm3d", "module.name"),
        ("no_such.thing", "cannot be imported"),
        ("math.pi", "a callable"),
        (lambda s, noise: s[1:], "must return an image of shape"),
        (lambda s, noise: None, "not NoneType"),
    ],
)
def test_invalid_prior_is_rejected(rng, prior, message):
    with pytest.raises(sr.InputError, match=message):
        sr.despeckle(rng.gamma(4, 1, (32, 32)), sr.Learned(prior=prior), domain="intensity")

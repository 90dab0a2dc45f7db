from functools import partial

import numpy as np
import pytest
import torch

import speckle_runner as sr
from speckle_runner.cli.train import main as train
from speckle_runner.models.multilook import likelihood, reduction
from speckle_runner.numerics import tiling
from speckle_runner.operators.convolution import make_gaussian_kernel
from speckle_runner.runner.metrics.full_reference import compute_psnr
from speckle_runner.runtime import devices
from speckle_runner.tasks.multilook.measurement_file import build_problem

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
pytestmark = pytest.mark.filterwarnings("ignore:the solver reached its iteration limit")

CASES = [
    *((sr.Ormm(), name) for name in ("auto", "average", "dncnn", "istanet", "istanet_plus")),
    *((task, sr.DipM3(T=3, T_inner=5)) for task in (sr.Ormm(block=16), sr.Brmm())),
    (sr.Grmm(block=8, complex=True, sigma_z=0.1), "em"),
    (sr.Ormm(block=64), sr.Auto(prior="tv")),
    (sr.Brmm(), "auto"),
    (sr.Brmm(), "dncnn"),
    *((sr.Sar(), name) for name in ("learned", "bcd_log", "lee")),
    (sr.Sar(), sr.BcdLog(r=0.5, beta=4, R="wavelet", T=3, vartheta=1)),
    *((sr.Polsar(), name) for name in ("wishart", "boxcar")),
    (sr.Inpainting(), "learned"),
    (sr.Inpainting(), sr.Bcd(u_step="priorconditioned", T=3, vartheta=1)),
    (sr.Deblur(), "learned"),
    (sr.Deblur(), sr.Bcd(u_step="gradient", T=3, vartheta=1)),
]


def solve_task(measured, task, solver, device):
    if task.model == "multilook":
        return sr.reconstruct(measured, solver, device=device)
    if task.model == "sar":
        return sr.despeckle(measured, solver, domain="amplitude", device=device)
    if task.model == "polsar":
        matrices = sr.despeckle_covariance(measured, solver, device=device)
        return np.sqrt(np.trace(matrices, axis1=2, axis2=3).real)
    kernel = make_gaussian_kernel(2).numpy() if task.name == "deblur" else None
    return sr.restore(measured, solver, kernel=kernel, device=device)


@pytest.mark.parametrize(("task", "solver"), CASES)
def test_solver_ignores_default_device(image, task, solver):
    measured = sr.simulate(image, task)
    with torch.device("meta"):
        with_meta_default = solve_task(measured, task, solver, "cpu")
    np.testing.assert_allclose(
        with_meta_default, solve_task(measured, task, solver, "cpu"), atol=1e-5
    )


@requires_cuda
@pytest.mark.parametrize(("task", "solver"), CASES)
def test_cuda_result_matches_cpu(image, task, solver):
    measured = sr.simulate(image, task)
    cpu, cuda = (
        compute_psnr(solve_task(measured, task, solver, name), image) for name in ("cpu", "cuda")
    )
    assert cuda == pytest.approx(cpu, abs=0.3 if isinstance(solver, sr.DipM3) else 0.1)


@requires_cuda
@pytest.mark.parametrize(
    "command_line", ["network=despeckler", "network=istanet task=ormm", "network=dncnn task=brmm"]
)
def test_training_runs_on_cuda(image, image_path, save_png, command_line):
    save_png("other.png", image.T)
    common = f"images={image_path} validation=other.png steps=2 crop=32 device=cuda"
    assert train([*command_line.split(), *common.split()]) == 0


def test_chunk_size_does_not_change_result(image, monkeypatch):
    measured = sr.simulate(image, sr.Grmm(block=8))
    expected = {solver: sr.reconstruct(measured, solver) for solver in ("em", "vamp")}
    for module in (likelihood, reduction):
        monkeypatch.setattr(module, "get_chunk_elements", lambda _: 1000)
    for solver, estimate in expected.items():
        np.testing.assert_allclose(sr.reconstruct(measured, solver), estimate, atol=1e-4)


@pytest.mark.parametrize("solver", ["auto", "dncnn", "istanet"])
def test_network_tile_size_does_not_change_result(image, monkeypatch, solver):
    measured = sr.simulate(np.tile(image[:32], (1, 5)), sr.Ormm(rate=0.25))
    untiled = sr.reconstruct(measured, solver)
    monkeypatch.setattr(tiling, "TILE_SIZE", 64)
    np.testing.assert_allclose(sr.reconstruct(measured, solver), untiled, atol=2e-3)


@pytest.mark.parametrize("task", [sr.Ormm(), sr.Ormm(complex=True), sr.Holography(), sr.Sar()])
def test_mixed_precision_result_matches_float32(image, monkeypatch, task):
    def solve_simulation():
        measured = sr.simulate(image, task)
        if isinstance(task, sr.Sar):
            return sr.despeckle(measured, domain="amplitude", reference=image)
        return sr.reconstruct(measured, reference=image)

    full = solve_simulation()
    monkeypatch.setattr(devices, "has_fast_bfloat16", lambda _: True)
    for name in (
        "networks.despeckler.MIXED_PRECISION_MIN_PIXELS",
        "networks.noise_maps.MIXED_PRECISION_MIN_PIXELS",
        "solvers.multilook.plug_and_play.MIXED_PRECISION_SOLVE_PIXELS",
    ):
        monkeypatch.setattr(f"speckle_runner.{name}", 1)
    mixed = solve_simulation()
    assert 0 < abs(mixed.estimate - full.estimate).max() < 0.01
    assert mixed.table.psnr[0] == pytest.approx(full.table.psnr[0], abs=0.02)


def test_factorization_disables_tf32_and_autocast(image, monkeypatch, request):
    model = likelihood.Likelihood(build_problem(sr.simulate(image, sr.Ormm(block=8))).reduced)
    expected = model.terms(torch.ones(64, 64))
    precisions, factorize = [], likelihood.compute_inverse_cholesky
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    monkeypatch.setattr(
        likelihood,
        "compute_inverse_cholesky",
        lambda b: precisions.append(matmul.fp32_precision) or factorize(b),
    )
    with torch.autocast("cpu"):
        torch.testing.assert_close(model.terms(torch.ones(64, 64)), expected)
    assert (set(precisions), matmul.fp32_precision) == ({"ieee"}, "tf32")

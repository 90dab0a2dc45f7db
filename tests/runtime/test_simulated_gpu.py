"""The code paths of CUDA, on a simulated GPU."""

from threading import current_thread, main_thread

import numpy as np
import pytest
import torch
from torch import nn

import speckle_runner as sr
from speckle_runner.networks.unet import Conv
from speckle_runner.runner import pipeline
from speckle_runner.runtime.devices import use_mixed_precision
from speckle_runner.runtime.tensor_store import SpooledTensorStore
from speckle_runner.solvers.prior_factory import build_prior
from tests.support.fake_cuda import GPU, simulate_gpu


@pytest.fixture
def gpu():
    with simulate_gpu() as state:
        yield state


@pytest.fixture
def solver_threads(monkeypatch):
    threads, iterate_solver = [], pipeline.iterate_solver
    monkeypatch.setattr(
        pipeline,
        "iterate_solver",
        lambda *arguments: threads.append(current_thread()) or iterate_solver(*arguments),
    )
    return threads


@pytest.fixture
def scene(rng, set_tile_size):
    """Two windows of four tiles for a window filter. The first tile is nodata."""
    set_tile_size(32, 4)
    intensity = rng.gamma(4, 1 / 4, (16, 256))
    intensity[:, :32] = np.nan
    return intensity


def despeckle(scene, solver, device, **options):
    return sr.despeckle(scene, solver, domain="intensity", looks=4, device=device, **options)


def test_concurrent_tiles_give_the_sequential_result_and_record(gpu, scene, solver_threads):
    actual = despeckle(scene, "lee", "cuda", reference=np.ones(scene.shape))
    assert len(solver_threads) == 7
    assert main_thread() not in solver_threads
    expected = despeckle(scene, "lee", "cpu", reference=np.ones(scene.shape))
    np.testing.assert_allclose(actual.estimate, expected.estimate, rtol=1e-5)
    np.testing.assert_allclose(actual.history.psnr, expected.history.psnr, rtol=1e-5)


def test_tiles_are_sequential_if_two_do_not_fit(gpu, scene, solver_threads):
    gpu.free_bytes = 2**22
    despeckle(scene, "lee", "cuda")
    assert set(solver_threads) == {main_thread()}


def test_custom_prior_stays_in_the_calling_thread(gpu, scene, solver_threads):
    despeckle(scene, sr.Learned(prior=lambda s, noise: s), "cuda")
    assert set(solver_threads) == {main_thread()}


def test_error_in_a_concurrent_tile_reaches_the_caller(gpu, scene, monkeypatch):
    def fail(*arguments):
        raise torch.OutOfMemoryError("on a stream")

    monkeypatch.setattr(pipeline, "iterate_solver", fail)
    with pytest.raises(torch.OutOfMemoryError, match="on a stream"):
        despeckle(scene, "lee", "cuda")


def test_store_keeps_copies_on_the_gpu_until_it_is_full(gpu):
    values = torch.arange(6.0, device=GPU).view(2, 3)
    store = SpooledTensorStore(values)
    store["first"] = values
    gpu.free_bytes = 0
    store["second"] = values.add_(1)
    store["first"].zero_()
    assert (list(store._gpu_tensors), list(store._slots)) == (["first"], ["second"])
    assert store["first"].is_cuda
    assert store["second"].is_cuda
    assert [float(store[key].sum()) for key in ("first", "second")] == [15, 21]
    gpu.free_bytes = 2**30
    store["second"] = 2 * values
    assert float(store["second"].sum()) == 42


class ScalingDenoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, image, noise):
        return self.gain * image


@pytest.mark.parametrize("wrap", [sr.GaussianPrior, lambda module: module])
def test_custom_module_is_copied_to_the_device(gpu, rng, wrap):
    module, intensity = ScalingDenoiser(), rng.gamma(4, 1 / 4, (16, 16))
    solver = sr.Learned(prior=wrap(module))
    actual, expected = (despeckle(intensity, solver, device) for device in ("cuda", "cpu"))
    np.testing.assert_allclose(actual, expected, rtol=1e-2)
    assert module.gain.is_cpu
    assert build_prior(module, None, torch.device("cpu")).function is module


def test_float32_inference_disables_tf32_without_changing_the_result(gpu, monkeypatch):
    tf32_flags, convolve = [], torch._convolution

    def record_convolution(*args, **kwargs):
        tf32_flags.append(kwargs["allow_tf32"])
        return convolve(*args, **kwargs)

    monkeypatch.setattr(torch, "_convolution", record_convolution)
    layer, x = Conv(2, 3, 3, stride=2).eval(), torch.rand(1, 2, 8, 8)
    expected = layer(x)
    torch.testing.assert_close(layer.to(GPU)(x.to(GPU)).cpu(), expected)
    assert tf32_flags == [False]


def test_mixed_precision_is_bfloat16_on_the_gpu(gpu):
    with use_mixed_precision(GPU):
        assert torch.is_autocast_enabled("cuda")
        assert torch.get_autocast_dtype("cuda") == torch.bfloat16

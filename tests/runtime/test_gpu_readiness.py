"""GPU-specific behaviour, tested on the CPU against a mock of CUDA."""

import os
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import speckle_runner as sr
from speckle_runner.cli.sweep import launch
from speckle_runner.cli.sweep.resources import assign_resources, get_max_parallel_jobs, select_gpu
from speckle_runner.networks.deep_decoder import DeepDecoder
from speckle_runner.runtime import devices
from speckle_runner.studies.kernel_counts import count_kernels
from speckle_runner.tasks.multilook.task import simulate

GIB = 2**30
SMALL_JOB = "task.block=8 solver=average images=photo.png"


@pytest.fixture
def gpus(monkeypatch):
    """Mock two GPUs of 16 GiB, and return their mutable state."""
    state = SimpleNamespace(free=[16 * GIB] * 2, reserved=0, allocated=0, current=None)
    mocks = {
        "is_available": lambda: True,
        "device_count": lambda: len(state.free),
        "mem_get_info": lambda device: (state.free[device.index or 0], 16 * GIB),
        "memory_reserved": lambda _: state.reserved,
        "memory_allocated": lambda _: state.allocated,
        "set_device": lambda device: setattr(state, "current", device),
    }
    for name, mock in mocks.items():
        monkeypatch.setattr(torch.cuda, name, mock)
    monkeypatch.setattr(devices, "_process_counts", {})
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    return state


def test_kernel_counter_distinguishes_launches_views_and_syncs():
    x = torch.ones(4)
    counter = count_kernels(
        lambda: (x.view(2, 2).T + 1, x.mul_(2), float(x.sum()), x[x > 0], x.tolist())
    )
    assert (counter.launch_count, counter.sync_count) == (6, 3)


def test_decoder_step_has_no_allocation_or_sync():
    target = torch.rand(3, 16, 16, generator=torch.Generator().manual_seed(0))
    decoder = DeepDecoder(target, torch.Generator(), 1e-3, 0.0)
    decoder.fit(target, 1)
    counter = count_kernels(decoder.step)
    assert (counter.allocation_count, counter.sync_count) == (0, 0)
    assert 0 < counter.launch_count <= 67


def test_bcd_log_sync_count_is_bounded(image):
    f = sr.simulate(image, sr.Sar())
    call = partial(sr.despeckle, f, "bcd_log", domain="amplitude", device="cpu")
    call()  # Exclude the one-time loading of the noise estimator's weights.
    assert count_kernels(call).sync_count < 600


@pytest.mark.parametrize("task", [sr.Grmm(block=8), sr.Brmm(block=8)])
def test_simulations_share_one_operator_per_device(image, rng, task):
    first, second = (
        simulate(task, pixels, rng, 0).problem.to(torch.device("meta")).operator
        for pixels in (image, 1 - image)
    )
    assert first is second
    assert first.matrix.is_meta


def test_free_memory_includes_pytorch_cache(gpus):
    gpu = torch.device("cuda:0")
    gpus.free[0], gpus.reserved, gpus.allocated = GIB, 12 * GIB, 5 * GIB
    assert devices.get_free_memory(gpu) == 8 * GIB
    assert devices.get_chunk_elements(gpu) == 8 * GIB // 128


def test_jobs_are_assigned_to_gpus_round_robin():
    assert [select_gpu("cuda", job, 2) for job in range(3)] == ["cuda:0", "cuda:1", "cuda:0"]
    assert select_gpu("cuda:1", 0, 2) == "cuda:1"


def test_jobs_on_one_gpu_get_equal_memory_quotas(gpus):
    device = assign_resources(torch.device("cuda"), job_number=5, job_count=8)
    gpus.reserved = gpus.allocated = GIB
    assert device == gpus.current == torch.device("cuda:1")
    assert devices.get_free_memory(device) == 3 * GIB


def test_fullest_gpu_limits_parallel_jobs(gpus):
    gpus.free[0] = 7 * GIB
    job_counts = [get_max_parallel_jobs(64, {name}) for name in ("auto", "cuda:0", "cuda:1", "cpu")]
    assert job_counts == [4, 2, 5, 64]
    gpus.free[0] = 0
    assert get_max_parallel_jobs(64, {"cuda"}) == 1


@pytest.mark.usefixtures("image_path", "disable_charts")
def test_joblib_job_count_is_limited_by_gpu_memory(gpus, run_cli, monkeypatch):
    launches, gpus.free = [], [4 * GIB] * 2

    def record_launch(config, worker, assignments):
        launches.append((config.hydra.launcher.n_jobs, worker.jobs_per_machine))
        return []

    monkeypatch.setattr(launch, "_launch_with_hydra", record_launch)
    result = run_cli(f"{SMALL_JOB} launcher=joblib hydra.launcher.n_jobs=16 seed=range(5)")
    assert launches == [(2, 2)]
    assert "2 of the jobs at a time" in result.stderr


@pytest.mark.parametrize(
    ("visible", "gpus_per_node", "expected"),
    [(None, 1, None), ("2,3", "null", "2,3"), ("2,3", 0, "submitit's")],
)
@pytest.mark.usefixtures("image_path", "disable_charts")
def test_local_jobs_inherit_visible_devices(run_cli, monkeypatch, visible, gpus_per_node, expected):
    observed = []

    def run_first_job(config, worker, assignments):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "submitit's")
        worker(0, assignments[0])
        observed.append(os.environ.get("CUDA_VISIBLE_DEVICES"))
        return []

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    if visible is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(launch, "_launch_with_submitit", run_first_job)
    launcher = f"hydra/launcher=submitit_local hydra.launcher.gpus_per_node={gpus_per_node}"
    run_cli(f"-m {SMALL_JOB} device=cpu {launcher}")
    assert observed == [expected]

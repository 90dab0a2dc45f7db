"""Allocation of one machine's cores and GPUs to the parallel jobs of a sweep."""

import math
import multiprocessing
import os
import re
from collections.abc import Collection
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

# Half a GiB for a process's CUDA context, and twice the peak of a megapixel job on the CPU.
GPU_BYTES_PER_JOB = 3 * 2**30


def count_cores() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_max_parallel_jobs(requested: int, device_names: Collection[str]) -> int:
    """Limit `requested` to the number of jobs that fit in GPU memory when distributed evenly."""
    import torch

    from speckle_runner.runtime.devices import get_free_memory, select_device

    job_count = requested
    for device in map(select_device, device_names):
        if device.type == "cuda":
            indices = range(torch.cuda.device_count()) if device.index is None else [device.index]
            min_free = min(get_free_memory(torch.device("cuda", index)) for index in indices)
            job_count = min(job_count, max(1, len(indices) * (min_free // GPU_BYTES_PER_JOB)))
    return job_count


def assign_resources(device: "torch.device", job_number: int, job_count: int) -> "torch.device":
    """Limit this process to its quota among `job_count` parallel jobs, and return its device."""
    import torch

    from speckle_runner.runtime.devices import assign_gpu

    torch.set_num_threads(max(1, count_cores() // job_count))
    if device.type != "cuda":
        return device
    gpu_count = torch.cuda.device_count() if device.index is None else 1
    device = torch.device(select_gpu(str(device), job_number, gpu_count))
    assign_gpu(device, math.ceil(job_count / gpu_count))
    return device


def select_gpu(device: str, job_number: int, gpu_count: int) -> str:
    """Resolve "cuda" round-robin: by worker number in a process pool, otherwise by job number."""
    if device != "cuda":
        return device
    worker_number = re.search(r"\d+$", multiprocessing.current_process().name)
    return f"cuda:{(int(worker_number[0]) if worker_number else job_number) % gpu_count}"

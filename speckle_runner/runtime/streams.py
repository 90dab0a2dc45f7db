"""Running independent jobs concurrently on one GPU, each in a thread with its own CUDA stream."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from threading import local

import torch

_thread_state = local()


def map_on_streams[Job, Result](
    function: Callable[[Job], Result], jobs: Iterable[Job], device: torch.device, stream_count: int
) -> Iterator[Result]:
    """Yield `function(job)` for each job, in order, running up to `stream_count` at a time.

    A job's transfers and synchronisations block its own stream only, so they overlap the kernels
    of other jobs, as does its work on the host. A result's tensors are ready on every stream.
    """
    # The current device is local to a thread.
    index = torch.cuda.current_device() if device.index is None else device.index

    def run_job(job: Job) -> Result:
        if not hasattr(_thread_state, "stream"):
            torch.cuda.set_device(index)
            _thread_state.stream = torch.cuda.Stream(index)  # type: ignore[no-untyped-call]
        with torch.cuda.stream(_thread_state.stream):
            result = function(job)
        _thread_state.stream.synchronize()
        return result

    torch.cuda.synchronize(index)  # The jobs may read tensors from the caller's stream.
    return _get_executor(index, stream_count).map(run_job, jobs)


@cache
def _get_executor(device_index: int, stream_count: int) -> ThreadPoolExecutor:
    """Reuse the threads, because cuDNN caches its plans by thread, and PyTorch memory by stream."""
    # PyTorch loads its linear algebra library on first use, which fails in two threads at once.
    torch.linalg.cholesky_ex(torch.ones(1, 1, device=torch.device("cuda", device_index)))
    return ThreadPoolExecutor(stream_count, f"speckle-cuda{device_index}")

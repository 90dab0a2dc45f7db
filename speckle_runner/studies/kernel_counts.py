"""Counting, on the CPU, the kernel launches and host synchronisations of a solver on a GPU.

Each computing operation counts as one launch, although CUDA splits a few into several. It also
counts as a synchronisation if the host needs its result, or the result's size, to continue.
"""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import speckle_runner as sr
from speckle_runner.settings.base import TaskSettings
from speckle_runner.studies.api_calls import build_api_call
from speckle_runner.studies.timed_cases import TASKS
from speckle_runner.studies.timing import Rows

ALLOCATION_OPS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
METADATA_OPS = {"_unsafe_view", "lift_fresh", "resize_", "unsafe_split", "squeeze_", "unsqueeze_"}
SYNC_OPS = {
    *("_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "_linalg_check_errors"),
    *("nonzero", "masked_select", "_unique2", "unique_consecutive", "bincount"),
    *("_linalg_eigh", "_linalg_svd"),
}
HOST_TRANSFERS = (torch.Tensor.numpy, torch.Tensor.tolist)
DIP_ITERATIONS = 200


class KernelCounter(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """A context manager that counts operations. An allocation is an out-of-place operation."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.launch_count = self.sync_count = self.allocation_count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if not func.is_view and name not in METADATA_OPS:
            is_masked = name in ("index", "index_put_") and any(
                index is not None and index.dtype == torch.bool for index in args[1]
            )
            self.sync_count += name in SYNC_OPS or is_masked
            self.launch_count += name not in ALLOCATION_OPS
            self.allocation_count += not func._schema.is_mutable
        return func(*args, **(kwargs or {}))


class _TransferCounter(TorchFunctionMode):
    """Counts transfers to the host, which on the CPU copy nothing and bypass the dispatcher."""

    def __init__(self, counter: KernelCounter) -> None:
        super().__init__()
        self.counter = counter

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.counter.sync_count += func in HOST_TRANSFERS
        return func(*args, **(kwargs or {}))


def count_kernels(call: Callable[[], object]) -> KernelCounter:
    """Count all tensor operations of `call`, including those that always run on the host."""
    counter = KernelCounter()
    with _TransferCounter(counter), counter:
        call()
    return counter


def tabulate_kernel_counts(options: Namespace, temp_directory: Path) -> Rows:
    """Count one API call for each default solver, and for `bcd_log` and `dipm3`."""
    side = 64 if options.quick else 256
    cases: list[tuple[TaskSettings, str, int]] = [
        (sr.Sar(), "bcd_log", 64),
        *((task, solver, side) for task, solver in TASKS),
    ]
    for task, solver, size in cases:
        counter = count_kernels(build_api_call(task, solver, size, device="cpu"))
        yield _build_row(task.name, solver, size, counter.launch_count, counter.sync_count)
    # All outer iterations have the same count, so T=1 and T=2 separate it from the setup.
    one, two = (
        count_kernels(build_api_call(sr.Ormm(), sr.DipM3(T=t), side, device="cpu")) for t in (1, 2)
    )
    launch_count = one.launch_count + (DIP_ITERATIONS - 1) * (two.launch_count - one.launch_count)
    sync_count = one.sync_count + (DIP_ITERATIONS - 1) * (two.sync_count - one.sync_count)
    yield _build_row("ormm", "dipm3", side, launch_count, sync_count)


def _build_row(
    task: str, solver: str, side: int, launch_count: int, sync_count: int
) -> dict[str, object]:
    return {
        "Task": task,
        "Solver": solver,
        "Side": side,
        "Launches": launch_count,
        "Waits": sync_count,
    }

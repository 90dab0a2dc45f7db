"""Memory estimates, checks made before allocation, and process-wide resource settings."""

import ctypes
import math
import os
import sys

import psutil

from speckle_runner.errors import ResourceLimitError

UNITS = {"GiB": 2**30, "MB": 10**6}
# The peak of the most demanding Gamma solver, in float64 and with a blur operator.
SOLVER_BYTES_PER_PIXEL = 400
# For the modules, weights and previews that a run opens later.
RESERVED_FILE_DESCRIPTORS = 64
# Parameter numbers of glibc's `mallopt`.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def tune_allocator() -> None:
    """Configure the allocator of the whole process for large, short-lived tensors.

    By default glibc returns freed tensors to the kernel, which must then fault in and zero the
    pages of the next ones. That can take half the time of a loop over megabyte tensors. This
    function makes glibc retain up to 1 GiB, and makes PyTorch request transparent huge pages,
    unless `THP_MEM_ALLOC_ENABLE` is already set. PyTorch reads that variable once, so call this
    before PyTorch is imported. The commands call it; library functions never do.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(M_MMAP_THRESHOLD, 2**27)
        mallopt(M_TRIM_THRESHOLD, 2**30)


def require_memory(required_bytes: float, operation: str, free_bytes: float | None = None) -> None:
    """Raise a `ResourceLimitError` that names `operation` if it does not fit in memory.

    `free_bytes` defaults to the available memory of the host.
    """
    free_bytes = psutil.virtual_memory().available if free_bytes is None else free_bytes
    if required_bytes > free_bytes:
        required, free = format_sizes(required_bytes, free_bytes)
        raise ResourceLimitError(f"{operation} needs about {required} of memory; {free} is free")


def format_sizes(required_bytes: float, free_bytes: float) -> tuple[str, str]:
    """Format two sizes in one unit, rounding the first up and the second down so they differ."""
    units = ((name, size) for name, size in UNITS.items() if required_bytes >= size)
    unit, unit_bytes = next(units, ("kB", 10**3))
    required = math.ceil(10 * required_bytes / unit_bytes) / 10
    free = math.floor(10 * free_bytes / unit_bytes) / 10
    return f"{required:,.1f} {unit}", f"{free:,.1f} {unit}"


def check_solver_memory(shape: tuple[int, ...]) -> None:
    """Check that a Gamma problem of `shape` fits in memory without tiling."""
    require_memory(
        SOLVER_BYTES_PER_PIXEL * math.prod(shape), f"solving shape {tuple(shape)} without tiling"
    )


def raise_open_file_limit(file_count: int) -> None:
    """Raise the soft limit on open files, often 256 or 1,024, to allow `file_count` more."""
    if sys.platform == "win32":
        return
    import resource

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    required = psutil.Process().num_fds() + file_count + RESERVED_FILE_DESCRIPTORS
    if 0 <= hard_limit < required:
        raise ResourceLimitError(
            f"needs {required} open files, but the hard limit is {hard_limit} (ulimit -Hn)"
        )
    if 0 <= soft_limit < required:
        resource.setrlimit(resource.RLIMIT_NOFILE, (required, hard_limit))


def estimate_factorization_bytes(row_count: int, pixel_count: int) -> int:
    """Estimate the peak memory of reducing a dense A and factorising one block's covariance."""
    return 8 * (4 * row_count * pixel_count + 5 * min(row_count, pixel_count) ** 2)

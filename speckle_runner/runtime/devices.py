"""Device selection, GPU memory quotas and floating-point precision."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache

import torch

from speckle_runner.errors import ParameterError

# Mixed precision changes single pixels by up to 0.1 dB. Smaller images take a fraction of a second
# in float32, and so give the same result on every machine.
MIXED_PRECISION_MIN_PIXELS = 400_000

# The number of processes on each GPU that this process shares.
_process_counts: dict[torch.device, int] = {}


def select_device(name: str) -> torch.device:
    """Resolve `auto`, `cpu`, `cuda` or `cuda:N` to an available device."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ParameterError(
            "device",
            name,
            f"PyTorch {torch.__version__} detects {torch.cuda.device_count()} CUDA devices; "
            "use device=cpu or device=auto",
        )
    return device


def describe_device(device: torch.device) -> str:
    """Describe `device` for the manifest, with its GPU model or its thread count."""
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu ({torch.get_num_threads()} threads)"


def assign_gpu(device: torch.device, process_count: int) -> None:
    """Make `device` the current GPU, with a quota of 1 / `process_count` of its memory."""
    torch.cuda.set_device(device)
    _process_counts[device] = process_count


def get_free_memory(device: torch.device) -> int:
    """Return the bytes that this process may still allocate on a GPU.

    PyTorch's cache is included, although the driver reports it as used.
    """
    free, total = torch.cuda.mem_get_info(device)
    allocated = torch.cuda.memory_allocated(device)
    cached = torch.cuda.memory_reserved(device) - allocated
    return max(0, min(free + cached, total // _process_counts.get(device, 1) - allocated))


def get_chunk_elements(device: torch.device) -> int:
    """Return the number of elements per chunk that fits a CPU's cache or saturates a GPU."""
    if device.type == "cuda":
        # A step holds a few dozen arrays of this size, at four or eight bytes per element.
        return min(2**27, get_free_memory(device) // 128)
    return 2**21


@cache
def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` multiplies in bfloat16 natively. Emulation is slow."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    uses_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return uses_avx512 and torch.cpu._is_avx512_bf16_supported()


@cache
def has_fast_mkl() -> bool:
    """Return whether matrix products on the CPU use MKL's kernels for Intel processors."""
    is_intel = "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
    return is_intel and torch.backends.mkl.is_available()  # type: ignore[no-untyped-call]


def use_mixed_precision(
    device: torch.device, enabled: bool = True
) -> AbstractContextManager[object]:
    """Run convolutions and matrix products in bfloat16, if `device` supports it natively."""
    is_active = enabled and has_fast_bfloat16(device)
    return torch.autocast(device.type, torch.bfloat16) if is_active else nullcontext()


@contextmanager
def use_full_precision(device: torch.device) -> Iterator[None]:
    """Run matrix products in IEEE float32, even if the caller has enabled TF32 or autocast."""
    matmul = torch.backends.cuda.matmul
    previous, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        # The getter reports an inherited value as its own, and assigning it would end inheritance.
        matmul.fp32_precision = "none"
        if matmul.fp32_precision != previous:
            matmul.fp32_precision = previous


@contextmanager
def use_float32_defaults() -> Iterator[None]:
    """Suspend the caller's autocast context and default dtype."""
    previous_dtype = torch.get_default_dtype()
    with ExitStack() as stack:
        if previous_dtype != torch.float32:
            stack.callback(torch.set_default_dtype, previous_dtype)
            torch.set_default_dtype(torch.float32)
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield

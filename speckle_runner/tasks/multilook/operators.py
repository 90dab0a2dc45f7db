"""The sensing operators of the simulated multilook tasks."""

from functools import lru_cache
from pathlib import Path

import numpy as np
import torch

from speckle_runner.errors import ParameterError
from speckle_runner.io.arrays.files import read_npy
from speckle_runner.io.files import hash_file, wrap_read_errors
from speckle_runner.operators.sensing.base import SensingOperator
from speckle_runner.operators.sensing.fourier import RandomFourier
from speckle_runner.operators.sensing.matrix import (
    MatrixOperator,
    make_brmm_blur,
    make_convolution_matrix,
)
from speckle_runner.runtime.memory import estimate_factorization_bytes, require_memory
from speckle_runner.settings.tasks import Brmm, SimulatedMultilook
from speckle_runner.tasks.kernel_file import read_kernel


def build_operator(settings: SimulatedMultilook, seed: int) -> SensingOperator:
    """Build A. The last one is cached, so that the images of a run share its decomposition."""
    side = settings.block
    if not (isinstance(settings, Brmm) and settings.kernel):
        shape = (settings.matrix_count, settings.row_count, side**2)
        return _draw_operator(settings.name, side, shape, settings.stores_matrix, seed)
    path = Path(settings.kernel)
    with wrap_read_errors(path, "a kernel"):
        content_hash = hash_file(path)
    operator = _load_blur(path, content_hash, side, settings.L)
    requirement = "true, since task.kernel is complex"
    settings.require("complex", settings.complex or not operator.dtype.is_complex, requirement)
    return operator


@lru_cache(maxsize=1)
def _draw_operator(
    task_name: str, side: int, shape: tuple[int, int, int], is_stored: bool, seed: int
) -> SensingOperator:
    rng, (_, m, n) = np.random.default_rng(seed), shape
    if task_name == "brmm":
        return make_brmm_blur(side)
    if not is_stored:
        signs = torch.from_numpy(rng.choice(np.array([-1, 1], np.float32), n))
        frequencies = torch.from_numpy(1 + rng.permutation((n - 1) // 2))
        return RandomFourier(signs, RandomFourier.list_rows(n, frequencies)[:m].sort().values)
    matrices = torch.empty(shape, dtype=torch.float32, device="cpu")
    for matrix in matrices:
        gaussian = torch.from_numpy(rng.standard_normal((m, n)))
        matrix.copy_(gaussian if task_name == "grmm" else torch.linalg.qr(gaussian.T).Q.T)
    return MatrixOperator(matrices)


@lru_cache(maxsize=1)
def _load_blur(path: Path, content_hash: str, side: int, look_count: int) -> MatrixOperator:
    """Read and validate a kernel, or one for each look. `content_hash` only keys the cache."""
    with wrap_read_errors(path, "a kernel"):
        values = read_npy(path) if path.suffix.lower() == ".npy" else read_kernel(path)
    kernels = np.array(values, ndmin=3)
    if kernels.ndim > 3 or len(kernels) not in (1, look_count):
        reason = f"has shape {values.shape}; expected (height, width), or task.L={look_count} such"
        raise ParameterError("task.kernel", path, f"{reason} kernels along the first axis")
    if kernels.dtype.kind not in "biufc" or not np.isfinite(kernels).all():
        raise ParameterError("task.kernel", path, "must contain only finite numbers")
    required_bytes = len(kernels) * estimate_factorization_bytes(side**2, side**2)
    require_memory(required_bytes, f"task.block={side} with {len(kernels)} kernels")
    taps = kernels.astype(np.complex128) if kernels.imag.any() else kernels.real.astype(np.float64)
    operator = make_convolution_matrix(torch.from_numpy(taps), side)
    if not operator.matrix.any():
        raise ParameterError("task.kernel", path, f"is zero within a block of {side} pixels")
    return operator

"""Sensing operators that are stored as dense matrices."""

import math
from functools import cached_property
from typing import Self, override

import torch
from torch import Tensor

from speckle_runner.numerics.dense import compute_squared_magnitude, multiply_transposed
from speckle_runner.operators.sensing.base import Decomposition, SensingOperator
from speckle_runner.operators.sensing.mixing import (
    MIN_RELATIVE_LEVERAGE,
    Mixing,
    classify_mixing,
    get_even_indices,
)
from speckle_runner.runtime.devices import get_free_memory
from speckle_runner.runtime.memory import estimate_factorization_bytes, require_memory

# The paper's taps are exp(-x² / 2σ²) with σ = 10, at x = -10, -8, ..., 10, so σ is 5 taps.
BLUR_RADIUS, BLUR_TWICE_VARIANCE = 5, 50
# Rows whose cosines are below this are orthogonal to the precision of float32.
ORTHOGONALITY_TOLERANCE = 1e-6
# Up to this condition number, the eigenvectors of AAᴴ give the SVD to ten digits, several times
# faster than a direct SVD.
MAX_GRAM_CONDITION = 1e3
# A prime, so that the pixels sampled to classify the mixing do not align in a block.
MIXING_SAMPLE_COUNT = 61
# Column gains are unequal if the leverages' variance exceeds this multiple of a Gaussian matrix's.
UNEQUAL_GAIN_THRESHOLD = 2.5
# Each iteration reduces the error of the log gains severalfold, unless the gains span decades.
MAX_BALANCING_ITERATIONS, BALANCING_TOLERANCE = 8, 0.03


class MatrixOperator(SensingOperator):
    """A dense matrix.

    Parameters
    ----------
    matrix : Tensor, shape (m, n) or (looks, m, n)
        A, real or complex; or one A for each look.
    """

    is_stored = True

    def __init__(self, matrix: Tensor) -> None:
        self.matrix = matrix.reshape(-1, *matrix.shape[-2:])
        self.matrix_count, self.m, self.n = self.matrix.shape
        self.dtype, self.device = matrix.dtype, matrix.device
        self._copies: dict[torch.device, Self] = {}

    @override
    def apply(self, x: Tensor) -> Tensor:
        return multiply_per_look(x, self.matrix.mT)

    @override
    def adjoint(self, y: Tensor) -> Tensor:
        return multiply_per_look(y, self.matrix.conj())

    @override
    def to_dense(self) -> Tensor:
        return self.matrix

    @override
    def compute_leverages(self, weights: Tensor) -> Tensor:
        return multiply_per_look(weights, compute_squared_magnitude(self.matrix))

    @override
    def estimate_mixing(self, weights: Tensor) -> Mixing:
        """Measure the mixing among the observed pixels, after normalising their gains."""
        looks = get_even_indices(len(self.matrix), 3, self.device)
        a = self.matrix[looks] * weights.expand(len(self.matrix), -1)[looks, :, None].sqrt()
        leverages = compute_squared_magnitude(a).sum(1).mean(0)
        is_observed = leverages > MIN_RELATIVE_LEVERAGE * leverages.max()
        # With orthonormal rows, the interference of a column of leverage p scales as p (1 - p).
        scales = (leverages * (1 - leverages).clamp_min(0.1))[is_observed]
        a = a[..., is_observed] * (scales.max() / scales).sqrt()
        pixels = get_even_indices(a.shape[-1], MIXING_SAMPLE_COUNT, self.device)
        interference = compute_squared_magnitude(a[..., pixels].mH @ a)
        return classify_mixing(interference.scatter_(2, pixels.expand(len(a), -1)[..., None], 0))

    @override
    def compute_decomposition(self) -> Decomposition:
        return self._decomposition

    @cached_property
    def _decomposition(self) -> Decomposition:
        required_bytes = len(self.matrix) * estimate_factorization_bytes(self.m, self.n)
        free_bytes = get_free_memory(self.device) if self.matrix.is_cuda else None
        require_memory(required_bytes, f"the SVD of A of shape {self.m} x {self.n}", free_bytes)
        matrix = self.matrix.to(torch.promote_types(self.dtype, torch.float64))
        svd = _compute_svd(matrix)
        gains = _estimate_column_gains(svd) if self.m < self.n else None
        if gains is None:
            return svd
        return _compute_svd(matrix * torch.where(gains > 0, 1 / gains, 0))._replace(gains=gains)

    @override
    def select_looks(self, indices: Tensor) -> Self:
        return self if len(self.matrix) == 1 else type(self)(self.matrix[indices])

    @override
    def to(self, device: torch.device) -> Self:
        """Return a cached copy, so that later images with the same A reuse its decomposition."""
        if self.device == device:
            return self
        if device not in self._copies:
            self._copies[device] = self._copy_to_device(device)
        return self._copies[device]

    def _copy_to_device(self, device: torch.device) -> Self:
        return type(self)(self.matrix.to(device))


def _compute_svd(matrix: Tensor) -> Decomposition:
    """Compute the SVD, from AAᴴ if the rows are orthogonal or well conditioned."""
    if matrix.shape[1] <= matrix.shape[2]:
        gram = matrix @ matrix.mH
        norms = gram.diagonal(dim1=1, dim2=2).real.sqrt()
        max_cosine = (gram / (norms[:, None] * norms[..., None])).tril(-1).abs().max()
        if max_cosine < ORTHOGONALITY_TOLERANCE:
            return Decomposition(None, norms, MatrixOperator(matrix / norms[..., None]))
        # The Cholesky pivots detect most ill-conditioned matrices, at a tenth of the cost of eigh.
        factor, info = torch.linalg.cholesky_ex(gram)
        pivots = factor.diagonal(dim1=1, dim2=2).real
        if not info.any() and pivots.min() * MAX_GRAM_CONDITION > pivots.max():
            eigenvalues, u = torch.linalg.eigh(gram)
            if (eigenvalues[:, 0] * MAX_GRAM_CONDITION**2 > eigenvalues[:, -1]).all():
                rows = MatrixOperator(u.mH @ matrix / eigenvalues[..., None].sqrt())
                return Decomposition(MatrixOperator(u.mH), eigenvalues.sqrt(), rows)
    u, values, vh = torch.linalg.svd(matrix, full_matrices=False)
    return Decomposition(MatrixOperator(u.mH), values, MatrixOperator(vh))


def _estimate_column_gains(svd: Decomposition) -> Tensor | None:
    """Find the gains g for which A diag(1/g) gives all pixels the same leverage.

    The result is None if the gains are equal, or if A does not mix evenly. For a random A, the odds
    p / (1 - p) of a pixel's leverage p are proportional to its g², so each iteration divides by
    them. Unlike the column norms, leverages are invariant to transformations of the rows.
    """
    # The singular vectors of singular values that are zero in float32 are arbitrary.
    is_resolved = svd.values > torch.finfo(torch.float32).eps * svd.values.max()
    rows = svd.rows.to_dense() * is_resolved[..., None]
    leverages = compute_squared_magnitude(rows).sum(1).mean(0)
    rank = float(is_resolved.sum()) / len(rows)
    if not rank:
        return None
    null_variance = 2 * (1 - rank / len(leverages)) / (rank * len(rows))
    is_equal = leverages.var() <= UNEQUAL_GAIN_THRESHOLD * null_variance * leverages.mean().square()
    is_observed = leverages > MIN_RELATIVE_LEVERAGE * leverages.max()
    if is_equal and is_observed.all():
        return None
    if MatrixOperator(rows).estimate_mixing(is_resolved.double()) is not Mixing.EVEN:
        return None
    rows, leverages = rows[..., is_observed], leverages[is_observed]
    squared_gains, padding = torch.ones_like(leverages), torch.diag_embed(~is_resolved)
    for _ in range(MAX_BALANCING_ITERATIONS):
        odds = leverages / (1 - leverages).clamp_min(1e-3)
        squared_gains *= odds / odds.mean()
        if odds.log().std() < BALANCING_TOLERANCE:
            break
        scaled = rows * squared_gains.rsqrt()
        factor = torch.linalg.cholesky(scaled @ scaled.mH + padding)
        orthonormal = torch.linalg.solve_triangular(factor, scaled, upper=False)
        leverages = compute_squared_magnitude(orthonormal).sum(1).mean(0)
    gains = (squared_gains / squared_gains.mean()).sqrt()
    return gains.new_zeros(len(is_observed)).masked_scatter_(is_observed, gains)


class SeparableOperator(MatrixOperator):
    """The Kronecker product of a square `factor` with itself, which filters rows and columns."""

    def __init__(self, factor: Tensor) -> None:
        super().__init__(torch.kron(factor, factor))
        self.factor = factor

    @cached_property
    def _decomposition(self) -> Decomposition:
        parts = (part.contiguous() for part in torch.linalg.svd(self.factor))
        u, values, vh = (torch.kron(part, part)[None] for part in parts)
        return Decomposition(MatrixOperator(u.mH), values, MatrixOperator(vh))

    @override
    def _copy_to_device(self, device: torch.device) -> Self:
        return type(self)(self.factor.to(device))


def make_brmm_blur(side: int) -> SeparableOperator:
    """Make the BRMM operator: the paper's 11 normalised Gaussian taps, with zero padding."""
    offsets = torch.arange(side, dtype=torch.float64, device="cpu")
    distance = (offsets - offsets[:, None]).abs()
    tap_offsets = range(-BLUR_RADIUS, BLUR_RADIUS + 1)
    tap_sum = sum(math.exp(-(offset**2) / BLUR_TWICE_VARIANCE) for offset in tap_offsets)
    taps = (-distance.square() / BLUR_TWICE_VARIANCE).exp() * (distance <= BLUR_RADIUS)
    return SeparableOperator(taps / tap_sum)


def make_convolution_matrix(kernels: Tensor, side: int) -> MatrixOperator:
    """Make `scipy.ndimage.convolve(mode="constant")` on a block, for each of the `kernels`.

    `kernels` has the shape (1 or looks, height, width).
    """
    indices = torch.arange(side, device=kernels.device)
    # The last index selects the padded zero, for a pair of pixels beyond the kernel's support.
    row_taps, column_taps = (
        (indices[:, None] - indices + tap_count // 2).clamp(-1, tap_count)
        for tap_count in kernels.shape[1:]
    )
    padded = torch.nn.functional.pad(kernels, (0, 1, 0, 1))
    matrices = padded[:, row_taps[:, None, :, None], column_taps[None, :, None, :]]
    return MatrixOperator(matrices.reshape(-1, side**2, side**2))


def is_brmm_blur(operator: SensingOperator) -> bool:
    """Return whether `operator` equals the BRMM operator up to a scale factor."""
    if not isinstance(operator, MatrixOperator) or operator.matrix.shape[:2] != (1, operator.n):
        return False
    a, blur = operator.matrix, make_brmm_blur(math.isqrt(operator.n)).matrix.to(operator.matrix)
    return a.shape == blur.shape and torch.allclose(a / a[0, 0, 0], blur / blur[0, 0, 0], atol=1e-4)


def multiply_per_look(x: Tensor, matrices: Tensor) -> Tensor:
    """Multiply shapes (blocks, looks, a) and (1 or looks, a, b) in their promoted dtype."""
    if x.is_complex() and not matrices.is_complex():
        return torch.complex(
            multiply_per_look(x.real, matrices), multiply_per_look(x.imag, matrices)
        )
    dtype = torch.promote_types(x.dtype, matrices.dtype)
    x, matrices = x.to(dtype), matrices.to(dtype)
    if len(matrices) == 1:
        product = multiply_transposed(x, matrices[0].T)
    else:
        product = (x.transpose(0, 1) @ matrices).transpose(0, 1)
    return product.to(dtype)  # Under autocast, the product has a narrower dtype.

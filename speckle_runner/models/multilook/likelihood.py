"""The multilook likelihood of a reduced problem and its gradient, by Cholesky factorisation.

With v = x² and B = A diag(v) Aᴴ + diag(noise), the paper's equation 2 and its gradient are

    f = log det B + mean_l y_lᴴ B⁻¹ y_l            ∂f/∂x_j = 2 x_j (d_j - q_j)
    d_j = a_jᴴ B⁻¹ a_j                             q_j = mean_l |a_jᴴ B⁻¹ y_l|²
"""

import math
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from speckle_runner.models.multilook.reduction import ReducedProblem
from speckle_runner.numerics.dense import (
    compute_inverse_cholesky,
    compute_squared_magnitude,
    multiply_transposed,
)
from speckle_runner.operators.sensing.matrix import MatrixOperator
from speckle_runner.runtime.devices import get_chunk_elements, get_free_memory, use_full_precision
from speckle_runner.runtime.memory import require_memory

# Narrower panels need less arithmetic, but their matrix products are disproportionately slower.
MIN_PANEL_ROWS, MAX_PANEL_COUNT = 64, 8
# max(d) · max(v) estimates the condition number of B. Above this, float32 is too inaccurate.
MAX_FLOAT32_CONDITION = 5e3
# Low-SNR rows exceed this noise-to-signal ratio, and together have at most this fraction of the
# total row weight. The loss from not factorising them is the square of that fraction.
LOW_SNR_NOISE_RATIO, MAX_LOW_SNR_WEIGHT = 2.0, 0.05
# Excluding a smaller fraction of the rows saves less time than their separate products cost.
MIN_LOW_SNR_FRACTION = 0.15


class LikelihoodTerms(NamedTuple):
    """The gradient terms d and q, of shape (blocks, n), and the negative log-likelihood."""

    d: Tensor
    q: Tensor
    cost: Tensor
    """f for each block, up to a constant."""


class _RowPartition(NamedTuple):
    """The rows of A, of which only the first `factorized_count` are included in B."""

    a: Tensor
    transposed: Tensor
    noise: Tensor
    factorized_count: int
    bandwidth: int
    """Row i is zero after column i + bandwidth."""


class Likelihood:
    """Exact d, q and f, from one Cholesky factorisation of B per block.

    With `approximate_low_snr_rows`, the rows that noise dominates, such as most rows of a blur, are
    excluded from B. They contribute to d and q, but not to f; see `_backproject_low_snr_rows`.
    """

    def __init__(self, reduced: ReducedProblem, approximate_low_snr_rows: bool = False) -> None:
        self.reduced = reduced
        if reduced.rows is None:
            self._power = torch.linalg.vector_norm(reduced.y, dim=1).square() / reduced.y.shape[1]
            return
        self._matrices, self._noise = reduced.to_dense(), reduced.noise
        self._row_order: Tensor | None = None
        if approximate_low_snr_rows and reduced.noise.any():
            self._noise, row_order = reduced.noise.sort(stable=True)
            self._matrices = self._matrices.take_along_dim(row_order[..., None], 1)
            self._row_order = row_order
        m, n = self._matrices.shape[1:]
        self._bandwidth = n if self._matrices.triu(n - m + 1).any() else n - m
        if self._matrices.is_cuda:
            free_bytes = get_free_memory(self._matrices.device)
            require_memory(8 * self._matrices[0].nbytes, "factorising a block", free_bytes)

    def terms(self, v: Tensor) -> LikelihoodTerms:
        """Compute d, q and f at `v`, of shape (blocks, n), with `ProbedLikelihood`'s interface."""
        if self.reduced.rows is None:
            d = 1 / (v + self.reduced.noise.mean())
            cost = (self._power * d - d.log()).sum(1)
            return LikelihoodTerms(d, self._power * d.square(), cost)
        with use_full_precision(v.device):
            return self._accumulate_terms(v)

    def _accumulate_terms(self, v: Tensor) -> LikelihoodTerms:
        matrix_count = len(self._matrices)
        totals = LikelihoodTerms(*map(torch.zeros_like, (v, v, v[:, 0])))
        for index, looks in enumerate(self.reduced.y.chunk(matrix_count, 1)):
            a = self._matrices[index]
            rows = _RowPartition(a, a.T.contiguous(), self._noise[index], len(a), self._bandwidth)
            row_count = len(a) if self._row_order is None else _count_high_snr_rows(rows.noise, v)
            step = max(1, 2 * get_chunk_elements(v.device) // (row_count * a.shape[1]))
            for start in range(0, len(v), step):
                chunk = slice(start, start + step)
                y = looks[chunk]
                if self._row_order is not None:
                    y = y[..., self._row_order[index]]
                    row_count = _count_high_snr_rows(rows.noise, v[chunk])
                    rows = rows._replace(factorized_count=row_count)
                chunk_terms = _compute_terms(rows, v[chunk], y)
                _recompute_in_float64(chunk_terms, rows, v[chunk], y)
                for total, term in zip(totals, chunk_terms, strict=True):
                    total[chunk].add_(term, alpha=1 / matrix_count)
        return totals


def triangularize_rows(reduced: ReducedProblem) -> ReducedProblem:
    """Rotate the rows of a noiseless problem so that the upper right corner of A is zero.

    The likelihood is unchanged. At m = n/2, `Likelihood` then skips a fifth of its products, which
    amortises the QR decomposition over many iterations.
    """
    rows = reduced.rows
    if not isinstance(rows, MatrixOperator) or len(rows.matrix) > 1 or reduced.noise.any():
        return reduced
    # Reversing both axes turns an upper triangle into a lower triangle.
    q, r = torch.linalg.qr(rows.matrix[0].flip(1))
    y = multiply_transposed(reduced.y, q.flip(1).mH)
    return replace(reduced, y=y.contiguous(), rows=MatrixOperator(r.flip(0, 1)))


def _count_high_snr_rows(noise: Tensor, v: Tensor) -> int:
    """Count the rows, sorted by `noise`, that B must include for the brightest block."""
    signal_power = v.mean(1).max()
    weights = (signal_power + noise).reciprocal()
    is_low_snr = (noise > LOW_SNR_NOISE_RATIO * signal_power) & (
        weights.cumsum(0) - weights > (1 - MAX_LOW_SNR_WEIGHT) * weights.sum()
    )
    low_snr_count = int(is_low_snr.sum())
    return len(noise) - (low_snr_count if low_snr_count > MIN_LOW_SNR_FRACTION * len(noise) else 0)


def compute_whitening_matrix(a: Tensor, v: Tensor, noise: Tensor, bandwidth: int) -> Tensor:
    """Compute the lower triangular C with C B Cᴴ = I, for each row of `v`. It is differentiable.

    B is Hermitian, so only its lower half is formed, panel by panel. Row i of `a` must be zero
    after column i + `bandwidth`.
    """
    b = a.new_empty(len(v), len(a), len(a))
    for top, bottom in _list_panels(len(a)):
        columns = slice(bottom + bandwidth)
        scaled = a[top:bottom, columns].conj() * v[:, None, columns]
        b[:, top:, top:bottom] = multiply_transposed(scaled, a[top:, columns]).mT
    b.diagonal(dim1=1, dim2=2).add_(noise)
    return compute_inverse_cholesky(b)


def compute_cost(c: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Compute f for each block, and B⁻¹ y, from the whitening matrices `c`."""
    solution = _solve_covariance(c, y)
    log_det = -2 * c.diagonal(dim1=1, dim2=2).real.log().sum(1)
    return log_det + torch.linalg.vecdot(y, solution).real.mean(1), solution


def _factorize_covariance(rows: _RowPartition, v: Tensor) -> tuple[Tensor, Tensor]:
    """Compute C with C B Cᴴ = I, and d, the squared column norms of C A."""
    if len(v) > 1 and not v.stride(0):  # v is a broadcast row, so all blocks have the same B.
        c, d = _factorize_covariance(rows, v[:1])
        return c.expand(len(v), -1, -1), d.repeat(len(v), 1)
    a, transposed, noise, m, bandwidth = rows
    c = compute_whitening_matrix(a[:m], v, noise[:m], bandwidth)
    d = torch.zeros_like(v)
    for top, bottom in _list_panels(m):
        columns = slice(bottom + bandwidth)
        product = multiply_transposed(c[:, top:bottom, :bottom], transposed[columns, :bottom])
        d[:, columns] += _compute_column_energies_(product)
    return c, d


def _compute_terms(rows: _RowPartition, v: Tensor, y: Tensor) -> LikelihoodTerms:
    a, transposed, noise, m, _ = rows
    c, d = _factorize_covariance(rows, v)
    (cost, solution), look_count = compute_cost(c, y[..., :m]), y.shape[1]
    backprojection = multiply_transposed(solution, transposed[:, :m].conj())
    if m < len(a):
        posterior_variance = (v * (1 - v * d)).mean(1).clamp_min(0)[:, None, None]
        innovation = y[..., m:] - multiply_transposed(backprojection * v[:, None], a[m:])
        weighted_innovation = innovation / (noise[m:] + posterior_variance)
        correction = _backproject_low_snr_rows(rows, c, v, weighted_innovation)
        backprojection += correction
        d += _compute_column_energies_(correction) / look_count
    return LikelihoodTerms(d, _compute_column_energies_(backprojection) / look_count, cost)


def _backproject_low_snr_rows(
    rows: _RowPartition, c: Tensor, v: Tensor, weighted_innovation: Tensor
) -> Tensor:
    """Compute the contribution of the low-SNR rows A₂ to Aᴴ B⁻¹ y, given the factorised rows A₁.

        (I - A₁ᴴ B₁⁻¹ A₁ V) A₂ᴴ S⁻¹ e        e = y₂ - A₂ V A₁ᴴ B₁⁻¹ y₁

    `weighted_innovation` is S⁻¹ e. Noise dominates the covariance S of e, so S is approximated by
    its diagonal. For any S, this contribution is independent of that of A₁; adding its power to d
    therefore keeps the mean of q/d at 1.
    """
    a, transposed, _, m, _ = rows
    backprojection = multiply_transposed(weighted_innovation, transposed[:, m:].conj())
    solution = _solve_covariance(c, multiply_transposed(backprojection * v[:, None], a[:m]))
    return backprojection.sub_(multiply_transposed(solution, transposed[:, :m].conj()))


def _list_panels(row_count: int) -> list[tuple[int, int]]:
    panel_rows = max(MIN_PANEL_ROWS, math.ceil(row_count / MAX_PANEL_COUNT))
    return list(pairwise([*range(0, row_count, panel_rows), row_count]))


def _solve_covariance(c: Tensor, y: Tensor) -> Tensor:
    """Compute B⁻¹ y = Cᴴ C y for each look."""
    solution = torch.zeros_like(y)
    for top, bottom in _list_panels(c.shape[1]):
        panel = c[:, top:bottom, :bottom]
        solution[..., :bottom] += y[..., :bottom] @ panel.mT @ panel.conj()
    return solution


def _compute_column_energies_(x: Tensor) -> Tensor:
    """Compute Σ_i |x_ij|² for a batch of matrices. A real `x` is overwritten."""
    return (compute_squared_magnitude(x) if x.is_complex() else x.square_()).sum(1)


def _recompute_in_float64(
    terms: LikelihoodTerms, rows: _RowPartition, v: Tensor, y: Tensor
) -> None:
    """Update `terms` in place for the blocks whose B is too ill-conditioned for float32."""
    # The negated comparison also selects the NaN of a failed factorisation.
    block_mask = ~(terms.d.amax(1) * v.amax(1) < MAX_FLOAT32_CONDITION)
    if block_mask.any():
        a = rows.a.to(torch.promote_types(rows.a.dtype, torch.float64))
        rows = rows._replace(a=a, transposed=a.T, noise=rows.noise.double())
        float64_terms = _compute_terms(rows, v[block_mask].double(), y[block_mask].to(a.dtype))
        for term, float64_term in zip(terms, float64_terms, strict=True):
            term[block_mask] = float64_term.to(term.dtype)

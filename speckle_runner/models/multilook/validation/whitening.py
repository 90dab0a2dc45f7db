"""Statistics of whitened looks, for an A that is stored or was inverted."""

from typing import NamedTuple

import torch
from torch import Tensor

from speckle_runner.models.multilook.reduction import ReducedProblem
from speckle_runner.numerics.dense import compute_squared_magnitude, multiply_transposed
from speckle_runner.operators.sensing.mixing import get_even_indices

# More looks increase the cost without a useful gain in sensitivity.
MAX_TEST_LOOKS = 128
# Relative diagonal loading, a few times the rounding error of float32.
RIDGE = 1e-6


class SquaredMisfit(NamedTuple):
    """An estimate of a mean squared misfit, and its standard error."""

    value: float
    std: float

    def get_lower_bound(self, z_score: float) -> float:
        """Return the value minus `z_score` standard errors, clamped at zero."""
        return max(0.0, self.value - z_score * self.std)


class WhitenedLooks(NamedTuple):
    """Looks whose covariance is the identity at the true v."""

    looks: Tensor
    """C y, of shape (blocks, looks, m), where C B Cᴴ = I."""
    factor: Tensor | None
    """The Cholesky factor C⁻¹, or None if A was inverted."""


def whiten_looks(
    reduced: ReducedProblem, v: Tensor, blocks: Tensor, matrix_index: int = 0
) -> WhitenedLooks:
    """Whiten the looks of `blocks` that were measured with the matrix `matrix_index`."""
    y, noise, v = reduced.y[blocks], reduced.noise[matrix_index], v[blocks]
    y = y[:, matrix_index, None] if len(reduced.noise) > 1 else y
    y = y[:, get_even_indices(y.shape[1], MAX_TEST_LOOKS, y.device)]
    if reduced.rows is None:
        return WhitenedLooks(y * (v + noise.mean()).rsqrt()[:, None], None)
    a = reduced.to_dense()[matrix_index]
    b = multiply_transposed(a * v[:, None], a.conj())
    # Diagonal loading at the level of rounding error keeps B positive definite for any v.
    diagonal = b.diagonal(dim1=1, dim2=2)
    diagonal += noise + RIDGE * diagonal.real.amax(1, keepdim=True)
    factor = torch.linalg.cholesky_ex(b).L
    return WhitenedLooks(torch.linalg.solve_triangular(factor, y.mT, upper=False).mT, factor)


def _get_upper_triangle(matrices: Tensor) -> Tensor:
    """Return the entries above the diagonal of each matrix, with shape (blocks, pairs)."""
    _, row_count, column_count = matrices.shape
    rows, columns = torch.triu_indices(row_count, column_count, 1, device=matrices.device)
    return matrices[:, rows, columns]


def compute_cross_excess(z: Tensor, normalize: bool = False) -> SquaredMisfit:
    """Average cross - power² over the blocks of `z`. `normalize` scales each to unit power."""
    if normalize:
        z = z / compute_squared_magnitude(z).mean((1, 2), keepdim=True).sqrt().clamp_min(1e-30)
    gram, m = (z @ z.mH).to(torch.promote_types(z.dtype, torch.float64)), z.shape[2]
    powers = gram.diagonal(dim1=1, dim2=2).real / m
    expected = _get_upper_triangle(powers[:, None] * powers[..., None])
    variance = expected.square().mean() * (1 if z.is_complex() else 2) / expected.numel()
    excess = _get_upper_triangle(compute_squared_magnitude(gram)) / m - expected
    return SquaredMisfit(float(excess.mean()), float(variance.sqrt()))


def compute_shared_correlation(grams: Tensor, m: int) -> float:
    """Compute the part of `cross` that all blocks share: look correlation that was not removed."""
    pairs, block_count = _get_upper_triangle(grams), len(grams)
    if block_count == 1:
        return 0.0
    cross_terms = compute_squared_magnitude(pairs.sum(0)) - compute_squared_magnitude(pairs).sum(0)
    return max(0.0, float(cross_terms.mean()) / (block_count * (block_count - 1) * m))


def compute_irreducible_excess(reduced: ReducedProblem, v: Tensor, blocks: Tensor) -> SquaredMisfit:
    """Compute the part of the squared misfit that no change of v, or of a fitted σ_z, removes.

    The mean of E_l = z_l z_lᴴ - I is the error of the whitened covariance, so for l ≠ k the mean of
    ⟨E_l, E_k⟩ is the squared norm of that error. A change of v_j moves the error along c_j c_jᴴ,
    where c_j is the whitened column, and the span of these directions is projected out. The result
    does not depend on a prior.
    """
    grams, products = [], []
    for block in torch.split(blocks, 1):
        whitened = whiten_looks(reduced, v, block)
        z = whitened.looks[0].to(torch.promote_types(reduced.y.dtype, torch.float64))
        gram, m = z @ z.mH, z.shape[1]
        energies = gram.diagonal().real
        if whitened.factor is None:
            scores = compute_squared_magnitude(z) - 1
            explained = scores @ scores.T
        else:
            explained = _compute_explained_products(reduced, whitened.factor[0].to(z.dtype), z)
        grams.append(gram)
        products.append(
            (compute_squared_magnitude(gram) - energies - energies[:, None] + m - explained) / m
        )
    pairs = _get_upper_triangle(torch.stack(products))
    excess = pairs.mean() - compute_shared_correlation(torch.stack(grams), m)
    # Pairs that share a look are correlated, which the variance of the per-look means measures.
    look_count = len(products[0])
    look_means = torch.stack([(p.sum(1) - p.diagonal()) / (look_count - 1) for p in products])
    variance = max(pairs.square().mean() / pairs.numel(), 2 * look_means.var() / look_means.numel())
    return SquaredMisfit(float(excess), float(variance.sqrt()))


def _compute_explained_products(reduced: ReducedProblem, factor: Tensor, z: Tensor) -> Tensor:
    """Compute ⟨E_l, E_k⟩ within the span of the derivatives with respect to v and a fitted σ_z."""
    columns = torch.linalg.solve_triangular(factor, reduced.to_dense()[0].to(z.dtype), upper=False)
    columns /= torch.linalg.vector_norm(columns, dim=0).clamp_min(1e-30)
    column_energies = compute_squared_magnitude(columns).sum(0)
    scores = compute_squared_magnitude(z.conj() @ columns) - column_energies
    fisher = compute_squared_magnitude(columns.mH @ columns)
    if reduced.noise_profile is not None:
        noise_std = torch.diag(reduced.noise_profile[0].sqrt()).to(z.dtype)
        noise_factor = torch.linalg.solve_triangular(factor, noise_std, upper=False)
        noise_factor /= torch.linalg.matrix_norm(noise_factor @ noise_factor.mH).sqrt()
        noise_energy = compute_squared_magnitude(noise_factor).sum()
        noise_score = compute_squared_magnitude(z.conj() @ noise_factor).sum(1) - noise_energy
        coupling = compute_squared_magnitude(noise_factor.mH @ columns).sum(0)
        scores = torch.cat([scores, noise_score[:, None]], 1)
        last_row = torch.cat([coupling, coupling.new_ones(1)])
        fisher = torch.cat([torch.cat([fisher, coupling[:, None]], 1), last_row[None]])
    fisher.diagonal().add_(RIDGE)
    return scores @ torch.cholesky_solve(scores.T, torch.linalg.cholesky(fisher))

"""Phase linking: the phases θ that best explain a sample covariance matrix as Θ Γ Θᴴ.

Γ holds the real coherences, and Θ = diag(exp(iθ)). Matrices are the last two axes of a tensor.
"""

import torch
from torch import Tensor

from speckle_runner.numerics.dense import compute_batched_eigh

# The smallest eigenvalue of an estimate of Γ, which is not positive definite by construction.
MIN_EIGENVALUE = 0.02
# The amplitude of an image that is missing in a window, for samples of about unit power.
MIN_AMPLITUDE = 0.03
SCORING_ITERATIONS = 3
# In units of the Fisher information of one look. It fixes the phases that the data leave free.
DAMPING = 0.003


def normalize_covariances(covariances: Tensor) -> tuple[Tensor, Tensor]:
    """Return the correlation matrices, and the amplitudes. A missing image is uncorrelated."""
    amplitudes = covariances.diagonal(0, -2, -1).real.sqrt().clamp_min(MIN_AMPLITUDE)
    correlations = covariances / (amplitudes[..., None] * amplitudes[..., None, :])
    correlations.diagonal(0, -2, -1).fill_(1)
    return correlations, amplitudes


def estimate_coherences(correlations: Tensor, looks: Tensor) -> Tensor:
    """Estimate Γ from correlation matrices of `looks` independent samples each."""
    variance = 1 / looks.clamp_min(2)[..., None, None]
    squares = correlations.real.square() + correlations.imag.square()
    return (squares - variance * (1 - squares).square()).clamp_min(0).sqrt()


def invert_coherences(coherences: Tensor, looks: Tensor) -> tuple[Tensor, Tensor]:
    """Return the regularised inverse of Γ, and the logarithm of its determinant."""
    values, vectors = compute_batched_eigh(coherences)
    loading = values.shape[-1] / (8 * looks.clamp_min(1)[..., None])
    values = values.clamp_min(MIN_EIGENVALUE) + loading
    return (vectors / values[..., None, :]) @ vectors.mT, values.log().sum(-1)


def link_phases(correlations: Tensor, coherences: Tensor, precisions: Tensor) -> Tensor:
    """Maximise the likelihood by Fisher scoring, and return exp(i(θ - θ₀)).

    `precisions` is the inverse of `coherences`. The initial phases are accumulated in time order.
    """
    size = correlations.shape[-1]
    phasors, weighted = torch.ones_like(correlations[..., 0]), correlations * coherences**4
    for k in range(1, size):
        phasors[..., k] = ((weighted[..., k, :k] * phasors[..., :k]).sum(-1) + 1e-12).sgn()
    weights = (precisions * coherences).neg()
    weights.diagonal(0, -2, -1).zero_()
    information = torch.diag_embed(weights.sum(-1).clamp_min(0) + DAMPING) - weights
    inverse, products = torch.linalg.inv_ex(information).inverse, precisions * correlations
    for _ in range(SCORING_ITERATIONS):
        gradient = (phasors.conj() * (products @ phasors[..., None])[..., 0]).imag
        step = (inverse @ gradient[..., None])[..., 0].nan_to_num().clamp(-1, 1)
        phasors = phasors * torch.polar(torch.ones_like(step), -step)
    return phasors * phasors[..., :1].conj()


def compute_temporal_coherence(correlations: Tensor, phasors: Tensor) -> Tensor:
    """Compute how well the linked phases explain all measured pairs, from 0 to 1."""
    residuals = (correlations * phasors.conj()[..., None] * phasors[..., None, :]).sgn().triu(1)
    return residuals.sum((-2, -1)).abs() / (residuals != 0).sum((-2, -1)).clamp_min(1)

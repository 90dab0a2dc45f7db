"""Back-projections of a multilook problem, and the scene statistics derived from them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from speckle_runner.models.multilook.problem import MultilookProblem
from speckle_runner.models.multilook.reduction import ReducedProblem
from speckle_runner.numerics.dense import compute_squared_magnitude
from speckle_runner.numerics.filters import compute_multiscale_means
from speckle_runner.operators.sensing.matrix import MatrixOperator
from speckle_runner.operators.sensing.mixing import MIN_RELATIVE_LEVERAGE, Mixing

# The peak estimate is a lower bound, and a looser one if A does not resolve single pixels.
PEAK_MARGIN, COMPRESSIVE_PEAK_MARGIN = 1.05, 1.2
# Speckle exceeds this z-score about twice in an image of 256 × 256 pixels.
PEAK_Z_THRESHOLD = 4.0
# Lower column gains are clamped: compensating them would mainly amplify interference.
MIN_GAIN = 0.1
# This many probes give the block average of a correlation to a few hundredths.
CORRELATION_PROBE_COUNT = 32


class NoisyIntensity(NamedTuple):
    """An intensity s ≈ (v + noise_floor) · Gamma(k, k). Both fields have shape (blocks, n)."""

    s: Tensor
    noise_floor: Tensor


def compute_mean_backprojection(problem: MultilookProblem) -> Tensor:
    """Compute the paper's initial amplitude: mean_l |Aᴴ y_l|, or mean_l |y_l| if A is a blur.

    The result has shape (blocks, n) and the unit of the reduced problem.
    """
    reduced, operator = problem.reduced, problem.operator
    if _is_blur(problem):
        gain = operator.to_dense().sum(-1).max()
        means = [chunk.abs().mean(1) for chunk in torch.split(problem.y, 64)]
        return (torch.cat(means) / (gain * (reduced.unit or 1.0))).float()
    total = torch.zeros(problem.grid.count, operator.n, device=reduced.y.device)
    for blocks, looks in reduced.list_chunks():
        y = reduced.y[blocks, looks]
        power = compute_squared_magnitude(reduced.rows.adjoint(y) if reduced.rows else y)
        if reduced.is_paired:
            total[blocks] += (2 * (power[:, ::2] + power[:, 1::2])).sqrt_().sum(1)
        else:
            total[blocks] += power.sqrt_().sum(1)
    return total / (reduced.y.shape[1] * _get_clamped_gains(reduced))


def _get_clamped_gains(reduced: ReducedProblem) -> Tensor | float:
    return 1.0 if reduced.gains is None else reduced.gains.clamp_min(MIN_GAIN)


def _is_blur(problem: MultilookProblem) -> bool:
    """Return whether A is square and non-negative, with each row's maximum on the diagonal."""
    operator = problem.operator
    if (
        not isinstance(operator, MatrixOperator)
        or operator.m != operator.n
        or operator.dtype.is_complex
    ):
        return False
    a = operator.matrix
    return bool(a.min() >= 0 and (a.diagonal(dim1=1, dim2=2) >= 0.99 * a.amax(-1)).all())


def compute_backprojected_intensity(problem: MultilookProblem) -> NoisyIntensity:
    """Compute the back-projected power, normalised to unit gain for a uniform field."""
    reduced = problem.reduced
    total = torch.zeros(problem.grid.count, problem.operator.n, device=reduced.y.device)
    if reduced.rows is None:
        total += torch.linalg.vector_norm(reduced.y, dim=1).square() / reduced.y.shape[1]
        return NoisyIntensity(total, reduced.noise.mean().expand_as(total))
    weights = 1 / (1 + reduced.noise[None])
    for blocks, looks in reduced.list_chunks():
        backprojection = reduced.rows.adjoint(reduced.y[blocks, looks] * weights)
        total[blocks] += compute_squared_magnitude(backprojection).sum(1)
    gain, noise = (
        reduced.rows.compute_leverages(weights.square() * factor).mean(1)
        for factor in (1, reduced.noise)
    )
    gain = gain.clamp_min(1e-6 * gain.max())
    return NoisyIntensity(total / (gain * reduced.y.shape[1]), (noise / gain).expand_as(total))


def estimate_speckle_correlation(problem: MultilookProblem) -> tuple[float, float]:
    """Estimate the back-projected speckle's correlation between adjacent rows and columns."""
    reduced, probe_count = problem.reduced, CORRELATION_PROBE_COUNT
    if reduced.rows is None or reduced.mixing is Mixing.EVEN:
        return 0.0, 0.0
    shape, generator = (probe_count, *reduced.noise.shape), torch.Generator().manual_seed(0)
    probes = torch.randn(shape, generator=generator, dtype=reduced.y.dtype, device="cpu")
    fields = reduced.rows.adjoint(probes.to(reduced.y.device) / (1 + reduced.noise).sqrt())
    powers = compute_squared_magnitude(fields).sum(0)
    fields = fields * torch.where(powers > MIN_RELATIVE_LEVERAGE * powers.max(), powers.rsqrt(), 0)
    fields = torch.unflatten(fields, -1, problem.grid.block_shape)

    def compute_lag1_correlation(axis: int) -> float:
        pair_count = fields.shape[axis] - 1
        products = fields.narrow(axis, 1, pair_count) * fields.narrow(axis, 0, pair_count).conj()
        mean = float(compute_squared_magnitude(products.sum(0)).mean().nan_to_num())
        return max(0.0, (mean * probe_count - 1) / (probe_count - 1))

    return compute_lag1_correlation(-2), compute_lag1_correlation(-1)


def estimate_peak(problem: MultilookProblem) -> float:
    """Estimate the scene's maximum amplitude, in the unit of the reduced problem.

    The estimate is the largest lower confidence bound of the intensity at four smoothing scales.
    """
    reduced, grid = problem.reduced, problem.grid
    s, noise_floor = compute_backprojected_intensity(problem)
    block_means = (s - noise_floor).mean(1, keepdim=True).clamp_min(0)
    if reduced.mixing is Mixing.EVEN:
        # A fraction 1 - m/n of each pixel's power is interference from the rest of its block.
        rate = float((1 / (1 + reduced.noise)).sum(1).mean()) / problem.operator.n
        s, noise_floor = s / rate, (noise_floor + (1 - rate) * block_means) / rate
    images = torch.stack(
        [grid.picture(blocks / _get_clamped_gains(reduced) ** 2) for blocks in (s, noise_floor)]
    )
    peak, sample_counts = float(block_means.max()), (1, 7, 33, 140)
    valid_mask = torch.ones_like(images, dtype=torch.bool)
    scales = [images, *compute_multiscale_means(images, valid_mask, 3)]
    for (local_mean, local_floor), sample_count in zip(scales, sample_counts, strict=True):
        # The Wilson-Hilferty approximation to an upper quantile of the Gamma distribution.
        quantile = (1 + PEAK_Z_THRESHOLD / 3 / math.sqrt(reduced.gamma_shape * sample_count)) ** 3
        peak = max(peak, float((local_mean / quantile - local_floor).max()))
    margin = PEAK_MARGIN if reduced.rows is None else COMPRESSIVE_PEAK_MARGIN
    return margin * math.sqrt(peak) or 1.0

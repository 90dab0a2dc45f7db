"""Decorrelation of looks that are empty, duplicated, unequal in power or correlated.

The model is y_l = Σ_k T_lk A X w_k + z_l. The look covariance T Tᴴ is estimated from y and
normalised to a mean look power of 1. The looks are then recombined into independent looks.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from speckle_runner.models.multilook.additive_noise import MIN_SINGULAR_VALUE_RATIO, fit_sigma_z
from speckle_runner.numerics.dense import compute_squared_magnitude
from speckle_runner.operators.sensing.base import SensingOperator
from speckle_runner.operators.sensing.mixing import Mixing, get_even_indices

# More looks are whitened in separate groups, so that the cost stays linear in the look count.
MAX_GROUP_LOOKS = 1024
# A χ² is significant above this multiple of its mean, plus a margin for few degrees of freedom.
# An incorrect A doubles or triples χ², and must not be classified as correlated looks.
CHI_SQUARED_FACTOR, CHI_SQUARED_MARGIN = 4.0, 20.0
# With this many samples per look, whitening by the sample covariance loses under 2 % of the looks.
MIN_SAMPLES_PER_LOOK = 25
# Weaker principal components contain only the rounding error of the data or of their covariance.
MIN_COMPONENT_POWER = 1e-4
# With additive noise, a look below this fraction of the mean signal power is treated as empty.
MIN_SIGNAL_FRACTION = 0.03
# The look covariance is estimated from at most this many blocks.
MAX_SAMPLE_BLOCKS = 256


class DecorrelatedLooks(NamedTuple):
    """Looks of shape (blocks, L, rows) whose mean covariance is A diag(v) Aᴴ + diag(noise)."""

    y: Tensor
    noise: Tensor
    effective_looks: float
    """The equivalent number of independent looks."""
    residual_noise: float = 0.0
    """The noise variance estimated from differences of looks, as a multiple of `noise_profile`."""


def find_distinct_looks(y: Tensor, norms: Tensor) -> Tensor:
    """Return the indices of the nonzero, non-duplicate looks. `norms` has shape (blocks, L)."""
    nonzero_looks = norms.amax(0).nonzero()[:, 0].tolist()
    # A few entries of the brightest block serve as a hash key, to limit the full comparisons.
    keys = y[norms.sum(1).argmax()][:, get_even_indices(y.shape[2], 16, y.device)].tolist()
    buckets: dict[tuple[complex, ...], list[int]] = {}
    for look in nonzero_looks:
        bucket = buckets.setdefault(tuple(keys[look]), [])
        if not any(torch.equal(y[:, look], y[:, other]) for other in bucket):
            bucket.append(look)
    indices = sorted(look for bucket in buckets.values() for look in bucket)
    return torch.tensor(indices or range(y.shape[1]), device=y.device)


def decorrelate_looks(
    y: Tensor, noise: Tensor, rows: SensingOperator, noise_profile: Tensor | None
) -> DecorrelatedLooks:
    """Recombine looks into independent looks of equal power; such looks are returned unchanged.

    `y` is in reduced rows, with a mean signal power of 1. `noise_profile` is the relative noise
    variance of the rows if σ_z is neither given nor detected so far, and None otherwise.
    """
    if y.shape[1] == 1 or not y.any():
        return DecorrelatedLooks(y, noise, y.shape[1])
    if len(noise) > 1:
        return _equalize_look_powers(y, noise, rows)
    groups = y.tensor_split(math.ceil(y.shape[1] / MAX_GROUP_LOOKS), 1)
    results = [_whiten_group(group, noise, rows, noise_profile) for group in groups]
    if len(results) == 1:
        return results[0]
    y = torch.cat([result.y for result in results], 1)
    noise = torch.stack([result.noise * result.y.shape[1] for result in results]).sum(0)
    effective_looks = sum(result.effective_looks for result in results)
    return DecorrelatedLooks(y, noise / y.shape[1], effective_looks, results[0].residual_noise)


def _whiten_group(
    y: Tensor, noise: Tensor, rows: SensingOperator, noise_profile: Tensor | None
) -> DecorrelatedLooks:
    """Weight each principal component, of signal power λ_i and noise ν, by λ_i / (λ_i + ν)²."""
    weights = 1 / (1 + noise)
    sample, block_factors = _sample_normalized_blocks(y, noise)
    gram = _compute_gram(sample)
    squared_weights = weights.square()
    effective_rows = float(squared_weights.sum().square() / squared_weights.square().sum())
    max_sample_count = len(sample) * effective_rows
    # The sample count needs a back-projection. Looks that pass at its upper bound skip that cost.
    if _select_covariance_model(gram, max_sample_count) is None:
        return DecorrelatedLooks(y, noise, y.shape[1])
    sample_count = min(max_sample_count, _count_independent_samples(sample, gram, weights, rows))
    covariance = _select_covariance_model(gram, sample_count)
    if covariance is None:
        return DecorrelatedLooks(y, noise, y.shape[1])

    eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
    residual_noise = 0.0
    if noise_profile is not None:
        residual_noise = _estimate_residual_noise(y, eigenvectors, eigenvalues, noise_profile[0])
        noise = residual_noise * noise_profile
    noise_fraction = min(float((squared_weights * noise).mean() * block_factors.mean()), 0.95)
    signals = (eigenvalues - noise_fraction).clamp_min(0)
    look_signals = covariance.diagonal().real - noise_fraction
    min_fraction = MIN_SIGNAL_FRACTION if noise_fraction else MIN_COMPONENT_POWER
    has_signal = look_signals > min_fraction * look_signals.mean()
    signals /= look_signals[has_signal].mean()
    signal_scale = len(look_signals) / int(has_signal.sum())
    mean_noise = float((squared_weights * noise).sum() / squared_weights.sum())
    nu = mean_noise / signal_scale + MIN_COMPONENT_POWER
    component_mask = signals > MIN_COMPONENT_POWER * signals.max()
    signals, eigenvectors = signals[component_mask], eigenvectors[:, component_mask]
    gains = signals / (signals + nu).square()
    gains /= (gains * signals).mean()
    output_powers = gains * (signals + nu)
    whitened = (eigenvectors * gains.sqrt()).mH.to(y.dtype) @ y
    effective_looks = float(output_powers.sum().square() / output_powers.square().sum())
    return DecorrelatedLooks(whitened, noise * float(gains.mean()), effective_looks, residual_noise)


def _sample_normalized_blocks(y: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Sample blocks that have no missing look; also return the factor applied to their powers.

    Noisy rows are down-weighted. Blocks have equal weights unless noise dominates their signal.
    """
    look_counts, weights = y.any(2).sum(1), 1 / (1 + noise)
    complete_blocks = (look_counts == look_counts.max().clamp_min(1)).nonzero()[:, 0]
    blocks = complete_blocks[get_even_indices(len(complete_blocks), MAX_SAMPLE_BLOCKS, y.device)]
    sample = y[blocks].mul_(weights)
    powers = torch.linalg.vector_norm(sample, dim=(1, 2)).square() / sample.shape[1:].numel()
    powers.clamp_min_(1e-30)
    signal_fractions = 1 - (weights.square() * noise).mean() / powers
    block_factors = signal_fractions.clamp_min(MIN_SIGNAL_FRACTION) / powers
    block_factors /= (block_factors * powers).mean()
    return sample.mul_(block_factors.sqrt()[:, None, None]), block_factors


def _compute_gram(sample: Tensor) -> Tensor:
    """Compute the looks' sample covariance in double precision, with a mean diagonal of 1."""
    gram = (sample @ sample.mH).sum(0, dtype=torch.promote_types(sample.dtype, torch.float64))
    return gram / gram.diagonal().real.mean()


def _count_independent_samples(
    sample: Tensor, gram: Tensor, weights: Tensor, rows: SensingOperator
) -> float:
    """Estimate the number of independent samples in `gram`: one per scatterer in a sparse scene.

    A block contributes (tr B)² / tr B², estimated from its back-projected power. Residual speckle
    in that power lowers the count, which biases the test towards leaving the looks unchanged.
    """
    rate = min(1.0, float(weights.sum(1).mean()) / rows.n)
    s = torch.zeros(len(sample), rows.n, device=sample.device)
    chunk_size = 1 if rows.n > 2**16 and len(weights) == 1 else sample.shape[1]
    for looks in torch.split(sample, chunk_size, 1):
        s += compute_squared_magnitude(rows.adjoint(looks)).sum(1)
    powers = s.mean(1)
    contrast = (s / powers[:, None] - 1).square().mean(1).nan_to_num()
    speckle_variance = compute_squared_magnitude(gram).mean() * (1 if sample.is_complex() else 2)
    contrast = (contrast - float(speckle_variance)).clamp_min(0)
    if rows.estimate_mixing(weights) is Mixing.EVEN:
        contrast /= rate  # Only the fraction `rate` of a pixel's power is back-projected to it.
    return rate * rows.n * float(powers.sum().square() / (powers.square() * (1 + contrast)).sum())


def _select_covariance_model(gram: Tensor, sample_count: float) -> Tensor | None:
    """Return the simplest covariance consistent with `gram`, or None if that is the identity.

    Unequal powers and a Markov chain have few parameters, so they are detectable in few samples.
    """
    look_count, powers = len(gram), gram.diagonal().real.clamp_min(1e-12)
    sample_count *= 2 if gram.is_complex() else 1

    def is_significant(errors: Tensor, degrees_of_freedom: float) -> bool:
        chi_squared = sample_count * float(compute_squared_magnitude(errors).sum()) / 2
        return chi_squared > CHI_SQUARED_FACTOR * degrees_of_freedom + CHI_SQUARED_MARGIN

    alpha = (gram.diagonal(-1) / (powers[1:] * powers[:-1]).sqrt()).mean()
    is_markov = is_significant(alpha.expand(2 * (look_count - 1)), 1)
    is_unequal = is_significant(powers - 1, look_count)
    model: Tensor = torch.eye(look_count, dtype=gram.dtype, device=gram.device)
    if is_markov:
        lag_factors = torch.ones_like(gram) * alpha * (1 - MIN_COMPONENT_POWER)
        is_below_diagonal = torch.ones_like(gram, dtype=torch.bool).tril(-1)
        lower = torch.where(is_below_diagonal, lag_factors, 1).cumprod(0)
        model = lower.tril() + lower.tril(-1).mH
    if is_unequal:
        model = model * (powers[:, None] * powers).sqrt()
    is_parametric = is_markov or is_unequal
    if is_parametric and sample_count > MIN_SAMPLES_PER_LOOK * look_count:
        return gram
    factor = torch.linalg.cholesky(model)
    left_whitened = torch.linalg.solve_triangular(factor, gram, upper=False)
    whitened = torch.linalg.solve_triangular(factor, left_whitened.mH, upper=False)
    errors = whitened / whitened.diagonal().real.mean() - torch.eye(look_count, device=gram.device)
    if is_significant(errors, look_count**2 / (1 if gram.is_complex() else 2)):
        return gram
    return model if is_parametric else None


def _estimate_residual_noise(
    y: Tensor, eigenvectors: Tensor, eigenvalues: Tensor, noise_profile: Tensor
) -> float:
    """Estimate the noise in the weakest components, which whitening would amplify to full looks.

    If `noise_profile` varies, σ_z is fitted to their row energies, where the noise is more
    prominent than in a look. Otherwise their power is regressed on the block power: the signal
    scales with it and the noise does not. Even rows rank the blocks and odd rows measure them, so
    that sampling error does not appear as contrast.
    """
    is_weak = eigenvalues < min(2 * float(eigenvalues[0]) + MIN_COMPONENT_POWER, 0.3)
    if not is_weak.any():
        return 0.0
    projection = eigenvectors[:, is_weak].mH.to(y.dtype)
    min_noise, max_noise = noise_profile.min(), noise_profile.max()
    if min_noise > 0 and max_noise > MIN_SINGULAR_VALUE_RATIO**2 * min_noise:
        energy = compute_squared_magnitude(projection @ y).mean(1) / noise_profile
        return fit_sigma_z(energy, energy[:, 0] * 0, noise_profile.double().rsqrt()[None], 0) ** 2
    if len(y) < 4 or y.shape[2] < 2:
        return 0.0
    order = torch.linalg.vector_norm(y[..., ::2], dim=(1, 2)).argsort()
    order = order[y.flatten(1).any(1)[order]]
    halves = [y[half][..., 1::2] for half in order.tensor_split(2)]
    dark_power, bright_power = (float(compute_squared_magnitude(half).mean()) for half in halves)
    weak_dark_power, weak_bright_power = (
        float(compute_squared_magnitude(projection @ half).mean()) for half in halves
    )
    if not bright_power > 1.3 * dark_power:  # The contrast is too low for the regression.
        return 0.0
    slope = (weak_bright_power - weak_dark_power) / (bright_power - dark_power)
    slope = min(0.5, max(0.0, slope))
    variance = (weak_dark_power - slope * dark_power) / (1 - slope)
    return variance / float(noise_profile.mean()) if variance > 0.3 * weak_dark_power else 0.0


def _equalize_look_powers(y: Tensor, noise: Tensor, rows: SensingOperator) -> DecorrelatedLooks:
    """Rescale looks that have individual matrices, and therefore cannot be recombined.

    Their correlation only lowers `effective_looks`.
    """
    weights, look_count = 1 / (1 + noise), y.shape[1]
    blocks = get_even_indices(len(y), 16, y.device)
    sample, block_factors = _sample_normalized_blocks(y[blocks], noise)
    if not len(sample):
        return DecorrelatedLooks(y, noise, look_count)
    gram = _compute_gram(rows.adjoint(sample))
    sample_count = _count_independent_samples(sample, gram, weights, rows)
    variances = gram.diagonal().real.clamp_min(1e-12)
    squared_correlations = compute_squared_magnitude(gram) / (variances[:, None] * variances)
    redundancy = float(squared_correlations.mean()) * look_count - 1
    sampling_error = CHI_SQUARED_FACTOR * (look_count - 1) / sample_count
    effective_looks = look_count / (1 + max(0.0, redundancy - sampling_error))

    squared_weights = weights.square()
    powers = compute_squared_magnitude(sample).mean(0).sum(1) / squared_weights.sum(1)
    noise_powers = (squared_weights * noise).sum(1) / squared_weights.sum(1) * block_factors.mean()
    signals = powers - noise_powers
    chi_squared = sample_count * float(((signals - signals.mean()) / powers).square().sum()) / 2
    threshold = CHI_SQUARED_FACTOR * look_count + CHI_SQUARED_MARGIN
    is_unequal = chi_squared > threshold and signals.mean() > 0
    # Locally mixing matrices may observe different regions, so unequal powers are then expected.
    if not is_unequal or rows.estimate_mixing(weights) is not Mixing.EVEN:
        return DecorrelatedLooks(y, noise, effective_looks)
    relative_powers = (signals / signals.mean()).clamp_min(MIN_SIGNAL_FRACTION)[:, None]
    return DecorrelatedLooks(y / relative_powers.sqrt(), noise / relative_powers, effective_looks)

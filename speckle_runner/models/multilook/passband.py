"""Nonparametric estimates of an aperture's support and taper from a periodogram.

`look_count` is the number of independent samples per frequency, which may be below 1.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.models.multilook.spectrum import (
    ROUNDING_TOLERANCE,
    compute_quantiles,
    smooth_spectrum,
)

# Periodogram samples that are averaged to detect an edge, to refine it, and to estimate a taper.
EDGE_SAMPLES, REFINEMENT_SAMPLES, TAPER_SAMPLES = 150, 12, 2500
# A spectrum is flat if it varies by at most this ratio, after allowing for sampling error.
MAX_FLAT_RATIO = 1.2
# The log-odds, in nats, that a frequency receives from unanimous neighbours.
NEIGHBOR_WEIGHT = 6.0


def estimate_taper(power: Tensor, support: Tensor, noise_floor: float, look_count: float) -> Tensor:
    """Estimate |M| within `support`. It is 1 unless the spectrum varies significantly."""
    # The boundary of the support is uncertain, and would be misclassified as a taper.
    interior = (smooth_spectrum(support, EDGE_SAMPLES / look_count) > 0.9).float()
    interior = interior if interior.any() else support

    def compute_masked_mean(region: Tensor, values: Tensor) -> Tensor:
        sample_count = TAPER_SAMPLES / look_count
        weights = smooth_spectrum(region, sample_count).clamp_min(1e-9)
        return smooth_spectrum(values * region, sample_count) / weights

    signal_power = compute_masked_mean(interior, power)[interior > 0] - noise_floor
    low, high = compute_quantiles(signal_power, 0.05, 0.95)
    if high <= MAX_FLAT_RATIO * math.exp(4 / math.sqrt(TAPER_SAMPLES)) * low:
        return torch.ones_like(power)
    # Smoothing lowers a peak and raises its tails. Iterating on the residual ratio removes this.
    fitted, min_power = torch.ones_like(power), ROUNDING_TOLERANCE * high
    for _ in range(5):
        fitted = (fitted * compute_masked_mean(support, power / fitted)).clamp_min(min_power)
    transmission = (fitted - noise_floor).maximum(fitted / 10) * support
    peak = transmission[transmission > 0.9 * transmission.max()].mean()
    return (transmission / peak).sqrt()


def estimate_support(
    power: Tensor, smoothed: Tensor, noise_floor: float, look_count: float
) -> Tensor:
    """Return 1 in the passband and 0 elsewhere, by a likelihood ratio of Gamma distributions."""
    # Smoothing widens an edge, whose position is near half of the local maximum.
    radius = min(*power.shape, round(math.sqrt(EDGE_SAMPLES / look_count) / 2) + 1)
    local_max = functional.pad(smoothed[None], (radius,) * 4, "circular")
    for window in ((2 * radius + 1, 1), (1, 2 * radius + 1)):
        local_max = functional.max_pool2d(local_max, window, 1)
    threshold = (noise_floor + 0.4 * (local_max[0] - noise_floor)).clamp_min(2 * noise_floor)
    support, sample_count = (smoothed > threshold).float(), 4 * EDGE_SAMPLES / look_count
    for _ in range(4):
        weights = smooth_spectrum(support, sample_count).clamp_min(1e-3)
        passband_mean = smooth_spectrum(power * support, sample_count) / weights
        passband_mean = passband_mean.clamp_min(2 * noise_floor)
        # The looks may share their spectral leakage, hence the square root.
        log_ratio = math.sqrt(max(1, look_count)) * (
            power / noise_floor - power / passband_mean - (passband_mean / noise_floor).log()
        )
        log_prior = NEIGHBOR_WEIGHT * (2 * smooth_spectrum(support, REFINEMENT_SAMPLES) - 1)
        log_ratio = log_ratio.clamp(-1.2 * NEIGHBOR_WEIGHT, 1.2 * NEIGHBOR_WEIGHT)
        log_ratio = (log_ratio + smooth_spectrum(log_ratio, REFINEMENT_SAMPLES)) / 2
        support = (log_ratio + log_prior / 2 > 0).float()
    return support

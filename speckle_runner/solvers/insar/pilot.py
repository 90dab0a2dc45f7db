"""Smooth pilot phases, whose removal turns fringes into a slowly varying phase."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.numerics.patch_spectra import filter_patch_spectra, smooth_spectra
from speckle_runner.numerics.phase import (
    apply_gaussian_filter,
    compute_lag_products,
    integrate_frequencies,
)

# Small patches follow curved fringes, and large ones detect fringes at low coherence.
PATCH_SIZES = (8, 16, 32, 64)
# Where the squared coherence is below this value, the frequency tends to zero.
MIN_LAG_PRODUCT = 1e-3
# The weight of a window three times as wide, which bridges areas without coherence.
WIDE_WINDOW_WEIGHT = 0.02
MEDIAN_WINDOW = 5


def extract_fringes(
    interferogram: Tensor, threshold: float, sizes: Sequence[int] = PATCH_SIZES
) -> Tensor:
    """Keep the spectral peaks whose power exceeds `threshold`, averaged over the patch `sizes`.

    `interferogram` is finite, and its noise has unit variance. Unlike Goldstein's filter, this
    returns almost zero where there is only noise.
    """

    def compute_gain(power: Tensor) -> Tensor:
        return (threshold / smooth_spectra(power)).square_().neg_().add_(1).clamp_min_(0)

    parts = [filter_patch_spectra(interferogram, compute_gain, size) for size in sizes]
    return torch.stack(parts).mean(0)


def extract_dominant_fringe(
    interferogram: Tensor, threshold: float, size: int, exponent: int
) -> Tensor:
    """Keep the highest spectral peak of each patch, if its power exceeds `threshold`.

    The gain is the power relative to that peak, raised to `exponent`.
    """

    def compute_gain(power: Tensor) -> Tensor:
        power = smooth_spectra(power)
        peak = power.amax((-2, -1), keepdim=True).clamp_min(threshold)
        return power.div_(peak).pow_(exponent).mul_(1 - (threshold / peak).square())

    return filter_patch_spectra(interferogram, compute_gain, size, overlap=4)


def fit_smooth_pilot(coherence: Tensor, sigma: float) -> Tensor:
    """Return unit phasors with the local frequencies of `coherence`, smoothed over `sigma`."""
    products = torch.stack(compute_lag_products(coherence))
    wide = apply_gaussian_filter(products, 3 * sigma)
    means = apply_gaussian_filter(products, sigma) + WIDE_WINDOW_WEIGHT * wide
    return integrate_frequencies(*(means + MIN_LAG_PRODUCT).angle())


def fit_median_pilot(coherence: Tensor, sigma: float) -> Tensor:
    """Return unit phasors with the median local frequencies of `coherence`, without its steps."""
    down, right = compute_lag_products(coherence)
    # The last row and the last column have no neighbour, and take the frequency before them.
    down[-1:], right[:, -1:] = down[-2:][:1], right[:, -2:][:, :1]
    frequencies = (torch.stack([down, right]) + MIN_LAG_PRODUCT).angle()
    frequencies = functional.pad(frequencies, 4 * [MEDIAN_WINDOW // 2], mode="replicate")
    for dim in (1, 2):
        frequencies = frequencies.unfold(dim, MEDIAN_WINDOW, 1).median(-1).values
    phasors = torch.polar(torch.ones_like(frequencies), frequencies)
    return integrate_frequencies(*apply_gaussian_filter(phasors, sigma).angle())

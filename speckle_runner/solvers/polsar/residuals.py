"""Tests of an estimate C against the measured matrices S, and the fallbacks where they fail.

Each residual (Sᵢⱼ - Cᵢⱼ) / √(Cᵢᵢ Cⱼⱼ) has mean 0 and variance 1 / L if C is correct.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from speckle_runner.models.noise import Noise
from speckle_runner.models.problem import FitTest
from speckle_runner.models.wishart import MIN_CHANNEL_FRACTION
from speckle_runner.numerics.filters import compute_local_mean
from speckle_runner.numerics.hermitian_layout import get_diagonal_indices, list_elements
from speckle_runner.numerics.patch_spectra import filter_patch_spectra
from speckle_runner.priors.base import DenoiserOutput
from speckle_runner.solvers.goodness_of_fit import compute_fit_test, restore_removed_signal

# Large patches detect weak, straight fringes, and small ones curved fringes.
FRINGE_PATCH_SIZES = (32, 16, 8)
# The power of a Fourier coefficient of speckle exceeds this multiple of its mean once in a million.
MIN_PEAK_RATIO = 14.0
# The sum of the squared weights of `compute_local_mean` at two scales.
LOCAL_MEAN_VARIANCE = (44 / 256) ** 2
# The squared local mean of a channel's residual, relative to its variance, above which the channel
# is despeckled separately. The ratio is at most 1 for a correct estimate.
MAX_BIAS_RATIO = 4.0


class ResidualCheck:
    """The measured planes of a tile, with NaN at nodata, and their noise with a map of looks."""

    def __init__(self, measured: Tensor, noise: Noise) -> None:
        self.measured, self.noise = measured, noise
        self.elements = list_elements(math.isqrt(len(measured)))
        self.diagonal = get_diagonal_indices(len(measured))
        powers = measured[self.diagonal]
        # An empty channel has no speckle, and is treated as missing.
        self.powers = powers.masked_fill(powers <= MIN_CHANNEL_FRACTION * powers.sum(0), torch.nan)
        self.redundancy = noise.compute_redundancy()

    def restore_fringes(self, estimate: Tensor) -> Tensor:
        """Add the significant spectral peaks of each cross term's residual.

        A piecewise-constant signature cancels a phase ramp between two channels.
        """
        estimate, amplitudes = estimate.clone(), estimate[self.diagonal].sqrt()
        for index, (row, column, part) in enumerate(self.elements):
            if part != "real":
                continue
            planes, scale = slice(index, index + 2), amplitudes[row] * amplitudes[column]
            residual = torch.complex(
                *((self.measured[planes] - estimate[planes]) / scale).nan_to_num()
            )
            fringes = torch.zeros_like(residual)
            for size in FRINGE_PATCH_SIZES:
                fringes += filter_patch_spectra(residual - fringes, self._compute_peak_gain, size)
            estimate[planes] += scale * torch.stack([fringes.real, fringes.imag])
        return estimate

    def _compute_peak_gain(self, power: Tensor) -> Tensor:
        threshold = MIN_PEAK_RATIO * self.redundancy * power.mean((-2, -1), keepdim=True)
        return (1 - (threshold / power).square()).nan_to_num(0, 0, 0).clamp_min(0)

    def restore_channels(self, estimate: Tensor, despeckle: Callable[[Tensor], Tensor]) -> Tensor:
        """Replace a channel's power with `despeckle` of that channel, where it is locally biased.

        This recovers the structure of a channel that is too weak to affect the signature's
        filters, or that contains only thermal noise. Where the residual still exceeds the speckle,
        the power then moves towards the measured one. Coherences are unchanged.
        """
        powers = estimate[self.diagonal]
        for f, u in zip(self.powers, powers, strict=True):
            bias = self._measure_bias(f, u)
            if (bias > MAX_BIAS_RATIO).any():
                separate = despeckle(f)
                weight = 1 - MAX_BIAS_RATIO * self._measure_bias(f, separate).clamp_min(1) / bias
                weight = weight.nan_to_num(0, 0, 0).clamp_min(0).sqrt().masked_fill(f.isnan(), 0)
                u *= (separate / u).pow(weight)
        powers = restore_removed_signal(self.powers, DenoiserOutput(powers), self.noise).estimate
        gains = powers / estimate[self.diagonal]
        factors = [(gains[row] * gains[column]).sqrt() for row, column, _ in self.elements]
        return estimate * torch.stack(factors)

    def _measure_bias(self, f: Tensor, u: Tensor) -> Tensor:
        """Return the squared local mean of the residual, relative to its variance under speckle."""
        ratio = compute_local_mean(f / u, 2)
        deviance = 2 * (ratio - ratio.log() - 1) * self.noise.looks
        deviance = deviance.masked_fill(f.isnan(), torch.nan)
        return compute_local_mean(deviance, 3) / (LOCAL_MEAN_VARIANCE * self.redundancy)

    def compute_fit_test(self, estimate: Tensor) -> FitTest:
        """Test whether the estimate explains the measured powers of the channels."""
        return compute_fit_test(self.powers, estimate[self.diagonal], self.noise)

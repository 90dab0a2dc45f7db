"""Residual tests of an intensity estimate under Gamma speckle, and the fallback where they fail.

For the true intensity u, the ratio r = (f + floor) / (u + floor) is pure speckle, and its deviance
r - 1 - log r has the mean log L - ψ(L). A larger local mean shows that r contains signal.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.models.intervals import compute_speckle_spread
from speckle_runner.models.noise import Noise, ScalarOrMap
from speckle_runner.models.problem import FitTest
from speckle_runner.numerics.filters import apply_binomial_filter, upsample_bilinear
from speckle_runner.priors.base import DenoiserOutput

# The statistics are computed on square cells of this size, which divides every tile's origin.
CELL_SIZE = 4
# The local tests pool 3 x 3 and 7 x 7 cells. Each entry is a filter spacing, and the ratio of the
# effective sample count to the weighted mean count per cell.
TEST_WINDOWS = ((1, 7.1), (2, 33.9))
# In pixels. A residual affects the restored estimate within this distance.
RESIDUAL_HALO = 20
# In cells. An estimated map of looks blurs the seam of a mosaic over this distance.
LOOKS_RADIUS = 4
# The normalised deviance of a pixel is approximately χ² with one degree of freedom. Speckle exceeds
# the first value once in a million pixels. The second keeps one outlier from failing a window.
POINT_TARGET_DEVIANCE, MAX_POOLED_DEVIANCE = 24.0, 16.0
Z_THRESHOLD = 4.0
# A product's nominal looks can exceed the actual ones by this factor without any fallback.
LOOKS_TOLERANCE = 1.25
# At a mean deviance of 2, the estimate's error equals that of the speckled data.
MAX_MEAN_DEVIANCE = 2.0 * LOOKS_TOLERANCE
# Far below a noise floor the log error is unbounded.
MAX_NOISE_SPREAD = 2.0


class Residuals(NamedTuple):
    """The residuals of an estimate, with shape (planes, height, width) or one value per cell."""

    deviance: Tensor
    """For each pixel: the deviance divided by its expectation. It is 0 at nodata."""
    deviance_sum: Tensor
    """For each cell: the sum of `deviance`, with outliers clipped."""
    pixel_count: Tensor
    """For each cell: the number of valid pixels."""
    correlation_area: Tensor
    """For each cell: the number of pixels per independent sample of the deviance."""


def restore_removed_signal(f: Tensor, output: DenoiserOutput, noise: Noise) -> DenoiserOutput:
    """Move an estimate towards its measurements wherever the residual exceeds the speckle.

    The result is u + k (f - u), where k is the fraction of the local deviance that speckle does
    not explain. It is the unchanged `output` if every local test passes.

    Parameters
    ----------
    f : Tensor, shape (..., height, width) or (samples,)
        The positive measured intensities, without the noise floor, and with NaN at nodata.
    output : DenoiserOutput
        The estimate u and its optional spread, with the shape of `f`.
    noise : Noise
        The speckle model, with scalars or with maps that broadcast to `f`.

    Returns
    -------
    DenoiserOutput
        The estimate, and a spread that includes the restored fraction of the speckle.
    """
    return ResidualTest(f, noise).restore_removed_signal(output)


def compute_fit_test(f: Tensor, u: Tensor, noise: Noise) -> FitTest:
    """Test whether the predicted intensities `u` explain the measurements `f` as a whole.

    The arguments are those of `restore_removed_signal`. With an operator, `u` is Au.
    """
    return ResidualTest(f, noise).compute_fit_test(u)


class ResidualTest:
    """The tests of several estimates against the same `f` and `noise`, which share its terms."""

    def __init__(self, f: Tensor, noise: Noise) -> None:
        self.f, self.noise = f, noise
        shape = (-1, *(1, *f.shape)[-2:])
        self._total = (f + noise.floor).reshape(shape)
        self._pixel_count = _sum_cells((~self._total.isnan()).to(self._total.dtype))

        def sample_cells(value: ScalarOrMap) -> Tensor:
            values = torch.as_tensor(value, device=f.device).expand_as(f).reshape(shape)
            return values[:, ::CELL_SIZE, ::CELL_SIZE].to(self._total.dtype)

        # The fewest looks nearby, so that an error of the map does not restore speckle.
        looks = -sample_cells(noise.looks)
        for size in ((2 * LOOKS_RADIUS + 1, 1), (1, 2 * LOOKS_RADIUS + 1)):
            looks = functional.max_pool2d(looks, size, 1, (size[0] // 2, size[1] // 2))
        looks = -looks.double()
        precision = (looks.log() - looks.digamma()).reciprocal().to(self._total.dtype)
        self._precision = _upsample_cells(precision, self._total)
        # The deviance is nearly quadratic in the speckle, so each lag's correlation is squared.
        row_factor, column_factor = (
            1 + 2 * sum(correlation ** (2 * lag**2) for lag in (1, 2, 3))
            for correlation in map(sample_cells, noise.correlation)
        )
        self._correlation_area = torch.as_tensor(row_factor * column_factor, device=f.device)

    def restore_removed_signal(self, output: DenoiserOutput) -> DenoiserOutput:
        """See the function `restore_removed_signal`."""
        f, noise, (u, spread) = self.f, self.noise, output
        residuals = self._compute_residuals(u)
        cell_weight = _compute_cell_weights(residuals)
        deviance = residuals.deviance.reshape(f.shape)
        # Only bright outliers are targets: dark ones also result from quantisation and clipping.
        is_point_target = (deviance > POINT_TARGET_DEVIANCE) & (f > u)
        if not (cell_weight.any() | is_point_target.any()):
            return output
        point_weight = is_point_target * _compute_ramp(deviance, POINT_TARGET_DEVIANCE)
        weight = _upsample_cells(cell_weight, residuals.deviance).reshape(f.shape)
        weight = weight.maximum(point_weight).masked_fill(f.isnan(), 0).to(u.dtype)
        u = u * (1 - weight) + f.nan_to_num().to(u.dtype) * weight
        if spread is None:
            return DenoiserOutput(u)
        noise_spread = compute_speckle_spread(noise.looks, u) * (1 + noise.floor / u)
        noise_spread = weight.sqrt() * noise_spread.clamp_max(MAX_NOISE_SPREAD)
        return DenoiserOutput(u, (spread * (1 - weight)).hypot(noise_spread).to(spread.dtype))

    def compute_fit_test(self, u: Tensor) -> FitTest:
        """See the function `compute_fit_test`."""
        residuals = self._compute_residuals(u)
        mean = residuals.deviance_sum.sum() / residuals.pixel_count.sum().clamp_min(1)
        sample_count = (residuals.pixel_count / residuals.correlation_area).sum()
        limit = MAX_MEAN_DEVIANCE * compute_mean_quantile(sample_count)
        statistic = "the residual deviance relative to that of speckle"
        return FitTest(statistic, *torch.stack([mean, limit]).tolist())

    def _compute_residuals(self, u: Tensor) -> Residuals:
        ratio = self._total / (u + self.noise.floor).expand_as(self.f).reshape(self._total.shape)
        # The logarithm of NaN is slow.
        deviance = (ratio.nan_to_num_(1) - 1).sub_(ratio.log()).mul_(self._precision).nan_to_num_(0)
        return Residuals(
            deviance,
            _sum_cells(deviance.clamp_max(MAX_POOLED_DEVIANCE)),
            self._pixel_count.to(ratio.dtype),
            self._correlation_area.to(ratio.dtype),
        )


def _compute_cell_weights(residuals: Residuals) -> Tensor:
    """Return k = 1 - 1 / (mean deviance) for each cell: the largest of the windows that fail."""
    unclipped_sum = _sum_cells(residuals.deviance)
    sums = torch.stack([residuals.deviance_sum, unclipped_sum, residuals.pixel_count])
    weight = torch.zeros_like(residuals.deviance_sum)
    for spacing, cell_count in TEST_WINDOWS:
        sums = apply_binomial_filter(sums, spacing)
        deviance_sum, unclipped_sum, pixel_count = sums
        sample_count = cell_count * pixel_count / residuals.correlation_area
        threshold = LOOKS_TOLERANCE * compute_mean_quantile(sample_count)
        ramp = _compute_ramp(deviance_sum / pixel_count, threshold)
        weight = weight.fmax(ramp * (1 - pixel_count / unclipped_sum.maximum(pixel_count)))
    return weight


def _compute_ramp(deviance: Tensor, threshold: Tensor | float) -> Tensor:
    """Rise from 0 at `threshold` to 1 at twice its excess, which keeps the result continuous."""
    return ((deviance - threshold) / (threshold - 1)).clamp(0, 1)


def compute_mean_quantile(sample_count: Tensor) -> Tensor:
    """Return the upper quantile of χ²(n) / n at `Z_THRESHOLD`, by Wilson and Hilferty's formula."""
    variance = 2 / (9 * sample_count.clamp_min(1))
    return (1 - variance + Z_THRESHOLD * variance.sqrt()) ** 3


def _sum_cells(planes: Tensor) -> Tensor:
    return functional.avg_pool2d(planes, CELL_SIZE, ceil_mode=True, divisor_override=1)


def _upsample_cells(cells: Tensor, like: Tensor) -> Tensor:
    return upsample_bilinear(cells[:, None], CELL_SIZE)[:, 0, : like.shape[-2], : like.shape[-1]]

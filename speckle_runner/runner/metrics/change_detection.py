"""The temporal mean and the main step of each pixel, from the estimates of a series."""

from typing import NamedTuple

import torch
from torch import Tensor

from speckle_runner.numerics.filters import compute_local_mean
from speckle_runner.runtime.tensor_store import SpooledTensorStore

DECIBELS_PER_NEPER = 4.342944819
# The prior standard deviation of a step, in nepers: 3 dB.
STEP_PRIOR_STD = 0.7
# The temporal variation of an estimate is taken to be no more accurate than a mean of this many
# independent pixels of its acquisition.
EFFECTIVE_PIXEL_COUNT = 16
# A step whose 3 x 3 mean is below this fraction of it is confined to one pixel, as at a point
# target. The estimate then has the variance of that pixel's speckle.
MIN_STEP_SUPPORT = 0.45
# Larger relative residuals are unresolved point targets, and do not measure the speckle.
MAX_RESIDUAL = 6.0


class ChangeMaps(NamedTuple):
    """The change products of one tile. A step requires two valid dates; otherwise it is NaN."""

    mean: Tensor
    """The mean of the estimated intensities."""
    step_date: Tensor
    """The index of the first valid date after the step."""
    step_db: Tensor
    """The mean in dB from that date on, minus the mean before it."""
    step_probability: Tensor


class ChangeDetector:
    """Accumulates the acquisitions of one tile, in memory that is independent of their number."""

    def __init__(self, like: Tensor) -> None:
        self._estimates = SpooledTensorStore(like)
        self._date_indices: list[int] = []
        self._residual_sum, self._residual_count = like.new_zeros(2, *like.shape).unbind()

    def add_acquisition(self, date_index: int, f: Tensor, u: Tensor, redundancy: float) -> None:
        """Add the measured and the estimated intensity, in temporal order.

        The acquisitions of one date form a mosaic. `redundancy` is the number of pixels per
        independent sample of the speckle.
        """
        residual = (f / u - 1).clamp_(-MAX_RESIDUAL, MAX_RESIDUAL)
        self._residual_count += ~residual.isnan()
        self._residual_sum.add_(residual.nan_to_num_().square_(), alpha=redundancy)
        if self._date_indices[-1:] == [date_index]:
            earlier = self._estimates[date_index]
            u = torch.where(earlier.isnan(), u, earlier)
        else:
            self._date_indices.append(date_index)
        self._estimates[date_index] = u

    def compute_maps(self) -> ChangeMaps:
        """Fit the step that best explains each pixel's log estimates, by least squares.

        Its probability follows from the Bayes factor against a constant level, with equal prior
        odds. The variance about both levels counts as noise, so a transient is an unlikely step.
        """
        sums = self._residual_sum.new_zeros(4, *self._residual_sum.shape, dtype=torch.float64)
        count, total, log_total, log_squares = sums.unbind()
        for date_index in self._date_indices:
            u = self._estimates[date_index].double()
            log_u = u.log().nan_to_num_(neginf=0)
            sums += torch.stack([~u.isnan(), u.nan_to_num(), log_u, log_u.square()])
        log_mean = log_total / count
        count_before, deviation_before, size = torch.zeros_like(sums[:3]).unbind()
        best_gain, step_date = torch.full_like(size, -1), torch.full_like(size, torch.nan)
        best_information = torch.full_like(size, torch.nan)
        for date_index in self._date_indices:
            deviation = self._estimates[date_index].log() - log_mean
            is_valid = deviation.isfinite()
            information = count_before * (1 - count_before / count)
            gain = deviation_before.square() / information
            is_better = is_valid & (gain > best_gain) & (count_before > 0)
            best_gain = torch.where(is_better, gain, best_gain)
            best_information = torch.where(is_better, information, best_information)
            size = torch.where(is_better, deviation_before, size)
            step_date.masked_fill_(is_better, date_index)
            count_before += is_valid
            deviation_before += deviation.masked_fill_(~is_valid, 0)
        scatter = (log_squares - log_total * log_mean - best_gain) / (count - 2).clamp_min(1)
        speckle_variance = compute_local_mean(self._residual_sum / self._residual_count, 3)
        size /= -best_information
        is_isolated = compute_local_mean(size, 1) / size < MIN_STEP_SUPPORT
        pixel_count = torch.where(is_isolated, 1, EFFECTIVE_PIXEL_COUNT)
        variance = scatter.clamp_min(1e-9) + speckle_variance / pixel_count
        prior_ratio = best_information * STEP_PRIOR_STD**2 / variance
        evidence = (best_gain / variance / (1 + 1 / prior_ratio) - prior_ratio.log1p()) / 2
        probability = (evidence - (count - 1).log()).sigmoid()
        maps = total / count, step_date, DECIBELS_PER_NEPER * size, probability
        return ChangeMaps(*(values.float() for values in maps))

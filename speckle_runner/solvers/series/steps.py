"""Restoration of lasting steps, which are weak in each acquisition and clear over many."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.models.noise import Noise
from speckle_runner.numerics.filters import compute_local_mean, compute_multiscale_means
from speckle_runner.priors.base import DenoiserOutput
from speckle_runner.runtime.tensor_store import SpooledTensorStore
from speckle_runner.solvers.series.temporal_mean import WeightedImages, measure_temporal_mean

# Steps are tested in triangular windows of 3 x 3 and 7 x 7 pixels. Each entry is a window's
# effective area, and the factor by which the correlation of neighbours adds to its variance.
WINDOWS = ((7.1, 1.33), (33.9, 1.82))
# The natural logarithm of the prior odds against a step, which all dates and windows share.
STEP_PENALTY = 7.5
# The despeckler expects a flat image, but its result is used only where a step was detected. The
# looks are overstated by this factor, so that it keeps the step's size.
LOOKS_FACTOR = 2.5


def iterate_step_factors(
    iterate_ratios: WeightedImages,
    like: Tensor,
    despeckle: Callable[[Tensor, Noise], DenoiserOutput],
) -> Iterator[DenoiserOutput]:
    """Yield for each acquisition the factor that restores the steps which an estimate lacks.

    `iterate_ratios` yields the ratios of the measurements to that estimate, in temporal order. The
    posterior of each pixel's step date splits them into a mean before and a mean after. The
    difference of these means is despeckled, and applied with the probability that a step exists.
    """
    mean = measure_temporal_mean(iterate_ratios, like)
    dispersion = compute_local_mean(mean.scatter, 2).maximum(mean.total_weight / (mean.looks + 1))
    row_correlation, column_correlation = mean.correlation
    scales = [
        area / (dispersion * (1 + overlap * row_correlation) * (1 + overlap * column_correlation))
        for area, overlap in WINDOWS
    ]

    def iterate_deviations() -> Iterator[tuple[Tensor, Tensor]]:
        for ratio, weight in iterate_ratios():
            yield (ratio / mean.intensity - 1).nan_to_num_(), weight

    # Entry t is the log of the summed Bayes factors of all steps up to acquisition t.
    evidence, total_evidence = SpooledTensorStore(like), torch.full_like(like, -1e4)
    deviation_before, weight_before = like.new_zeros(2, *like.shape).unbind()
    count = 0
    for count, (deviation, weight) in enumerate(iterate_deviations(), 1):
        if count > 1:
            score = _score_step(deviation_before, weight_before, mean.total_weight, scales)
            total_evidence = total_evidence.logaddexp(score)
        evidence[count - 1] = total_evidence
        deviation_before.addcmul_(weight, deviation)
        weight_before += weight
    probability = (total_evidence - math.log(count - 1) - STEP_PENALTY).sigmoid_()

    def compute_regressor(index: int) -> Tensor:
        """Return the probability that the step precedes acquisition `index`, if there is one."""
        return (evidence[index] - total_evidence).clamp_min_(-30).exp_()

    sums, squares, products = like.new_zeros(3, *like.shape).unbind()
    for index, (deviation, weight) in enumerate(iterate_deviations()):
        regressor = compute_regressor(index)
        weighted = weight * regressor
        sums += weighted
        squares.addcmul_(weighted, regressor)
        products.addcmul_(weighted, deviation)
    mean_regressor = sums / mean.total_weight
    information = (squares - sums * mean_regressor).clamp_min_(1e-6)
    looks = (information / dispersion).nan_to_num_().clamp_(0.5, 1e6)
    size = (products / information).clamp_(-10, 10).masked_fill_(mean.valid_count < 2, torch.nan)
    size, spread = _despeckle_step(size, Noise(LOOKS_FACTOR * looks, mean.correlation), despeckle)
    size = probability * size.nan_to_num_()
    for index in range(count):
        regressor = compute_regressor(index) - mean_regressor
        factor = (1 + size * regressor).clamp_min_(0.1)
        error = None if spread is None else (probability * spread * regressor.abs()).nan_to_num_()
        yield DenoiserOutput(factor, error)


def _despeckle_step(
    size: Tensor, noise: Noise, despeckle: Callable[[Tensor, Noise], DenoiserOutput]
) -> DenoiserOutput:
    """Denoise the signed `size` with an odd function, because time reversal negates it.

    The despeckler treats bright and dark outliers differently, so both signs are averaged. That
    also cancels its bias on log-normal noise.
    """
    positive, negative = despeckle(size.exp(), noise), despeckle(size.neg().exp_(), noise)
    estimate = (positive.estimate / negative.estimate).log_().div_(2)
    if positive.spread is None or negative.spread is None:
        return DenoiserOutput(estimate)
    return DenoiserOutput(estimate, (positive.spread + negative.spread) / 2)


def _score_step(
    deviation_before: Tensor, weight_before: Tensor, total_weight: Tensor, scales: list[Tensor]
) -> Tensor:
    """Return the Gamma log-likelihood ratio of a step at one date, in the best nearby window."""
    sums = torch.stack([deviation_before, weight_before, total_weight - weight_before])
    is_valid = torch.ones_like(sums, dtype=torch.bool)
    score = torch.zeros_like(total_weight)
    for scale, (deviation, before, after) in zip(
        scales, compute_multiscale_means(sums, is_valid, len(WINDOWS)), strict=True
    ):
        gain = before * (deviation / before).log1p_() + after * (-deviation / after).log1p_()
        score = score.maximum(gain.mul_(scale).neg_().nan_to_num_(0, 0, 0))
    return functional.max_pool2d(score[None], 3, 1, 1)[0]

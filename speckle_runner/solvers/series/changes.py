"""Refinement of the changes g_t, which estimate the ratios of the acquisitions to the scene."""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.numerics.filters import compute_local_mean
from speckle_runner.runtime.tensor_store import SpooledTensorStore
from speckle_runner.solvers.goodness_of_fit import POINT_TARGET_DEVIANCE
from speckle_runner.solvers.series.affinity import DifferenceAccumulator
from speckle_runner.solvers.series.distinct import LOCAL_SCALE_COUNT, DistinctAcquisitions

# Each pass is guided by less noisy edges than the previous one.
SMOOTHING_PASS_COUNT = 3
# The despeckler attenuates changes, so the first pass mixes in this fraction of the raw ratio.
RAW_WEIGHT = 0.55
# The candidates of `_reassign_pixels` are estimates, so their likelihoods are raised to this power.
LIKELIHOOD_EXPONENT = 0.5
# Above this number of looks, smaller differences between neighbours are significant.
CONTRAST_REFERENCE_LOOKS = 10.0


def smooth_changes(
    changes: SpooledTensorStore,
    looks: SpooledTensorStore,
    acquisitions: DistinctAcquisitions,
    scene: Tensor,
) -> None:
    """Smooth each change g_t in place, over the pixels that change alike in all acquisitions.

    `looks` are those of the ratios f_t / `scene`, which the changes estimate, with 0 for nodata.
    """
    for pass_index in range(SMOOTHING_PASS_COUNT):
        if pass_index > 0:
            _reassign_pixels(changes, looks, acquisitions, scene)
        differences = DifferenceAccumulator(scene)
        for key in acquisitions.keys:
            differences.add_image(_compute_log_contrast(changes[key], looks[key]))
        affinity = differences.build_affinity(scene.log())
        for key in acquisitions.keys:
            change = changes[key]
            log_guide = _compute_log_contrast(change, looks[key])
            if pass_index == 0:
                change.lerp_(acquisitions.intensities[key] / scene, RAW_WEIGHT)
            changes[key] = affinity.smooth_image(change, log_guide)
        del differences, affinity  # Free their memory before the next pass allocates.


def _compute_log_contrast(change: Tensor, looks: Tensor) -> Tensor:
    """Return log g_t, with its local differences scaled up where the number of looks is high."""
    log_change = change.log()
    if looks.max() <= CONTRAST_REFERENCE_LOOKS:
        return log_change
    # Scaling about the local mean keeps varying looks from turning a constant gain into contrast.
    scale = (looks / CONTRAST_REFERENCE_LOOKS).clamp_min(1).sqrt()
    return compute_local_mean(log_change, LOCAL_SCALE_COUNT).lerp_(log_change, scale)


def _reassign_pixels(
    changes: SpooledTensorStore,
    looks: SpooledTensorStore,
    acquisitions: DistinctAcquisitions,
    scene: Tensor,
) -> None:
    """Average the changes of each pixel and its four neighbours, weighted by their likelihood.

    A pixel's measurements over time locate a boundary more precisely than any single acquisition.
    The Gamma likelihood of each candidate is maximised over a factor that is constant in time.
    """

    def stack_candidates(change: Tensor) -> Tensor:
        shifted = torch.stack([change, *_iterate_neighbours(change, 1, torch.nan)])
        return torch.where(shifted.isnan(), change, shifted)

    log_sums, ratio_sums = scene.new_zeros(2, 5, *scene.shape).unbind()
    total_looks = torch.zeros_like(scene)
    for key in acquisitions.keys:
        candidates, weight = stack_candidates(changes[key]).nan_to_num_(1), looks[key]
        ratio = acquisitions.intensities[key].div_(scene).nan_to_num_()
        ratio_sums.addcdiv_(ratio.mul_(weight), candidates)
        log_sums.addcmul_(weight, candidates.log_())
        total_looks += weight
    costs = log_sums.addcmul_(total_looks, ratio_sums.div_(total_looks).log_())
    posterior = costs.mul_(-LIKELIHOOD_EXPONENT).softmax(0)
    for key in acquisitions.keys:
        changes[key] = stack_candidates(changes[key].log_()).mul_(posterior).sum(0).exp_()


def clip_insignificant_peaks(change: Tensor, ratio: Tensor, looks: Tensor) -> Tensor:
    """Clip the peaks of one or two pixels in `change`, unless the measured `ratio` is an outlier.

    Real variation between acquisitions has a longer tail than speckle, and the despeckler keeps
    that tail as point targets. `looks` must therefore be measured between the acquisitions.
    """
    largest, second_largest = change.new_zeros(2, *change.shape).unbind()
    for neighbour in _iterate_neighbours(change.nan_to_num(), 2, 0):
        second_largest = second_largest.maximum(largest.minimum(neighbour))
        largest = largest.maximum(neighbour)
    clipped = torch.where(second_largest > 0, change.minimum(second_largest), change)
    residual = ratio / clipped
    deviance = 2 * looks * (residual - 1 - residual.log())
    return clipped.lerp_(change, (deviance / POINT_TARGET_DEVIANCE - 1).clamp_(0, 1))


def _iterate_neighbours(image: Tensor, max_distance: int, fill_value: float) -> Iterator[Tensor]:
    """Yield views of the adjacent pixels within the city-block `max_distance`, which is 1 or 2."""
    height, width = image.shape
    padded = functional.pad(image, (1, 1, 1, 1), value=fill_value)
    for row, column in product(range(3), repeat=2):
        if 0 < abs(row - 1) + abs(column - 1) <= max_distance:
            yield padded[row : row + height, column : column + width]

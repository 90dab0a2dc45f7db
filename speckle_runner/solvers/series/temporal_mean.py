"""The weighted temporal mean of a series, its noise, and its despeckled estimate."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.models.gamma import GammaProblem
from speckle_runner.models.intervals import MEAN_ABSOLUTE_NORMAL
from speckle_runner.models.noise import MAX_LOOKS, Noise
from speckle_runner.networks.noise_maps import estimate_noise_maps
from speckle_runner.numerics.filters import compute_local_mean
from speckle_runner.priors.base import DenoiserOutput
from speckle_runner.solvers.goodness_of_fit import LOOKS_TOLERANCE
from speckle_runner.solvers.series.distinct import (
    LOCAL_SCALE_COUNT,
    MEDIUM_SCALE_COUNT,
    WIDE_SCALE_COUNT,
)

type WeightedImages = Callable[[], Iterator[tuple[Tensor, Tensor]]]
"""Starts a pass over images with NaN for nodata, each with weights that are 0 there."""

# Evidence of coherent speckle begins below this correlation and this skewness, and is complete
# once both are lower by EVIDENCE_RANGE.
MAX_CORRELATION, MAX_SKEWNESS, EVIDENCE_RANGE = -0.1, 0.25, 0.1
# All acquisitions use the scene, so a self-ensemble for it costs little.
MIN_SCENE_VIEWS = 2
# The finite-difference step of the despeckler's divergence, in standard deviations of the noise.
PROBE_STEP = 0.3


class TemporalMean(NamedTuple):
    """A weighted mean over acquisitions, with the noise that was measured between them."""

    intensity: Tensor
    total_weight: Tensor
    valid_count: Tensor
    """The number of valid acquisitions."""
    looks: Tensor
    correlation: tuple[Tensor, Tensor]
    scatter: Tensor
    """Σ w (f / mean - 1)² / (count - 1) of each pixel; NaN with fewer than two acquisitions."""
    probe: Tensor
    """A realisation of the mean's relative noise, up to a factor."""


def compute_weighted_mean(iterate_images: WeightedImages, like: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weighted mean of images with the shape of `like`, and their total weight."""
    total, total_weight = like.new_zeros(2, *like.shape).unbind()
    for image, weight in iterate_images():
        total.addcmul_(weight, image.nan_to_num())
        total_weight += weight
    return total / total_weight, total_weight


def measure_temporal_mean(iterate_images: WeightedImages, like: Tensor) -> TemporalMean:
    """Average images that differ only in their speckle, and measure the noise of the mean."""
    mean, total_weight = compute_weighted_mean(iterate_images, like)
    count, squares, row_products, column_products, probe = like.new_zeros(5, *like.shape).unbind()
    for index, (image, weight) in enumerate(iterate_images()):
        deviation = (image / mean - 1).nan_to_num_()
        weighted = weight * deviation
        count += weight > 0
        squares.addcmul_(weighted, deviation)
        padded = functional.pad(deviation, (0, 1, 0, 1))
        row_products.addcmul_(weighted, padded[1:, :-1])
        column_products.addcmul_(weighted, padded[:-1, 1:])
        probe.add_(weighted, alpha=(-1) ** index)
    scatter = (squares / (count - 1)).masked_fill_(count < 2, torch.nan)
    dispersion = compute_local_mean(scatter, LOCAL_SCALE_COUNT)
    # For Gamma speckle, total_weight / dispersion is the looks of the mean plus one.
    looks = (total_weight / dispersion - 1).nan_to_num_(1).clamp_(0.5, MAX_LOOKS)
    looks = torch.where(count == 1, total_weight, looks)
    squares, row_products, column_products = compute_local_mean(
        torch.stack([squares, row_products, column_products]), WIDE_SCALE_COUNT
    )
    row_correlation, column_correlation = (
        (products / squares).nan_to_num_().clamp_(0, 0.95)
        for products in (row_products, column_products)
    )
    correlation = row_correlation, column_correlation
    return TemporalMean(
        mean, total_weight, count, looks, correlation, scatter, probe / total_weight
    )


def add_coherent_speckle(mean: TemporalMean) -> tuple[TemporalMean, Tensor]:
    """Reduce the looks of `mean` where there is evidence that all acquisitions share speckle.

    Also returns that evidence, in [0, 1].
    """
    evidence = _compute_coherence_evidence(mean)
    if not evidence.any():
        return mean, evidence
    noise = estimate_noise_maps((mean.intensity / mean.intensity.nanmean())[None, None])
    noise = noise.map(lambda values: values[0, 0])
    independent_variance = 1 / mean.looks
    excess = evidence * (1 / noise.looks - independent_variance).clamp_min(0)
    return mean._replace(looks=1 / (independent_variance + excess)), evidence


def _compute_coherence_evidence(mean: TemporalMean) -> Tensor:
    """Return values in [0, 1] that are positive where the mean's fine pattern is speckle.

    With independent speckle, the scatter between acquisitions is independent of their mean. Under
    interference it is largest where the mean is dark. Stable scatterers in cities have that
    property too, but their log intensity has a bright tail, which speckle lacks.
    """
    log_mean = mean.intensity.log()
    detail = _standardize(log_mean - compute_local_mean(log_mean, 2))
    log_scatter = mean.scatter.clamp_min(1e-12).log()
    scatter = _standardize(log_scatter - compute_local_mean(log_scatter, 2))
    correlation = compute_local_mean(detail * scatter, WIDE_SCALE_COUNT)
    skewness = compute_local_mean(detail**3, WIDE_SCALE_COUNT)
    evidence = torch.minimum(MAX_CORRELATION - correlation, MAX_SKEWNESS - skewness)
    return evidence.div_(EVIDENCE_RANGE).clamp_(0, 1)


def _standardize(detail: Tensor) -> Tensor:
    """Scale to zero mean and unit variance, after clipping edges and point targets."""
    scaled = (detail / compute_local_mean(detail.abs(), LOCAL_SCALE_COUNT).clamp_min(1e-6)).clamp(
        -4, 4
    )
    scaled -= compute_local_mean(scaled, WIDE_SCALE_COUNT)
    return scaled * compute_local_mean(scaled.square(), WIDE_SCALE_COUNT).clamp_min(1e-6).rsqrt()


def despeckle_mean(
    mean: TemporalMean, despeckle: Callable[[GammaProblem, int], DenoiserOutput]
) -> tuple[DenoiserOutput, Tensor]:
    """Despeckle the mean m, and restore the texture that the despeckler D removes with the noise.

    The result is D(m) + k (m - D(m)), where k locally minimises Stein's unbiased risk estimate. The
    divergence of D is measured along `mean.probe`, which has the noise's spatial correlation.
    `despeckle` takes a problem and the minimum size of its self-ensemble.

    Also returns the spread that the risk estimate implies.
    """
    m, noise = mean.intensity, Noise(mean.looks, mean.correlation)
    estimate, spread = despeckle(GammaProblem(m, noise), MIN_SCENE_VIEWS)
    variance = 1 / mean.looks
    probe = (
        mean.probe
        * compute_local_mean(mean.probe.square(), MEDIUM_SCALE_COUNT).clamp_min(1e-12).rsqrt()
    )
    step = PROBE_STEP * variance.sqrt()
    # A central difference does not depend on the probe's sign, which time reversal can invert.
    forward, backward = (
        despeckle(GammaProblem(m * (sign * step * probe).exp(), noise), 1).estimate
        for sign in (1, -1)
    )
    response = (forward / backward).log() / 2
    ratio = m / estimate
    # Each term is relative to the noise variance.
    removed_noise = probe * (probe - response / step)
    # Half the Gamma deviance of speckle has the mean log L - ψ(L), which this series approximates.
    removed = (ratio - 1 - ratio.log()) / (variance / 2 + variance.square() / 12)
    removed_noise, removed = compute_local_mean(
        torch.stack([removed_noise, removed]), MEDIUM_SCALE_COUNT
    )
    restored_fraction = (1 - LOOKS_TOLERANCE * removed_noise / removed).nan_to_num_().clamp_(0, 1)
    estimate = estimate.lerp(m, restored_fraction)
    speckle_spread = MEAN_ABSOLUTE_NORMAL * variance.sqrt()
    if spread is not None:
        spread = spread.square().lerp_(speckle_spread.square(), restored_fraction).sqrt_()
    removed_fraction = 1 - restored_fraction
    risk = 1 + removed_fraction * (removed_fraction * removed - 2 * removed_noise)
    return DenoiserOutput(estimate, spread), speckle_spread * risk.clamp_(0, 1).sqrt_()

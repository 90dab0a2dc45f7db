"""The blend of an acquisition's single-image estimate into its multitemporal estimate."""

import torch
from torch import Tensor

from speckle_runner.models.noise import Noise
from speckle_runner.numerics.filters import compute_local_mean, compute_multiscale_means
from speckle_runner.priors.base import DenoiserOutput
from speckle_runner.solvers.series.distinct import (
    LOCAL_SCALE_COUNT,
    MEDIUM_SCALE_COUNT,
    WIDE_SCALE_COUNT,
)

# The two estimates have different errors, so without evidence the single-image estimate has this
# weight, times the square root of the acquisition's fraction of all looks.
BASE_WEIGHT = 0.25
# Windows of 63, 31 and 15 pixels update the weight in turn, if they differ by 3 standard errors.
Z_THRESHOLD = 3.0
# The risk estimate is biased where the despeckler misjudges its error. Scaling it by this factor
# moves the weights near 0 and 1 to those limits, which costs little.
RISK_FACTOR = 1.5


def blend_estimates(
    f: Tensor,
    noise: Noise,
    joint: DenoiserOutput,
    single: DenoiserOutput,
    scene: Tensor,
    look_fraction: Tensor,
    min_weight: Tensor,
    min_spread: Tensor,
) -> DenoiserOutput:
    """Interpolate two estimates in the log domain, minimising an unbiased estimate of the risk.

    The weight of `single` is large where the acquisition lacks the detail of the others: under
    flood water, from a different orbit, or in an unrelated image.

    Parameters
    ----------
    f : Tensor, shape (height, width)
        The measured intensity, with NaN for nodata.
    noise : Noise
        Its speckle, as maps.
    joint, single : DenoiserOutput
        The multitemporal and the single-image estimate.
    scene : Tensor
        The factor of `joint` that all acquisitions share.
    look_fraction : Tensor
        The acquisition's fraction of the looks of all acquisitions.
    min_weight : Tensor
        A lower bound on the weight of `single`.
    min_spread : Tensor
        A lower bound on the spread of `single`, which lacks the texture that one acquisition
        cannot resolve.
    """
    log_joint, log_single = joint.estimate.log(), single.estimate.log()
    variance, difference = 1 / torch.as_tensor(noise.looks, device=f.device), log_single - log_joint
    log_f, log_scene = f.log(), scene.log()
    terms = torch.stack(
        [
            f / joint.estimate - f / single.estimate - difference,
            difference.square(),
            *_estimate_covariances(log_f, log_single, single.spread, variance),
            *_estimate_covariances(
                log_f - log_scene, log_joint - log_scene, joint.spread, variance
            ),
        ]
    )
    # Zeros for nodata leave the ratios of these means unchanged, and increase the standard error.
    is_valid = torch.ones_like(terms, dtype=torch.bool)
    terms.nan_to_num_(0, 0, 0).masked_fill_(f.isnan(), 0)
    means = compute_multiscale_means(terms, is_valid, WIDE_SCALE_COUNT)
    row_correlation, column_correlation = noise.correlation
    variance *= (1 + 2 * row_correlation) * (1 + 2 * column_correlation)
    weight = BASE_WEIGHT * look_fraction.sqrt()
    for scale_count in (WIDE_SCALE_COUNT, MEDIUM_SCALE_COUNT, LOCAL_SCALE_COUNT):
        fit_gain, distance, *covariances = means[scale_count - 1]
        optimism = torch.maximum(*covariances[:2]) - torch.maximum(*covariances[2:])
        risk_gain = RISK_FACTOR * (fit_gain - optimism)
        distance = distance.clamp_min(1e-9)
        # The window is triangular on each axis, with an effective length of 1.5 half-widths.
        squared_error = variance / ((1.5 * 2**scale_count) ** 2 * distance)
        update = (0.5 + risk_gain / distance).clamp_(0, 1) - weight
        significance = 1 - Z_THRESHOLD**2 * squared_error / update.square()
        weight += update * significance.nan_to_num_().clamp_min_(0)
    weight = weight.maximum(min_weight)
    u = log_joint.lerp_(log_single, weight).exp_()
    if single.spread is None or joint.spread is None:
        return DenoiserOutput(u)
    return DenoiserOutput(u, joint.spread.lerp(single.spread.fmax(min_spread), weight))


def _estimate_covariances(
    log_data: Tensor, log_estimate: Tensor, spread: Tensor | None, variance: Tensor
) -> tuple[Tensor, Tensor]:
    """Return two maps of an estimate's covariance with the speckle, by which it fits it better.

    For a posterior mean, that is its squared error: π / 2 times the squared `spread`. In fine
    texture and at point targets, the fraction of the detail that it keeps implies a larger value.
    For an estimate f^κ of L looks, that is κ / (L - κ).
    """
    detail, kept = (values - compute_local_mean(values, 1) for values in (log_data, log_estimate))
    squared_error = torch.zeros_like(detail) if spread is None else torch.pi / 2 * spread.square()
    covariance = variance * (kept / detail).clamp_(-1, 1)
    return squared_error, covariance / (1 - covariance).clamp_min_(0.5)

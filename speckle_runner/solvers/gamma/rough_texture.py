"""The fallback to the measurements where pixel-scale texture is far stronger than any speckle.

Neighbouring pixels then carry almost no information on each other. The residual tests miss this
case, because the noise estimator explains the dark pixels by a false noise floor.
"""

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.models.intervals import compute_speckle_spread
from speckle_runner.models.noise import ScalarOrMap
from speckle_runner.numerics.filters import apply_binomial_filter, upsample_bilinear
from speckle_runner.priors.base import DenoiserOutput
from speckle_runner.solvers.goodness_of_fit import CELL_SIZE

# The weight of the measurements rises from 0 to 1 between these values of the roughness, in nepers.
# Single-look speckle has 0.6, and white texture with a standard deviation of 15 dB has 2.
MIN_ROUGHNESS, MAX_ROUGHNESS = 1.5, 1.75
# In cells. These filters average the roughness over about 60 pixels.
FILTER_SPACINGS = (1, 2, 4)
# Added to the mean pair count of a cell, so that a window of mostly nodata is not rough.
PRIOR_PAIR_COUNT = 0.25


def restore_rough_texture(f: Tensor, output: DenoiserOutput, looks: ScalarOrMap) -> DenoiserOutput:
    """Move an estimate to `f`, of shape (1, 1, height, width), where that is too rough."""
    roughness = _compute_roughness(f.detach()[0].log())
    weight = ((roughness - MIN_ROUGHNESS) / (MAX_ROUGHNESS - MIN_ROUGHNESS)).clamp(0, 1)
    if not weight.any():
        return output
    weight = upsample_bilinear(weight[None], CELL_SIZE)[..., : f.shape[-2], : f.shape[-1]]
    (u, spread), weight = output, weight.masked_fill(f.isnan(), 0)
    if spread is not None:
        spread = spread * (1 - weight) + compute_speckle_spread(looks, u) * weight
    return DenoiserOutput(u ** (1 - weight) * f.nan_to_num(1) ** weight, spread)


def _compute_roughness(log_f: Tensor) -> Tensor:
    """Return, for each cell, the mean absolute difference of adjacent pixels that are both bright.

    A pixel is bright above its local mean. This excludes the dark side of an edge, and the values
    that a noise floor clips.
    """
    is_bright = log_f > apply_binomial_filter(apply_binomial_filter(log_f))
    is_pair = is_bright[..., 1:] & is_bright[..., :-1]
    differences = torch.where(is_pair, log_f.diff().abs_(), 0)
    planes = functional.pad(torch.cat([differences, is_pair]), (0, 1))
    sums = functional.avg_pool2d(planes, CELL_SIZE, ceil_mode=True, divisor_override=1)
    for spacing in FILTER_SPACINGS:
        sums = apply_binomial_filter(sums, spacing)
    return sums[:1] / (sums[1:] + PRIOR_PAIR_COUNT)

"""Correction of values clipped at a file's maximum, which would bias the estimate low."""

import torch
from torch import Tensor

from speckle_runner.models.noise import Noise
from speckle_runner.numerics.filters import compute_local_mean

# Unclipped speckle does not repeat its maximum this many times.
MIN_SATURATED_COUNT = 8
# The level at a saturated pixel is a 7 x 7 local mean, whose bias each iteration reduces.
SCALE_COUNT, ITERATION_COUNT = 2, 4


def detect_saturation_level(f: Tensor) -> Tensor | None:
    """Return the value at which `f` saturates, or None if it does not."""
    maximum = f.nan_to_num().amax()
    return maximum if (f == maximum).count_nonzero() >= MIN_SATURATED_COUNT else None


def impute_saturated_pixels(intensity: Tensor, saturated_mask: Tensor, noise: Noise) -> Tensor:
    """Replace each saturated value w with the conditional mean of the unclipped value.

    For Gamma(L) speckle with mean u, this is u Q(L + 1, Lw/u) / Q(L, Lw/u), where Q is the
    regularised upper incomplete gamma function.
    """
    clipped = intensity[saturated_mask].double()
    looks = torch.as_tensor(noise.looks, device=intensity.device).expand_as(intensity)
    looks = looks[saturated_mask].double()
    imputed = intensity.clone()
    for _ in range(ITERATION_COUNT):
        level = compute_local_mean(imputed, SCALE_COUNT)[saturated_mask].double()
        x = looks * clipped / level
        mean = level * torch.special.gammaincc(looks + 1, x) / torch.special.gammaincc(looks, x)
        # Far in the tail both terms underflow. The pixel is then a point target, not speckle.
        values = torch.where(mean.isfinite(), mean.maximum(clipped), clipped)
        imputed[saturated_mask] = values.to(imputed.dtype)
    return imputed

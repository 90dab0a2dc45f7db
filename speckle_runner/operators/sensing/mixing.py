"""Classification of how a sensing operator mixes pixels, which determines the solver."""

from enum import Enum

import torch
from torch import Tensor

# A pixel is unobserved if its column's leverage is below this fraction of the largest.
MIN_RELATIVE_LEVERAGE = 1e-6
# The participation ratio is the effective fraction of pixels that share a pixel's interference. It
# is 1/3 for a Gaussian matrix, and a few pixels for an aperture, a blur or a mask. These thresholds
# on its median and its minimum separate the two cases.
MIN_MEDIAN_PARTICIPATION, MIN_PARTICIPATION = 0.2, 0.1
# A pixel with less total interference than this is measured in isolation.
MIN_INTERFERENCE = 1e-9


class Mixing(Enum):
    """How AᴴA distributes the field of one pixel."""

    EVEN = "even"
    """Over the whole block, as a random A does. Message passing requires this."""
    LOCAL = "local"
    """In any other way: typically over a few neighbours, as an aperture, blur or mask does."""


def classify_mixing(interference: Tensor) -> Mixing:
    """Classify sampled rows of |AᴴA|², of shape (..., samples, n), with the diagonal zeroed."""
    totals = interference.sum(-1)
    if totals.min() <= MIN_INTERFERENCE:
        return Mixing.LOCAL
    ratios = totals.square() / interference.square().sum(-1) / interference.shape[-1]
    is_even = ratios.median() > MIN_MEDIAN_PARTICIPATION and ratios.min() > MIN_PARTICIPATION
    return Mixing.EVEN if is_even else Mixing.LOCAL


def get_even_indices(length: int, count: int, device: torch.device) -> Tensor:
    """Return up to `count` evenly spaced indices in [0, `length`)."""
    count = min(count, length)
    return (2 * torch.arange(count, device=device) + 1) * length // (2 * count)

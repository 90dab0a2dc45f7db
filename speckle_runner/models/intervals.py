"""Uncertainty intervals from the expected error of an estimate's logarithm."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.models.noise import ScalarOrMap

# 90 % of errors lie within 2.06 mean absolute errors if they are Gaussian, and 2.30 if Laplacian.
INTERVAL_FACTOR = 2.2
# Next to zero-valued pixels the log error is unbounded, and the upper bound would overflow. It is
# therefore limited to this multiple of the largest estimate.
MAX_PEAK_RATIO = 10
# The mean absolute value of a standard normal variable.
MEAN_ABSOLUTE_NORMAL = 0.8
# A pixel that exceeds all its neighbours by this factor is estimated from its own value alone.
ISOLATED_PEAK_CONTRAST = 3.0


def compute_interval(estimate: Tensor, spread: Tensor, lower: Tensor | None = None) -> Tensor:
    """Compute the lower and upper bounds of a 90 % interval, stacked along a new first axis.

    `spread` is the mean absolute error of the estimate's natural logarithm. `lower`, if given,
    replaces the lower bound.
    """
    factor = (INTERVAL_FACTOR * spread).exp()
    lower = estimate / factor if lower is None else lower
    # The lower bound is kept positive, so that it is finite in dB.
    lower = lower.clamp_min(torch.finfo(torch.float32).tiny).minimum(estimate)
    upper = (estimate * factor).fmin(MAX_PEAK_RATIO * estimate.max())
    return torch.stack([lower, upper])


def compute_speckle_spread(looks: ScalarOrMap, like: Tensor) -> Tensor:
    """Compute the spread of one speckled pixel, with the dtype and device of `like`."""
    variance = 1 / torch.as_tensor(looks, device=like.device).to(like.dtype)
    # This is within 3 % of ψ′(L) from one look upwards, and much faster for a map of looks.
    log_variance = variance * (1 + (math.pi**2 / 6 - 1) * variance)
    return MEAN_ABSOLUTE_NORMAL * log_variance.sqrt()


def widen_peak_spread(estimate: Tensor, spread: Tensor, looks: ScalarOrMap) -> Tensor:
    """Raise the spread of isolated peaks to that of speckle, which one sample cannot reduce.

    `estimate` and `spread` have the shape (..., height, width).
    """
    padded = functional.pad(estimate, (1, 1, 1, 1))
    sides = padded[..., :-2].maximum(padded[..., 2:])
    rows = sides.maximum(padded[..., 1:-1])
    brightest_neighbour = rows[..., :-2, :].maximum(rows[..., 2:, :]).maximum(sides[..., 1:-1, :])
    weight = ((estimate / brightest_neighbour - 1) / (ISOLATED_PEAK_CONTRAST - 1)).clamp_(0, 1)
    return spread.fmax(weight * compute_speckle_spread(looks, spread))

"""Differentiable steps of speckle simulation, shared by the tasks, training and the public API."""

import math

import torch
from torch import Tensor

# Gamma samples with few looks can underflow to zero, whose logarithm is not finite.
MIN_SPECKLE_FACTOR = 1e-7


def draw_gamma_noise(looks: Tensor, like: Tensor) -> Tensor:
    """Draw independent Gamma(looks, rate=looks) values in the shape of `like`."""
    shape = looks.expand_as(like)
    distribution = torch.distributions.Gamma(shape, shape, validate_args=False)
    return distribution.rsample().clamp_min(MIN_SPECKLE_FACTOR)


def correlate_looks_(looks: Tensor, alpha: float) -> Tensor:
    """Overwrite independent ε, of shape (..., L, n), with w_l = α w_(l-1) + √(1 - α²) ε_l."""
    for look in range(1, looks.shape[-2] if alpha else 0):
        innovation = math.sqrt(1 - alpha**2) * looks[..., look, :]
        looks[..., look, :] = alpha * looks[..., look - 1, :] + innovation
    return looks

"""The prior of one coefficient z of Ru, with its variance θ integrated out."""

from dataclasses import replace

import torch
from torch import Tensor

from speckle_runner.priors.hyperprior import Hyperprior

# The knots of z² / θ₀, where θ₀ is the mode of log θ at z = 0, are the float32 numbers from 2⁻²⁰ to
# 2⁵⁰ with four mantissa bits. A bit shift then finds a segment, much faster than a logarithm.
DROPPED_BITS, FIRST_KNOT, SEGMENT_COUNT = 19, (127 - 20) * 16, 70 * 16
# The quadrature nodes are sinh(v) standard deviations from the mode, for evenly spaced v.
NODE_RANGE, NODE_COUNT = 5.0, 401


class MarginalPenalty:
    """φ(z) = -log ∫ exp(-z²/2θ) π(θ) dθ, tabulated as a piecewise linear function of z².

    For r = 1 this is the variance-gamma density, and for r = -1 Student's t. The attribute
    `vartheta` may be changed, since φ depends only on z² / ϑ.
    """

    def __init__(self, hyperprior: Hyperprior, like: Tensor) -> None:
        self.vartheta, r = hyperprior.vartheta, hyperprior.r
        # The Jacobian of s = log θ adds 1 to η.
        log_prior = replace(hyperprior, beta=hyperprior.beta + 1 / r, vartheta=1.0)
        self._unit = log_prior.baseline_theta
        bits = (FIRST_KNOT + torch.arange(SEGMENT_COUNT + 1, device="cpu")) << DROPPED_BITS
        knots = bits.int().view(torch.float32).double()
        half_squares = self._unit / 2 * knots[:, None]
        modes = log_prior.compute_theta((2 * half_squares).sqrt())
        widths = (r**2 * modes**r + half_squares / modes).rsqrt()
        v = torch.linspace(-NODE_RANGE, NODE_RANGE, NODE_COUNT, dtype=torch.float64, device="cpu")
        s = modes.log() + widths * v.sinh()
        log_terms = log_prior.eta * s - (r * s).exp() - half_squares * (-s).exp()
        values = -(log_terms + (widths * v.cosh()).log()).logsumexp(1)
        slopes = values.diff() / knots.diff()
        self._slopes = slopes.to(like)
        self._intercepts = (values[:-1] - values[0] - slopes * knots[:-1]).to(like)

    @property
    def typical_square(self) -> float:
        """θ₀, the scale of z² in a constant region."""
        return self._unit * self.vartheta

    def compute_value(self, z: Tensor) -> Tensor:
        """Return φ(z) - φ(0)."""
        squares = z.square().div_(self.typical_square)
        return _look_up(self._intercepts, squares).addcmul_(
            _look_up(self._slopes, squares), squares
        )

    def compute_weights(self, z: Tensor) -> Tensor:
        """Return φ′(z) / z, which is the mean of 1/θ given z."""
        inverse_unit = 1 / self.typical_square
        return _look_up(2 * inverse_unit * self._slopes, z.square().mul_(inverse_unit))


def _look_up(table: Tensor, squares: Tensor) -> Tensor:
    """Return the entry of `table` for the segment that contains each of `squares`."""
    indices = (squares.float().view(torch.int32) >> DROPPED_BITS).sub_(FIRST_KNOT)
    return table.index_select(0, indices.clamp_(0, SEGMENT_COUNT - 1).flatten()).view_as(squares)

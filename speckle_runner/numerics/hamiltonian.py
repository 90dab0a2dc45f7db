"""Hamiltonian Monte Carlo on a batch of chains, with a diagonal mass matrix."""

import math
from typing import Protocol

import torch
from torch import Tensor

TARGET_ACCEPTANCE = 0.75
# The change of log(step size) per unit of error in the acceptance probability.
ADAPTATION_RATE = 0.4
MAX_LEAPFROG_STEPS = 128
# The trajectory's length follows this quantile of the coordinates' variances, in units of 1 / mass.
# The exponent is 1/2 for independent coordinates, and 1 for the slowest mode of a coupled chain.
SCALE_QUANTILE, SCALE_EXPONENT, SCALE_FACTOR = 0.9, 0.75, 1.8
# The previous mass has the weight of this many gradients in an update.
MASS_PRIOR_WEIGHT = 20


class Potential(Protocol):
    """The negative log-density U of points x, which have the shape (chains, ...)."""

    def compute_value(self, x: Tensor) -> Tensor:
        """Return U for each chain, in float64. It is NaN or infinite outside the support."""

    def compute_gradient(self, x: Tensor) -> Tensor:
        """Return ∇U, with the shape of `x`."""


class HamiltonianSampler:
    """Chains that start at `x`. `mass` approximates the diagonal of the Hessian of U."""

    def __init__(
        self, potential: Potential, x: Tensor, mass: Tensor, generator: torch.Generator
    ) -> None:
        self.potential, self.x, self.mass, self.generator = potential, x, mass, generator
        # The energy error of a trajectory grows as n ε⁴.
        self.step_sizes = torch.full((len(x),), mass.numel() ** -0.25, device="cpu")
        self.trajectory_length = math.pi / 2
        self._reset_moments()

    def advance(self, error_scale: float = 1.0) -> Tensor:
        """Take one transition, and return each chain's acceptance probability.

        The energy error is multiplied by `error_scale`. Any value but 1 is valid only in a warm-up.
        """
        potential, x, generator = self.potential, self.x, self.generator
        # Random step sizes prevent resonance with a period of the dynamics.
        jitters, thresholds = torch.rand(2, len(x), generator=generator, device="cpu")
        step_count = math.ceil(self.trajectory_length / float(self.step_sizes.median()))
        step_sizes = (self.step_sizes * (0.6 + 0.8 * jitters)).view(-1, *[1] * self.mass.ndim)
        # The momentum is in units of √mass, so both updates have the same step.
        steps = step_sizes.to(x) * self.mass.rsqrt()
        momentum = torch.randn(x.shape, generator=generator, dtype=x.dtype, device="cpu").to(x)
        initial_energy = self._compute_energy(x, momentum)
        self._gradient = potential.compute_gradient(x)
        momentum.addcmul_(steps, self._gradient, value=-0.5)
        proposal = x.clone()
        for remaining_count in reversed(range(min(step_count, MAX_LEAPFROG_STEPS))):
            gradient = potential.compute_gradient(proposal.addcmul_(steps, momentum))
            momentum.addcmul_(steps, gradient, value=-1 if remaining_count else -0.5)
        error = (self._compute_energy(proposal, momentum) - initial_energy).cpu()
        probabilities = torch.where(error.isfinite(), (-error_scale * error).exp().clamp_max(1), 0)
        is_accepted = (thresholds < probabilities).view_as(step_sizes).to(x.device)
        self.x = torch.where(is_accepted, proposal, x)
        return probabilities.float()

    def warm_up(self, error_scale: float = 1.0) -> None:
        """Take one transition, adapt the step sizes, and accumulate moments for `adapt_metric`."""
        probabilities = self.advance(error_scale)
        self.step_sizes *= (ADAPTATION_RATE * (probabilities - TARGET_ACCEPTANCE)).exp()
        offsets = self.x - self._origin
        terms = (offsets, offsets.square(), self._gradient.square())
        self._moment_sums += torch.stack([term.sum(0) for term in terms])
        self._moment_count += len(offsets)

    def adapt_metric(self) -> None:
        """Set the mass and the trajectory length from the transitions since the last call."""
        mean, mean_square, squared_gradient = self._moment_sums / self._moment_count
        # Under the target density, the mean of (∂U/∂x_i)² equals that of the Hessian's diagonal.
        weight = self._moment_count / (self._moment_count + MASS_PRIOR_WEIGHT)
        self.mass = self.mass.lerp(squared_gradient, weight)
        variances = ((mean_square - mean.square()) * self.mass).flatten()
        variance = float(variances.kthvalue(math.ceil(SCALE_QUANTILE * len(variances))).values)
        self.trajectory_length = SCALE_FACTOR * max(1, variance) ** SCALE_EXPONENT
        self._reset_moments()

    def _reset_moments(self) -> None:
        self._origin, self._moment_count = self.x.mean(0), 0
        self._moment_sums = self.mass.new_zeros(3, *self.mass.shape)

    def _compute_energy(self, x: Tensor, momentum: Tensor) -> Tensor:
        kinetic = momentum.square().flatten(1).sum(1, dtype=torch.float64) / 2
        return self.potential.compute_value(x) + kinetic

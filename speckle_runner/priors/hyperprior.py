"""The generalised Gamma hyperprior on the variances θ of Ru, and the θ update."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from speckle_runner.numerics.objective import sum_float64

MAX_NEWTON_ITERATIONS = 50


@dataclass(frozen=True)
class Hyperprior:
    """-log π(θ) = Σ ξ^r - η log ξ, with ξ = θ/ϑ and η = rβ - 3/2."""

    r: float
    beta: float
    vartheta: float

    @property
    def eta(self) -> float:
        """The parameter η = rβ - 3/2."""
        return self.r * self.beta - 1.5

    @property
    def baseline_theta(self) -> float:
        """The optimal θ where Ru = 0."""
        return float(self.vartheta * (self.eta / self.r) ** (1 / self.r))

    def match_baseline(self, other: "Hyperprior") -> Self:
        """Rescale ϑ so that constant regions are regularised as strongly as under `other`."""
        return replace(self, vartheta=self.vartheta * other.baseline_theta / self.baseline_theta)

    def compute_theta(self, ru: Tensor) -> Tensor:
        """Compute the θ that minimises (Ru)²/2θ - log π(θ).

        ξ = θ/ϑ is the root of r ξ^(r+1) - η ξ - z²/2, with z² = (Ru)²/ϑ.
        """
        half_square = ru.square().div_(2 * self.vartheta)
        if self.r == 1:
            xi = half_square.add_(self.eta**2 / 4).sqrt_().add_(self.eta / 2)
        elif self.r == -1:
            xi = half_square.add_(1).div_(-self.eta)
        else:
            xi = self._find_root(half_square.double()).to(ru.dtype)
        return xi.mul_(self.vartheta)

    def compute_cost(self, theta: Tensor) -> Tensor:
        """Compute -log π(θ) in float64."""
        xi = theta / self.vartheta
        return sum_float64(xi.pow(self.r).sub_(xi.log(), alpha=self.eta))

    def _find_root(self, half_square: Tensor) -> Tensor:
        """Solve r e^(rs) = η + e^(-s) z²/2 for s = log ξ by Newton's method, and return ξ.

        After the terms are arranged to be positive on both sides and logarithms are taken, the
        equation is convex, monotone and nearly linear in s, so the method converges globally.
        """
        log_data, s = half_square.log(), torch.zeros_like(half_square)
        log_r, log_eta = half_square.new_tensor([self.r, self.eta]).abs().log()
        for _ in range(MAX_NEWTON_ITERATIONS):
            power_term, data_term = log_r + self.r * s, log_data - s
            # The equation is left_term = logaddexp(data_term, right_term).
            left_term, right_term = (power_term, log_eta) if self.r > 0 else (log_eta, power_term)
            fraction = torch.sigmoid(data_term - right_term)
            derivative = fraction + self.r if self.r > 0 else fraction - self.r * (1 - fraction)
            step = (torch.logaddexp(data_term, right_term) - left_term) / derivative
            s += step
            if not (step.abs() > 1e-12).any():
                break
        return s.exp()

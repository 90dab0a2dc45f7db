"""Objectives of the form Σ φ_i([Ax]_i) + ½ Σ w_k [Rx]_k²."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from speckle_runner.numerics.krylov import LinearMap


class LinearOperator(Protocol):
    """The interface that the descent methods require of A and R. `Operator` implements it."""

    def apply(self, x: Tensor) -> Tensor:
        """Return Ax."""

    def adjoint(self, y: Tensor) -> Tensor:
        """Return Aᵀy."""

    def compute_gram_diagonal(self, weights: Tensor) -> Tensor:
        """Approximate the diagonal of Aᵀ diag(weights) A."""

    def compute_null_space(self, like: Tensor) -> Tensor:
        """Return a basis of the null space, stacked along the first axis."""

    def build_gram_solver(self, weights: Tensor) -> LinearMap:
        """Return a function that maps b to a solution x of Aᵀ diag(weights) A x = b."""


class DataTerm(Protocol):
    """The separable data term: functions φ_i that are applied elementwise to t = Ax."""

    def value(self, t: Tensor) -> Tensor:
        """Return φ_i(t_i), which is NaN or infinite where t_i is outside its domain."""

    def derivatives(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """Return φ′, and φ″ or a non-negative approximation of it, each with the shape of t."""


class ObjectivePoint(NamedTuple):
    """A point x, with the cached products Ax and Rx, the data term and the objective.

    The scalars stay on the device, because reading one forces a synchronisation.
    """

    x: Tensor
    ax: Tensor
    rx: Tensor
    misfit: Tensor
    value: Tensor


class Linearization(NamedTuple):
    """The gradient of the data term, the gradient of the objective, and φ″ at a point."""

    data_gradient: Tensor
    gradient: Tensor
    curvature: Tensor


@dataclass(frozen=True)
class Objective:
    """Σ φ_i([Ax]_i) + ½ Σ w_k [Rx]_k², restricted to x > 0 if `keep_positive`."""

    data: DataTerm
    a: LinearOperator
    r: LinearOperator
    weights: Tensor
    keep_positive: bool = False

    def evaluate_point(self, x: Tensor) -> ObjectivePoint:
        """Evaluate the objective at `x`."""
        ax = self.a.apply(x)
        misfit = sum_float64(self.data.value(ax))
        return self.reweight_point(ObjectivePoint(x, ax, self.r.apply(x), misfit, misfit))

    def reweight_point(self, point: ObjectivePoint) -> ObjectivePoint:
        """Update the value of a point that was evaluated with different weights."""
        penalty = sum_float64(point.rx.square().mul_(self.weights))
        return point._replace(value=point.misfit.add(penalty, alpha=0.5))

    def linearize_at(self, point: ObjectivePoint) -> Linearization:
        """Compute the gradients and the curvature at `point`."""
        derivative, curvature = self.data.derivatives(point.ax)
        data_gradient = self.a.adjoint(derivative)
        gradient = data_gradient + self.r.adjoint(self.weights * point.rx)
        return Linearization(data_gradient, gradient, curvature)

    def compute_hessian_diagonal(self, curvature: Tensor) -> Tensor:
        """Approximate the Hessian's diagonal, with its mean in place of non-positive entries."""
        data_diagonal = self.a.compute_gram_diagonal(curvature)
        diagonal = data_diagonal + self.r.compute_gram_diagonal(self.weights)
        return torch.where(diagonal > 0, diagonal, diagonal.mean())


def sum_float64(values: Tensor) -> Tensor:
    """Sum in float64, because float32 cannot resolve the last steps' decrease over an image."""
    return values.sum(dtype=torch.float64)


def sum_to_host(values: Tensor) -> float:
    """Sum in float64, and copy the result from the device."""
    return float(sum_float64(values))

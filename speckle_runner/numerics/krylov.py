"""The preconditioned conjugate gradient method."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

LinearMap = Callable[[Tensor], Tensor]


class KrylovSolution(NamedTuple):
    """An approximate solution. `converged` is False if the iteration limit was reached first."""

    x: Tensor
    iterations: int
    converged: bool


def compute_dot(a: Tensor, b: Tensor) -> Tensor:
    """Compute the inner product of two real tensors of equal shape."""
    return torch.dot(a.reshape(-1), b.reshape(-1))


def solve_conjugate_gradient(
    apply: LinearMap,
    rhs: Tensor,
    *,
    rtol: float,
    max_iterations: int,
    precondition: LinearMap = lambda residual: residual,
    inner: Callable[[Tensor, Tensor], Tensor] = compute_dot,
) -> KrylovSolution:
    """Solve `apply(x) = rhs` for a symmetric positive semidefinite map, starting from zero.

    `rtol` applies to the residual in the preconditioner's norm. If the inner product `inner`
    preserves batch axes, the systems along them are solved together.
    """
    x, residual = torch.zeros_like(rhs), rhs.clone()
    direction = precondition(residual).clone()
    squared_norm = inner(residual, direction)
    threshold, tiny = rtol**2 * squared_norm, torch.finfo(rhs.dtype).tiny
    for iteration in range(max_iterations):
        # The test synchronises with the device, and at iteration 0 only a zero `rhs` could pass it.
        if iteration and (squared_norm <= threshold).all():
            return KrylovSolution(x, iteration, True)
        product = apply(direction)
        step_size = squared_norm / inner(direction, product).clamp_min(tiny)
        x.addcmul_(step_size, direction)
        residual.addcmul_(step_size, product, value=-1)
        preconditioned = precondition(residual)
        squared_norm, previous = inner(residual, preconditioned), squared_norm
        beta = squared_norm / previous.clamp_min(tiny)
        torch.addcmul(preconditioned, beta, direction, out=direction)
    return KrylovSolution(x, max_iterations, bool((squared_norm <= threshold).all()))

"""Three descent methods for an `Objective`, each with an Armijo line search."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.errors import InputError, ParameterError
from speckle_runner.numerics.krylov import KrylovSolution, compute_dot, solve_conjugate_gradient
from speckle_runner.numerics.objective import (
    DataTerm,
    Linearization,
    LinearOperator,
    Objective,
    ObjectivePoint,
)
from speckle_runner.numerics.priorconditioning import compute_priorconditioned_direction

# The conventional Armijo constant, which accepts nearly any decrease.
SUFFICIENT_DECREASE = 1e-4
# Thirty halvings scale a step by 1e-9, which is below the rounding error.
MAX_BACKTRACKS = 30
# Under a positivity constraint, one step scales a value by at least this factor. Clipping each
# pixel prevents one pixel near zero from shortening the whole step.
MIN_STEP_FACTOR = 0.1
# The Newton system needs only an inexact solution, because the next step corrects the residual.
NEWTON_RTOL = 1e-2

DirectionSolver = Callable[[Objective, ObjectivePoint, Linearization, float, int], KrylovSolution]


class DescentStep(NamedTuple):
    """The result of one step of a descent method."""

    point: ObjectivePoint
    proposed_step: Tensor
    """The step before backtracking. It is small only near a minimum."""
    iterations: int
    """The number of Krylov iterations or gradient steps."""


def run_line_search(
    objective: Objective, point: ObjectivePoint, gradient: Tensor, direction: Tensor
) -> ObjectivePoint:
    """Halve the step until the Armijo condition holds; return `point` if it never does."""
    for backtrack_count in range(MAX_BACKTRACKS):
        x = point.x.add(direction, alpha=0.5**backtrack_count)
        if objective.keep_positive:
            x = x.maximum(MIN_STEP_FACTOR * point.x)
        trial = objective.evaluate_point(x)
        predicted_change = compute_dot(gradient, x - point.x).clamp_max_(0)
        if trial.value <= point.value.add(predicted_change, alpha=SUFFICIENT_DECREASE):
            return trial
    return point


def compute_jacobi_direction(
    objective: Objective,
    point: ObjectivePoint,
    linearization: Linearization,
    rtol: float,
    max_iterations: int,
) -> KrylovSolution:
    """Solve the Newton system by conjugate gradients with a diagonal preconditioner."""
    a, r = objective.a, objective.r

    def apply_hessian(x: Tensor) -> Tensor:
        data_product = a.adjoint(linearization.curvature * a.apply(x))
        return data_product + r.adjoint(objective.weights * r.apply(x))

    inverse_diagonal = objective.compute_hessian_diagonal(linearization.curvature).reciprocal()
    return solve_conjugate_gradient(
        apply_hessian,
        -linearization.gradient,
        rtol=rtol,
        max_iterations=max_iterations,
        precondition=inverse_diagonal.mul,
    )


def compute_tridiagonal_direction(
    objective: Objective,
    point: ObjectivePoint,
    linearization: Linearization,
    rtol: float,
    max_iterations: int,
) -> KrylovSolution:
    """Solve the Newton system exactly, for A = I and R the differences along the last axis.

    A Krylov iteration propagates information by one sample, which is slow across a signal's long
    constant segments. PyTorch has no banded solver, so this calls LAPACK on the CPU.
    """
    from scipy.linalg.lapack import dptsv  # Slow to import, and unused for images.

    diagonal = linearization.curvature + objective.r.compute_gram_diagonal(objective.weights)
    # The signals are concatenated, with a zero off-diagonal entry between consecutive ones.
    *batch_shape, sample_count = point.x.shape
    off_diagonal = functional.pad(-objective.weights.view(*batch_shape, sample_count - 1), (0, 1))
    system = torch.stack([diagonal, off_diagonal, -linearization.gradient]).flatten(1).cpu().numpy()
    off_diagonal_length = max(1, point.x.numel() - 1)  # SciPy rejects an empty array.
    *_, step, info = dptsv(system[0], system[1, :off_diagonal_length], system[2])
    if info:  # Weights whose range exceeds the floating-point precision can yield a zero pivot.
        return compute_jacobi_direction(objective, point, linearization, rtol, max_iterations)
    return KrylovSolution(torch.from_numpy(step).to(point.x).view_as(point.x), 1, True)


def take_newton_step(
    solve_direction: DirectionSolver,
    objective: Objective,
    point: ObjectivePoint,
    rtol: float,
    max_iterations: int,
) -> DescentStep:
    """Compute an inexact Newton direction and search along it."""
    linearization = objective.linearize_at(point)
    direction = solve_direction(objective, point, linearization, rtol, max_iterations)
    next_point = run_line_search(objective, point, linearization.gradient, direction.x)
    return DescentStep(next_point, direction.x, direction.iterations)


def take_gradient_steps(
    objective: Objective, point: ObjectivePoint, rtol: float, max_iterations: int
) -> DescentStep:
    """Take diagonally scaled gradient steps with the Barzilai-Borwein step size."""
    start, linearization = point, objective.linearize_at(point)
    diagonal = objective.compute_hessian_diagonal(linearization.curvature)
    gradient, step_size, step_count = linearization.gradient, 1.0, 0
    threshold = rtol**2 * compute_dot(gradient, gradient / diagonal)
    while step_count < max_iterations and compute_dot(gradient, gradient / diagonal) > threshold:
        next_point = run_line_search(objective, point, gradient, -step_size * gradient / diagonal)
        next_gradient = objective.linearize_at(next_point).gradient
        x_change, gradient_change = next_point.x - point.x, next_gradient - gradient
        point, gradient, step_count = next_point, next_gradient, step_count + 1
        if (curvature := float(compute_dot(x_change, gradient_change))) <= 0:
            break
        step_size = curvature / float(compute_dot(gradient_change, gradient_change / diagonal))
    return DescentStep(point, point.x - start.x, step_count)


DESCENT_METHODS: dict[str, Callable[[Objective, ObjectivePoint, float, int], DescentStep]] = {
    "gradient": take_gradient_steps,
    "newton": partial(take_newton_step, compute_jacobi_direction),
    "priorconditioned": partial(take_newton_step, compute_priorconditioned_direction),
}


class MinimizationResult(NamedTuple):
    """The result of `minimise`.

    Attributes
    ----------
    x : Tensor
        The last iterate, with the shape, dtype and device of `start`.
    value : float
        The objective at `x`.
    converged : bool
        False if `max_steps` was reached before the tolerance.
    inner_iterations : int
        The total number of Krylov iterations or gradient steps.
    """

    x: Tensor
    value: float
    converged: bool
    inner_iterations: int


def minimise(
    data: DataTerm,
    a: LinearOperator,
    r: LinearOperator,
    start: Tensor,
    *,
    method: str = "priorconditioned",
    tol: float = 1e-6,
    max_steps: int = 200,
) -> MinimizationResult:
    """Minimise a separable data term plus a quadratic penalty.

    The objective is::

        Σ_i φ_i([Ax]_i) + ½ ‖Rx‖²

    Parameters
    ----------
    data : DataTerm
        The functions φ_i. `data.value(t)` returns φ, and `data.derivatives(t)` returns φ′ and a
        non-negative φ″, all with the shape of t = Ax.
    a : Operator
        The forward operator A.
    r : Operator
        The regularisation operator R, such as `Gradient`.
    start : Tensor, shape `a.shape`
        The initial x. It sets the dtype and the device, and is not modified.
    method : {"priorconditioned", "newton", "gradient"}
        Inexact Newton steps by conjugate gradients, preconditioned with the pseudoinverse of R
        or with the Hessian's diagonal; or diagonally scaled Barzilai-Borwein gradient steps.
        Every method uses an Armijo line search.
    tol : float
        The iteration stops when the step d, before the line search, satisfies ‖d‖ ≤ `tol` ‖x‖.
    max_steps : int
        The maximum number of outer iterations.

    Returns
    -------
    MinimizationResult
        The fields `x`, `value`, `converged` and `inner_iterations`.

    Raises
    ------
    InputError
        If `method` is unknown, or the objective is not finite at `start`.
    """
    if method not in DESCENT_METHODS:
        raise ParameterError("method", method, f"must be one of {', '.join(DESCENT_METHODS)}")
    objective = Objective(data, a, r, torch.ones_like(r.apply(start)))
    point, inner_iterations = objective.evaluate_point(start), 0
    if not point.value.isfinite():
        raise InputError(f"the objective must be finite at start, but is {float(point.value)}")
    for _ in range(max_steps):
        point, proposed_step, iterations = DESCENT_METHODS[method](
            objective, point, NEWTON_RTOL, 10 * start.numel()
        )
        inner_iterations += iterations
        if proposed_step.norm() <= tol * point.x.norm():
            return MinimizationResult(point.x, float(point.value), True, inner_iterations)
    return MinimizationResult(point.x, float(point.value), False, inner_iterations)

"""The Newton direction by priorconditioning with the oblique pseudoinverse.

Let H = diag(√φ″) A and R̃ = diag(√w) R, and let W span the null space of R. The direction d
minimises ‖Hd - ρ‖² + ‖R̃(x + d)‖² with ρ = -φ′/√φ″. In standard form::

    R# = (I - W (HW)⁺ H) R̃⁺        d = R# z + W (HW)⁺ ρ
    z = argmin ‖H R# z - ρ‖² + ‖z + R̃x‖²

Only HᵀH and Hᵀρ = -Aᵀφ′ are needed, so φ″ may be zero.
"""

import torch
from torch import Tensor

from speckle_runner.numerics.krylov import KrylovSolution, solve_conjugate_gradient
from speckle_runner.numerics.objective import Linearization, Objective, ObjectivePoint


def compute_priorconditioned_direction(
    objective: Objective,
    point: ObjectivePoint,
    linearization: Linearization,
    rtol: float,
    max_iterations: int,
) -> KrylovSolution:
    """Compute the direction d by conjugate gradients on z."""
    a, r, shape = objective.a, objective.r, point.x.shape
    sqrt_weights, solve_gram = objective.weights.sqrt(), r.build_gram_solver(objective.weights)

    def apply_data_hessian(x: Tensor) -> Tensor:
        return a.adjoint(linearization.curvature * a.apply(x))

    null_basis = r.compute_null_space(point.x).flatten(1)
    hessian_basis = torch.empty_like(null_basis)  # HᵀH W
    for row, vector in zip(hessian_basis, null_basis, strict=True):
        row.copy_(apply_data_hessian(vector.view(shape)).flatten())
    null_inverse: Tensor = torch.linalg.pinv(hessian_basis @ null_basis.T, hermitian=True)

    def apply_projection(x: Tensor, range_basis: Tensor, test_basis: Tensor) -> Tensor:
        return (range_basis.T @ (null_inverse @ (test_basis @ x.flatten()))).view(shape)

    def apply_pseudoinverse(z: Tensor) -> Tensor:
        x = solve_gram(r.adjoint(sqrt_weights * z))
        return x - apply_projection(x, null_basis, hessian_basis)

    def apply_pseudoinverse_adjoint(x: Tensor) -> Tensor:
        projected = x - apply_projection(x, hessian_basis, null_basis)
        return sqrt_weights * r.apply(solve_gram(projected))

    solution = solve_conjugate_gradient(
        lambda z: z + apply_pseudoinverse_adjoint(apply_data_hessian(apply_pseudoinverse(z))),
        -apply_pseudoinverse_adjoint(linearization.data_gradient) - sqrt_weights * point.rx,
        rtol=rtol,
        max_iterations=max_iterations,
    )
    null_component = apply_projection(linearization.data_gradient, null_basis, null_basis)
    return solution._replace(x=apply_pseudoinverse(solution.x) - null_component)

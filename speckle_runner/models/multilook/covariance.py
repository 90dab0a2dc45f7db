"""Matrix-free solves with the measurement covariance B = A diag(v) Aᴴ + diag(noise)."""

import torch
from torch import Tensor

from speckle_runner.models.multilook.reduction import ReducedProblem
from speckle_runner.numerics.dense import compute_squared_magnitude
from speckle_runner.numerics.krylov import LinearMap, solve_conjugate_gradient

# This relative error of B⁻¹y in dark regions is below the speckle of hundreds of looks.
CG_TOLERANCE = 0.02
# Sufficient for a condition number of a few thousand without a preconditioner.
MAX_CG_ITERATIONS = 120


class Covariance:
    """The covariance B of each block of a reduced problem, at v of shape (blocks, n)."""

    def __init__(
        self, reduced: ReducedProblem, v: Tensor, precondition: LinearMap | None = None
    ) -> None:
        self.reduced, self.rows, self.v = reduced, reduced.require_rows(), v
        self._precondition, self._tolerance = precondition, CG_TOLERANCE
        if precondition is None:
            # Bright pixels dominate an unpreconditioned residual, so it needs a lower tolerance.
            variance = v + reduced.noise.min()
            first_decile = variance.kthvalue(1 + variance.shape[1] // 10, 1).values
            self._tolerance *= float((first_decile / variance.mean(1)).min().clamp_min(1e-5).sqrt())

    def apply_inverse(self, y: Tensor, blocks: slice | Tensor = slice(None)) -> Tensor:
        """Compute B⁻¹y by conjugate gradients, for the looks `y` of the given `blocks`."""
        a, v, noise = self.rows, self.v[blocks, None], self.reduced.noise

        def apply_covariance(u: Tensor) -> Tensor:
            return a.apply(a.adjoint(u).mul_(v)).addcmul_(u, noise)

        return solve_conjugate_gradient(
            apply_covariance,
            y,
            rtol=self._tolerance,
            max_iterations=MAX_CG_ITERATIONS,
            precondition=self._precondition or (lambda residual: residual),
            inner=lambda p, q: torch.linalg.vecdot(p, q).real[..., None],
        ).x

    def compute_backprojected_power(self) -> Tensor:
        """Compute q_j = mean_l |a_jᴴ B⁻¹ y_l|², of shape (blocks, n)."""
        q, y = torch.zeros_like(self.v), self.reduced.y
        for blocks, looks in self.reduced.list_chunks():
            backprojection = self.rows.adjoint(self.apply_inverse(y[blocks, looks], blocks))
            q[blocks] += compute_squared_magnitude(backprojection).sum(1)
        return q / y.shape[1]

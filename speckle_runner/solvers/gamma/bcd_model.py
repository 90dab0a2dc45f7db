"""Block coordinate descent on the poster's objectives: E(u, θ), and H(x, θ) with x = log u."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from speckle_runner.models.gamma import GammaProblem, GammaTerm, LogGammaTerm
from speckle_runner.numerics.descent import (
    DESCENT_METHODS,
    compute_tridiagonal_direction,
    take_newton_step,
)
from speckle_runner.numerics.filters import compute_multiscale_means, fill_missing
from speckle_runner.numerics.krylov import compute_dot
from speckle_runner.numerics.objective import Objective, ObjectivePoint, sum_to_host
from speckle_runner.operators.base import Identity
from speckle_runner.operators.gradient import StackedGradient
from speckle_runner.priors.hyperprior import Hyperprior
from speckle_runner.settings.solvers import BUILT_IN_TRANSFORMS, Bcd
from speckle_runner.solvers.gamma.sparsifier import build_sparsifier

# Below this tolerance, single precision cannot resolve the decrease of the objective.
MIN_SINGLE_PRECISION_TOL = 2e-4
# A Krylov iteration propagates information by one sample, and signals have long constant segments.
IMAGE_INNER_TOL, SIGNAL_INNER_TOL = 0.5, 0.05
# A pixel whose coverage by A is below this fraction of the maximum is initialised from neighbours.
MIN_RELATIVE_COVERAGE = 1e-3
# Steps are measured relative to u plus this fraction of the mean, so dark pixels do not dominate.
RELATIVE_STEP_OFFSET = 0.1
# The local mean is restored over 500 to 1,000 samples, over which the speckle averages out.
IMAGE_MEAN_SCALE_COUNT, SIGNAL_MEAN_SCALE_COUNT = 4, 8


class Iterate(NamedTuple):
    """The state after one θ step and one u step. `x` is u, or log u in the log model."""

    x: Tensor
    objective: float
    converged: bool
    inner_iterations: int
    """Cumulative since the start of the descent."""
    is_last: bool


class HierarchicalModel:
    """The general model or the log model of one problem.

    It operates on f / mean(f), while ϑ keeps the units of the poster. If `is_batched`, the first
    axis of f indexes independent problems, which requires `supports_batching`.
    """

    def __init__(self, problem: GammaProblem, settings: Bcd, is_batched: bool = False) -> None:
        self.settings, self.is_log = settings, settings.in_log_domain
        self._ndim = len(problem.shape) - is_batched
        # The rounding errors of an FFT and of a factorisation require double precision.
        use_float32 = not problem.operator and settings.u_step != "priorconditioned"
        use_float32 &= settings.tol >= MIN_SINGLE_PRECISION_TOL and self._ndim > 1
        use_float32 &= settings.R in BUILT_IN_TRANSFORMS  # Custom code is validated in float64.
        self.scale = float(problem.f.nanmean())
        self.f = (problem.f / self.scale).to(torch.float32 if use_float32 else torch.float64)
        self.operator = problem.operator.to(self.f) if problem.operator else Identity(problem.shape)
        if problem.operator:  # A zero row of A measures nothing.
            self.f[self._compute_row_sums() == 0] = torch.nan
        self.sparsifier = (
            StackedGradient(problem.shape)
            if is_batched
            else build_sparsifier(problem.shape, settings, self.f)
        )
        self._take_step = DESCENT_METHODS[settings.u_step]
        if self._ndim == 1 and supports_batching(problem, settings) and not settings.tol_inner:
            self._take_step = partial(take_newton_step, compute_tridiagonal_direction)
        self.data_term = (LogGammaTerm if self.is_log else GammaTerm)(self.f, problem.looks)
        self._valid_weights = (~self.f.isnan()).to(self.f.dtype)
        self._objective_offset = (
            0.0 if self.is_log else sum_to_host(self.data_term.looks) * math.log(self.scale)
        )

    def compute_initial_point(self) -> Tensor:
        """Return x for the back-projected and lightly smoothed data."""
        coverage = self.operator.adjoint(self._valid_weights * self._compute_row_sums())
        backprojection = self.operator.adjoint(self.f.nan_to_num()) / coverage
        valid_mask = (coverage > MIN_RELATIVE_COVERAGE * coverage.max()) & (backprojection > 0)
        filled = fill_missing(backprojection, valid_mask, self._ndim)
        scale_count = 1 if self._ndim > 1 else 3
        full_mask = torch.ones_like(valid_mask)
        u = compute_multiscale_means(filled, full_mask, scale_count, self._ndim)[-1]
        return u.log() if self.is_log else u

    def run_descent(self, hyperprior: Hyperprior, x: Tensor, tol: float) -> Iterator[Iterate]:
        """Alternate the exact θ step with a descent step in u, until the relative step ≤ `tol`."""
        settings, hyperprior = self.settings, self.rescale_hyperprior(hyperprior)
        inner_tol = settings.tol_inner or (IMAGE_INNER_TOL if self._ndim > 1 else SIGNAL_INNER_TOL)
        point: ObjectivePoint | None = None
        inner_iterations = 0
        while True:
            theta = hyperprior.compute_theta(point.rx if point else self.sparsifier.apply(x))
            objective = self._build_objective(theta)
            previous = objective.reweight_point(point) if point else objective.evaluate_point(x)
            point, step, count = self._take_step(objective, previous, inner_tol, settings.T_inner)
            if not self.is_log:
                # A relative step keeps bright targets from dominating. It is clipped at u = 0.
                step = step.maximum(-point.x) / (point.x + RELATIVE_STEP_OFFSET)
            inner_iterations += count
            total = point.value + hyperprior.compute_cost(theta) + self._objective_offset
            # Both scalars are copied to the host in one synchronisation.
            squared_step, value = torch.stack([compute_dot(step, step).to(total), total]).tolist()
            converged = squared_step <= tol**2 * step.numel()
            # If the line search finds no decrease, every later iteration would repeat this one.
            is_last = converged or point is previous
            yield Iterate(point.x, value, converged, inner_iterations, is_last)
            if is_last:
                return

    def evaluate_objective(self, hyperprior: Hyperprior, x: Tensor) -> float:
        """Return the objective at `x`, minimised over θ."""
        hyperprior = self.rescale_hyperprior(hyperprior)
        theta = hyperprior.compute_theta(self.sparsifier.apply(x))
        point = self._build_objective(theta).evaluate_point(x)
        return float(point.value + hyperprior.compute_cost(theta)) + self._objective_offset

    def compute_estimate(self, x: Tensor, keep_mean: bool) -> Tensor:
        """Return u in the units of the data.

        The MAP estimate is biased low. `keep_mean` multiplies it by smooth(f) / smooth(Au).
        """
        u = x.exp() if self.is_log else x
        if keep_mean:
            backprojections = [
                self.operator.adjoint(self._valid_weights * values)
                for values in (self.f.nan_to_num(), self.operator.apply(u))
            ]
            is_image = self._ndim > 1 and min(u.shape[-self._ndim :]) > 1
            scale_count = IMAGE_MEAN_SCALE_COUNT if is_image else SIGNAL_MEAN_SCALE_COUNT
            covered_mask = backprojections[1] > 1e-12  # Above the rounding error of an FFT.
            measured, fitted = (
                compute_multiscale_means(values, covered_mask, scale_count, self._ndim)[-1]
                for values in backprojections
            )
            u = u * torch.where((fitted > 0) & (measured > 0), measured / fitted, 1)
        return u * self.scale

    def _compute_row_sums(self) -> Tensor:
        return self.operator.apply(self.f.new_ones(self.operator.shape))

    def _build_objective(self, theta: Tensor) -> Objective:
        return Objective(self.data_term, self.operator, self.sparsifier, 1 / theta, not self.is_log)

    def rescale_hyperprior(self, hyperprior: Hyperprior) -> Hyperprior:
        """Convert ϑ from the unit of the data to that of x."""
        if self.is_log:
            return hyperprior
        return replace(hyperprior, vartheta=hyperprior.vartheta / self.scale**2)


def supports_batching(problem: GammaProblem, settings: Bcd) -> bool:
    """Return whether this is denoising with a gradient prior by Newton's method."""
    return not problem.operator and settings.R == "gradient" and settings.u_step == "newton"

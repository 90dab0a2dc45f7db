"""The poster's solvers: `bcd` for the general model and `bcd_log` for the log model."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import torch

from speckle_runner.errors import ParameterError
from speckle_runner.models.gamma import GammaProblem
from speckle_runner.models.problem import Step
from speckle_runner.priors.hyperprior import Hyperprior
from speckle_runner.settings.solvers import Bcd
from speckle_runner.solvers.gamma.bcd_model import HierarchicalModel
from speckle_runner.solvers.gamma.bcd_posterior import add_posterior
from speckle_runner.solvers.gamma.cross_validation import (
    COARSE_TOL,
    CONVEX_HYPERPRIOR,
    select_hyperprior,
)
from speckle_runner.solvers.gamma.fallback import check_step


class _SelectedVartheta(float):
    """A value of `vartheta` that cross-validation selected."""


def for_scene(samples: list[GammaProblem], settings: Bcd, generator: torch.Generator) -> Bcd:
    """Resolve `vartheta="auto"` once for all tiles, which avoids seams between them."""
    if settings.vartheta != "auto":
        return settings
    selected = select_hyperprior(samples, settings, generator)
    return replace(settings, vartheta=_SelectedVartheta(selected.vartheta))


def solve(problem: GammaProblem, settings: Bcd, generator: torch.Generator) -> Iterator[Step]:
    """Alternate θ ← argmin E(u, θ) with a descent step in u, until u converges.

    The hybrid schedule first converges under a convex hyperprior. Those iterations minimise a
    different objective, so their steps report no objective value.
    """
    if problem.operator and settings.in_log_domain:
        raise ParameterError(
            "solver", "bcd_log", "supports only denoising; with an operator, use solver=bcd"
        )
    if settings.vartheta == "auto":
        hyperprior = select_hyperprior([problem], settings, generator)
    else:
        hyperprior = Hyperprior(settings.r, settings.effective_beta, float(settings.vartheta))
    model = HierarchicalModel(problem, settings)
    x, iteration, warmup_inner_iterations = model.compute_initial_point(), 0, 0
    yield Step(iteration, model.compute_estimate(x, keep_mean=False))

    if settings.hybrid:
        warmup = model.run_descent(CONVEX_HYPERPRIOR.match_baseline(hyperprior), x, COARSE_TOL)
        for iterate in islice(warmup, settings.T // 2):
            iteration += 1
            x, warmup_inner_iterations = iterate.x, iterate.inner_iterations
            yield Step(iteration, model.compute_estimate(x, keep_mean=False))
    for iterate in islice(model.run_descent(hyperprior, x, settings.tol), settings.T - iteration):
        iteration += 1
        is_last = iterate.is_last or iteration == settings.T
        diagnostics = {
            "vartheta": hyperprior.vartheta,
            "inner_iterations": warmup_inner_iterations + iterate.inner_iterations,
        }
        u = model.compute_estimate(iterate.x, keep_mean=is_last and settings.keep_mean)
        step = Step(iteration, u, iterate.objective, iterate.converged, diagnostics)
        # An explicit `vartheta` requests the minimiser of that objective, whatever its residual.
        if is_last and iterate.converged and settings.vartheta == "auto":
            step = check_step(step, problem.f, problem.noise, problem.operator)
        if is_last and settings.samples:
            is_automatic = isinstance(settings.vartheta, str | _SelectedVartheta)
            step = add_posterior(step, problem, model, hyperprior, is_automatic, generator)
        yield step

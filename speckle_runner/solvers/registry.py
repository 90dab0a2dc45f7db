"""Dispatch from a solver's settings to a built-in module, or to the settings' custom methods."""

from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import cast

import torch

from speckle_runner.errors import ParameterError
from speckle_runner.models.gamma import GammaProblem
from speckle_runner.models.problem import Problem, Step
from speckle_runner.models.volume import SliceProblem
from speckle_runner.settings import solvers as settings
from speckle_runner.settings.base import SolverSettings, find_implementation
from speckle_runner.settings.baselines import Baseline
from speckle_runner.settings.insar import Emi, Fringe, Goldstein
from speckle_runner.settings.polsar import Boxcar, Wishart
from speckle_runner.settings.series import Quegan, Temporal
from speckle_runner.settings.window_filters import Frost, GammaMap, Kuan, RefinedLee
from speckle_runner.solvers.gamma import bcd, learned, lee, volume, window_filters
from speckle_runner.solvers.gamma.thermal_noise import solve_above_noise
from speckle_runner.solvers.insar import baselines as insar_baselines
from speckle_runner.solvers.insar import fringe
from speckle_runner.solvers.multilook import auto, average, baselines, dipm3, em, rms, vamp
from speckle_runner.solvers.polsar import boxcar, wishart
from speckle_runner.solvers.series import quegan, temporal

SOLVER_MODULES: dict[type, ModuleType] = {
    settings.Auto: auto,
    settings.Average: average,
    settings.Bcd: bcd,
    settings.DipM2: dipm3,
    settings.Em: em,
    settings.Learned: learned,
    settings.Lee: lee,
    settings.Rms: rms,
    settings.Vamp: vamp,
    Baseline: baselines,
    **dict.fromkeys((Frost, GammaMap, Kuan, RefinedLee), window_filters),
    Quegan: quegan,
    Temporal: temporal,
    Boxcar: boxcar,
    Wishart: wishart,
    Emi: insar_baselines,
    Fringe: fringe,
    Goldstein: insar_baselines,
}
"""Each module defines `solve` and optionally `for_scene`, with the signatures of those below."""


def solve(problem: Problem, solver: SolverSettings, generator: torch.Generator) -> Iterator[Step]:
    """Run a solver on a problem.

    Parameters
    ----------
    problem : Problem
        The measurements and their model, on the device to compute on.
    solver : SolverSettings
        The settings of a built-in solver, or custom settings with a `solve` method.
    generator : torch.Generator
        The source of the solver's random numbers.

    Returns
    -------
    iterator of Step
        One step per outer iteration. The last one holds the result.
    """
    if isinstance(problem, SliceProblem):
        if isinstance(solver, settings.Bcd) and solver.samples:
            reason = "samples the posterior of one slice only; remove task.volume"
            raise ParameterError("solver", solver.name, reason)
        solve_image = partial(solve, solver=solver, generator=generator)
        return volume.solve(problem, solve_image, isinstance(solver, settings.Learned))
    if isinstance(problem, GammaProblem) and problem.thermal_noise is not None:
        return solve_above_noise(problem, lambda total: solve(total, solver, generator))
    if custom_solve := getattr(solver, "solve", None):
        return cast(Iterator[Step], custom_solve(problem, generator))
    if module := find_implementation(solver, SOLVER_MODULES):
        return cast(Iterator[Step], module.solve(problem, solver, generator))
    raise ParameterError("solver", solver.name, f"{type(solver).__name__} has no method solve")


def for_scene(
    samples: list[Problem], solver: SolverSettings, generator: torch.Generator
) -> SolverSettings:
    """Resolve a solver's automatic settings once, so that all tiles of a scene use the same values.

    Parameters
    ----------
    samples : list of Problem
        Sample windows of the scene.
    solver : SolverSettings
        The settings, which may contain values such as `auto`.
    generator : torch.Generator
        The source of random numbers.

    Returns
    -------
    SolverSettings
        The resolved settings, or `solver` itself if it defines no `for_scene`.
    """
    if custom_resolve := getattr(solver, "for_scene", None):
        solver = custom_resolve(samples, generator)
    elif resolve := getattr(find_implementation(solver, SOLVER_MODULES), "for_scene", None):
        solver = resolve(samples, solver, generator)
    return solver

"""The loop that runs every solver, timing and validating its steps."""

import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from speckle_runner.models.problem import Problem, Step
from speckle_runner.settings.base import SolverSettings
from speckle_runner.solvers.registry import solve


class TimedStep(NamedTuple):
    """A solver step, with its estimate copied to the host."""

    step: Step
    estimate: np.ndarray
    seconds: float
    """The cumulative solver time, excluding the caller's work between steps."""
    bounds: np.ndarray | None = None
    """The lower and the upper interval bound, on the last step and only if requested."""


def make_generator(seed: int) -> torch.Generator:
    """Create a CPU generator, so that a seed yields the same numbers for every device."""
    return torch.Generator("cpu").manual_seed(seed)


def iterate_solver(
    problem: Problem, solver: SolverSettings, device: torch.device, seed: int
) -> Iterator[TimedStep]:
    """Yield the solver's steps on `device`; a non-finite estimate raises `FloatingPointError`."""
    steps, seconds = solve(problem.to(device), solver, make_generator(seed)), 0.0
    start_time, step = time.perf_counter(), None
    for step in steps:
        estimate = step.estimate.detach().cpu().numpy()  # This synchronises the device.
        seconds += time.perf_counter() - start_time
        if not np.isfinite(estimate).all():
            raise FloatingPointError(f"the estimate at iteration {step.iteration} is not finite")
        yield TimedStep(step, estimate, seconds)
        start_time = time.perf_counter()
    if step is None:
        raise RuntimeError(f"{type(solver).__name__}.solve yielded no step")

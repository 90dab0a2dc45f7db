"""The paper's initial estimate, as a baseline solver."""

from collections.abc import Iterator

import torch

from speckle_runner.models.multilook.backprojection import compute_mean_backprojection
from speckle_runner.models.multilook.problem import MultilookProblem
from speckle_runner.models.problem import Step
from speckle_runner.settings.solvers import Average


def solve(
    problem: MultilookProblem, settings: Average, generator: torch.Generator
) -> Iterator[Step]:
    """Compute x = mean_l |Aᴴ y_l|."""
    yield Step(1, problem.grid.picture(problem.reduced.unit * compute_mean_backprojection(problem)))

"""The boxcar filter for covariance matrices, a baseline."""

from collections.abc import Iterator

import torch

from speckle_runner.models.interferometry import InsarProblem
from speckle_runner.models.problem import Step
from speckle_runner.models.wishart import WishartProblem, regularize_covariance
from speckle_runner.numerics.filters import apply_box_filter
from speckle_runner.settings.polsar import Boxcar
from speckle_runner.solvers.insar import baselines


def solve(
    problem: WishartProblem | InsarProblem, settings: Boxcar, generator: torch.Generator
) -> Iterator[Step]:
    """Estimate C as the mean of the valid matrices in a square of side `settings.window`."""
    if isinstance(problem, InsarProblem):
        yield from baselines.solve(problem, settings, generator)
        return
    valid_mask = ~problem.planes[:1].isnan()
    means = apply_box_filter(torch.cat([valid_mask, problem.planes.nan_to_num()]), settings.window)
    yield Step(1, regularize_covariance((means[1:] / means[0]).nan_to_num()))

"""The classical multilook estimator, described in the paper's introduction."""

from collections.abc import Iterator

import torch

from speckle_runner.errors import ParameterError
from speckle_runner.models.multilook.problem import MultilookProblem
from speckle_runner.models.multilook.reduction import drop_redundant_looks
from speckle_runner.models.problem import Step
from speckle_runner.numerics.dense import compute_squared_magnitude
from speckle_runner.settings.solvers import Rms


def solve(problem: MultilookProblem, settings: Rms, generator: torch.Generator) -> Iterator[Step]:
    """Compute x = (mean_l |A⁺ y_l|²)^½ over the nonzero, non-duplicate looks.

    Additive noise and correlation between looks are ignored.
    """
    if not problem.reduced.has_full_rank:
        raise ParameterError(
            "solver",
            "rms",
            "requires a stored matrix or an aperture of full column rank, because it inverts A; "
            "use solver=auto",
        )
    looks, operator, look_fractions = drop_redundant_looks(problem.y, problem.operator)
    rotation, singular_values, rows, _ = operator.compute_decomposition()
    powers = []
    for y in torch.split(looks, 64):
        y = rotation.apply(y) if rotation else y
        powers.append(compute_squared_magnitude(rows.adjoint(y / singular_values)).mean(1))
    amplitude = (torch.cat(powers) / look_fractions[:, None]).sqrt().float()
    yield Step(1, problem.grid.picture(amplitude))

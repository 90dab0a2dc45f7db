"""The Lee filter, as a baseline."""

from collections.abc import Iterator

import torch

from speckle_runner.models.gamma import GammaProblem
from speckle_runner.models.problem import Step
from speckle_runner.numerics.filters import apply_box_filter, fill_missing
from speckle_runner.settings.solvers import Lee


def solve(problem: GammaProblem, settings: Lee, generator: torch.Generator) -> Iterator[Step]:
    """Compute u = m + k (f - m), for window mean m and the scene's fraction k of the variance."""
    f, valid_mask = problem.f.double(), ~problem.f.isnan()
    moments = torch.stack([valid_mask.to(f.dtype), f.nan_to_num(), f.nan_to_num().square()])
    moments = apply_box_filter(moments, settings.window)
    mean, mean_square = moments[1:] / moments[0]
    speckle_variance = mean.square() / problem.looks
    excess_variance = (mean_square - mean.square() - speckle_variance).clamp_min(0)
    scene_variance = excess_variance / (1 + 1 / problem.looks)
    weight = scene_variance / (scene_variance + speckle_variance)
    u = mean.lerp(torch.where(valid_mask, f, mean), weight)
    yield Step(1, fill_missing(u, moments[0] > 0))

"""Quegan's multitemporal filter, a baseline."""

from collections.abc import Iterator

import torch
from torch import Tensor

from speckle_runner.models.problem import Step
from speckle_runner.models.series import AcquisitionProblem
from speckle_runner.numerics.filters import apply_box_filter, fill_missing
from speckle_runner.settings.series import Quegan


def solve(
    problem: AcquisitionProblem, settings: Quegan, generator: torch.Generator
) -> Iterator[Step]:
    """Estimate u_t = ⟨f_t⟩ mean_k (f_k / ⟨f_k⟩), where ⟨·⟩ is the mean over `settings.window`."""

    def compute_texture() -> Tensor:
        total, count = torch.zeros_like(problem.f), torch.zeros_like(problem.f)
        for acquisition in problem.stack.iter_acquisitions(problem.f.device):
            f = acquisition.f
            total += (f / _compute_window_mean(f, settings.window)).nan_to_num_()
            count += ~f.isnan()
        return total / count

    local_mean = _compute_window_mean(problem.f, settings.window)
    u = local_mean * problem.stack.get_or_compute(settings.name, compute_texture)
    yield Step(1, fill_missing(u, ~u.isnan()))


def _compute_window_mean(f: Tensor, size: int) -> Tensor:
    values_and_mask = torch.stack([f.nan_to_num(), (~f.isnan()).to(f.dtype)])
    total, count = apply_box_filter(values_and_mask, size).unbind()
    return total / count

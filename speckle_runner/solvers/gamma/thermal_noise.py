"""Despeckling with a known thermal noise n, f = (u + n) ⊙ η, for any solver.

The solver estimates u + n, and n is subtracted from its result. Subtracting it from `f` instead
would make many dark pixels negative, and clipping them would bias the mean.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.models.gamma import GammaProblem
from speckle_runner.models.intervals import INTERVAL_FACTOR
from speckle_runner.models.problem import FitTest, Step

MIN_NOISE_FRACTION = 0.01
"""The lower bound on an estimate, 20 dB below the noise, which keeps its dB value finite."""
CELL_SIZE, MEDIAN_WINDOW = 8, 3
"""Local levels are medians over 3 x 3 cells of 8 x 8 pixels. Tiles start on a cell's edge."""
MAX_DEFICIT_FRACTION = 0.1
"""The fraction of a tile whose level may be under half the noise, as remaining border noise is."""
MAX_SPREAD = 2.0
"""Far below the noise, the error of log u is unbounded."""


def solve_above_noise(
    problem: GammaProblem, solve: Callable[[GammaProblem], Iterator[Step]]
) -> Iterator[Step]:
    """Yield the steps of `solve` as estimates of u, without `problem.thermal_noise`.

    The noise has steps between sub-swaths, which a solver would blur. The measurements are
    therefore scaled to those of a constant noise at the local level of u, and scaled back after.
    """
    noise = problem.thermal_noise
    assert noise is not None
    cell_levels = _compute_cell_levels(problem.f - noise)
    table_test = FitTest(
        "the fraction of the measurements under half of the product's thermal noise",
        float((cell_levels < -_average_cells(noise) / 2).float().mean()),
        MAX_DEFICIT_FRACTION,
    )
    level = functional.interpolate(
        cell_levels.clamp_min(0).nan_to_num()[None, None], scale_factor=CELL_SIZE, mode="bilinear"
    )[0, 0, : noise.shape[0], : noise.shape[1]]
    gain = (level + noise) / (level + noise.mean())

    def subtract_noise(values: Tensor) -> Tensor:
        return (values * gain - noise).maximum(MIN_NOISE_FRACTION * noise)

    for step in solve(replace(problem, f=problem.f / gain, thermal_noise=None)):
        estimate, spread, lower = subtract_noise(step.estimate), step.spread, step.lower_bound
        if spread is not None and lower is not None:  # The bounds are quantiles.
            upper = subtract_noise(step.estimate * (INTERVAL_FACTOR * spread).exp())
            spread, lower = (upper / estimate).log() / INTERVAL_FACTOR, subtract_noise(lower)
        elif spread is not None:
            ratio = step.estimate * gain / estimate
            spread = (spread * ratio).clamp_max(MAX_SPREAD).maximum(spread)
        layers = {
            name: layer._replace(values=subtract_noise(layer.values))
            for name, layer in step.layers.items()
            if layer.is_like_estimate
        }
        yield step._replace(
            estimate=estimate,
            spread=spread,
            lower_bound=lower,
            layers={**step.layers, **layers},
            fit_test=table_test if table_test.is_failed else step.fit_test,
        )


def _average_cells(values: Tensor) -> Tensor:
    return functional.avg_pool2d(values[None], CELL_SIZE, ceil_mode=True)[0]


def _compute_cell_levels(values: Tensor) -> Tensor:
    """Return the local level of the valid `values` around each cell; NaN if there are none.

    A median keeps the level of bright land out of the sea beside it.
    """
    levels = _average_cells(values.nan_to_num()) / _average_cells(
        (~values.isnan()).to(values.dtype)
    )
    levels = functional.pad(levels, 4 * [MEDIAN_WINDOW // 2], value=torch.nan)
    for dim in (0, 1):
        levels = levels.unfold(dim, MEDIAN_WINDOW, 1).nanmedian(-1).values
    return levels

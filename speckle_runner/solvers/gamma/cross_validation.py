"""Selection of ϑ without ground truth, by cross-validation with data thinning.

If f ~ Gamma(L) and b ~ Beta(εL, (1 - ε)L), then bf and (1 - b)f are independent Gamma variables:
two observations of every pixel. One is fitted, and the other validates the fit. Holding out whole
pixels instead would reward interpolation, which favours too little smoothing.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from speckle_runner.models.gamma import GammaProblem
from speckle_runner.models.noise import Noise
from speckle_runner.numerics.objective import sum_float64
from speckle_runner.priors.hyperprior import Hyperprior
from speckle_runner.settings.solvers import Bcd
from speckle_runner.solvers.gamma.bcd_model import HierarchicalModel, supports_batching

# ε. Most of the looks are fitted, so that the optimal ϑ is close to that of the full data.
TRAINING_FRACTION = 0.8
# A small problem is split several times, to reduce the variance of its loss at a bounded cost.
TARGET_PIXEL_COUNT, MAX_FOLD_COUNT = 40_000, 4
# A batch of folds costs little more than one fold, up to this many pixels in total.
MAX_BATCH_PIXEL_COUNT, MAX_BATCHED_FOLD_COUNT = 16_384, 32
# The grid of ϑ spans a factor of 1,000 on each side of the initial value.
GRID_RATIO, MAX_GRID_INDEX = 2.0, 10
# Ranking values of ϑ requires less precision than the final solve.
COARSE_TOL, MAX_ITERATIONS = 3e-3, 60
# The poster's hyperprior, which approximates total variation.
CONVEX_HYPERPRIOR = Hyperprior(r=1, beta=1.51, vartheta=1)
# Samples with a lower correlation are treated as independent.
MAX_WHITE_CORRELATION = 0.15
# The initial value of ϑ √L. The first suits photographs; signals have fewer edges.
IMAGE_INITIAL_VARTHETA, SIGNAL_INITIAL_VARTHETA = 2.8, 0.1
# With a blur the initial value is larger, since u has steeper edges than the data.
OPERATOR_VARTHETA_FACTOR = 4


class Fold:
    """One random split of a problem's looks, or a batch of `count` splits."""

    def __init__(
        self, problem: GammaProblem, settings: Bcd, rng: np.random.Generator, count: int = 1
    ) -> None:
        looks, shape = TRAINING_FRACTION * problem.looks, problem.f.shape
        draws = rng.beta(looks, problem.looks - looks, (count, *shape) if count > 1 else shape)
        fraction = torch.from_numpy(draws.clip(1e-6, None)).to(problem.f)
        training = replace(problem, f=problem.f * fraction / TRAINING_FRACTION, noise=Noise(looks))
        self.model = HierarchicalModel(training, settings, is_batched=count > 1)
        self.held_out = problem.f * (1 - fraction) / (1 - TRAINING_FRACTION)
        self.solutions: dict[int, Tensor] = {}
        """The solution x for each grid index that has been evaluated."""

    def compute_loss(self, grid_index: int, hyperprior: Hyperprior) -> Tensor:
        """Fit the training data, and return the loss on the held-out data.

        With a convex hyperprior, the solution at the nearest grid index is the warm start.
        """
        nearest = min(self.solutions, key=lambda index: abs(index - grid_index), default=None)
        if nearest is None or hyperprior.r < 1:
            start = self.model.compute_initial_point()
        else:
            start = self.solutions[nearest]
        iterates = self.model.run_descent(hyperprior, start, COARSE_TOL)
        (last,) = deque(islice(iterates, MAX_ITERATIONS), 1)
        self.solutions[grid_index] = last.x
        u = self.model.compute_estimate(last.x, keep_mean=True)
        predicted = self.model.operator.apply(u) / self.model.scale
        held_out = self.held_out / self.model.scale
        # The loss matches the scale on which the model's prior acts: relative or absolute.
        if self.model.is_log:
            return sum_float64((predicted.log() + held_out / predicted).nan_to_num())
        return sum_float64((predicted * (predicted - 2 * held_out)).nan_to_num())


def select_hyperprior(
    problems: Sequence[GammaProblem], settings: Bcd, generator: torch.Generator
) -> Hyperprior:
    """Minimise the loss by local search on a geometric grid of ϑ, then interpolate a parabola."""
    requested = Hyperprior(settings.r, settings.effective_beta, 1.0)
    searched = CONVEX_HYPERPRIOR if settings.hybrid else requested
    initial = searched.match_baseline(_compute_initial_hyperprior(problems, settings))
    # Thinning requires white speckle, so correlated speckle is decimated first.
    strides = _compute_decorrelation_strides(problems[0])
    folds = _build_folds(problems, strides, settings, generator)

    def get_hyperprior(grid_index: float) -> Hyperprior:
        return replace(initial, vartheta=initial.vartheta * GRID_RATIO**grid_index)

    @cache
    def compute_loss(index: int) -> float:
        return float(sum(fold.compute_loss(index, get_hyperprior(index)) for fold in folds))

    best, offset = 0, 0.0
    while abs(best) < MAX_GRID_INDEX:
        candidate = min(best, best + 1, best - 1, key=compute_loss)
        if candidate == best:
            left, right = compute_loss(best - 1), compute_loss(best + 1)
            if (curvature := left + right - 2 * compute_loss(best)) > 0:
                offset = (left - right) / (2 * curvature)
            break
        best = candidate
    # Rescale to all the looks (the optimal ϑ is proportional to 1/√L) and to all the pixels.
    selected = requested.match_baseline(get_hyperprior(best + offset))
    vartheta = selected.vartheta * TRAINING_FRACTION**0.5 / math.prod(strides)
    return replace(selected, vartheta=vartheta)


def _build_folds(
    problems: Sequence[GammaProblem], strides: list[int], settings: Bcd, generator: torch.Generator
) -> list[Fold]:
    """Decimate `problems` by `strides`, and split each into training and held-out data."""
    index = tuple(slice(None, None, stride) for stride in strides)
    decimated = [
        replace(problem, f=problem.f[index], noise=Noise(problem.looks)) for problem in problems
    ]
    decimated = [problem for problem in decimated if not problem.f.isnan().all()] or list(problems)
    valid_count = sum(int((~problem.f.isnan()).sum()) for problem in decimated)
    rng = np.random.default_rng(generator.initial_seed())
    fold_count = min(MAX_FOLD_COUNT, math.ceil(TARGET_PIXEL_COUNT / valid_count))
    if not supports_batching(decimated[0], settings):
        return [Fold(problem, settings, rng) for problem in decimated for _ in range(fold_count)]
    batch_capacity = MAX_BATCH_PIXEL_COUNT // sum(problem.f.numel() for problem in decimated)
    batch_size = max(fold_count, min(MAX_BATCHED_FOLD_COUNT, batch_capacity))
    return [Fold(problem, settings, rng, batch_size) for problem in decimated]


def _compute_decorrelation_strides(problem: GammaProblem) -> list[int]:
    """Return, for each axis, the lag at which a Gaussian autocorrelation becomes negligible."""
    if problem.operator:
        return [1] * problem.f.ndim
    # The correlation at lag d is ρ ** (d²).
    return [
        math.ceil(math.sqrt(math.log(MAX_WHITE_CORRELATION, rho)))
        if rho > MAX_WHITE_CORRELATION
        else 1
        for rho in problem.correlation[-problem.f.ndim :]
    ]


def _compute_initial_hyperprior(problems: Sequence[GammaProblem], settings: Bcd) -> Hyperprior:
    """Return the start of the search. ϑ has the units of u², or none in the log model."""
    first = problems[0]
    vartheta = IMAGE_INITIAL_VARTHETA if first.f.ndim > 1 else SIGNAL_INITIAL_VARTHETA
    vartheta /= math.sqrt(first.looks)
    if not settings.in_log_domain:
        level = float(torch.stack([problem.f.nanmedian() for problem in problems]).mean())
        operator = first.operator
        gain = float(operator.apply(first.f.new_ones(first.shape)).mean()) if operator else 1
        vartheta *= (level / gain) ** 2 * (OPERATOR_VARTHETA_FACTOR if operator else 1)
    return replace(CONVEX_HYPERPRIOR, vartheta=vartheta)

"""The 3-D mode, which wraps a solver for images.

Each slice is first despeckled alone. It is then averaged with its neighbours wherever these pilot
estimates agree, and the average is despeckled with the looks that it has at each pixel.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.models.gamma import GammaProblem
from speckle_runner.models.noise import Noise
from speckle_runner.models.problem import Step
from speckle_runner.models.volume import SliceProblem, SolvedSlice
from speckle_runner.numerics.filters import apply_binomial_filter, compute_local_mean

# The neighbours on each side, and the standard deviation of their weights, in slices.
RADIUS, WEIGHT_STD = 3, 3.0
# A weight is exp(-SELECTIVITY · looks ** LOOKS_EXPONENT · d²), for the pilots' log difference d.
SELECTIVITY, LOOKS_EXPONENT = 2.0, 0.55
# Three binomial filters average d² with a standard deviation of 1.2 pixels.
SMOOTHING_PASS_COUNT = 3
# Unrelated slices agree by chance along curves, so d² within 15 pixels also has a share.
CONTEXT_SHARE, CONTEXT_SCALE_COUNT = 0.3, 4
# The shares of the slice's pilot and of the averaged pilots in the log of the result. Their errors
# are partly independent of those of the second pass.
PILOT_SHARE, AVERAGED_PILOT_SHARE = 0.1, 0.15
# A shift is chosen for each cell of this size, and only if it lowers d² by more than this factor.
CELL_SIZE, UNSHIFTED_ERROR_FACTOR = 2, 0.6
# The second pass does not see the differences between slices, which add this much to its error.
SPREAD_FACTOR = 1.1
# Limits the effect of point targets on the correlation between slices.
MAX_SPECKLE_RATIO = 8.0

ImageSolver = Callable[[GammaProblem], Iterator[Step]]


def solve(problem: SliceProblem, solve_image: ImageSolver, uses_noise_maps: bool) -> Iterator[Step]:
    """Yield the steps of the second pass. At most 2 `RADIUS` + 1 slices are in memory."""
    slices = _update_cache(problem, solve_image, uses_noise_maps)
    center, correlations = slices[0], _estimate_correlations(slices)
    slices = {
        offset: _align_slice(other, center) if offset else center
        for offset, other in slices.items()
    }
    weights = _compute_weights(slices)
    total_weight = sum(weights.values())
    mean = sum(weight * slices[offset].f.nan_to_num() for offset, weight in weights.items())
    log_pilots = sum(weight * slices[offset].pilot.log() for offset, weight in weights.items())
    pilot_factor = torch.exp(
        PILOT_SHARE * center.pilot.log() + AVERAGED_PILOT_SHARE * log_pilots / total_weight
    )
    variance = sum(
        weights[first] * weights[second] * correlations[min(abs(first - second), RADIUS)]
        for first, second in product(weights, repeat=2)
    )
    looks = torch.as_tensor(center.noise.looks * total_weight**2 / variance)
    averaged = center.f.where(center.f.isnan(), mean / total_weight)
    # On the transposed image, a network's errors are less like those of the first pass.
    noise = Noise(looks, center.noise.correlation[::-1], center.noise.floor).map(_transpose)
    core = problem.center.core
    transposed = GammaProblem(_transpose(averaged), noise, core=core and (core[1], core[0]))
    for step in solve_image(transposed):
        estimate = _transpose(step.estimate) ** (1 - PILOT_SHARE - AVERAGED_PILOT_SHARE)
        yield step._replace(
            estimate=estimate * pilot_factor,
            spread=None if step.spread is None else SPREAD_FACTOR * _transpose(step.spread),
            layers={
                name: layer._replace(values=_transpose(layer.values))
                for name, layer in step.layers.items()
            },
        )


def _transpose(image: Tensor) -> Tensor:
    return image.mT.contiguous()


def _update_cache(
    problem: SliceProblem, solve_image: ImageSolver, uses_noise_maps: bool
) -> dict[int, SolvedSlice]:
    """Solve the slices that enter the neighbourhood, and return all its slices by their offset."""
    cache, f = problem.cache, problem.center.f
    indices = range(problem.index - RADIUS, problem.index + RADIUS + 1)
    for index in cache.keys() - indices:
        del cache[index]
    for index in indices:
        if index not in cache:
            cache[index] = None
            if image := problem.read_slice(index):
                cache[index] = _solve_alone(image.to(f.device), solve_image, uses_noise_maps)
    return {
        index - problem.index: solved
        for index, solved in cache.items()
        # Merging repeated lines can give the slices of an upsampled volume different shapes.
        if solved and solved.f.shape == f.shape
    }


def _solve_alone(
    image: GammaProblem, solve_image: ImageSolver, uses_noise_maps: bool
) -> SolvedSlice:
    f, noise = image.f, image.noise
    if uses_noise_maps and image.noise_mapper:
        scale = f.nanmean(dtype=torch.float64).to(f.dtype)
        noise = image.noise_mapper((f / scale).float()[None, None]).map(lambda maps: maps[0, 0])
        noise = noise._replace(floor=noise.floor * scale)
    (step,) = deque(solve_image(replace(image, noise=noise, noise_mapper=None)), maxlen=1)
    return SolvedSlice(f, noise, step.estimate.to(f.dtype).clamp_min(torch.finfo(f.dtype).tiny))


def _align_slice(other: SolvedSlice, center: SolvedSlice) -> SolvedSlice:
    """Shift each cell of `other` by up to one pixel, so that oblique edges match `center`."""
    height, width = center.f.shape
    padded = functional.pad(torch.stack([other.f, other.pilot]), (1, 1, 1, 1), mode="replicate")
    log_other, log_center = padded[1].log(), center.pilot.log()
    errors = []
    for row, column in product(range(3), repeat=2):
        difference = log_other[row : row + height, column : column + width] - log_center
        error = functional.avg_pool2d(difference.square_()[None], CELL_SIZE, ceil_mode=True)
        errors.append(error * UNSHIFTED_ERROR_FACTOR if row == column == 1 else error)
    smoothed = apply_binomial_filter(apply_binomial_filter(torch.cat(errors)))
    shifts = smoothed.min(0).indices
    shifts = shifts.repeat_interleave(CELL_SIZE, 0).repeat_interleave(CELL_SIZE, 1)[:height, :width]
    rows, columns = (torch.arange(length, device=shifts.device) for length in (height, width))
    f, pilot = padded[:, rows[:, None] + shifts // 3, columns + shifts % 3]
    return other._replace(f=f, pilot=pilot)


def _compute_weights(slices: Mapping[int, SolvedSlice]) -> dict[int, Tensor]:
    """Weight each slice by offset. A weight never grows with the distance, so edges block it."""
    center = slices[0]
    log_pilot = (center.pilot + center.noise.floor).log()
    selectivity = SELECTIVITY * center.noise.looks**LOOKS_EXPONENT
    weights = {0: torch.ones_like(log_pilot)}
    for direction in (-1, 1):
        limit = weights[0]
        for offset in range(direction, direction * (RADIUS + 1), direction):
            if (other := slices.get(offset)) is None:
                break
            difference = (other.pilot + center.noise.floor).log() - log_pilot
            sums = torch.stack([difference.square(), weights[0]])
            for _ in range(SMOOTHING_PASS_COUNT):
                sums = apply_binomial_filter(sums)
            local_error = sums[0] / sums[1]
            error = local_error + CONTEXT_SHARE * compute_local_mean(
                local_error, CONTEXT_SCALE_COUNT
            )
            exponent = selectivity * error + offset**2 / (2 * WEIGHT_STD**2)
            limit = limit.minimum(torch.exp(-exponent))
            weights[offset] = limit.masked_fill(other.f.isnan(), 0)
    return weights


def _estimate_correlations(slices: Mapping[int, SolvedSlice]) -> list[float]:
    """Return the correlation of the speckle between slices, at the lags 0 to `RADIUS`."""
    residuals = {
        offset: ((f + noise.floor) / (pilot + noise.floor)).clamp_max(MAX_SPECKLE_RATIO) - 1
        for offset, (f, noise, pilot) in slices.items()
    }
    correlations = [1.0]
    for lag in range(1, RADIUS + 1):
        pairs = [(residuals[0], residuals[offset]) for offset in (-lag, lag) if offset in slices]
        covariance = sum(float((first * second).nansum()) for first, second in pairs)
        variance = sum(float((first**2 + second**2).nansum()) / 2 for first, second in pairs)
        correlation = covariance / variance if variance else math.inf
        correlations.append(min(max(correlation, 0), correlations[-1]))
    return correlations

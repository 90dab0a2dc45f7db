"""The Kuan, Gamma-MAP, Frost and refined Lee filters, as baselines.

The first three use the unbiased sample variance and the thresholds of Orfeo ToolBox. All ignore
missing pixels, and the part of a window that is outside the image.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.models.gamma import GammaProblem
from speckle_runner.models.problem import Step
from speckle_runner.numerics.filters import apply_box_filter, fill_missing
from speckle_runner.settings.window_filters import Frost, GammaMap, Kuan, RefinedLee

type Offset = tuple[int, int]

REFINED_RADIUS = 3
EDGE_NORMALS = ((0, 1), (1, 0), (1, 1), (1, -1))
"""The (row, column) normals of the four edge orientations that the refined filter detects."""


class LocalStatistics(NamedTuple):
    """The statistics of the valid pixels in each pixel's window."""

    mean: Tensor
    variation: Tensor
    """The squared coefficient of variation, c²."""

    @classmethod
    def from_sums(cls, sums: Tensor) -> Self:
        """Convert the window sums of 1, f and f², stacked along axis 0."""
        count, total, square_total = sums
        mean = total / count
        variance = (square_total - total * mean).clamp_min(0) / (count - 1).clamp_min(1)
        return cls(mean, variance / mean.square())


def solve(
    problem: GammaProblem,
    settings: Frost | GammaMap | Kuan | RefinedLee,
    generator: torch.Generator,
) -> Iterator[Step]:
    """Apply the filter that the class of `settings` selects."""
    f, valid_mask = problem.f.double().nan_to_num(), ~problem.f.isnan()
    powers = torch.stack([valid_mask.to(f.dtype), f, f.square()])
    if isinstance(settings, RefinedLee):
        sums = _sum_edge_aligned_windows(powers)
    else:
        sums = apply_box_filter(powers, settings.window) * settings.window**2
    statistics = LocalStatistics.from_sums(sums)
    f = torch.where(valid_mask, f, statistics.mean)
    if isinstance(settings, Frost):
        u = _apply_frost(powers[:2], settings.damping * statistics.variation, settings.window // 2)
    elif isinstance(settings, GammaMap):
        u = _apply_gamma_map(f, statistics, problem.looks)
    else:  # Lee's refined filter has the same minimum mean square error weight as Kuan's.
        weight = (problem.looks - 1 / statistics.variation).clamp_min(0) / (problem.looks + 1)
        u = statistics.mean.lerp(f, weight)
    yield Step(1, fill_missing(u, ~u.isnan()))


def _apply_gamma_map(f: Tensor, statistics: LocalStatistics, looks: float) -> Tensor:
    """Return the mean where L c² ≤ 1, `f` where L c² ≥ 2, and the posterior mode in between."""
    mean, relative_variation = statistics.mean, looks * statistics.variation
    prior_shape = (looks + 1) / (relative_variation - 1)
    slope = 1 - (looks + 1) / prior_shape
    mode = mean / 2 * (slope + (slope.square() + 4 * looks / prior_shape * f / mean).sqrt())
    return torch.where(relative_variation <= 1, mean, torch.where(relative_variation < 2, mode, f))


def _apply_frost(planes: Tensor, decay_rate: Tensor, radius: int) -> Tensor:
    """Return the weighted mean, where `planes` stacks the valid mask and the intensity."""
    rings: dict[int, list[Offset]] = defaultdict(list)
    for row, column in _list_offsets(radius):
        rings[row**2 + column**2].append((row, column))
    padded, sums = functional.pad(planes, (radius,) * 4), torch.zeros_like(planes)
    for squared_distance, offsets in rings.items():
        weight = (-math.sqrt(squared_distance) * decay_rate).exp()
        sums.addcmul_(_sum_shifted(padded, radius, offsets), weight)
    return sums[1] / sums[0]


def _sum_edge_aligned_windows(powers: Tensor) -> Tensor:
    """Sum `powers` over the 28 pixels on each pixel's side of the strongest edge (Lee, 1981).

    The edge and the side are found from the means of nine overlapping 3 x 3 subwindows.
    """
    count, total = apply_box_filter(powers[:2], 3)
    centre = fill_missing(total / count, count > 0)
    padded_means = functional.pad(centre[None], (2,) * 4, mode="replicate")[0]
    padded_powers = functional.pad(powers, (REFINED_RADIUS,) * 4)
    sums, max_gradient = torch.zeros_like(powers), torch.full_like(centre, -1)
    for normal in EDGE_NORMALS:
        side_means, side_sums = [], []
        for row, column in (normal, (-normal[0], -normal[1])):
            subwindows = [(2 * i, 2 * j) for i, j in _list_offsets(1) if i * row + j * column > 0]
            side_means.append(_sum_shifted(padded_means, 2, subwindows) / len(subwindows))
            half = [(i, j) for i, j in _list_offsets(REFINED_RADIUS) if i * row + j * column >= 0]
            side_sums.append(_sum_shifted(padded_powers, REFINED_RADIUS, half))
        first, second = side_means
        gradient, is_first = (first - second).abs(), abs(first - centre) <= abs(second - centre)
        sums = torch.where(
            gradient > max_gradient, torch.where(is_first, side_sums[0], side_sums[1]), sums
        )
        max_gradient = max_gradient.maximum(gradient)
    return sums


def _list_offsets(radius: int) -> list[Offset]:
    span = range(-radius, radius + 1)
    return list(product(span, span))


def _sum_shifted(padded: Tensor, padding: int, offsets: Iterable[Offset]) -> Tensor:
    """Sum the neighbours at `offsets` for each pixel of an image with `padding` on every side."""
    height, width = (length - 2 * padding for length in padded.shape[-2:])
    total = padded.new_zeros(*padded.shape[:-2], height, width)
    for row, column in offsets:
        total += padded.narrow(-2, padding + row, height).narrow(-1, padding + column, width)
    return total

"""A piecewise-constant prior on the polarimetric signature, the normalised covariance C / tr C.

Matrices enter only through traces of products and determinants, so the filters are invariant to
the basis. The weights were fitted by gradient descent on simulations of 1 and 4 looks, and rounded.
The weights of divergences and likelihoods grow with the number of looks, as the evidence does.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from speckle_runner.numerics.hermitian import (
    add_diagonal_loading,
    compute_plane_dot,
    compute_trace,
    invert_hermitian,
)
from speckle_runner.numerics.neighbours import PixelSlices, get_overlap_slices

# Components more than 25 dB below the span are thermal noise or rounding error, and are ignored.
DIAGONAL_LOADING = 0.003
# Weights below exp(-40) are negligible, and their products would be denormal, which is slow.
MAX_COST = 40.0
# The initial estimate is smoothed as if it had at most MAX_INITIAL_LOOKS; otherwise all later steps
# would treat its noise as edges. Above CLEAN_LOOKS that noise is negligible, and the limit grows.
MAX_INITIAL_LOOKS, CLEAN_LOOKS = 12.0, 2000.0
# (row, column) offsets of half of the 8-neighbourhood. Each also represents its opposite.
NEIGHBOUR_OFFSETS = ((0, 1), (1, -1), (1, 0), (1, 1))


class GuidedFilter:
    """Edge-preserving weighted means over one tile, guided by the estimated power.

    A neighbour has the weight exp(-cost). In each method, `contrast_weight` is the cost per unit
    of difference between the log powers of two pixels. `looks` is a map of independent looks.
    """

    def __init__(self, power: Tensor, valid_mask: Tensor, looks: Tensor) -> None:
        self.log_power, self.looks = power.log(), looks
        self.valid_mask = None if valid_mask.all() else valid_mask.to(power.dtype)

    def initialise_signatures(self, samples: Tensor) -> Tensor:
        """Estimate signatures from `samples`, the measured matrices divided by the power."""
        estimate = samples
        looks = self.looks.minimum(MAX_INITIAL_LOOKS * (self.looks / CLEAN_LOOKS).clamp_min(1))
        for _ in range(2):
            estimate = self._average_adjacent(
                estimate, 0.11 * looks, corner_factor=1.4, contrast_weight=0.4
            )
        estimate, _ = self._average_similar(estimate, estimate, {2: 0.45}, contrast_weight=0.9)
        estimate, _ = self._average_similar(estimate, estimate, {4: 2.0}, contrast_weight=4.8)
        return self._sharpen_edges(estimate, samples, likelihood_weight=1.3)

    def refine_signatures(self, guide: Tensor, samples: Tensor) -> Tensor:
        """Average `samples` over up to 31 x 31 pixels that have similar signatures in `guide`."""
        estimate, pixel_count = self._average_similar(
            samples, guide, {1: 0.7, 2: 3.5, 4: 6.0, 8: 6.0}, contrast_weight=0.2
        )
        # The guide counts as p looks, so that a pixel without similar neighbours is not singular.
        size = math.isqrt(len(samples))
        estimate = estimate.lerp(guide, size / (size + pixel_count * self.looks))
        return self._sharpen_edges(estimate, samples, likelihood_weight=1.0)

    def average_by_power(self, values: Tensor) -> Tensor:
        """Average `values` over up to 63 x 63 pixels of similar power."""
        for spacing in (1, 2, 4, 8, 16):
            mean = _WeightedMean(values, self.valid_mask)
            for centre, neighbour, _ in self._iterate_pairs([spacing]):
                mean.add_pair(centre, neighbour, 1.5 * self._compute_contrast(centre, neighbour))
            values = mean.compute_mean()
        return values

    def _average_adjacent(
        self, values: Tensor, cost: Tensor, corner_factor: float, contrast_weight: float
    ) -> Tensor:
        """Average over 3 x 3 pixels. `corner_factor` multiplies `cost` for diagonal neighbours."""
        mean = _WeightedMean(values, self.valid_mask)
        for centre, neighbour, is_corner in self._iterate_pairs([1]):
            contrast = contrast_weight * self._compute_contrast(centre, neighbour)
            factor = corner_factor if is_corner else 1
            for first, second in ((centre, neighbour), (neighbour, centre)):
                mean.add_neighbour(first, second, contrast.add(cost[first], alpha=factor))
        return mean.compute_mean()

    def _average_similar(
        self,
        values: Tensor,
        guide: Tensor,
        divergence_weights: dict[int, float],
        contrast_weight: float,
    ) -> tuple[Tensor, Tensor]:
        """Apply a dilated 3 x 3 filter per spacing; return the means and effective pixel counts.

        `divergence_weights` maps each spacing to the weight of the divergence within `guide`.
        """
        pixel_count = torch.ones_like(values[0])
        guide = add_diagonal_loading(normalise_trace(guide), DIAGONAL_LOADING)
        inverse, size = invert_hermitian(guide)[0], math.isqrt(len(guide))
        for spacing, weight in divergence_weights.items():
            mean = _WeightedMean(values, self.valid_mask)
            for centre, neighbour, _ in self._iterate_pairs([spacing]):
                traces = compute_plane_dot(inverse[:, *centre], guide[:, *neighbour])
                traces += compute_plane_dot(inverse[:, *neighbour], guide[:, *centre])
                looks = self.looks[centre].minimum(self.looks[neighbour])
                cost = traces.sub_(2 * size).clamp_min_(0).mul_(looks.mul_(weight))
                cost.add_(self._compute_contrast(centre, neighbour), alpha=contrast_weight)
                mean.add_pair(centre, neighbour, cost)
            values, pixel_count = mean.compute_mean(), pixel_count * mean.weight
        return values, pixel_count

    def _sharpen_edges(
        self, signatures: Tensor, samples: Tensor, likelihood_weight: float
    ) -> Tensor:
        """Average neighbouring signatures, weighted by their likelihood for the pixel's samples.

        Averaging leaves mixed signatures along an edge, which fit the samples of neither side;
        this step removes them. The likelihood is Wishart, maximised over the power.
        """
        size = math.isqrt(len(samples))
        # The neighbours contribute about two looks in total, for any `looks`.
        local = self._average_adjacent(
            samples, (2 * self.looks).log1p(), corner_factor=2.0, contrast_weight=3.0
        )
        local = add_diagonal_loading(normalise_trace(local), DIAGONAL_LOADING)
        for spacings, weight, contrast_weight in (((3, 6), 1.33, 4.4), ((1, 2), 0.6, 0.9)):
            signatures = normalise_trace(signatures)
            inverse, log_determinant = invert_hermitian(
                add_diagonal_loading(signatures, DIAGONAL_LOADING)
            )
            misfit = size * compute_plane_dot(inverse, local).log() + log_determinant
            evidence = likelihood_weight * weight * (self.looks + 4)
            mean = _WeightedMean(signatures, self.valid_mask)
            for first, second, _ in self._iterate_pairs(spacings):
                contrast = contrast_weight * self._compute_contrast(first, second)
                for centre, neighbour in ((first, second), (second, first)):
                    cost = compute_plane_dot(inverse[:, *neighbour], local[:, *centre])
                    cost.log_().mul_(size).add_(log_determinant[neighbour]).sub_(misfit[centre])
                    cost.mul_(evidence[centre])
                    mean.add_neighbour(centre, neighbour, cost + contrast)
            signatures = mean.compute_mean()
        return normalise_trace(signatures)

    def _compute_contrast(self, centre: PixelSlices, neighbour: PixelSlices) -> Tensor:
        return (self.log_power[centre] - self.log_power[neighbour]).abs_()

    def _iterate_pairs(
        self, spacings: Sequence[int]
    ) -> Iterator[tuple[PixelSlices, PixelSlices, bool]]:
        """Yield the slices of pixels and their neighbours, and whether the offset is diagonal."""
        for spacing in spacings:
            for row, column in NEIGHBOUR_OFFSETS:
                pair = get_overlap_slices(self.log_power.shape, row * spacing, column * spacing)
                yield *pair, bool(row and column)


class _WeightedMean:
    """An accumulator with weight 1 for the pixel, exp(-cost) for a neighbour and 0 for nodata."""

    def __init__(self, values: Tensor, valid_mask: Tensor | None) -> None:
        self.values, self.valid_mask = values, valid_mask
        self.total, self.weight = values.clone(), torch.ones_like(values[0])

    def add_neighbour(self, centre: PixelSlices, neighbour: PixelSlices, cost: Tensor) -> None:
        weight = cost.clamp(-MAX_COST, MAX_COST).neg_().exp_()
        if self.valid_mask is not None:
            weight *= self.valid_mask[neighbour]
        self.total[:, *centre].addcmul_(self.values[:, *neighbour], weight)
        self.weight[centre].add_(weight)

    def add_pair(self, first: PixelSlices, second: PixelSlices, cost: Tensor) -> None:
        self.add_neighbour(first, second, cost)
        self.add_neighbour(second, first, cost)

    def compute_mean(self) -> Tensor:
        return self.total.div_(self.weight)


def normalise_trace(planes: Tensor) -> Tensor:
    """Scale each matrix to unit trace."""
    return planes / compute_trace(planes)

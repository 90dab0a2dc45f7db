"""Edge-preserving smoothing, guided by the similarity of pixels throughout an image stack."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from speckle_runner.numerics.filters import compute_multiscale_means
from speckle_runner.numerics.neighbours import PixelSlices, get_overlap_slices

# Each pass doubles the spacing of a 3 x 3 filter, for a total radius of 15 pixels. This maps each
# spacing to the weight of an identical neighbour, relative to the centre pixel.
SPACING_WEIGHTS = {1: 8.0, 2: 2.5, 4: 1.0, 8: 1.0}
# Row offset, column offset and a factor on that weight. Each also represents its opposite.
DIRECTIONS = ((0, 1, 1.0), (1, 0, 1.0), (1, 1, 0.5), (1, -1, 0.5))
# The tolerances are in squared nepers, and were tuned on real and simulated series. Neighbours are
# similar up to a mean squared difference of BASE_TOLERANCE (0.4 dB) plus ROUGHNESS_FACTOR times
# that of nearby adjacent pixels: where all pixels differ, the cause is texture and not an edge.
BASE_TOLERANCE, ROUGHNESS_FACTOR = 0.008, 2.4
# The tolerance within the image that is being smoothed: 2 dB.
GUIDE_TOLERANCE = 0.2
# A difference counts up to twice where the scene also has an edge, as at field boundaries. It gains
# half of that at this squared log difference.
SCENE_EDGE_SCALE = 0.03
# Weights below exp(-30) are negligible, and would lead to denormal numbers, which are slow.
MAX_DISTANCE = 30.0


class PixelPairs(NamedTuple):
    """The pixels that have a neighbour at one offset, and those neighbours."""

    centre: PixelSlices
    neighbour: PixelSlices
    spatial_weight: float

    def compute_difference(self, image: Tensor) -> Tensor:
        """Subtract each neighbour from its centre pixel."""
        return image[self.centre] - image[self.neighbour]


def _iterate_pairs(shape: Sequence[int], spacing: int) -> Iterator[PixelPairs]:
    for row, column, factor in DIRECTIONS:
        slices = get_overlap_slices(shape, row * spacing, column * spacing)
        yield PixelPairs(*slices, factor * SPACING_WEIGHTS[spacing])


PairTensors = list[list[tuple[PixelPairs, Tensor]]]
"""One value per pixel pair, indexed by spacing and then by direction."""


class Affinity(NamedTuple):
    """The dissimilarities of all pairs of neighbours."""

    distances: PairTensors

    def smooth_image(self, values: Tensor, log_guide: Tensor) -> Tensor:
        """Smooth `values` with the weights exp(-distance). NaN marks missing pixels.

        Differences in `log_guide` are added to the distances.
        """
        is_missing, values = values.isnan(), values.nan_to_num()
        for directions in self.distances:
            totals, weights = values.clone(), torch.ones_like(values)
            for pairs, distance in directions:
                difference = pairs.compute_difference(log_guide)
                weight = distance.addcmul(difference, difference, value=1 / GUIDE_TOLERANCE)
                weight.clamp_max_(MAX_DISTANCE).neg_().exp_().nan_to_num_()
                centre, neighbour, spatial_weight = pairs
                for target, source in ((centre, neighbour), (neighbour, centre)):
                    totals[target].addcmul_(weight, values[source], value=spatial_weight)
                    weights[target].add_(weight, alpha=spatial_weight)
            values = totals.div_(weights)
        return values.masked_fill_(is_missing, torch.nan)


class DifferenceAccumulator:
    """Sums of squared neighbour differences over log images with the shape of `like`."""

    def __init__(self, like: Tensor) -> None:
        self._count = torch.zeros_like(like)
        self._sums: PairTensors = [
            [
                (pairs, torch.zeros_like(like[pairs.centre]))
                for pairs in _iterate_pairs(like.shape, spacing)
            ]
            for spacing in SPACING_WEIGHTS
        ]

    def add_image(self, log_image: Tensor) -> None:
        """Add the differences of one image, in which NaN marks missing pixels."""
        self._count += ~log_image.isnan()
        for pairs, total in self._iterate_sums():
            difference = pairs.compute_difference(log_image).nan_to_num_()
            total.addcmul_(difference, difference)

    def build_affinity(self, log_scene: Tensor) -> Affinity:
        """Convert the sums to distances in place. No image can be added afterwards."""
        for pairs, total in self._iterate_sums():
            total /= torch.minimum(self._count[pairs.centre], self._count[pairs.neighbour])
        tolerance = BASE_TOLERANCE + ROUGHNESS_FACTOR * self._compute_roughness()
        for pairs, mean in self._iterate_sums():
            edge = pairs.compute_difference(log_scene).square_()
            mean *= 1 + edge / (edge + SCENE_EDGE_SCALE)
            mean /= (tolerance[pairs.centre] + tolerance[pairs.neighbour]) / 2
        return Affinity(self._sums)

    def _iterate_sums(self) -> Iterator[tuple[PixelPairs, Tensor]]:
        return (entry for directions in self._sums for entry in directions)

    def _compute_roughness(self) -> Tensor:
        """Average the squared differences of adjacent pixels over 7 x 7 pixels.

        The mean is geometric, so that a single edge has little influence.
        """
        total = torch.zeros_like(self._count)
        for pairs, mean in self._sums[0][:2]:
            total[pairs.centre] += mean / 4
            total[pairs.neighbour] += mean / 4
        return compute_multiscale_means(total.clamp(1e-4, 1).log(), ~total.isnan(), 2)[-1].exp()

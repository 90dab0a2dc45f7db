"""Moments of small image blocks, and selection of the homogeneous blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

# Large enough to estimate a skewness, and small enough that some blocks are homogeneous.
BLOCK_SIZE = 12
# A block with a smaller fraction of valid pixels is excluded.
MIN_VALID_FRACTION = 0.75
# So is a block with this fraction of its pixels at one value, such as the background of text.
MAX_MODE_FRACTION = 0.45


@dataclass(frozen=True)
class BlockStatistics:
    """The blocks of an image that are mostly valid and mostly not constant."""

    values: np.ndarray
    """One row per block, with NaN for nodata."""
    heterogeneity: np.ndarray
    """The standard deviation of a block's four quadrant means, relative to that of its pixels.

    Ranking by the pixels' standard deviation alone would favour blocks with randomly weak speckle.
    """

    @classmethod
    def from_samples(cls, samples: Sequence[np.ndarray]) -> Self:
        """Collect the blocks of all `samples`."""
        blocks = [_extract_blocks(np.atleast_2d(sample).astype(np.float64)) for sample in samples]
        values, heterogeneity = (np.concatenate(parts) for parts in zip(*blocks, strict=True))
        return cls(values, heterogeneity)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def mean(self) -> np.ndarray:
        """The mean of each block."""
        return np.asarray(np.nanmean(self.values, 1))

    @property
    def std(self) -> np.ndarray:
        """The standard deviation of each block."""
        return np.asarray(np.nanstd(self.values, 1))

    @property
    def skewness(self) -> np.ndarray:
        """The skewness of each block."""
        deviations = self.values - self.mean[:, None]
        # NumPy's third power is many times slower than a product.
        return np.asarray(np.nanmean(np.square(deviations) * deviations, 1) / self.std**3)

    def select_blocks(self, index: np.ndarray) -> "BlockStatistics":
        """Return the blocks that a boolean mask or an index array selects."""
        return BlockStatistics(self.values[index], self.heterogeneity[index])

    def select_homogeneous(self, fraction: float) -> "BlockStatistics":
        """Return the given fraction of the blocks with the lowest heterogeneity."""
        count = int(np.ceil(fraction * len(self)))
        return self.select_blocks(np.argsort(self.heterogeneity, kind="stable")[:count])

    def group_by_level(self, bin_count: int) -> list["BlockStatistics"]:
        """Group the blocks into equal-width bins of their mean, ascending; omit empty bins."""
        if not len(self):
            return []
        mean = self.mean
        low, high = np.quantile(mean, [0.01, 0.99])
        edges = np.linspace(low, high, bin_count + 1)[1:-1]
        bin_indices = np.digitize(mean, edges)
        return [self.select_blocks(bin_indices == index) for index in np.unique(bin_indices)]


def _extract_blocks(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the values and the heterogeneity of the usable blocks of `image`."""
    row_count, column_count = (length // BLOCK_SIZE for length in image.shape)
    cropped = image[: row_count * BLOCK_SIZE, : column_count * BLOCK_SIZE]
    grid = cropped.reshape(row_count, BLOCK_SIZE, column_count, BLOCK_SIZE).swapaxes(1, 2)
    values = grid.reshape(-1, BLOCK_SIZE**2)
    is_usable = np.isfinite(values).mean(1) >= MIN_VALID_FRACTION
    quadrants = grid.reshape(-1, 2, BLOCK_SIZE // 2, 2, BLOCK_SIZE // 2)[is_usable]
    values = values[is_usable]
    std = np.nanstd(values, 1)
    quadrant_means = np.nansum(quadrants, (2, 4)) / np.isfinite(quadrants).sum((2, 4)).clip(1)
    is_varying = (values == np.nanmedian(values, 1)[:, None]).mean(1) < MAX_MODE_FRACTION
    return values[is_varying], quadrant_means.std((1, 2))[is_varying] / std[is_varying]

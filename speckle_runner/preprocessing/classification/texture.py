"""Variogram statistics of a band. Samples are 2-D, with NaN for nodata."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

BLOCK_SIZE = 32
"""Twice the longest lag, and small enough that some blocks lie within a homogeneous area."""
MAX_BLOCK_COUNT, MAX_VALUE_COUNT = 128, 2**14
"""Sufficient for the quantiles, and small enough to keep for each of a thousand frames."""
BLOCK_QUANTILE = 0.8
"""A high quantile selects homogeneous blocks, which show speckle even if most have texture."""
EXPONENT_LAG = 3
"""The lag for the noise exponent, at which a sensor's speckle is uncorrelated."""
EXPONENT_ERROR_SCALE = 2.5
"""The standard error of the log ratio of two mean differences, times √(number of pairs)."""


class Texture(NamedTuple):
    """The statistics that classify a band. D(n) is the mean absolute difference at lag n."""

    values: np.ndarray
    """A subsample of the valid values."""
    lag1_lag8_ratio: float
    """D(1) / D(8): 1 for white speckle, 1/8 for a linear ramp."""
    lag4_lag16_ratio: float
    """D(4) / D(16): 1 for any speckle, 1/4 for a linear ramp."""
    relative_difference: float
    """D(1) divided by the mean absolute value."""
    equal_fraction: float
    """The fraction of adjacent pixels that are equal."""
    min_noise_exponent: float
    max_noise_exponent: float
    """Confidence bounds on p in D ∝ level ** p: 1 for speckle, 0 for additive noise."""
    is_upsampled_speckle: bool = False
    """Whether the band is smooth between adjacent pixels, but speckled at a longer lag."""

    @property
    def roughness(self) -> float:
        """The product of the lag ratios: 1 for white speckle, near 0 for a smooth surface."""
        short_range, long_range = self.lag1_lag8_ratio, self.lag4_lag16_ratio
        return short_range * (short_range if np.isnan(long_range) else long_range)


def compute_texture(samples: Sequence[np.ndarray]) -> Texture:
    """Compute the texture statistics. Those for which the samples are too small are NaN."""
    blocks = np.concatenate([_split_blocks(sample) for sample in samples])
    valid_counts = np.isfinite(blocks).sum((1, 2))
    blocks = blocks[valid_counts >= valid_counts.max() / 4]
    blocks = blocks[np.linspace(0, len(blocks) - 1, min(len(blocks), MAX_BLOCK_COUNT)).astype(int)]
    blocks = blocks.astype(np.float64)
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", RuntimeWarning)  # Blocks and lags without a valid pair.
        adjacent_differences = _compute_differences(blocks, 1)
        variogram = {lag: np.nanmean(_compute_differences(blocks, lag), 1) for lag in (1, 4, 8, 16)}
        # Saturated and filled blocks are constant, and would bias the quantiles.
        is_varying = variogram[1] > 0
        block_ratios = [
            variogram[1] / variogram[8],
            variogram[4] / variogram[16],
            variogram[1] / np.nanmean(abs(blocks), (1, 2)),
        ]
        lag1_lag8_ratio, lag4_lag16_ratio, relative_difference = (
            float(np.nanquantile(ratio[is_varying], BLOCK_QUANTILE)) if is_varying.any() else 0.0
            for ratio in block_ratios
        )
        equal_fraction = np.sum(adjacent_differences == 0) / np.isfinite(adjacent_differences).sum()
        exponent, margin = compute_noise_exponent(
            blocks[:, :, :-EXPONENT_LAG], blocks[:, :, EXPONENT_LAG:]
        )
    values = blocks[np.isfinite(blocks)]
    stride = len(values) // MAX_VALUE_COUNT | 1  # An odd stride visits every column of a block.
    return Texture(
        values[::stride].astype(np.float32),
        lag1_lag8_ratio,
        lag4_lag16_ratio,
        relative_difference,
        float(equal_fraction),
        exponent - margin,
        exponent + margin,
    )


def compute_noise_exponent(first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    """Return the exponent and 3 standard errors, from the darkest and brightest thirds of pairs."""
    # Equal pairs are mostly saturated or filled.
    pair_mask = (first > 0) & (second > 0) & (first != second)
    levels, differences = np.hypot(first, second)[pair_mask], abs(first - second)[pair_mask]
    if len(levels) < BLOCK_SIZE:
        return 0.0, np.inf
    low, high = np.quantile(levels, [1 / 3, 2 / 3])
    log_level_ratio, log_difference_ratio = (
        np.log(values[levels >= high].mean() / values[levels <= low].mean())
        for values in (levels, differences)
    )
    margin = 3 * EXPONENT_ERROR_SCALE / np.sqrt(len(levels))
    return float(log_difference_ratio / log_level_ratio), float(margin / log_level_ratio)


def _split_blocks(sample: np.ndarray) -> np.ndarray:
    """Return an array of shape (count, `BLOCK_SIZE`, `BLOCK_SIZE`), padded with NaN."""
    padding = [(0, -length % BLOCK_SIZE) for length in sample.shape]
    padded = np.pad(sample, padding, constant_values=np.nan)
    grid = padded.reshape(-1, BLOCK_SIZE, padded.shape[1] // BLOCK_SIZE, BLOCK_SIZE)
    return grid.swapaxes(1, 2).reshape(-1, BLOCK_SIZE, BLOCK_SIZE)


def _compute_differences(blocks: np.ndarray, lag: int) -> np.ndarray:
    """Return the absolute differences at `lag` along both axes, with one row per block."""
    both_axes = np.concatenate([blocks, blocks.swapaxes(1, 2)], 2)
    differences: np.ndarray = abs(both_axes[:, lag:] - both_axes[:, :-lag])
    return differences.reshape(len(blocks), -1)

"""Log-compressed values of unknown scale, as in OCT, ultrasound and quicklook images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy

from speckle_runner.preprocessing.radiometry.block_statistics import BlockStatistics

# With more looks, the skewness is too small to measure, and the gain has little effect.
LOOKS_GRID = np.geomspace(1, 12, 30)
# The range of the log intensity is at most this, which is 60 dB.
MAX_LOG_RANGE = 14.0
HOMOGENEOUS_FRACTION = 0.5
# Blocks count as unclipped up to this fraction of clipped pixels, or up to this quantile of it.
MAX_CLIPPED_FRACTION, UNCLIPPED_QUANTILE = 0.01, 0.1
# The looks that a measured bias can imply. A limited gain can make them far more than 12.
BIAS_LOOKS_GRID = np.geomspace(1000, 0.5, 100)
SPECKLE_QUANTILE_COUNT = 400
# Limits on the ratio of the modelled to the measured bias.
BIAS_RATIO_RANGE = (0.75, 1.3)
# A point target is narrower than this along both axes, in pixels.
POINT_TARGET_SIZE = 9
# Between these heights above its surroundings, in nepers, the bias of a peak falls to zero.
POINT_TARGET_HEIGHTS = (1.0, 3.0)


@dataclass(frozen=True, eq=False)
class LogCompression:
    """The map from a display value v to the intensity exp(gain (v - black_level)) - 1.

    Clipping at black then acts like a subtracted noise floor, which the despeckler is trained for.
    The mean of log speckle is below the log of its mean, and this bias is smaller where black
    clips the speckle. `from_intensity` subtracts the bias, so that an area keeps its displayed
    mean.
    """

    gain: float
    black_level: float
    levels: np.ndarray
    biases: np.ndarray
    """The bias at each of `levels`. Both are in display values."""

    def __str__(self) -> str:
        return "log"

    @classmethod
    def from_samples(cls, samples: Sequence[np.ndarray]) -> Self:
        """Fit the gain at which the speckle's variance and skewness imply the same looks."""
        minimum = min(float(np.nanmin(sample)) for sample in samples)
        maximum = max(float(np.nanmax(sample)) for sample in samples)
        gain = MAX_LOG_RANGE / (maximum - minimum or 1)
        blocks = BlockStatistics.from_samples(samples)
        if not len(blocks):
            return cls(gain / MAX_LOG_RANGE, minimum, np.zeros(1), np.zeros(1))
        # Clipping truncates the tails of the distribution, so the least clipped blocks are used.
        clipped_fraction = np.isin(blocks.values, (minimum, maximum)).mean(1)
        limit = max(MAX_CLIPPED_FRACTION, np.quantile(clipped_fraction, UNCLIPPED_QUANTILE))
        unclipped = blocks.select_blocks(clipped_fraction <= limit)
        unclipped = unclipped.select_homogeneous(HOMOGENEOUS_FRACTION)
        variances, third_cumulants = (
            scipy.special.polygamma(order, LOOKS_GRID) for order in (1, 2)
        )
        skewnesses = third_cumulants / variances**1.5
        variance = np.interp(np.median(unclipped.skewness), skewnesses, variances)
        gain = min(gain, float(np.sqrt(variance) / np.median(unclipped.std)))
        levels, biases = _compute_bias_curve(float(np.median(_measure_biases(unclipped, gain))))
        # The unclipped blocks may be few, so all homogeneous blocks adjust the height of the curve.
        blocks = blocks.select_homogeneous(HOMOGENEOUS_FRACTION)
        measured = _measure_biases(blocks, gain)
        modelled = np.interp(gain * (blocks.mean - minimum) + measured, levels, biases)
        biases /= np.clip(np.median(modelled / measured), *BIAS_RATIO_RANGE)
        return cls(gain, minimum, levels / gain + minimum, biases / gain)

    def limit_bias(self, looks: float) -> Self:
        """Limit the bias to that of speckle with `looks`. Any excess is texture, which is kept."""
        limit = BIAS_RATIO_RANGE[1] * (np.log(looks) - scipy.special.digamma(looks)) / self.gain
        return replace(self, biases=np.minimum(self.biases, limit))

    def to_intensity(self, values: np.ndarray) -> np.ndarray:
        """Convert display values to intensity."""
        return np.asarray(np.expm1(self.gain * (values - self.black_level)))

    def from_intensity(self, intensity: np.ndarray) -> np.ndarray:
        """Convert a despeckled intensity to display values, and subtract the bias.

        A point target is not an average of speckle, so it has no bias.
        """
        log_intensity = np.log1p(intensity, dtype=np.float64)
        level = log_intensity / self.gain + self.black_level
        bias = np.interp(level, self.levels, self.biases)
        if log_intensity.ndim >= 2:
            bias *= np.interp(_compute_peak_height(log_intensity), POINT_TARGET_HEIGHTS, (1, 0))
        return np.asarray(level - bias)


def _measure_biases(blocks: BlockStatistics, gain: float) -> np.ndarray:
    """Return the log of the mean intensity minus the mean log intensity of each block."""
    deviations = blocks.values - blocks.mean[:, None]
    return np.asarray(np.log(np.nanmean(np.exp(gain * deviations), 1)))


def _compute_bias_curve(unclipped_bias: float) -> tuple[np.ndarray, np.ndarray]:
    """Return log E[x] and log E[x] - E[log x] over the levels of Gamma speckle x, clipped at 1.

    The looks L follow from `unclipped_bias` = log L - ψ(L). The curve is modelled, because the
    blocks of a level that few areas have lie on edges, where a measured bias is far too large.
    """
    grid = BIAS_LOOKS_GRID
    looks = np.interp(unclipped_bias, np.log(grid) - scipy.special.digamma(grid), grid)
    probabilities = (np.arange(SPECKLE_QUANTILE_COUNT) + 0.5) / SPECKLE_QUANTILE_COUNT
    speckle = scipy.special.gammaincinv(looks, probabilities) / looks
    clipped = np.maximum(np.outer(np.geomspace(1 / speckle[-1], 1 / speckle[0], 64), speckle), 1)
    levels = np.log(clipped.mean(1))
    return levels, levels - np.log(clipped).mean(1)


def _compute_peak_height(image: np.ndarray) -> np.ndarray:
    """Return the top-hat transform that is zero on areas and along horizontal or vertical lines."""
    image = np.nan_to_num(image)
    openings = (
        scipy.ndimage.grey_opening(image, POINT_TARGET_SIZE, axes=(axis,)) for axis in (-2, -1)
    )
    return np.asarray(image - np.maximum(*openings))

"""Detection of the domain of unsigned integers from the distribution of their speckle.

CV is the coefficient of variation: the standard deviation divided by the mean.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from speckle_runner.preprocessing.radiometry.block_statistics import BlockStatistics

LEVEL_BIN_COUNT, MIN_BLOCK_COUNT, HOMOGENEOUS_FRACTION = 6, 5, 0.4
# Below this mean value, quantisation distorts the distribution of the speckle.
MIN_BLOCK_MEAN = 5
# So does clipping of more than these fractions of the pixels at the maximum and at the minimum.
MAX_SATURATED_FRACTION, MAX_BLACK_FRACTION = 0.02, 0.15
# Single-look amplitude has a CV of 0.52, and up to 0.67 on very rough ground. Intensity has 1, or
# 0.71 with two looks.
MAX_AMPLITUDE_CV = 0.68
# Dense urban amplitude reaches this CV, but its logarithm lacks the negative skewness of speckle.
MAX_URBAN_CV, MAX_SPECKLE_LOG_SKEWNESS = 0.9, -0.25
# Intensity with up to five looks has a higher CV than this. Two-look amplitude has 0.36.
MIN_INTENSITY_CV = 0.42
# Skewness / CV in a block is about 1.8 for intensity, up to 1.3 for amplitude, and above 2 where
# texture dominates.
INTENSITY_SKEWNESS_CV_RANGE = (1.5, 2.1)
# Textured single-look amplitude can be in that range, but its third log-cumulant is below this.
MIN_INTENSITY_LOG_CUMULANT = -0.15
# Intensity with five looks has a skewness of 0.9.
MIN_INTENSITY_SKEWNESS = 0.3
# The ranges of the CV, of skewness / CV, and of the logarithm's skewness / CV for multilook
# intensity. The amplitude of rough ground can have the same moments.
MULTILOOK_RANGES = ((0.295, 0.48), (1.45, 2.15), (-1.2, -0.55))
# Fewer homogeneous blocks do not determine the skewness.
MIN_SKEWNESS_BLOCK_COUNT = 10
# This fraction of the mean is added before taking the logarithm, which keeps zeros finite.
LOG_OFFSET_FRACTION = 0.02
# Amplitude has positive skewness, or down to -0.25 after subtraction of a noise floor.
# Log-compressed speckle has -1.1 for one look, and -0.3 for twelve.
MAX_8_BIT_LOG_SKEWNESS, MAX_16_BIT_LOG_SKEWNESS = -0.27, -0.35
# The standard deviation of amplitude grows as level ** 1. With gamma correction, log-compressed
# data reach an exponent of 0.4. The first bound applies if the skewness indicates log compression.
MAX_SKEWED_EXPONENT, MAX_UNSKEWED_EXPONENT = 0.55, 0.28
# The exponent is measurable only with this ratio of levels, and with a CV that outweighs texture.
MIN_CONTRAST, MIN_SPECKLE_CV = 1.5, 0.12


def detect_unsigned_domain(samples: Sequence[np.ndarray], dtype: np.dtype) -> str | None:
    """Return "amplitude", unless the statistics indicate "intensity" or "log", or are ambiguous."""
    blocks = BlockStatistics.from_samples(samples)
    if len(blocks) < 2 * MIN_BLOCK_COUNT:
        return "amplitude"
    blocks = blocks.select_blocks(blocks.mean >= MIN_BLOCK_MEAN)
    groups, is_8_bit = _get_unclipped_groups(blocks), dtype.itemsize == 1
    if groups and _is_log_compressed(groups, is_8_bit):
        return "log"
    homogeneous = blocks.select_homogeneous(HOMOGENEOUS_FRACTION / 2)
    if not _is_intensity(homogeneous):
        return None if not is_8_bit and _may_be_multilook_intensity(homogeneous) else "amplitude"
    # Log-compressed speckle that is clipped at black has the CV of intensity, but no long tail.
    is_symmetric = bool(groups) and _compute_skewness(groups) < MIN_INTENSITY_SKEWNESS
    return "log" if is_8_bit and is_symmetric else "intensity"


def _compute_skewness(groups: Sequence[BlockStatistics]) -> float:
    return float(np.median(np.concatenate([group.skewness for group in groups])))


def _is_intensity(blocks: BlockStatistics) -> bool:
    """Test for a CV above that of amplitude or, in the single-look range, a Gamma skewness."""
    if len(blocks) < 2:
        return False
    block_cvs = blocks.std / blocks.mean
    cv = np.median(block_cvs)
    if cv > MAX_URBAN_CV:
        return True
    log_values = np.log(blocks.values + LOG_OFFSET_FRACTION * blocks.mean[:, None])
    log_blocks = replace(blocks, values=log_values)
    if cv < MIN_INTENSITY_CV or np.median(log_blocks.skewness) > MAX_SPECKLE_LOG_SKEWNESS:
        return False
    min_ratio, max_ratio = INTENSITY_SKEWNESS_CV_RANGE
    return bool(cv > MAX_AMPLITUDE_CV) or bool(
        len(blocks) >= MIN_SKEWNESS_BLOCK_COUNT
        and min_ratio < np.median(blocks.skewness / block_cvs) < max_ratio
        and np.median(log_blocks.skewness * log_blocks.std**3) > MIN_INTENSITY_LOG_CUMULANT
    )


def _may_be_multilook_intensity(blocks: BlockStatistics) -> bool:
    """Test for the moments of a Gamma distribution with about 5 to 11 looks."""
    if len(blocks) < MIN_SKEWNESS_BLOCK_COUNT:
        return False
    cv = np.median(blocks.std / blocks.mean)
    log_values = np.log(blocks.values + LOG_OFFSET_FRACTION * blocks.mean[:, None])
    skewnesses = (np.median(b.skewness) for b in (blocks, replace(blocks, values=log_values)))
    statistics = cv, *(skewness / cv for skewness in skewnesses)
    return all(low < x < high for x, (low, high) in zip(statistics, MULTILOOK_RANGES, strict=True))


def _is_log_compressed(groups: Sequence[BlockStatistics], is_8_bit: bool) -> bool:
    """Test for negative skewness, or a standard deviation that is independent of the level.

    Log-compressed data are nearly always 8-bit, so wider types need stronger evidence.
    """
    levels = np.array([np.median(group.mean) for group in groups])
    stds = np.array([np.median(group.std) for group in groups])
    skewness = _compute_skewness(groups)
    contrast = levels[-1] / levels[0]
    has_contrast = contrast >= MIN_CONTRAST
    if skewness < (MAX_8_BIT_LOG_SKEWNESS if is_8_bit else MAX_16_BIT_LOG_SKEWNESS):
        return bool(not has_contrast or _fit_noise_exponent(groups) < MAX_SKEWED_EXPONENT)
    # Smoothing removes the skewness, and also hides clipping at black in the darkest bin.
    first = int(len(groups) == LEVEL_BIN_COUNT)
    has_constant_std = (
        stds[first:].max() / stds[first:].min()
        < (levels[-1] / levels[first]) ** MAX_UNSKEWED_EXPONENT
    )
    return bool(
        is_8_bit and has_contrast and has_constant_std and np.median(stds / levels) > MIN_SPECKLE_CV
    )


def _fit_noise_exponent(groups: Sequence[BlockStatistics]) -> float:
    """Return the weighted median slope of log std over log level, between pairs of groups.

    A small group may consist of blocks on edges, such as the bright layers of a retina.
    """
    points = np.log([(np.median(group.mean), np.median(group.std)) for group in groups])
    sizes = np.array([len(group) for group in groups])
    first, second = np.triu_indices(len(groups), 1)
    level_steps, std_steps = (points[second] - points[first]).T
    weights = level_steps * (sizes[first] * sizes[second]) ** 2
    return float(np.quantile(std_steps / level_steps, 0.5, weights=weights, method="inverted_cdf"))


def _get_unclipped_groups(blocks: BlockStatistics) -> list[BlockStatistics]:
    """Return the homogeneous blocks of each level bin that is not clipped at either end."""
    if not len(blocks):
        return []
    minimum, maximum = np.nanmin(blocks.values), np.nanmax(blocks.values)
    return [
        group.select_homogeneous(HOMOGENEOUS_FRACTION)
        for group in blocks.group_by_level(LEVEL_BIN_COUNT)
        if len(group) >= MIN_BLOCK_COUNT
        and np.mean(group.values == maximum) < MAX_SATURATED_FRACTION
        and np.mean(group.values == minimum) < MAX_BLACK_FRACTION
    ]

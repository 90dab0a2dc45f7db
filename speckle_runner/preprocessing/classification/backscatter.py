"""Discrimination of backscatter from auxiliary bands, by pixel values alone.

Speckle varies from pixel to pixel, its variogram reaches a sill within a few pixels, and its
standard deviation grows with the level. The variogram of terrain, and of angles derived from it,
keeps rising with the lag. Coherence varies least where it is highest. A class map has few distinct
values. Samples are 2-D, with NaN for nodata.
"""

from collections.abc import Sequence

import numpy as np

from speckle_runner.preprocessing.classification.texture import (
    BLOCK_SIZE,
    Texture,
    compute_texture,
)
from speckle_runner.preprocessing.classification.upsampling import is_upsampled_speckle
from speckle_runner.preprocessing.radiometry.domains import is_calibrated_db, is_calibrated_linear

MIN_ROUGHNESS, MIN_CALIBRATED_ROUGHNESS, MIN_DB_ROUGHNESS = 0.225, 0.14, 0.1
"""Lower bounds on the roughness of backscatter. Elevation models have 0.04 to 0.21, parts of a
Sentinel-1 temporal mean 0.19 to 0.3, and single acquisitions 0.45 to 1. Terrain is rarely in the
range of calibrated backscatter and never in that of its dB, so the bounds are lower there.
"""
MIN_RELATIVE_DIFFERENCE = 0.002
"""The lower bound for speckle. Amplitudes with 10,000 looks still have 0.005."""
MAX_CLASS_COUNT, MIN_CLASS_EQUAL_FRACTION = 64, 0.75
"""In integer dB with 100 looks, 60 % of adjacent pixels are equal; in a class map, nearly all."""
MAX_ANGLE_LAG_RATIO, ANGLE_MEDIAN_RANGE = 0.5, (15.0, 65.0)
"""`lag1_lag8_ratio` is 0.45 for local incidence angles of rugged terrain and 0.65 for GRD."""
MAX_LEVEL_RATIO, MAX_MIXED_LEVEL_RATIO = 100.0, 30.0
"""Polarisations are within 20 dB of each other, and within 15 dB if only one looks calibrated."""
SAME_LEVEL_RATIO, MAX_RELATIVE_DIFFERENCE_RATIO = 2.0, 2.5
"""The bands of one product have the same looks, and so a similar `relative_difference`."""
MIN_RELATIVE_LAG_RATIO = 0.6
"""The polarisations of a Sentinel-1 product have the same `lag1_lag8_ratio` to within 20 %."""
NOISE_LAG_RATIO = 0.6
"""Above this `lag1_lag8_ratio`, a band is noise-dominated."""
SPECKLE_ROUGHNESS = 0.6
"""The roughness of unambiguous speckle. Mountains reach 0.5 at a pixel size of 700 m."""
SPECKLE_RELATIVE_DIFFERENCE = 0.12
"""The relative difference of amplitudes with 22 looks. Terrain rarely reaches it."""
MIN_SPECKLE_EXPONENT, MAX_COHERENCE_EXPONENT = 0.6, -0.5
"""The noise exponent is at least 0.9 for Sentinel-1, near 0 for textured images, and at most -1
for coherence.
"""
SMALL_CLASS_COUNT, MIN_TOP_CLASS_FRACTION = 16, 0.01
"""Coarsely quantised speckle has as few levels as a class map, but its highest level is rare."""
DEM_VOID_VALUES = (-32768, -32767, -9999)
"""Elevation models often leave these untagged, which would inflate the roughness."""
MAX_SLOPE_DEGREES = 90.0
WEAK_NOISE_REASON = "noise is not proportional to the level, unlike speckle"
"""This is also true of textured backscatter with many looks, so it is ambiguous."""
MIN_PHASE_LAG_RATIO = 0.97
"""The phase of a single image is uncorrelated beyond a few pixels."""


def measure_texture(samples: Sequence[np.ndarray]) -> Texture:
    """Measure a band's texture, and test a smooth band for upsampled speckle."""
    masked = [np.where(np.isin(sample, DEM_VOID_VALUES), np.nan, sample) for sample in samples]
    samples = masked if any(np.isfinite(sample).any() for sample in masked) else samples
    texture = compute_texture(samples)
    if not classify_auxiliary_band(texture):
        return texture
    if _is_in_angle_range(texture) and not _is_integer_valued(texture.values):
        return texture
    if is_db := is_calibrated_db(texture.values):
        samples = [10 ** (sample.clip(max=100) / 20) for sample in samples]
    is_calibrated = is_db or is_calibrated_linear(texture.values)
    return texture._replace(is_upsampled_speckle=is_upsampled_speckle(samples, is_calibrated))


def _is_integer_valued(values: np.ndarray) -> bool:
    return bool((values == values.round()).all())


def _is_8_bit(values: np.ndarray) -> bool:
    return bool(values.min() >= 0 and values.max() <= 255) and _is_integer_valued(values)


def _is_in_angle_range(texture: Texture) -> bool:
    low, median, high = np.quantile(texture.values, [0.001, 0.5, 0.999])
    has_angle_median = ANGLE_MEDIAN_RANGE[0] < median < ANGLE_MEDIAN_RANGE[1]
    return bool(low >= -10 and high <= 100 and has_angle_median)


def classify_auxiliary_band(texture: Texture, domain: str | None = None) -> str | None:
    """Return the reason why a band is not backscatter, or None if it may be.

    `domain` is the value of `task.domain`.
    """
    values = texture.values
    if len(values) < BLOCK_SIZE:  # Too few values to classify.
        return None
    if is_categorical(texture):
        return "a mask or a class map"
    if texture.is_upsampled_speckle:
        return None
    low, median = np.quantile(values, [0.001, 0.5])
    # Linear backscatter is mostly below 1, and dB at any scale is mostly below 0.
    is_calibrated = median < 1 and (low >= 0 or np.mean(values < 0) > 0.9)
    min_roughness = MIN_CALIBRATED_ROUGHNESS if is_calibrated else MIN_ROUGHNESS
    if texture.roughness < (MIN_DB_ROUGHNESS if is_calibrated_db(values) else min_roughness):
        return "smooth, like an elevation or an angle"
    if texture.relative_difference < MIN_RELATIVE_DIFFERENCE:
        return "no speckle"
    is_smooth = texture.lag1_lag8_ratio < MAX_ANGLE_LAG_RATIO
    if _is_in_angle_range(texture) and is_smooth and domain != "db":
        return "smooth and in the range of an angle in degrees"
    # The remaining tests use the noise exponent, which is also near 0 for logarithmic backscatter.
    if domain == "log" or _is_8_bit(values) or (domain == "db" and median < MAX_SLOPE_DEGREES):
        return None
    is_in_unit_range = values.min() >= 0 and values.max() <= 1
    if is_in_unit_range and texture.max_noise_exponent < MAX_COHERENCE_EXPONENT:
        return "variance decreases towards 1, like coherence"
    is_weak = (
        texture.roughness < SPECKLE_ROUGHNESS
        and texture.relative_difference < SPECKLE_RELATIVE_DIFFERENCE
    )
    if median > 1 and is_weak and texture.max_noise_exponent < MIN_SPECKLE_EXPONENT:
        return WEAK_NOISE_REASON
    return None


def is_categorical(texture: Texture) -> bool:
    """Return whether a band has few distinct values, like a mask or a class map."""
    levels, counts = np.unique(texture.values, return_counts=True)
    if (
        0 < len(levels) <= SMALL_CLASS_COUNT
        and levels[0] >= 0
        and counts[-1] > MIN_TOP_CLASS_FRACTION * sum(counts)
    ):
        return True
    return len(levels) <= 2 or (
        len(levels) <= MAX_CLASS_COUNT and texture.equal_fraction > MIN_CLASS_EQUAL_FRACTION
    )


def is_calibrated_backscatter(texture: Texture) -> bool:
    """Return whether a band has the values of calibrated dB, or of calibrated linear speckle."""
    return is_calibrated_db(texture.values) or (
        is_calibrated_linear(texture.values) and texture.max_noise_exponent > MIN_SPECKLE_EXPONENT
    )


def is_unambiguous_speckle(texture: Texture) -> bool:
    """Return whether a band's values are backscatter, whatever its name suggests."""
    is_multiplicative = texture.max_noise_exponent > MIN_SPECKLE_EXPONENT
    is_noisy = texture.lag1_lag8_ratio > NOISE_LAG_RATIO
    return is_calibrated_db(texture.values) or (
        is_noisy and (is_multiplicative or _is_8_bit(texture.values))
    )


def is_same_quantity(first: Texture, second: Texture, domain: str | None) -> bool:
    """Return whether two bands are as similar as the polarisations or dates of one product."""
    pair = first, second
    calibrated_count = sum(map(is_calibrated_backscatter, pair))
    are_signed = all(np.quantile(band.values, 0.01) < 0 for band in pair)
    are_grey_levels = domain == "log" or all(_is_8_bit(band.values) for band in pair)
    if calibrated_count == 2 or are_signed or are_grey_levels:
        return True
    if domain == "db" or any(is_calibrated_db(band.values) for band in pair):
        return not calibrated_count
    low, high = sorted(np.median(abs(band.values)) for band in pair)
    if high <= SAME_LEVEL_RATIO * low:
        return True
    weak, strong = sorted(band.relative_difference for band in pair)
    has_different_exponents = any(
        a.max_noise_exponent < MIN_SPECKLE_EXPONENT < b.min_noise_exponent
        for a, b in (pair, pair[::-1])
    )
    return not (
        high > (MAX_MIXED_LEVEL_RATIO if calibrated_count else MAX_LEVEL_RATIO) * low
        or strong > MAX_RELATIVE_DIFFERENCE_RATIO * weak
        or has_different_exponents
    )


def is_zero_mean(values: np.ndarray) -> bool:
    """Return whether values are signed with zero mean, like I and Q.

    The tolerance allows for sampling error and a small offset.
    """
    # A few large fill values make any mean small relative to the standard deviation, so the
    # counts of the two signs must also balance.
    minority, majority = sorted((np.count_nonzero(values < 0), np.count_nonzero(values > 0)))
    tolerance = min(0.03 + 6 / np.sqrt(len(values)), 0.3) * values.std(dtype=np.float64)
    return bool(2 * minority > majority and abs(values.mean(dtype=np.float64)) < tolerance)


def is_phase(texture: Texture) -> bool:
    """Return whether values span one phase period, in radians, degrees or integer levels."""
    values = texture.values
    low, high = float(values.min()), float(values.max())
    periods = [2 * np.pi, 360.0]
    counts = np.histogram(values.astype(float), 8)[0]
    # Images also span the range of their integer type, but are neither uniform nor white.
    if texture.lag4_lag16_ratio > MIN_PHASE_LAG_RATIO and counts.min() > 0.7 * counts.max():
        periods += [2**8, 2**16]
    # The histogram of backscatter has a thin upper tail, and that of a phase does not.
    is_dense_at_maximum = np.mean(values > high - 0.05 * (high - low)) > 0.002
    return bool(is_dense_at_maximum) and any(
        max(abs(low / period - start), abs(high / period - start - 1)) < 0.005
        for period in periods
        for start in (-0.5, 0)
    )

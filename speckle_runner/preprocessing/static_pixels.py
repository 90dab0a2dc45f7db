"""Detection of pixels without speckle: constant areas, and the graphics of display images.

They are excluded from the analysis and the solver, and are copied to the result.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

from speckle_runner.preprocessing.radiometry import Domain, LogCompression
from speckle_runner.preprocessing.radiometry.log_compression import MAX_LOG_RANGE

CONSTANT_RECTANGLES = ((17, 17), (3, 33), (33, 3))
"""Speckle contains no such constant rectangle, even if it is upsampled 16 times."""
CORNER_DILATION = 8
"""A constant area extends this many pixels from its rectangles, into narrower corners."""
MIN_FLOOR_PIXEL_COUNT, MIN_FLOOR_SOLID_FRACTION, MAX_EQUAL_FRACTION = 25, 0.8, 0.3
"""The minimum of a band is a floor if most of its pixels lie in constant 3 x 3 blocks, while few
other pixels equal their neighbour.
"""
GRAPHICS_WINDOW_SIZE, MARGIN_SIZE = 15, 7
"""The window is larger than the strokes of text, and than a speckle grain."""
MIN_BACKGROUND_FRACTION = 0.25
"""Every window that contains only graphics shows at least this much of their background."""
BACKGROUND_TOLERANCE, MIN_GRAPHICS_CONTRAST = 0.5, 2.0
"""In nepers. Speckle that is partly clipped at black exceeds it by about 1 on average."""
MIN_OVERLAY_CONTRAST = 2.3
"""In nepers. Single-look speckle that saturates in a third of its pixels has about 1.3."""
OVERLAY_WINDOW_SIZE, MIN_OVERLAY_COUNT = 7, 4
"""A stroke that is drawn over speckle has at least 4 pixels of one level in a 7 x 7 window."""
MIN_HISTOGRAM_PEAK_RATIO, MIN_HISTOGRAM_PEAK_COUNT = 2.0, 20
"""The level of an overlay is this much more frequent than the two levels on either side."""
STEM_HEIGHT, MAX_STEM_WIDTH, TEXT_WINDOW_SHAPE = 6, 4, (17, 41)
"""A stem is a thin, upright stroke. Text extends half a window from its stems."""
STEM_CRITERIA = ((0.8, 3), (1.3, 1))
"""Pairs of a multiple of the overlay contrast, and the stem count of a window that implies text."""
SURROUND_PASS_COUNT, SURROUND_DILATION = 3, 7
LINE_LENGTH, LINE_ANGLE_COUNT, LINE_WEIGHT = 31, 16, 1.2
"""A stem's contrast to the lines through it, times this weight, also meets the criterion."""
STATIC_PIXEL_HALO = 80
"""The radius of the neighbourhood on which the classification of a pixel depends."""


@dataclass(frozen=True)
class GraphicsDetector:
    """Finds text, scale ticks and markers in a display image. All fields are in display values."""

    black_level: float
    tolerance: float
    """The largest deviation of a background pixel, which lossy compression causes."""
    min_contrast: float
    overlay_levels: tuple[float, ...]
    """The levels in which graphics may be drawn over the speckle."""
    min_overlay_contrast: float

    @classmethod
    def from_samples(cls, samples: Sequence[np.ndarray], domain: Domain) -> Self:
        """Derive the thresholds from windows of a log-compressed or an 8-bit band."""
        values = np.concatenate([sample[~np.isnan(sample)] for sample in samples])
        levels, counts = np.unique(values, return_counts=True)
        neighbour_counts = scipy.ndimage.maximum_filter(
            counts, footprint=[1, 1, 0, 1, 1], mode="constant"
        )
        is_peak = counts >= np.maximum(
            MIN_HISTOGRAM_PEAK_RATIO * neighbour_counts, MIN_HISTOGRAM_PEAK_COUNT
        )
        is_peak[-1] = True
        black_level = min(float(levels[0]), 0)  # The samples lack a background of zeros.
        value_range = float(levels[-1]) - black_level
        overlay_levels = tuple(levels[is_peak & (levels > black_level + value_range / 2)].tolist())
        if isinstance(domain, LogCompression):
            neper = 1 / domain.gain
            tolerance, overlay_contrast = BACKGROUND_TOLERANCE * neper, MIN_OVERLAY_CONTRAST * neper
        else:
            neper, tolerance = value_range / MAX_LOG_RANGE, 0.0
            overlay_contrast = value_range * (1 - np.exp(-MIN_OVERLAY_CONTRAST / 2))
        min_contrast = MIN_GRAPHICS_CONTRAST * neper
        return cls(black_level, tolerance, min_contrast, overlay_levels, float(overlay_contrast))

    def compute_mask(self, values: np.ndarray, constant_mask: np.ndarray) -> np.ndarray:
        """Return the mask of the graphics in a window, given that of its constant areas."""
        mask = self._find_on_background(values, constant_mask)
        for level in self.overlay_levels:
            mask |= self._find_overlay(values, level)
        return mask | self._find_text(values)

    def _find_text(self, values: np.ndarray) -> np.ndarray:
        """Find bright text over speckle by its stems, since anti-aliasing varies its level."""
        valid_mask, contrast = ~np.isnan(values), np.zeros_like(values)
        for _ in range(SURROUND_PASS_COUNT):
            surround_mask = valid_mask & ~(contrast > 1)
            surround = _compute_masked_mean(values, surround_mask, GRAPHICS_WINDOW_SIZE)
            # At an edge, the surround is the brighter side.
            surround = scipy.ndimage.maximum_filter(
                np.fmax(surround, self.black_level), SURROUND_DILATION
            )
            contrast = (values - surround) / self.min_overlay_contrast
        stem_mask = _find_stems(contrast > STEM_CRITERIA[0][0], 1)
        if not stem_mask.any():
            return stem_mask
        # A thin layer of bright tissue is as bright as a line through it; a letter is brighter.
        lines = _compute_brightest_line(np.where(valid_mask, values, surround), stem_mask)
        line_contrast = np.zeros_like(contrast)
        line_contrast[stem_mask] = (values[stem_mask] - lines) / self.min_overlay_contrast
        stem_contrast = np.minimum(contrast, LINE_WEIGHT * line_contrast)
        stem_mask = np.any(
            [_find_stems(stem_contrast > limit, count) for limit, count in STEM_CRITERIA], 0
        )
        # Isolated bright pixels are speckle. The margin includes the anti-aliased edges.
        stroke_mask = (contrast > 1) & (
            scipy.ndimage.uniform_filter(contrast > 1, 3, np.float32) > 1.5 / 9
        )
        stroke_mask &= scipy.ndimage.maximum_filter(stem_mask, TEXT_WINDOW_SHAPE)
        return np.asarray(scipy.ndimage.maximum_filter(stroke_mask | stem_mask, 3))

    def _find_on_background(self, values: np.ndarray, constant_mask: np.ndarray) -> np.ndarray:
        """Find thin, high-contrast shapes on black or on the level of a nearby constant area."""
        size, valid_mask = GRAPHICS_WINDOW_SIZE, ~np.isnan(values)
        background_level = scipy.ndimage.maximum_filter(
            np.where(constant_mask, values, self.black_level), 2 * size + 1
        )
        contrast = np.minimum(abs(values - background_level), values - self.black_level)
        foreground_mask = contrast > self.tolerance
        background_fraction = _compute_masked_mean(~foreground_mask, valid_mask, size)
        is_speckled = (background_fraction < MIN_BACKGROUND_FRACTION) & valid_mask
        candidate_mask = ~scipy.ndimage.maximum_filter(is_speckled, size)
        mean_contrast = _compute_masked_mean(contrast, foreground_mask, size)
        stroke_mask = candidate_mask & (np.minimum(contrast, mean_contrast) > self.min_contrast)
        # The margin includes anti-aliased edges and the gaps between strokes.
        mask = scipy.ndimage.maximum_filter(stroke_mask, MARGIN_SIZE) & candidate_mask
        # Faint specks in a constant area would take the level of the nearest speckle.
        is_faint = contrast <= self.min_contrast
        is_enclosed = (
            scipy.ndimage.uniform_filter(constant_mask | ~foreground_mask, 5, np.float32) > 0.5
        )
        is_near = scipy.ndimage.maximum_filter(constant_mask, MARGIN_SIZE)
        return np.asarray(mask | (is_faint & is_enclosed & is_near))

    def _find_overlay(self, values: np.ndarray, level: float) -> np.ndarray:
        """Find strokes of one `level` that are far brighter than the pixels around them."""
        size, level_mask = OVERLAY_WINDOW_SIZE, values == level
        surround = _compute_masked_mean(values, ~level_mask & ~np.isnan(values), size)
        counts = scipy.ndimage.uniform_filter(level_mask, size, np.float32) * size**2
        stroke_mask = level_mask & (counts > MIN_OVERLAY_COUNT - 0.5)
        stroke_mask &= level - surround > self.min_overlay_contrast
        is_edge = values - surround > self.min_overlay_contrast / 2
        return np.asarray(scipy.ndimage.maximum_filter(stroke_mask, 3) & (is_edge | level_mask))


@dataclass(frozen=True)
class StaticPixelDetector:
    """Finds the pixels of a band that have no speckle."""

    floor_value: float | None = None
    """The constant that replaces missing or weak values, if the band has one."""
    graphics: GraphicsDetector | None = None
    """Set for display images only."""

    @classmethod
    def from_samples(cls, samples: Sequence[np.ndarray]) -> Self:
        """Detect the floor of a band from its windows, with NaN for nodata."""
        minimum = min(np.nanmin(sample) for sample in samples)
        floor_count = sum(np.count_nonzero(sample == minimum) for sample in samples)
        if minimum == 0 or floor_count < MIN_FLOOR_PIXEL_COUNT:
            return cls()
        solid_count = equal_count = other_count = 0
        for sample in samples:
            solid_count += int(
                scipy.ndimage.binary_opening(sample == minimum, np.ones((3, 3))).sum()
            )
            is_other = sample[:, 1:] > minimum
            equal_count += int((is_other & (sample[:, 1:] == sample[:, :-1])).sum())
            other_count += int(is_other.sum())
        is_floor = (
            solid_count > MIN_FLOOR_SOLID_FRACTION * floor_count
            and equal_count < MAX_EQUAL_FRACTION * other_count
        )
        return cls(float(minimum) if is_floor else None)

    def compute_mask(self, values: np.ndarray) -> np.ndarray:
        """Return the mask of the static pixels in a window, in which zero fill is still zero."""
        # Outside display images, `detect_zero_fill` alone classifies zeros.
        mask = _find_constant_areas(values, include_zeros=self.graphics is not None)
        if self.floor_value is not None:
            mask |= values == self.floor_value
        if self.graphics:
            mask |= self.graphics.compute_mask(values, mask)
        return mask


def _find_constant_areas(values: np.ndarray, include_zeros: bool) -> np.ndarray:
    is_row_flat = (values[:, 1:-1] == values[:, :-2]) & (values[:, 1:-1] == values[:, 2:])
    is_flat = is_row_flat[1:-1] & is_row_flat[:-2] & is_row_flat[2:]
    mask = np.zeros(values.shape, bool)
    if not is_flat.any():
        return mask
    centres = values[1:-1, 1:-1]
    is_flat &= (centres == values[:-2, 1:-1]) & (centres == values[2:, 1:-1])
    if not include_zeros:
        is_flat &= centres != 0
    # Adjacent centres of constant 3 x 3 blocks have the same value.
    flat_mask = np.pad(is_flat, 1)
    for height, width in CONSTANT_RECTANGLES:
        size = (height - 2, width - 2)
        if np.count_nonzero(is_flat) >= size[0] * size[1]:
            eroded = scipy.ndimage.minimum_filter(flat_mask, size, mode="constant")
            mask |= scipy.ndimage.maximum_filter(eroded, size)
    if not mask.any():
        return mask
    mask = scipy.ndimage.binary_dilation(mask, iterations=CORNER_DILATION, mask=flat_mask)
    return np.asarray(scipy.ndimage.maximum_filter(mask, 3))


def _compute_brightest_line(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the largest mean along a straight line through each pixel of `mask`."""
    positions, steps = np.argwhere(mask).T[..., None], np.arange(LINE_LENGTH) - LINE_LENGTH // 2
    means = []
    for angle in np.linspace(0, np.pi, LINE_ANGLE_COUNT, endpoint=False):
        coordinates = positions + np.outer([np.sin(angle), np.cos(angle)], steps)[:, None]
        means.append(
            scipy.ndimage.map_coordinates(values, coordinates, order=0, mode="nearest").mean(1)
        )
    return np.asarray(np.max(means, 0))


def _find_stems(stroke_mask: np.ndarray, min_count: int) -> np.ndarray:
    """Find thin paths that lean by at most 45°, where `min_count` of them stand side by side."""
    thin_mask = stroke_mask & ~scipy.ndimage.grey_opening(stroke_mask, (3, MAX_STEM_WIDTH + 1))
    mask: np.ndarray = thin_mask.copy()
    # The first sweep leaves the lower end of each path, and the second restores the whole path.
    for _ in range(STEM_HEIGHT - 1):
        mask = thin_mask & _extend_downwards(mask)
    if not mask.any():
        return mask
    for _ in range(STEM_HEIGHT - 1):
        mask |= thin_mask & _extend_downwards(mask[::-1])[::-1]
    left_edges, width = np.diff(mask, prepend=False) & mask, TEXT_WINDOW_SHAPE[1]
    counts = scipy.ndimage.uniform_filter1d(left_edges, width, 1, np.float32, "constant") * width
    return np.asarray(mask & (counts > min_count - 0.5))


def _extend_downwards(mask: np.ndarray) -> np.ndarray:
    """Return the three lower neighbours of each pixel of `mask`."""
    padded = np.pad(mask[:-1], ((1, 0), (1, 1)))
    return np.asarray(padded[:, :-2] | padded[:, 1:-1] | padded[:, 2:])


def _compute_masked_mean(values: np.ndarray, mask: np.ndarray, size: int) -> np.ndarray:
    """Average `values` where `mask` is set in each window; the result is NaN if it is not set."""
    total, weight = (
        scipy.ndimage.uniform_filter(plane, size, np.float32)
        for plane in (np.where(mask, values, 0), mask)
    )
    return np.asarray(total / np.where(weight > 0.5 / size**2, weight, np.nan))

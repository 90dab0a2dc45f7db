"""Classification of untagged zeros as fill or as the lowest level of the data.

A long run of zeros is fill, unless it lies in a dark area that was rounded to integers or clipped.
Such an area is recognised by scattered zeros, or by isolated nonzero pixels among zeros. Within
it, only the solid border of the scene is fill.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

MIN_RUN_LENGTH = 17
"""A run of this many zeros is improbable in data, unless most surrounding pixels are zero."""
ISOLATION_WINDOW_SIZE, MAX_ISOLATED_NONZEROS = 5, 6
"""An isolated pixel has at most 6 nonzeros in its 5 x 5 window. A corner of the data has 9."""
MIN_ISOLATED_COUNT = 4
"""Isolated pixels within `MIN_RUN_LENGTH` that mark a dark area. A footprint's tip has up to 3."""
MIN_SCATTERED_ZERO_COUNT = 100
"""Zeros outside runs that mark a dark area: 1/12 of the window. Single-look data have far fewer."""
CORNER_DILATION = MIN_RUN_LENGTH // 2
"""Fill extends this many pixels from its runs, into corners where both runs are too short."""
ZERO_FILL_HALO = 2 * MIN_RUN_LENGTH + CORNER_DILATION
"""The radius of the neighbourhood on which the classification of a pixel depends."""
MIN_BORDER_DEPTH = 8
"""17 adjacent runs of 8 zeros have a probability of 0.001, even if 95 % of the pixels are zero."""


@dataclass(frozen=True)
class ZeroBorder:
    """The depth in pixels of the solid zero border, at both ends of each row and each column."""

    left: np.ndarray
    right: np.ndarray
    top: np.ndarray
    bottom: np.ndarray

    @classmethod
    def from_strips(cls, strips: Iterable[np.ndarray], shape: tuple[int, int]) -> Self:
        """Scan full-width strips of a band from top to bottom. NaN counts as zero."""
        height, width = shape
        left, right, row_offset = [], [], 0
        top, bottom = np.full(width, height), np.full(width, height)
        for strip in strips:
            data_mask = (strip != 0) & ~np.isnan(strip)
            row_has_data, column_has_data = data_mask.any(1), data_mask.any(0)
            left.append(np.where(row_has_data, data_mask.argmax(1), width))
            right.append(np.where(row_has_data, data_mask[:, ::-1].argmax(1), width))
            top = np.where(column_has_data, np.minimum(top, row_offset + data_mask.argmax(0)), top)
            row_offset += len(strip)
            bottom_depths = height - row_offset + data_mask[::-1].argmax(0)
            bottom = np.where(column_has_data, bottom_depths, bottom)
        return cls(
            _remove_spikes(np.concatenate(left), width),
            _remove_spikes(np.concatenate(right), width),
            _remove_spikes(top, height),
            _remove_spikes(bottom, height),
        )

    def compute_mask(self, rows: slice, columns: slice) -> np.ndarray:
        """Return the mask of the pixels of a window that lie in the border."""
        height, width = len(self.left), len(self.top)
        row, column = np.arange(height)[rows, None], np.arange(width)[columns]
        side_mask = (column < self.left[rows, None]) | (column >= width - self.right[rows, None])
        end_mask = (row < self.top[columns]) | (row >= height - self.bottom[columns])
        return side_mask | end_mask


def _remove_spikes(depths: np.ndarray, line_length: int) -> np.ndarray:
    """Remove the narrow peaks that random zeros add to `depths`. All-zero lines are kept."""
    opened = scipy.ndimage.grey_opening(depths, MIN_RUN_LENGTH, mode="nearest")
    solid_depths = np.where(opened >= MIN_BORDER_DEPTH, opened, 0)
    return np.asarray(np.where(depths == line_length, line_length, solid_depths))


def detect_zero_fill(
    values: np.ndarray, get_border_mask: Callable[[], np.ndarray]
) -> np.ndarray | None:
    """Return the mask of the zeros in a window that are fill, or None if there are none.

    `get_border_mask` is expensive, and is called only if a run of zeros lies in a dark area.
    """
    zero_mask = values == 0
    fill_mask = _find_zero_runs(zero_mask)
    if fill_mask is None:
        return None
    # Only the padded bounding box of the runs is searched.
    box = tuple(_get_padded_range(np.flatnonzero(fill_mask.any(1 - axis))) for axis in (0, 1))
    data_mask = ~zero_mask[box] & ~np.isnan(values[box])
    nonzero_counts = _count_in_window(~zero_mask[box], ISOLATION_WINDOW_SIZE, pad_value=1)
    isolated_mask = data_mask & (nonzero_counts <= MAX_ISOLATED_NONZEROS)
    dark_mask = np.zeros_like(data_mask)
    for indicator, min_count in (
        (isolated_mask, MIN_ISOLATED_COUNT),
        (zero_mask[box] & ~fill_mask[box], MIN_SCATTERED_ZERO_COUNT),
    ):
        if np.count_nonzero(indicator) >= min_count:
            counts = _count_in_window(indicator, 2 * MIN_RUN_LENGTH + 1, pad_value=0)
            dark_mask |= counts >= min_count
    if (dark_mask & fill_mask[box]).any():
        fill_mask[box] &= ~dark_mask | get_border_mask()[box]
    # A single zero next to the fill may be data, so the fill grows only into 2 x 2 blocks of zeros.
    other_zeros = zero_mask[box] & ~fill_mask[box] & ~dark_mask
    if other_zeros.any() and (other_zeros[1:] & other_zeros[:-1]).any():
        solid_mask = scipy.ndimage.binary_opening(zero_mask[box], np.ones((2, 2))) & other_zeros
        fill_mask[box] = scipy.ndimage.binary_dilation(
            fill_mask[box], iterations=CORNER_DILATION, mask=solid_mask
        )
    return fill_mask if fill_mask.any() else None


def _get_padded_range(indices: np.ndarray) -> slice:
    return slice(max(0, indices[0] - ZERO_FILL_HALO), indices[-1] + 1 + ZERO_FILL_HALO)


def _count_in_window(mask: np.ndarray, size: int, pad_value: int) -> np.ndarray:
    """Count the true pixels in the `size` x `size` window around each pixel."""
    means = scipy.ndimage.uniform_filter(mask, size, np.float32, mode="constant", cval=pad_value)
    counts: np.ndarray = np.rint(means * size**2)
    return counts


def _find_zero_runs(zero_mask: np.ndarray) -> np.ndarray | None:
    """Return the mask of horizontal and vertical runs of at least `MIN_RUN_LENGTH` zeros."""
    if np.count_nonzero(zero_mask) < MIN_RUN_LENGTH:
        return None
    run_mask = np.zeros_like(zero_mask)
    for axis in (0, 1):
        # Only lines with enough zeros are searched; most lines of a scene have none.
        lines = np.flatnonzero(np.count_nonzero(zero_mask, axis) >= MIN_RUN_LENGTH)
        index = (slice(None), lines) if axis == 0 else (lines, slice(None))
        centres = scipy.ndimage.minimum_filter1d(
            zero_mask[index], MIN_RUN_LENGTH, axis, mode="constant"
        )
        run_mask[index] |= scipy.ndimage.maximum_filter1d(
            centres, MIN_RUN_LENGTH, axis, mode="constant"
        )
    return run_mask if run_mask.any() else None

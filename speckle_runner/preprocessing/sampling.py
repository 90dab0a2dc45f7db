"""Selection of the windows from which scene-wide properties of a band are estimated."""

import heapq
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from speckle_runner.io.source import Patch, Window
from speckle_runner.preprocessing.band_reader import BandReader

# A million pixels determine the looks to about 1 %, and a sample is one block of a tiled GeoTIFF.
SAMPLE_SIZE, SAMPLES_PER_AXIS = 256, 4
CACHED_BAND_COUNT = 4
"""A quad-polarised scene is sampled once. A stack of frames is read again, to bound memory."""


class Sample(NamedTuple):
    """A window of a band and its values, with NaN for nodata."""

    window: Window
    values: np.ndarray


Sampler = Callable[[int], list[Sample]]
"""Maps a band index to its samples. The list is empty if the band has no valid pixel."""


def make_sampler(reader: BandReader) -> Sampler:
    """Return a sampler that caches the samples of the most recently used bands."""

    @lru_cache(CACHED_BAND_COUNT)
    def read_samples(band: int, is_combined: bool) -> list[Sample]:
        # `is_combined` is only a cache key: the values change once I and Q are combined.
        return read_sample_windows(partial(reader.read, band), reader.shape, not reader.is_radar)

    return lambda band: read_samples(band, band in reader.selection.combined)


def read_sample_windows(
    read: Callable[[Window], Patch], shape: tuple[int, int], read_all: bool = False
) -> list[Sample]:
    """Sample one band, or several bands with a common nodata mask.

    A small scene, or any scene if `read_all`, is a single sample. Otherwise the samples lie on a
    grid, which is refined until they contain enough valid pixels.
    """

    def read_sample(window: Window) -> tuple[int, Sample]:
        values = read(window).values
        valid_count = int(np.count_nonzero(~np.isnan(values.reshape(-1, *window.shape)[0])))
        return valid_count, Sample(window, values)

    if read_all or shape[0] * shape[1] <= (SAMPLE_SIZE * SAMPLES_PER_AXIS) ** 2:
        valid_count, sample = read_sample(Window.from_shape(shape))
        return [sample] if valid_count else []
    grid_size = SAMPLES_PER_AXIS
    while True:
        row_slices, column_slices = (_get_even_slices(length, grid_size) for length in shape)
        candidates = (
            read_sample(Window(rows, columns)) for rows in row_slices for columns in column_slices
        )
        selected = heapq.nlargest(SAMPLES_PER_AXIS**2, candidates, key=lambda pair: pair[0])
        is_sufficient = sum(valid_count for valid_count, _ in selected) >= 4 * SAMPLE_SIZE**2
        if is_sufficient or grid_size * SAMPLE_SIZE >= max(shape):
            return [sample for valid_count, sample in selected if valid_count]
        grid_size *= 4


def _get_even_slices(length: int, count: int) -> list[slice]:
    """Return up to `count` evenly spaced slices of `SAMPLE_SIZE` pixels."""
    count = min(count, -(-length // SAMPLE_SIZE))
    starts = (
        max(0, int((index + 0.5) * length / count) - SAMPLE_SIZE // 2) for index in range(count)
    )
    return [slice(start, min(length, start + SAMPLE_SIZE)) for start in starts]

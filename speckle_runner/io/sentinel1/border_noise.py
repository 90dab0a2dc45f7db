"""Detection of the strips of low, nonzero values along the edges of a GRD image.

Every valid pixel contains the thermal noise, however dark the scene. A run of pixels whose mean
is well below that noise therefore contains no measurement.
"""

import numpy as np

from speckle_runner.io.source import Window

BORDER_WIDTH = 2000
"""The distance from an edge, in pixels, within which border noise occurs."""
RUN_LENGTH = 48
"""The pixels that are averaged along an edge. This is also the halo that the detection needs."""
MAX_RELATIVE_POWER = 0.5
"""The threshold on that mean, as a fraction of the thermal noise."""
MAX_CLIPPED_POWER = 4.0
"""Larger ratios are clipped, which keeps cumulative sums accurate beside bright targets."""


def is_near_border(window: Window, shape: tuple[int, int]) -> bool:
    """Return whether `window` of an image of `shape` can contain border noise."""
    return any(_get_border_mask(*axis).any() for axis in zip(window, shape, strict=True))


def detect_border_noise(
    relative_power: np.ndarray, window: Window, shape: tuple[int, int]
) -> np.ndarray:
    """Return the mask of border noise, given DN² over the thermal noise in `window`.

    Zeros are fill: they do not count as evidence, so that they do not erode a valid edge.
    """
    mask = np.zeros(window.shape, bool)
    views = ((relative_power, mask), (relative_power.T, mask.T))
    for (ratio, target), span, length in zip(views, window, shape, strict=True):
        border_mask = _get_border_mask(span, length)
        # Most lines have no candidate at all, and need no running means.
        border_mask &= ((ratio > 0) & (ratio < MAX_RELATIVE_POWER)).any(1)
        target[border_mask] |= _find_low_runs(ratio[border_mask])
    return mask


def _get_border_mask(span: slice, length: int) -> np.ndarray:
    indices = np.arange(span.start, span.stop)
    return (indices < BORDER_WIDTH) | (indices >= length - BORDER_WIDTH)


def _find_low_runs(ratio: np.ndarray) -> np.ndarray:
    """Mark the pixels below the thermal noise that start or end a low run along axis 1."""
    excess = np.where(ratio > 0, np.minimum(ratio, MAX_CLIPPED_POWER), 1) - MAX_RELATIVE_POWER
    sums = np.pad(excess, ((0, 0), (1, 0))).cumsum(1)
    is_low_run = sums[:, RUN_LENGTH:] < sums[:, :-RUN_LENGTH]
    mask = np.zeros(ratio.shape, bool)
    mask[:, : is_low_run.shape[1]] = is_low_run
    mask[:, RUN_LENGTH - 1 :] |= is_low_run
    return np.asarray(mask & (ratio < 1))

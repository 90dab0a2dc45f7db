"""The colours in which a scanner displays echo levels, as opposed to Doppler and annotations."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

LEVELS = np.arange(256)
# JPEG compression moves a channel of a grey pixel by up to this many levels.
MAX_COLOUR_DEVIATION = 6
# A scan is tinted if a smaller fraction of its pixels above `MIN_VISIBLE_LEVEL` is grey.
MIN_GREY_FRACTION, MIN_VISIBLE_LEVEL = 0.2, 32


@dataclass(frozen=True)
class ColourMap:
    """The RGB colour of each echo level from 0 to 255. A colour's level is its channels' mean."""

    colours: np.ndarray

    @classmethod
    def from_pixels(cls, pixels: np.ndarray) -> Self:
        """Fit the map to RGB `pixels` of shape (n, 3): grey, or else each level's median colour."""
        grey_map, levels = cls(np.repeat(LEVELS[:, None], 3, 1)), _round_levels(pixels.mean(-1))
        is_grey = ~np.isnan(grey_map.to_levels(pixels[levels >= MIN_VISIBLE_LEVEL]))
        if np.count_nonzero(is_grey) >= MIN_GREY_FRACTION * len(is_grey):
            return grey_map
        used_levels = np.unique(levels)
        tints = [
            np.interp(LEVELS, used_levels, scipy.ndimage.median(channel, levels, used_levels))
            for channel in (pixels - levels[:, None].astype(float)).T
        ]
        return cls((grey_map.colours + np.stack(tints, 1)).clip(0, 255))

    def to_levels(self, pixels: np.ndarray) -> np.ndarray:
        """Return the level of each RGB pixel, or NaN if its colour is not on the map."""
        levels = pixels.mean(-1, dtype=np.float32)
        deviation = abs(pixels - self.to_colours(levels)).max(-1)
        return np.asarray(np.where(deviation <= MAX_COLOUR_DEVIATION, levels, np.nan))

    def to_colours(self, levels: np.ndarray) -> np.ndarray:
        """Return the colours of finite `levels`, along a new last axis."""
        return np.asarray(self.colours[_round_levels(levels)])


def _round_levels(levels: np.ndarray) -> np.ndarray:
    return np.asarray(np.rint(levels).clip(0, 255), np.intp)

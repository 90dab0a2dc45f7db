"""Decimated copies of a scene, assembled tile by tile for previews and statistics."""

import math

import numpy as np

from speckle_runner.io.source import Window

OVERVIEW_SIZE = 1024
DETAIL_SIZE = 384


class Overview:
    """Every `step`-th pixel of a stack of planes, and optionally one full-resolution detail.

    The longer side has at most `max_size` pixels. Pixels that no tile has written are NaN.
    """

    def __init__(
        self, shape: tuple[int, int], plane_count: int, max_size: int = OVERVIEW_SIZE
    ) -> None:
        self.step = math.ceil(max(shape) / max_size)
        decimated_shape = (math.ceil(length / self.step) for length in shape)
        self.planes = np.full((plane_count, *decimated_shape), np.nan, np.float32)
        self._detail: np.ndarray | None = None
        self._detail_score = -math.inf

    def decimate_tile(
        self, tile_planes: np.ndarray, row_offset: int, column_offset: int
    ) -> tuple[Window, np.ndarray]:
        """Return a tile's window in the overview, and its pixels on the overview's grid."""
        step = self.step
        values = tile_planes[:, -row_offset % step :: step, -column_offset % step :: step]
        window = Window.from_shape(values.shape[1:])
        return window.translate(
            math.ceil(row_offset / step), math.ceil(column_offset / step)
        ), values

    def write_tile(self, tile_planes: np.ndarray, row_offset: int, column_offset: int) -> None:
        """Copy a tile of shape (planes, height, width) into the overview."""
        window, values = self.decimate_tile(tile_planes, row_offset, column_offset)
        self.planes[:, *window] = values

    def update_detail(self, candidate: np.ndarray, score: float) -> None:
        """Keep a copy of `candidate` as the detail if its score is the highest so far."""
        if score > self._detail_score:
            self._detail, self._detail_score = candidate.copy(), score

    def get_views(self) -> dict[str, np.ndarray]:
        """Return the overview and any detail that differs from it, by preview label prefix."""
        if self._detail is None or self._detail.shape == self.planes.shape:
            return {"": self.planes}
        return {"": self.planes, "detail-": self._detail}

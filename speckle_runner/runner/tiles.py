"""The tile grid of a scene, shared by the pipeline and the dask graph."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from speckle_runner.io.source import Window
from speckle_runner.numerics.tiling import (
    NETWORK_BYTES_PER_PIXEL,
    TILE_SIZE,
    align_tile_size,
    split_axis,
)
from speckle_runner.runtime.devices import get_free_memory


class TileLayout(NamedTuple):
    """How a scene is divided on one type of device."""

    tile_size: int
    """The side of a tile's core, in pixels."""
    tiles_per_window: int
    """The number of adjacent single-band tiles that are read and written together."""


# A window has about 40 MB of float32 input and result on a CPU, and 160 MB on a GPU. Four windows
# are in memory at once, including the prefetched one and the one being written. The sizes do not
# depend on the free memory, so that a repeated run has the same tile boundaries.
TILE_LAYOUTS = {"cpu": TileLayout(TILE_SIZE, 8), "cuda": TileLayout(2 * TILE_SIZE, 8)}
# The number of a window's tiles that a GPU solves concurrently, if its memory allows.
MAX_STREAM_COUNT = 4


class PaddedWindow(NamedTuple):
    """A rectangle of a scene with its halo, both in scene coordinates."""

    core: Window
    """The pixels that it contributes to the result."""
    padded: Window
    """The core and its halo."""

    @property
    def inner(self) -> Window:
        """The core, relative to the corner of `padded`."""
        return self.core.relative_to(self.padded)

    @property
    def origin(self) -> tuple[int, int]:
        """The first row and the first column of the core."""
        return self.core.rows.start, self.core.columns.start

    def crop_to_core(self, values: np.ndarray) -> np.ndarray:
        """Remove the halo from `values`, whose last two axes cover `padded`."""
        if self.core == self.padded:  # This includes 1-D signals, which have no row axis.
            return values
        return values[(..., *self.inner)]


def get_tile_layout(device_type: str) -> TileLayout:
    """Return the layout for a `torch.device.type`; unlisted types get that of the CPU."""
    return TILE_LAYOUTS.get(device_type, TILE_LAYOUTS["cpu"])


def count_streams(device: torch.device, tiles: Sequence[PaddedWindow], channel_count: int) -> int:
    """Return the number of `tiles` that fit on `device` at once, which is 1 on a CPU."""
    if device.type != "cuda" or len(tiles) == 1:
        return 1
    element_count = channel_count * max(math.prod(tile.padded.shape) for tile in tiles)
    fitting_count = get_free_memory(device) // (NETWORK_BYTES_PER_PIXEL * element_count)
    return min(max(1, fitting_count), MAX_STREAM_COUNT)


def compute_tile_grid(
    shape: tuple[int, int], tile_size: int, halo: int, oversampling_factor: int = 1
) -> list[list[PaddedWindow]]:
    """Cover `shape` with rows of tiles.

    `halo` counts pixels of the problem's grid, which is decimated by `oversampling_factor`.
    """
    if oversampling_factor > 1:
        tile_size = align_tile_size(tile_size, oversampling_factor)
    row_tiles, column_tiles = (
        split_axis(length, tile_size, halo * oversampling_factor) for length in shape
    )
    return [
        [
            PaddedWindow(Window(rows.core, columns.core), Window(rows.padded, columns.padded))
            for columns in column_tiles
        ]
        for rows in row_tiles
    ]


def merge_tiles(tiles: Sequence[PaddedWindow]) -> PaddedWindow:
    """Return the window that covers consecutive tiles of one row."""
    core, padded = (
        Window(first.rows, slice(first.columns.start, last.columns.stop))
        for first, last in zip(tiles[0], tiles[-1], strict=True)
    )
    return PaddedWindow(core, padded)

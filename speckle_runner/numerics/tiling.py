"""Splitting an axis into overlapping tiles, and evaluating a network tile by tile."""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from speckle_runner.runtime.devices import get_free_memory

# The tile size on the CPU: a multiple of the network's stride and of the GeoTIFF block size.
# 1,024 would save a few percent of the arithmetic, and need up to 0.5 GB more.
TILE_SIZE = 768
# The total downsampling factor of a network's coarsest level.
NETWORK_STRIDE = 8
# With this halo for the noise estimator and the despeckler together, tiles agree to 0.05 dB.
NETWORK_HALO = 80
# The halo of the despeckler alone, once the noise maps are known.
DESPECKLER_HALO = 56
# Includes a margin for the halo and for cuDNN's workspace.
NETWORK_BYTES_PER_PIXEL = 2000
MAX_GPU_TILE_SIZE = 4096


class AxisTile(NamedTuple):
    """The extent of one tile along one axis."""

    core: slice
    """The pixels that this tile contributes to the result."""
    padded: slice
    """The core and its halo."""
    inner: slice
    """The core, relative to the start of `padded`."""


def split_axis(length: int, tile_size: int, halo: int) -> list[AxisTile]:
    """Cover an axis with tiles. An axis of at most `tile_size + 2 * halo` pixels is one tile."""
    tile_size = length if length <= tile_size + 2 * halo else tile_size
    tiles = []
    for start in range(0, length, tile_size):
        stop = min(start + tile_size, length)
        padded = slice(max(0, start - halo), min(stop + halo, length))
        inner = slice(start - padded.start, stop - padded.start)
        tiles.append(AxisTile(slice(start, stop), padded, inner))
    return tiles


def pad_slice(core: slice, halo: int) -> slice:
    """Extend `core` by at least `halo` on each side, to a start that is a multiple of the stride.

    The start is clipped at 0. The stop may exceed the length of the axis.
    """
    return slice(max(0, (core.start - halo) // NETWORK_STRIDE * NETWORK_STRIDE), core.stop + halo)


def align_tile_size(tile_size: int, factor: int) -> int:
    """Round `tile_size` up to a multiple of the stride on a grid decimated by `factor`."""
    return math.ceil(tile_size / (NETWORK_STRIDE * factor)) * NETWORK_STRIDE * factor


def apply_tiled(function: Callable[..., Tensor], maps: Sequence[Tensor], halo: int) -> Tensor:
    """Evaluate `function(*maps)` in bounded memory; its receptive radius is at most `halo`."""
    tile_size = _get_network_tile_size(maps[0].device)
    row_tiles, column_tiles = (split_axis(size, tile_size, halo) for size in maps[0].shape[-2:])
    if len(row_tiles) == len(column_tiles) == 1:
        return function(*maps)
    result = None
    for rows, columns in product(row_tiles, column_tiles):
        tile_result = function(*(values[..., rows.padded, columns.padded] for values in maps))
        if result is None:
            result = tile_result.new_empty(*tile_result.shape[:-2], *maps[0].shape[-2:])
        result[..., rows.core, columns.core] = tile_result[..., rows.inner, columns.inner]
    assert result is not None
    return result


def _get_network_tile_size(device: torch.device) -> int:
    if device.type != "cuda":
        return TILE_SIZE
    size = math.isqrt(get_free_memory(device) // NETWORK_BYTES_PER_PIXEL)
    return min(max(1, size // 256) * 256, MAX_GPU_TILE_SIZE)

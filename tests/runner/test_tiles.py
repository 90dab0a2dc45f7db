"""The tile grid, and overviews that are assembled from its tiles."""

from itertools import chain

import numpy as np
import pytest

from speckle_runner.runner.overview import Overview
from speckle_runner.runner.tiles import compute_tile_grid, get_tile_layout


@pytest.mark.parametrize("oversampling_factor", [1, 3])
def test_tile_cores_cover_each_pixel_once_with_scaled_halo(oversampling_factor):
    indices, counts = np.arange(70 * 101).reshape(70, 101), np.zeros((70, 101))
    grid = compute_tile_grid(indices.shape, 16, 2, oversampling_factor)
    for tile in chain(*grid):
        counts[tile.core] += 1
        np.testing.assert_array_equal(tile.crop_to_core(indices[tile.padded]), indices[tile.core])
    assert (counts == 1).all()
    interior = grid[1][1]
    assert interior.inner.rows.start == 2 * oversampling_factor
    assert interior.core.rows.start % (8 * oversampling_factor) == 0


def test_cuda_has_larger_tiles():
    cpu, cuda = get_tile_layout("cpu"), get_tile_layout("cuda")
    assert cuda.tile_size > cpu.tile_size == 768


def test_overview_from_tiles_equals_decimated_scene(rng):
    planes = rng.random((2, 70, 101), np.float32)
    overview = Overview((70, 101), 2, max_size=35)
    for tile in chain(*compute_tile_grid((70, 101), 16, 0)):
        overview.write_tile(planes[:, *tile.core], *tile.origin)
    np.testing.assert_array_equal(overview.planes, planes[:, ::3, ::3])

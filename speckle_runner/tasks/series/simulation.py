"""Simulation of the temporal changes of a scene."""

import numpy as np
import scipy

# Fields are about 40 pixels across. Half of them are crops, which vary by ±2 dB over a season.
FIELD_PIXELS, CROP_FRACTION, SEASON_DB = 1600, 0.5, 2.0
# Open water is about 12 dB darker than land, and covers the lowest tenth of the terrain.
FLOOD_DB, FLOODED_FRACTION = -12.0, 0.1
SHIP_SHAPE = (2, 4)


def simulate_changes(
    image: np.ndarray, acquisition_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Simulate noise-free amplitudes in [0, 1], of shape (acquisition_count, H, W).

    Crop fields vary seasonally, the middle acquisition has a flood, and each has one ship.
    """
    field_count = max(1, image.size // FIELD_PIXELS)
    background = np.ones(image.shape, bool)
    background.flat[rng.choice(image.size, field_count, replace=False)] = False
    seeds = scipy.ndimage.distance_transform_edt(
        background, return_distances=False, return_indices=True
    )
    labels = np.unique(np.ravel_multi_index(seeds, image.shape), return_inverse=True)[1]
    season_db = SEASON_DB * (rng.random(field_count) < CROP_FRACTION)
    times = np.arange(acquisition_count)[:, None] / acquisition_count
    phases = 2 * np.pi * (rng.random(field_count) + times)
    gain_db = (season_db * (np.sin(phases) - 1))[:, labels.reshape(image.shape)]
    terrain = scipy.ndimage.gaussian_filter(rng.standard_normal(image.shape), min(image.shape) / 20)
    gain_db[acquisition_count // 2, terrain < np.quantile(terrain, FLOODED_FRACTION)] += FLOOD_DB
    amplitudes: np.ndarray = image * 10 ** (gain_db / 20)
    for amplitude in amplitudes:
        row, column = rng.integers(image.shape)
        amplitude[row : row + SHIP_SHAPE[0], column : column + SHIP_SHAPE[1]] = 1
    return amplitudes

"""The gain and the cost of the 3-D mode, on simulated volumes."""

import time
from collections.abc import Iterator

import numpy as np
from scipy import ndimage

import speckle_runner as sr

SHAPE, QUICK_SHAPE = (16, 192, 192), (4, 48, 48)
VOXELS_PER_ELLIPSOID = 3000
# The standard deviation of the filter that correlates the speckle's field, in voxels.
SPECKLE_GRAIN_STD = 0.8


def score_volumes(is_quick: bool, seed: int = 0) -> Iterator[dict[str, object]]:
    """Yield the PSNR of each volume without and with the 3-D mode, and their CPU time's ratio."""
    rng, shape = np.random.default_rng(seed), QUICK_SHAPE if is_quick else SHAPE
    ellipsoids, field = _draw_ellipsoids(shape, rng), rng.normal(size=(*shape, 2)).view(complex)
    correlated = abs(ndimage.gaussian_filter(field[..., 0], SPECKLE_GRAIN_STD, mode="wrap")) ** 2
    cases = {
        "Ellipsoids, 1 look": (ellipsoids, rng.gamma(1, 1, shape)),
        "Ellipsoids, 4 looks": (ellipsoids, rng.gamma(4, 1 / 4, shape)),
        "Ellipsoids, correlated speckle": (ellipsoids, correlated / correlated.mean()),
        "Smooth texture, 1 look": (_draw_texture(shape, 2.5, rng), rng.gamma(1, 1, shape)),
        "Fine texture, 4 looks": (_draw_texture(shape, 1.2, rng), rng.gamma(4, 1 / 4, shape)),
    }
    sr.despeckle(correlated[0], domain="intensity")  # Loads the networks before the timing.
    for label, (amplitude, speckle) in list(cases.items())[: 1 if is_quick else None]:
        (slice_psnr, slice_seconds), (volume_psnr, volume_seconds) = (
            _measure_despeckling(amplitude, speckle, is_volume) for is_volume in (False, True)
        )
        yield {
            "Volume": label,
            "By slice": slice_psnr,
            "3-D mode": volume_psnr,
            "Gain": volume_psnr - slice_psnr,
            "Relative cost": volume_seconds / slice_seconds,
        }


def _measure_despeckling(
    amplitude: np.ndarray, speckle: np.ndarray, is_volume: bool
) -> tuple[float, float]:
    """Return the PSNR of the amplitude and the CPU time."""
    measured, start = amplitude * np.sqrt(speckle), time.process_time()
    estimate = sr.despeckle(measured, domain="amplitude", volume=is_volume, device="cpu")
    seconds = time.process_time() - start
    return -10 * float(np.log10(np.mean((estimate - amplitude) ** 2))), seconds


def _draw_ellipsoids(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    amplitude, coordinates = np.full(shape, 0.3), np.indices(shape, sparse=True)
    for _ in range(amplitude.size // VOXELS_PER_ELLIPSOID):
        squared_radius = sum(
            ((axis - rng.uniform(0, axis.size)) / rng.uniform(3, 16)) ** 2 for axis in coordinates
        )
        amplitude[squared_radius < 1] = rng.uniform(0.1, 1)
    return amplitude


def _draw_texture(shape: tuple[int, ...], width: float, rng: np.random.Generator) -> np.ndarray:
    field = ndimage.gaussian_filter(rng.normal(size=shape), width, mode="wrap")
    return np.asarray(0.4 * np.exp(0.35 * field / field.std())).clip(max=1)

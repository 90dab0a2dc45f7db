"""Seeded random scenes, series, covariance matrices and holograms, with baseline filters."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy import fft, ndimage, spatial
from skimage import data

from speckle_runner.api import (
    Result,
    despeckle,
    despeckle_covariance,
    despeckle_series,
    reconstruct,
)

FILTER_WINDOWS = (1, 3, 5, 9, 15)
NEPERS_PER_DB = math.log(10) / 10
Parameters = dict[str, object]


class RandomProblem(NamedTuple):
    """A problem for a default solver. All arrays are in the unit of `ground_truth`."""

    parameters: Parameters
    ground_truth: np.ndarray
    solve: Callable[[], Result[np.ndarray]]
    baselines: list[np.ndarray]
    """The measurements, and their estimates by plain filters that know the true looks."""
    is_amplitude: bool = False


def draw_scene_problem(rng: Generator, size: int) -> RandomProblem:
    """Draw one speckled image. The looks are given if white texture could be taken for speckle."""
    u, parameters = _draw_reflectivity(rng, size, max_texture_db=10)
    looks = round(_draw_log_uniform(rng, 1, 200), 1)
    f = u * rng.gamma(looks, 1 / looks, u.shape)
    high_pass = np.diff(np.log(u), 2) / math.sqrt(6)
    has_looks = bool(np.median(abs(high_pass)) * math.sqrt(looks) > 0.25 or rng.random() < 0.3)
    given_looks = looks if has_looks else None
    return RandomProblem(
        parameters | {"looks": looks, "has_looks": has_looks},
        u,
        lambda: despeckle(f, domain="intensity", looks=given_looks, bands=[1], uncertainty=True),
        _apply_lee_filters(f, looks),
    )


def draw_series_problem(rng: Generator, size: int) -> RandomProblem:
    """Draw a series that is static, or has trends by parcel, lasting steps or transient targets."""
    scene, parameters = _draw_reflectivity(rng, size, max_texture_db=8)
    date_count = round(_draw_log_uniform(rng, 3, size / 4))
    change = str(rng.choice(["static", "trend", "steps", "transient"]))
    dates, factor = np.arange(date_count)[:, None, None], np.ones((date_count, size, size))
    parcels = _draw_parcels(rng, size, size // 2)
    draw_by_parcel = partial(_draw_by_parcel, rng, parcels)
    if change == "trend":
        factor = np.exp(draw_by_parcel(-1, 1) * dates / date_count)
    elif change == "steps":
        has_changed = dates > draw_by_parcel(0, 3 * date_count)
        factor = np.exp(has_changed * draw_by_parcel(-1.5, 1.5))
    elif change == "transient":
        factor[rng.random(factor.shape) < 1e-3] = 30
    looks = np.full(dates.shape, round(_draw_log_uniform(rng, 1, 25), 1))
    has_mixed_looks = bool(rng.random() < 0.25)
    parameters |= {"dates": date_count, "change": change, "looks": looks.min()}
    if has_mixed_looks:
        looks *= 3 ** rng.integers(3, size=looks.shape)
    u = scene * factor
    f = u * rng.gamma(looks, 1 / looks, u.shape)
    local_means = (_apply_boxcar(f, window) for window in FILTER_WINDOWS[1:])
    quegan_estimates = [mean * np.mean(f / mean, 0) for mean in local_means]
    return RandomProblem(
        parameters | {"has_mixed_looks": has_mixed_looks},
        u,
        lambda: despeckle_series(f, domain="intensity", uncertainty=True),
        [np.broadcast_to(f.mean(0), f.shape), *quegan_estimates, *_apply_lee_filters(f, looks)],
    )


def draw_polsar_problem(rng: Generator, size: int) -> RandomProblem:
    """Draw covariance matrices that vary by parcel. The ground truth is their diagonal."""
    span, parameters = _draw_reflectivity(rng, size, max_texture_db=3)
    draw_by_parcel = partial(_draw_by_parcel, rng, _draw_parcels(rng, size, 6))
    cross_db, channel_count = -round(_draw_log_uniform(rng, 3, 50)), int(rng.choice([2, 3, 3]))
    gains = [np.ones_like(span), np.exp(NEPERS_PER_DB * cross_db + draw_by_parcel(-0.5, 0.5))]
    u = span * np.array([*gains, np.exp(draw_by_parcel(-1, 0.5))][:channel_count])
    top_looks, bottom_looks = (int(looks) for looks in rng.choice([1, 3, 6, 12], 2))
    bottom_looks = bottom_looks if rng.random() < 0.3 else top_looks
    looks = np.where(np.arange(size) < size // 2, top_looks, bottom_looks)[:, None]
    k = _draw_complex_normal(rng, (int(looks.max()), *u.shape))
    coherence = draw_by_parcel(0, 0.9) * np.exp(1j * draw_by_parcel(-np.pi, np.pi))
    k[:, -1] = coherence * k[:, 0] + np.sqrt(1 - abs(coherence) ** 2) * k[:, -1]
    k *= np.sqrt(u / looks) * (np.arange(len(k))[:, None, None, None] < looks)
    matrices = np.einsum("lihw,ljhw->hwij", k, k.conj()).astype(np.complex64)

    def solve() -> Result[np.ndarray]:
        result = despeckle_covariance(matrices, full=True)
        return Result(np.einsum("hwii->ihw", result.estimate).real, None, result.table)

    parameters |= {"channels": channel_count, "cross_db": cross_db}
    parameters |= {"top_looks": top_looks, "bottom_looks": bottom_looks}
    return RandomProblem(parameters, u, solve, _apply_lee_filters(np.sum(abs(k) ** 2, 0), looks))


def draw_hologram_problem(rng: Generator, size: int) -> RandomProblem:
    """Draw complex looks of an extended or a compact object, whose aperture may be unknown."""
    u, parameters = _draw_reflectivity(rng, size, max_texture_db=1)
    u, is_compact = u.clip(None, 8), bool(rng.random() < 0.5)
    if is_compact:
        row, column = rng.integers(size // 8, size // 3, 2)
        is_object = np.zeros(u.shape, bool)
        is_object[row : row + size // 2, column : column + size // 2] = True
        u = np.where(is_object, u, u * _draw_log_uniform(rng, 1e-3, 3e-2))
    kind, diameter = str(rng.choice(["full", "disc", "taper"])), round(rng.uniform(0.55, 1.2), 2)
    frequencies = np.fft.fftshift(np.fft.fftfreq(size)) * 2 / diameter
    squared_radius = np.add.outer(frequencies**2, frequencies**2)
    apertures = {"disc": 1.0 * (squared_radius < 1), "taper": np.exp(-squared_radius / 2)}
    aperture = apertures.get(kind, np.ones(u.shape))
    looks, sigma_z = int(rng.choice([1, 2, 8])), float(rng.choice([0, 0.03, 0.1]))
    w, z = _draw_complex_normal(rng, (2, looks, size, size))
    y = fft.ifft2(fft.fft2(np.sqrt(u) * w) * fft.ifftshift(aperture)) + sigma_z * z
    has_aperture = bool(rng.random() < 0.4)
    arrays = {"y": y, "aperture": aperture} if has_aperture else {"y": y}
    intensity = np.mean(abs(y) ** 2, 0) / np.mean(aperture**2)
    parameters |= {"is_compact": is_compact, "aperture": kind, "diameter": diameter}
    return RandomProblem(
        parameters | {"has_aperture": has_aperture, "looks": looks, "sigma_z": sigma_z},
        np.sqrt(u),
        lambda: reconstruct(arrays, uncertainty=True),
        [np.sqrt(_apply_boxcar(intensity, window)) for window in FILTER_WINDOWS],
        is_amplitude=True,
    )


PROBLEM_GENERATORS = {
    "sar": draw_scene_problem,
    "series": draw_series_problem,
    "polsar": draw_polsar_problem,
    "holography": draw_hologram_problem,
}


def _draw_reflectivity(
    rng: Generator, size: int, max_texture_db: float
) -> tuple[np.ndarray, Parameters]:
    """Draw a positive scene with median 1: a layout, times texture, with optional point targets."""
    layout = str(rng.choice(["photograph", "parcels", "relief"]))
    contrast = _draw_log_uniform(rng, 0.2, 2)
    if layout == "photograph":
        image = getattr(data, rng.choice(["camera", "brick", "grass", "gravel"]))()
        row, column = rng.integers(min(image.shape) - size, size=2)
        log_u = 2 * np.log(image[row : row + size, column : column + size] + 10.0)
    elif layout == "parcels":
        log_u = _draw_by_parcel(rng, _draw_parcels(rng, size, size // 4), -contrast, contrast)
    else:
        log_u = contrast * _draw_power_law_field(rng, size, exponent=5)
    texture_db = round(_draw_log_uniform(rng, 0.3, max_texture_db), 1)
    exponent, has_targets = int(rng.choice([0, 2, 4])), bool(rng.random() < 0.3)
    log_u += NEPERS_PER_DB * texture_db * _draw_power_law_field(rng, size, exponent)
    if has_targets:
        log_u += (rng.random(log_u.shape) < 0.003) * rng.uniform(3, 7, log_u.shape)
    parameters: Parameters = {"layout": layout, "texture_db": texture_db, "exponent": exponent}
    return np.exp(log_u - np.median(log_u)), parameters | {"has_targets": has_targets}


def _draw_power_law_field(rng: Generator, size: int, exponent: float) -> np.ndarray:
    """Draw a unit-variance field whose power spectrum decays as frequency ** -exponent."""
    squared_frequency = np.add.outer(*2 * [np.fft.fftfreq(size) ** 2]) + 0.03**2
    spectrum = _draw_complex_normal(rng, (size, size)) * squared_frequency ** (-exponent / 4)
    field: np.ndarray = np.fft.ifft2(spectrum).real
    return np.asarray(field / field.std())


def _draw_parcels(rng: Generator, size: int, parcel_count: int) -> np.ndarray:
    """Return the index of each pixel's cell in a random Voronoi diagram."""
    pixels = np.moveaxis(np.indices((size, size)), 0, -1)
    return np.asarray(spatial.KDTree(rng.uniform(0, size, (parcel_count, 2))).query(pixels)[1])


def _draw_by_parcel(rng: Generator, parcels: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.asarray(rng.uniform(low, high, int(parcels.max()) + 1)[parcels])


def _draw_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


def _draw_complex_normal(rng: Generator, shape: tuple[int, ...]) -> np.ndarray:
    return rng.normal(0, math.sqrt(0.5), (*shape, 2)).view(complex)[..., 0]


def _apply_boxcar(f: np.ndarray, window: int) -> np.ndarray:
    # The running sum's rounding error can be negative next to a bright target.
    return np.asarray(np.maximum(ndimage.uniform_filter(f, window, axes=(-2, -1)), f.min()))


def _apply_lee_filters(f: np.ndarray, looks: float | np.ndarray) -> list[np.ndarray]:
    """Return `f`, and its Lee filter for each window. The looks may vary by date or by pixel."""
    estimates = [f]
    for window in FILTER_WINDOWS[1:]:
        mean = _apply_boxcar(f, window)
        variation = (_apply_boxcar(f**2, window) / mean**2 - 1).clip(1e-12, None)
        gain = (looks - 1 / variation) / (looks + 1)
        estimates.append(mean + gain.clip(0, 1) * (f - mean))
    return estimates

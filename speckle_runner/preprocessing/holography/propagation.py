"""Propagation of a field from the sensor back to the object. Lengths are in metres."""

import math
from typing import NamedTuple

import numpy as np
import scipy


class Geometry(NamedTuple):
    """The optical parameters that do not depend on the sampling of the sensor."""

    wavelength: float
    sensor_size: tuple[float, float]
    """Height and width."""

    def compute_critical_distance(self, bandwidth: tuple[int, int]) -> float:
        """Compute the distance at which a point's wave, limited to `bandwidth`, fills the sensor.

        Below it, the transfer function of the angular spectrum is sampled without aliasing. Above
        it, the chirp of the Fresnel transform is.
        """
        return math.prod(self.sensor_size) / (self.wavelength * math.sqrt(math.prod(bandwidth)))

    def compute_frequencies(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Return the row and column frequencies in cycles per metre, as an open `fft2` mesh."""
        rows, columns = (
            scipy.fft.fftfreq(length, size / length)
            for length, size in zip(shape, self.sensor_size, strict=True)
        )
        return rows[:, None], columns[None]

    def compute_positions(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Return the row and column positions relative to the sensor's centre, as an open mesh."""
        rows, columns = (
            (np.arange(length) - length // 2) * (size / length)
            for length, size in zip(shape, self.sensor_size, strict=True)
        )
        return rows[:, None], columns[None]


def compute_transfer_function(
    frequencies: tuple[np.ndarray, np.ndarray], wavelength: float, distance: float
) -> np.ndarray:
    """Compute exp(-2πi d (√(1/λ² - f²) - 1/λ)), which propagates a spectrum back by d."""
    squared_sines = wavelength**2 * (frequencies[0] ** 2 + frequencies[1] ** 2)
    path_ratios = 1 - np.sqrt(np.maximum(1 - squared_sines, 0))
    return np.asarray(np.exp(2j * np.pi * distance / wavelength * path_ratios), np.complex64)


def compute_chirp(geometry: Geometry, shape: tuple[int, ...], curvature: float) -> np.ndarray:
    """Compute exp(-iπ ξ² / (λ d)) on the sensor, where `curvature` is 1 / d."""
    rows, columns = (
        np.exp(-1j * np.pi * curvature / geometry.wavelength * positions**2).astype(np.complex64)
        for positions in geometry.compute_positions(shape)
    )
    return np.asarray(rows * columns)


def apply_fresnel_transform(field: np.ndarray, geometry: Geometry, distance: float) -> np.ndarray:
    """Propagate `field` back by one FFT, to pixels of size λ d / sensor_size.

    The quadratic phase of the object plane is omitted, so the spectrum of the result is the
    sensor: the same aperture for every pixel.
    """
    chirped = field * compute_chirp(geometry, field.shape, 1 / distance)
    return np.asarray(
        scipy.fft.fftshift(scipy.fft.ifft2(scipy.fft.ifftshift(chirped), norm="ortho"))
    )

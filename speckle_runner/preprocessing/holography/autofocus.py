"""The search for the focus of a speckled hologram, by map drift.

Speckle is sharp at every distance, so sharpness does not identify the focus. Instead, two halves
of the aperture are reconstructed separately. Their speckle is independent, and their images are
displaced in proportion to the focus error.

An object of low contrast gives no significant drift. It is found by a scan of the contrast of the
full aperture's image, which is more sensitive, but valid only below the critical distance.

The search variable is the signed position p in (-2, 2). With the critical distance c, the distance
is p c up to |p| = 1, and ±c / (2 - |p|) beyond. The displacement is linear in p on both ranges.
"""

import logging
import math
from typing import NamedTuple

import numpy as np
import scipy

from speckle_runner.preprocessing.holography.propagation import (
    Geometry,
    compute_chirp,
    compute_transfer_function,
)
from speckle_runner.preprocessing.holography.sideband import (
    REFERENCE_RADIUS,
    ObjectWave,
    get_band_indices,
)

logger = logging.getLogger(__name__)

# The search starts from this many evenly spaced positions, and takes at most this many steps.
START_COUNT, MAX_STEPS = 16, 6
# A path ends at a step below the first value, in pixels of displacement. It is abandoned within
# the second value, in units of position, of a point of an earlier path.
CONVERGENCE_PIXELS, MERGE_DISTANCE = 0.1, 0.02
# Independent speckle stays below this z-score over a whole search.
MIN_Z_SCORE = 5.0
# The contrast is scanned at this many positions. For an object without contrast, its maximum
# exceeds its median by fewer than this many standard deviations.
SCAN_COUNT, MIN_CONTRAST_RISE = 97, 5.0
# A lens's pupil and the boundary of the band are in focus at infinity. A focus is therefore ignored
# if it is fewer pixels of blur from infinity, or beyond this many critical distances.
MIN_DEFOCUS_PIXELS, MAX_RELATIVE_DISTANCE = 6.0, 50.0
# Dust and masked pixels are in focus on the sensor, so the z-score of a focus within this many
# pixels of blur from there is multiplied by this weight.
SENSOR_PLANE_PIXELS, SENSOR_PLANE_WEIGHT = 3.0, 0.5
# Each pass of the refinement samples this many pixels of blur on each side, at this many positions.
REFINEMENT_PIXELS, REFINEMENT_COUNT, REFINEMENT_PASSES = 8.0, 17, 2
# It models the scene by a Gaussian filter of this width in pixels, plus this fraction of its mean.
SMOOTHING_PIXELS, BACKGROUND_FRACTION = 1.2, 0.02
# The image is first divided by a Gaussian filter of this relative width, plus this relative offset.
PROFILE_FRACTION, PROFILE_OFFSET = 0.1, 0.1
# More looks would add cost but little accuracy.
MAX_LOOKS = 3
# The correlation is interpolated by this factor.
UPSAMPLING = 16
# Above this frequency, in cycles per image, the weights fall like the power spectrum of a scene.
CORNER_FREQUENCY = 5.0
# The same for the scan's weights, and the exponent of their decay.
SCAN_CORNER, SCAN_EXPONENT = 3.0, 2.6


class Drift(NamedTuple):
    """The comparison of the half-aperture images at one position."""

    focus_position: float
    """The position at which the images would coincide."""
    z_score: float
    """The significance of their correlation without a displacement."""


class FocusSearch:
    """Measures map drift on the smallest grid that holds the band of `wave`."""

    def __init__(self, wave: ObjectWave, geometry: Geometry) -> None:
        self.geometry, self.shape = geometry, wave.bandwidth
        self.critical_distance = geometry.compute_critical_distance(self.shape)
        indices = get_band_indices(self.shape)
        self._spectra = np.stack([scipy.fft.fft2(look)[indices] for look in wave.looks[:MAX_LOOKS]])
        self._spectra /= np.abs(self._spectra).max()
        self._fields = scipy.fft.ifft2(self._spectra, norm="ortho")
        rows, columns = (scipy.fft.fftfreq(length, 1 / length) for length in self.shape)
        radius = np.hypot(rows[:, None], columns)
        is_resolved = (radius > 0) & (radius < min(self.shape) / 3)
        self._weights = (is_resolved / (radius**2 + CORNER_FREQUENCY**2)).astype(np.float32)
        is_scanned = is_resolved & (radius > REFERENCE_RADIUS)  # Excludes the reference's profile.
        self._contrast_weights = is_scanned / np.hypot(radius, SCAN_CORNER) ** SCAN_EXPONENT
        self._pixel = 1 / math.sqrt(math.prod(self.shape))
        """The change of position that blurs the image by one pixel."""

    def find_distance(self) -> float | None:
        """Return the signed distance of the focus, if there is one. That of a twin is negative."""
        position = self._search_drift()
        if position is None and (position := self._scan_contrast()) is None:
            return None
        for _ in range(REFINEMENT_PASSES if abs(position) <= 1 else 0):
            position = self._refine_position(position, REFINEMENT_PIXELS * self._pixel)
        return self._to_distance(position)

    def is_on_sensor(self, distance: float) -> bool:
        """Return whether `distance` is within the depth of focus of the sensor's plane."""
        return abs(self._to_position(distance)) < SENSOR_PLANE_PIXELS * self._pixel

    def _search_drift(self) -> float | None:
        """Return the position of the most significant zero of the drift, if there is one."""
        visited: list[float] = []
        foci: list[Drift] = []
        for position in ((np.arange(START_COUNT) + 0.5) * 4 / START_COUNT - 2).tolist():
            for step_count in range(1, MAX_STEPS + 1):
                drift = self.measure_drift(position)
                step, position = abs(drift.focus_position - position), drift.focus_position
                if any(abs(position - other) < MERGE_DISTANCE for other in visited):
                    break
                if step * max(self.shape) / 2 < CONVERGENCE_PIXELS or step_count == MAX_STEPS:
                    foci.append(drift)
                    visited.append(position)
                    break
        logger.debug("Focus candidates: %s", foci)
        max_position = 2 - max(MIN_DEFOCUS_PIXELS * self._pixel, 1 / MAX_RELATIVE_DISTANCE)
        scores = {
            position: z_score
            * (SENSOR_PLANE_WEIGHT if self.is_on_sensor(self._to_distance(position)) else 1)
            for position, z_score in foci
            if z_score > MIN_Z_SCORE and abs(position) < max_position
        }
        return max(scores, key=scores.__getitem__, default=None)

    def _scan_contrast(self) -> float | None:
        """Return the position in [-1, 1] at which the intensity's spectrum most exceeds speckle's.

        With random phases, the expected power spectrum of the intensity is the autocorrelation of
        that of the field, at every distance.
        """
        powers = np.abs(self._spectra).astype(np.float64) ** 2
        speckle_power = (
            scipy.fft.fft2(np.abs(scipy.fft.ifft2(powers)) ** 2).real.sum(0) / powers[0].size
        )
        weights = self._contrast_weights / speckle_power.clip(1e-6 * speckle_power.max())
        weights /= math.sqrt(2) * np.linalg.norm(self._contrast_weights)
        positions, z_scores = np.linspace(-1, 1, SCAN_COUNT), []
        for position in positions:
            spectrum = scipy.fft.fft2(self._compute_intensity(position))
            z_scores.append(np.vdot(weights, np.abs(spectrum) ** 2))
        rises = np.subtract(z_scores, np.median(z_scores))
        if not rises.max() > MIN_CONTRAST_RISE:
            return None
        peaks, _ = scipy.ndimage.label(rises > rises.max() / 2)
        is_peak = peaks == peaks[rises.argmax()]
        return float(
            np.average(positions[is_peak], weights=(rises[is_peak] - rises.max() / 2) ** 2)
        )

    def _compute_intensity(self, position: float) -> np.ndarray:
        """Return the full aperture's image by the angular spectrum, summed over the looks."""
        pupil, _ = self._propagate(position * self.critical_distance, is_near=True)
        return np.asarray((np.abs(scipy.fft.ifft2(pupil)) ** 2).sum(0))

    def _refine_position(self, position: float, half_width: float) -> float:
        """Maximise the likelihood of the full aperture's speckle, for a locally smooth scene.

        The negative log-likelihood is the sum of the logarithms of the local mean intensity. It is
        more precise than map drift, but is biased beyond the critical distance, where the size of
        the image changes with the distance.
        """
        offsets, costs = np.linspace(-half_width, half_width, REFINEMENT_COUNT), []
        for offset in offsets:
            intensity = self._compute_intensity(position + offset)
            # The reference's profile is sharpest on the sensor, and would bias the focus.
            width = PROFILE_FRACTION * min(self.shape)
            spectrum = scipy.ndimage.fourier_gaussian(scipy.fft.fft2(intensity), width)
            intensity /= scipy.fft.ifft2(spectrum).real + PROFILE_OFFSET * intensity.mean()
            local_mean = scipy.ndimage.gaussian_filter(intensity, SMOOTHING_PIXELS, mode="wrap")
            costs.append(np.log(local_mean / intensity.mean() + BACKGROUND_FRACTION).mean())
        # The speckle adds ripples to the cost, which a centroid of its trough averages out.
        weights = np.maximum(np.median(costs) - costs, 0) ** 2
        return position + float(offsets @ weights / (weights.sum() or 1))

    def _propagate(
        self, distance: float, is_near: bool
    ) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
        """Return the spectra of the looks at `distance`, and the coordinates of their samples."""
        geometry = self.geometry
        if is_near:
            frequencies = geometry.compute_frequencies(self.shape)
            response = compute_transfer_function(frequencies, geometry.wavelength, distance)
            return self._spectra * response, frequencies
        chirp = compute_chirp(geometry, self.shape, 1 / distance)
        return self._fields * chirp, geometry.compute_positions(self.shape)

    def select_sign(self, distance: float) -> float:
        """Return `distance` or its negative, whichever is closer to the focus."""
        return max(
            (distance, -distance),
            key=lambda signed: self.measure_drift(self._to_position(signed)).z_score,
        )

    def measure_drift(self, position: float) -> Drift:
        """Compare the images of opposite half-apertures, along both axes."""
        geometry, distance = self.geometry, self._to_distance(position)
        wavelength, is_near = geometry.wavelength, abs(position) <= 1
        pupil, coordinates = self._propagate(distance, is_near)
        # The focus error is that of the distance if `is_near`, and otherwise that of its inverse.
        errors = np.linspace(-1, 1, 2 * UPSAMPLING * max(self.shape) + 1)
        unit = 2 * self.critical_distance if is_near else 2 / self.critical_distance
        correlation = np.zeros_like(errors)
        for axis, size in enumerate(geometry.sensor_size):
            lags, values, baseline = self._correlate_halves(pupil, coordinates[axis], axis)
            # The displacement, as a fraction of the image, per unit of focus error.
            slope = wavelength * baseline / size
            if not is_near:
                slope = -baseline * size / (wavelength * self.shape[axis])
            correlation += np.interp(errors * unit * slope, lags, values, 0, 0) / math.sqrt(2)
        error = float(errors[correlation.argmax()]) * unit
        focus = distance + error if is_near else 1 / ((1 / distance + error) or 1e-12)
        return Drift(self._to_position(focus), float(correlation[len(errors) // 2]))

    def _correlate_halves(
        self, pupil: np.ndarray, coordinates: np.ndarray, axis: int
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """Return lags as fractions of the image, their z-scores, and the halves' separation."""
        profile = (np.abs(pupil) ** 2).sum((0, 2 - axis)).reshape(coordinates.shape) + 1e-30
        is_upper = coordinates > np.average(coordinates, weights=profile)
        centroids, transforms = [], []
        for half in (is_upper, ~is_upper):
            centroids.append(np.average(coordinates, weights=profile * half + 1e-60))
            intensity = (np.abs(scipy.fft.ifft2(pupil * half)) ** 2).sum(0)
            # The offset hides the dark background, where the band's boundary is visible.
            transforms.append(scipy.fft.fft2(np.log1p(intensity / (intensity.mean() or 1))))
        phases = np.sign(transforms[0] * transforms[1].conj())
        cross_spectrum = (phases * self._weights).sum(1 - axis) / np.linalg.norm(self._weights)
        length = self.shape[axis]
        values = scipy.fft.irfft(cross_spectrum[: length // 2], UPSAMPLING * length, norm="forward")
        lags = scipy.fft.fftshift(scipy.fft.fftfreq(len(values)))
        return lags, scipy.fft.fftshift(values), float(centroids[0] - centroids[1])

    def _to_distance(self, position: float) -> float:
        if abs(position) <= 1:
            return position * self.critical_distance
        return math.copysign(self.critical_distance / max(2 - abs(position), 1e-6), position)

    def _to_position(self, distance: float) -> float:
        ratio = distance / self.critical_distance
        return ratio if abs(ratio) <= 1 else math.copysign(2 - 1 / abs(ratio), ratio)

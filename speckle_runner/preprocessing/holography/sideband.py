"""Extraction of the complex object wave from real camera frames.

A frame is |R + O|² = |R|² + |O|² + R* O + R O*. The first two terms are the zero order, which is
centred in the spectrum. A tilted reference R shifts the other two to opposite sidebands.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from speckle_runner.errors import ModelMismatchError, ParameterError

# The spectrum is analysed on at most this many cells per axis, of at least this many frequencies.
MAX_CELLS, MIN_CELL_SIDE = 64, 4
# The fraction of each axis over which a frame is tapered, to suppress leakage from its edges.
WINDOW_FRACTION = 0.25
# The zero order and the noise are measured by this quantile of each ring of the spectrum.
RING_QUANTILE = 0.25
# A sideband exceeds that level by the first factor at its peak, and by the second at its boundary.
MIN_PEAK_RATIO, MIN_BOUNDARY_RATIO = 3.0, 2.0
# Cells below this fraction of the peak power are outside the sideband.
MIN_BOUNDARY_FRACTION = 0.01
# A smaller peak, in cells, is a periodic pattern and not a diffuse object.
MIN_SIDEBAND_CELLS = 6
# A sideband has at least this fraction of the power outside the reference beam, and a carrier of at
# least this many cycles per pixel. Weaker or coarser patterns occur in photographs.
MIN_SIDEBAND_ENERGY, MIN_CARRIER = 0.1, 0.07
# The reference beam itself occupies the cells within this radius.
REFERENCE_RADIUS = 1.5


class ObjectWave(NamedTuple):
    """The complex field on the sensor, without its carrier."""

    looks: np.ndarray
    """Shape (L, H, W)."""
    bandwidth: tuple[int, int]
    """The rows and columns of frequencies, centred on zero, that contain the field."""
    passband: np.ndarray | None = None
    """For a sideband: the frequencies where it exceeds the zero order, in the layout of `fft2`."""
    noise_variance: float = 0.0
    """For a sideband: the power of the camera's noise at each frequency."""

    def conjugate(self) -> "ObjectWave":
        """Return the twin wave, which comes to a focus at the opposite distance."""
        passband = None if self.passband is None else _mirror_spectrum(self.passband)
        return self._replace(looks=self.looks.conj(), passband=passband)


def combine_phase_shifts(frames: np.ndarray, degrees: Sequence[float]) -> ObjectWave:
    """Fit frame_k = a + 2 Re(field · exp(-i φ_k)) to each consecutive set of frames."""
    if len(frames) % len(degrees):
        reason = f"has {len(degrees)} steps, which must divide the frame count {len(frames)}"
        raise ParameterError("task.phase_shifts", list(degrees), reason)
    phases = np.radians(degrees)
    design = np.stack([np.ones_like(phases), 2 * np.cos(phases), 2 * np.sin(phases)], 1)
    _, real_weights, imaginary_weights = np.linalg.pinv(design)
    weights = (real_weights + 1j * imaginary_weights).astype(np.complex64)
    sets = frames.reshape(-1, len(degrees), *frames.shape[1:])
    if (sets == sets[:, :1]).all():
        raise ModelMismatchError("has no fringes: the frames of each phase-shifted set are equal")
    return ObjectWave(np.tensordot(weights, sets, (0, 1)), frames.shape[1:])


def extract_sideband(frames: np.ndarray) -> ObjectWave:
    """Isolate one sideband of off-axis `frames`, of shape (L, H, W), and shift it to zero."""
    shape = frames.shape[1:]
    cell_count = min(MAX_CELLS, min(shape) // MIN_CELL_SIDE)
    power = _compute_cell_power(frames, cell_count)
    coordinates = scipy.fft.fftfreq(cell_count, 1 / cell_count).round().astype(int)
    rows, columns = np.meshgrid(coordinates, coordinates, indexing="ij")
    radius = np.hypot(rows, columns)
    # The rings in the corners are incomplete, and a sideband may fill them.
    rings = np.minimum(radius.round().astype(int), cell_count // 2)
    ring_levels = [np.quantile(power[rings == r], RING_QUANTILE) for r in range(rings.max() + 1)]
    background = np.array(ring_levels)[rings]

    # The zero order is an autocorrelation: even if it is elongated, it falls from the centre.
    is_rising = power >= scipy.ndimage.map_coordinates(
        power, [rows / 2, columns / 2], order=1, mode="grid-wrap"
    )
    is_candidate = is_rising & (power > MIN_PEAK_RATIO * background) & (radius > REFERENCE_RADIUS)
    excess = scipy.ndimage.gaussian_filter((power - background) * is_candidate, 1.5, mode="wrap")
    peak = np.unravel_index((excess * is_candidate).argmax(), power.shape)

    def compute_offsets(centre: Sequence[float]) -> np.ndarray:
        offsets = np.stack([rows - centre[0], columns - centre[1]])
        return np.asarray((offsets + cell_count / 2) % cell_count - cell_count / 2)

    peak_position = np.array([rows[peak], columns[peak]])
    offsets = compute_offsets(peak_position.tolist())
    twin_distances = np.hypot(*compute_offsets((-peak_position).tolist()))
    is_usable = (np.hypot(*offsets) < twin_distances) & (radius > REFERENCE_RADIUS)
    is_usable &= background < power[peak]
    threshold = np.maximum(MIN_BOUNDARY_RATIO * background, MIN_BOUNDARY_FRACTION * power[peak])
    sideband = _select_components(is_usable & (power > threshold), is_candidate, power, peak)
    noise_variance = float(np.quantile(power, RING_QUANTILE))
    signal = (power - noise_variance).clip(0) * (radius > REFERENCE_RADIUS)
    if (
        (sideband & is_candidate).sum() < MIN_SIDEBAND_CELLS
        or signal[sideband].sum() < MIN_SIDEBAND_ENERGY * signal.sum()
        or radius[peak] < MIN_CARRIER * cell_count
    ):
        raise ModelMismatchError(
            "has no off-axis fringes: its spectrum has no sideband beside the zero order. For "
            "phase-shifted frames set task.phase_shifts; for a speckled intensity use task=sar"
        )

    # The zero order may hide the inner boundary, so the band is symmetric about the centroid.
    weights = np.minimum(power - background, power[peak] / 2)[sideband]
    centre = peak_position + np.average(offsets[:, sideband], 1, weights)
    half_widths = np.abs(compute_offsets(centre)[:, sideband]).max(1) + 1
    shifts = [
        -round(value * length / cell_count) for value, length in zip(centre, shape, strict=True)
    ]
    height, width = (
        min(length, 2 * round(half_width * length / cell_count))
        for half_width, length in zip(half_widths, shape, strict=True)
    )
    cell_indices = np.ix_(*(_get_cell_indices(length, cell_count) for length in shape))
    band_mask = np.zeros(shape, bool)
    band_mask[get_band_indices((height, width))] = True
    band_mask &= np.roll(is_usable[cell_indices], shifts, (0, 1))
    looks = np.stack(
        [
            scipy.fft.ifft2(np.roll(scipy.fft.fft2(frame), shifts, (0, 1)) * band_mask)
            for frame in frames
        ]
    )
    passband = scipy.ndimage.maximum_filter(sideband, 3, mode="wrap")[cell_indices]
    passband = np.roll(passband, shifts, (0, 1)) & band_mask
    return ObjectWave(looks, (height, width), passband, noise_variance)


def get_band_indices(bandwidth: tuple[int, int]) -> tuple[np.ndarray, ...]:
    """Return the open mesh that selects the lowest frequencies of a spectrum, in `fft2` order."""
    return np.ix_(*(scipy.fft.ifftshift(np.arange(length) - length // 2) for length in bandwidth))


def _compute_cell_power(frames: np.ndarray, cell_count: int) -> np.ndarray:
    """Estimate the power spectrum on a coarse grid, without its isolated peaks and lines."""
    window = np.outer(
        *(scipy.signal.windows.tukey(length, WINDOW_FRACTION) for length in frames.shape[1:])
    )
    window = (window / np.sqrt(np.mean(window**2))).astype(np.float32)
    power = np.zeros(window.shape)
    for frame in frames:
        power += np.abs(scipy.fft.fft2((frame - frame.mean()) * window, norm="ortho")) ** 2
    rows, columns = (_get_cell_indices(length, cell_count) for length in window.shape)
    labels = (rows[:, None] * cell_count + columns).ravel()
    means = np.bincount(labels, power.ravel()) / (np.bincount(labels) * len(frames))
    return np.asarray(
        scipy.ndimage.median_filter(means.reshape(cell_count, cell_count), 3, mode="wrap")
    )


def _get_cell_indices(length: int, cell_count: int) -> np.ndarray:
    return np.asarray(np.rint(scipy.fft.fftfreq(length) * cell_count).astype(int) % cell_count)


def _select_components(
    mask: np.ndarray, is_candidate: np.ndarray, power: np.ndarray, peak: tuple[np.intp, ...]
) -> np.ndarray:
    """Keep the connected components of `mask` that are sidebands of comparable power."""
    shifts = [len(mask) // 2 - int(index) for index in peak]
    labels, _ = scipy.ndimage.label(np.roll(mask, shifts, (0, 1)))
    labels = np.roll(labels, [-shift for shift in shifts], (0, 1))
    energies = np.bincount(labels.ravel(), (power * is_candidate * mask).ravel())
    return np.asarray(energies[labels] > 5 * MIN_BOUNDARY_FRACTION * energies.max())


def _mirror_spectrum(spectrum: np.ndarray) -> np.ndarray:
    return np.roll(spectrum[::-1, ::-1], (1, 1), (0, 1))

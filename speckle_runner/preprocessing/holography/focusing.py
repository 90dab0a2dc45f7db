"""The complete chain from camera frames to focused complex looks."""

from typing import NamedTuple

import numpy as np
import scipy
import torch

from speckle_runner.errors import InputError, ModelMismatchError, ParameterError
from speckle_runner.models.multilook.passband import EDGE_SAMPLES, estimate_support, estimate_taper
from speckle_runner.models.multilook.spectrum import (
    compute_periodogram,
    count_independent_looks,
    smooth_spectrum,
)
from speckle_runner.preprocessing.holography.autofocus import FocusSearch
from speckle_runner.preprocessing.holography.propagation import (
    Geometry,
    apply_fresnel_transform,
    compute_transfer_function,
)
from speckle_runner.preprocessing.holography.sideband import (
    ObjectWave,
    combine_phase_shifts,
    extract_sideband,
)
from speckle_runner.runtime.memory import require_memory
from speckle_runner.settings.tasks import Holography

# The spectrum of a smaller frame is too coarse to separate a sideband.
MIN_FRAME_SIDE = 64
# The peak memory for each pixel of each frame, and for each pixel of the sensor.
BYTES_PER_FRAME_PIXEL, BYTES_PER_SENSOR_PIXEL = 40, 200
# Frequencies below this fraction of a sideband's peak power are outside its aperture.
MIN_APERTURE_POWER = 0.05
# A given distance that exceeds that of the focus by this factor is in another unit than metres.
MAX_DISTANCE_RATIO = 20.0


class FocusedHologram(NamedTuple):
    """Complex looks in the plane of the object."""

    arrays: dict[str, np.ndarray]
    """Those of a multilook file: `y`, and `aperture` and `sigma_z` if the sideband gives them."""
    distance: float
    pixel_size: tuple[float, float]
    """The spacing of the rows and of the columns of `y`, in metres."""
    propagation: str


def focus_frames(frames: np.ndarray, settings: Holography) -> FocusedHologram:
    """Demodulate `frames`, of shape (count, H, W), unless they are complex, and focus them."""
    assert settings.wavelength is not None
    assert settings.pixel_pitch is not None
    count, height, width = frames.shape
    if min(height, width) < MIN_FRAME_SIDE:
        raise InputError(f"a frame has shape {(height, width)}; expected sides >= {MIN_FRAME_SIDE}")
    required_bytes = (BYTES_PER_FRAME_PIXEL * count + BYTES_PER_SENSOR_PIXEL) * height * width
    require_memory(required_bytes, f"focusing {count} frames of {height} x {width} pixels")
    frames = frames.astype(np.complex64 if frames.dtype.kind == "c" else np.float32)
    if not frames.any():
        raise InputError("has no fringes: the frames are all zeros")
    if not np.isfinite(frames).all():
        raise InputError("a frame contains NaN or infinite values")
    if frames.dtype.kind == "c":
        if settings.phase_shifts:
            reason = "requires real camera frames, but y is complex"
            raise ParameterError("task.phase_shifts", settings.phase_shifts, reason)
        wave = ObjectWave(frames, (height, width))
    elif settings.phase_shifts:
        wave = combine_phase_shifts(frames, settings.phase_shifts)
    else:
        wave = extract_sideband(frames)

    pitch, wavelength = settings.pixel_pitch, settings.wavelength
    geometry = Geometry(wavelength, (height * pitch, width * pitch))
    max_wavelength = 2 * pitch / max(wave.bandwidth[0] / height, wave.bandwidth[1] / width)
    if wavelength > max_wavelength:
        reason = (
            f"cannot form these fringes on pixels of task.pixel_pitch={pitch}, which need a "
            f"wavelength below {max_wavelength:.3g}. Both are in metres"
        )
        raise ParameterError("task.wavelength", wavelength, reason)
    search = FocusSearch(wave, geometry)
    distance = _resolve_distance(search, settings.distance)
    wave, distance = wave.conjugate() if distance < 0 else wave, abs(distance)
    if distance > search.critical_distance:
        return _propagate_fresnel(wave, geometry, distance)
    arrays = _propagate_angular_spectrum(wave, geometry, distance)
    return FocusedHologram(arrays, distance, (pitch, pitch), "angular_spectrum")


def _resolve_distance(search: FocusSearch, given_distance: float | None) -> float:
    """Return the signed distance of the focus, or `given_distance` with the sign of the object."""
    if given_distance is None:
        if (distance := search.find_distance()) is None:
            raise ModelMismatchError(
                "no focus found: the image has no more structure than speckle at any finite "
                "distance. Set task.distance"
            )
        return distance
    # Dust is in focus on the sensor, so a focus there does not contradict a given distance.
    if (
        given_distance > search.critical_distance
        and (distance := search.find_distance()) is not None
        and given_distance > MAX_DISTANCE_RATIO * abs(distance)
        and not search.is_on_sensor(distance)
    ):
        reason = f"must be in metres; the frame is in focus at task.distance={abs(distance):.3g}"
        raise ParameterError("task.distance", given_distance, reason)
    return search.select_sign(given_distance)


def _propagate_fresnel(wave: ObjectWave, geometry: Geometry, distance: float) -> FocusedHologram:
    """Apply the Fresnel transform, and keep the pixels whose waves are in the band."""
    row_size, column_size = (geometry.wavelength * distance / size for size in geometry.sensor_size)
    rows, columns = (
        slice(length // 2 - band_length // 2, length // 2 + (band_length + 1) // 2)
        for length, band_length in zip(wave.looks.shape[1:], wave.bandwidth, strict=True)
    )
    y = np.stack(
        [
            apply_fresnel_transform(look, geometry, distance)[rows, columns].copy()
            for look in wave.looks
        ]
    )
    return FocusedHologram({"y": y}, distance, (row_size, column_size), "fresnel")


def _propagate_angular_spectrum(
    wave: ObjectWave, geometry: Geometry, distance: float
) -> dict[str, np.ndarray]:
    rows, columns = geometry.compute_frequencies(wave.looks.shape[1:])
    arrays, support = {}, np.ones(wave.looks.shape[1:], bool)
    if wave.passband is not None:
        mask = _estimate_pupil(wave)
        arrays = {"aperture": scipy.fft.fftshift(mask), "sigma_z": np.sqrt(wave.noise_variance)}
        support = mask > 0
        # The optical axis is the centre of the pupil. An error in it would shift the image.
        rows, columns = (
            f - np.broadcast_to(f, mask.shape)[support].mean() for f in (rows, columns)
        )
    response = support * compute_transfer_function((rows, columns), geometry.wavelength, distance)
    return {
        "y": np.stack([scipy.fft.ifft2(scipy.fft.fft2(look) * response) for look in wave.looks]),
        **arrays,
    }


def _estimate_pupil(wave: ObjectWave) -> np.ndarray:
    """Estimate the aperture of the imaging system within the sideband."""
    looks, passband = torch.from_numpy(wave.looks), torch.from_numpy(wave.passband)
    scale = float(looks.abs().max())
    power, noise_variance = (
        compute_periodogram(looks, scale) * passband,
        wave.noise_variance / scale**2,
    )
    smoothed = smooth_spectrum(power, EDGE_SAMPLES)
    threshold = max(noise_variance, MIN_APERTURE_POWER * float(smoothed.max()))
    support = estimate_support(power, smoothed, threshold, 1) * passband
    support = support if support.any() else passband.float()
    taper = estimate_taper(power, support, noise_variance, count_independent_looks(looks, scale))
    return (support * taper).numpy()

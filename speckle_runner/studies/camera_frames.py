"""Simulated camera frames of holograms, and their scores beside the true complex field."""

import math
from collections.abc import Iterator

import numpy as np
from scipy import fft, ndimage, optimize, signal
from skimage.transform import resize

import speckle_runner as sr
from speckle_runner.datasets.builtin import load_camera

WAVELENGTH, PITCH = 633e-9, 5e-6
OPTICS = {"wavelength": WAVELENGTH, "pixel_pitch": PITCH}
SENSOR_SIDE, PUPIL_DIAMETER, LENSLESS_OBJECT_SIDE = 384, 0.28, 84
# A real surface has no scatterers on the result's grid, whose field would be free of side lobes.
SCATTERERS_PER_PIXEL = 2
# Each is (has a lens, distance in metres, carrier in cycles per pixel, contrast of the object).
SETUPS = (
    (True, 0.002, (0.23, 0.27), 1.0),
    (True, 0.008, (-0.31, 0.22), 0.4),
    (True, 0.02, (0.36, 0.11), 1.0),
    (False, 0.05, (0.24, 0.26), 1.0),
    (False, 0.1, (-0.3, 0.2), 0.4),
    (False, 0.3, (0.05, 0.31), 1.0),
)


def simulate_defocused_field(
    u: np.ndarray, distance: float, diameter: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the field behind a round pupil in the image plane, and `distance` beyond it."""
    frequency = np.hypot(fft.fftfreq(u.shape[0])[:, None], fft.fftfreq(u.shape[1]))
    spectrum = fft.fft2(_draw_field(u, rng)) * (2 * frequency <= diameter)
    phase = 2 * np.pi * distance * np.sqrt(WAVELENGTH**-2 - (frequency / PITCH) ** 2)
    return fft.ifft2(spectrum), fft.ifft2(spectrum * np.exp(1j * phase))


def simulate_lensless_field(
    u: np.ndarray, distance: float, side: int, rng: np.random.Generator, oversampling: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Return the object's field as a sensor of `side` pixels resolves it, and that on the sensor.

    The first has pixels of λ d / (side · pitch), each of which spans `oversampling` pixels of `u`.
    """
    padded = np.pad(_draw_field(u, rng), [((side * oversampling - n) // 2,) * 2 for n in u.shape])
    spectrum = _crop_centre(fft.fftshift(fft.fft2(fft.ifftshift(padded), norm="ortho")), side)
    positions = (np.arange(side) - side // 2) * PITCH
    phase = np.pi * np.add.outer(positions**2, positions**2) / (WAVELENGTH * distance)
    field = fft.fftshift(fft.ifft2(fft.ifftshift(spectrum), norm="ortho"))
    return field, np.exp(1j * phase) * spectrum


def record_frame(
    field: np.ndarray, carrier: tuple[float, float], rng: np.random.Generator, phase: float = 0.0
) -> np.ndarray:
    """Record 8-bit fringes with a plane reference, whose `carrier` is in cycles per pixel."""
    rows, columns = np.indices(field.shape)
    reference = np.exp(1j * (2 * np.pi * (carrier[0] * rows + carrier[1] * columns) + phase))
    intensity = 60 * abs(reference + 0.3 * field / field.std()) ** 2
    return np.asarray(np.rint(intensity + rng.normal(0, 1, field.shape)).clip(0, 255), np.uint8)


def score_camera_frames(is_quick: bool, seed: int = 0) -> Iterator[dict[str, object]]:
    """Yield the focus and the PSNR for one frame of each setup, given only the `OPTICS`."""
    rng, image = np.random.default_rng(seed), load_camera().clip(0.02)
    for has_lens, distance, carrier, contrast in SETUPS[3:4] if is_quick else SETUPS:
        u = image.mean() + contrast * (image - image.mean())
        if has_lens:
            u = resize(u, (SENSOR_SIDE,) * 2)  # type: ignore[no-untyped-call]
            field, on_sensor = simulate_defocused_field(u, distance, PUPIL_DIAMETER, rng)
        else:
            scatterers = resize(u, (SCATTERERS_PER_PIXEL * LENSLESS_OBJECT_SIDE,) * 2)  # type: ignore[no-untyped-call]
            field, on_sensor = simulate_lensless_field(
                scatterers, distance, SENSOR_SIDE, rng, SCATTERERS_PER_PIXEL
            )
            field = _crop_centre(field, 3 * LENSLESS_OBJECT_SIDE // 2)
            u = resize(u, (LENSLESS_OBJECT_SIDE,) * 2)  # type: ignore[no-untyped-call]
        frame = record_frame(on_sensor, carrier, rng)
        result = sr.reconstruct({"y": frame}, wavelength=WAVELENGTH, pixel_pitch=PITCH, full=True)
        frame_psnr, field_psnr = (
            compute_registered_psnr(estimate, np.sqrt(u))
            for estimate in (result.estimate, sr.reconstruct({"y": field}))
        )
        yield {
            "Setup": ("lens" if has_lens else "lensless") + ", low contrast" * (contrast < 1),
            "Carrier": str(carrier),
            "Distance, mm": round(1e3 * distance),
            "Found, mm": 1e3 * float(result.table.distance[0]),
            "From the frame": frame_psnr,
            "From the true field": field_psnr,
            "Difference": frame_psnr - field_psnr,
        }


def compute_registered_psnr(estimate: np.ndarray, amplitude: np.ndarray) -> float:
    """Score `estimate` after fitting its gain and position, which a frame does not determine."""
    correlation = signal.correlate(estimate, amplitude, "valid")
    row, column = np.unravel_index(correlation.argmax(), correlation.shape)
    crop = estimate[row:, column:][: amplitude.shape[0], : amplitude.shape[1]]

    def compute_error(shift: np.ndarray) -> float:
        expected = ndimage.shift(amplitude, shift, mode="nearest")
        gain = np.vdot(crop, expected) / np.vdot(crop, crop)
        return 10 * math.log10(np.mean((gain * crop - expected) ** 2))

    options = {"initial_simplex": [[0, 0], [0.5, 0], [0, 0.5]], "xatol": 0.1, "fatol": 0.01}
    return -float(
        optimize.minimize(compute_error, [0, 0], method="Nelder-Mead", options=options).fun
    )


def _draw_field(u: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    real, imaginary = rng.standard_normal((2, *u.shape))
    return np.asarray(np.sqrt(u / 2) * (real + 1j * imaginary))


def _crop_centre(image: np.ndarray, side: int) -> np.ndarray:
    start = (len(image) - side) // 2
    return image[start : start + side, start : start + side]

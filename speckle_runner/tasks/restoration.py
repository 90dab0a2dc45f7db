"""The tasks whose ground truth is an intensity: `inpainting`, `deblur` and `signal`."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from speckle_runner.errors import InputError
from speckle_runner.io.arrays.source import ArraySource
from speckle_runner.io.files import prefix_errors
from speckle_runner.operators.base import Operator
from speckle_runner.operators.convolution import Convolution, make_gaussian_kernel
from speckle_runner.preprocessing.band_analysis import analyze_bands
from speckle_runner.preprocessing.band_reader import BandReader, read_signal_file, read_single_band
from speckle_runner.preprocessing.radiometry.domains import from_intensity
from speckle_runner.settings.tasks import Deblur, Inpainting, Intensity, Sar, Signal
from speckle_runner.tasks.case import Case
from speckle_runner.tasks.kernel_file import read_kernel
from speckle_runner.tasks.scene import Scene, Simulation

# This gains 0.03 to 0.07 dB over a single pass, and these images are far smaller than radar scenes.
DEFAULT_ENSEMBLE_SIZE = 4


def simulate(
    settings: Intensity, image: np.ndarray, rng: np.random.Generator, seed: int
) -> Simulation:
    """Blur, speckle and mask `image`. The measurements are read like a file with known looks."""
    looks, blur = settings.L or settings.simulated_looks, _build_blur(settings, image.shape)
    intensity = settings.peak * image
    if blur:
        intensity = blur.apply(torch.from_numpy(intensity)).clamp_min(0).numpy()
    f = intensity * rng.gamma(looks, 1 / looks, intensity.shape)
    if isinstance(settings, Inpainting) and not settings.mask:
        f[rng.random(f.shape) >= settings.keep] = np.nan
    domain = settings.domain or "intensity"
    measurements = from_intensity(_apply_mask_file(settings, f), domain).astype(np.float32)
    effective_settings = replace(settings, L=looks)

    def build_scene() -> Scene:
        case = build_case(measurements, measurements.dtype, effective_settings, blur)
        return Scene.from_case(case)

    return Simulation(lambda: measurements, build_scene)


def load(settings: Intensity, path: Path) -> Case:
    """Read a whole file as one problem."""
    values, dtype = (
        read_signal_file(path, settings) if isinstance(settings, Signal) else read_single_band(path)
    )
    return build_case(
        _apply_mask_file(settings, values), dtype, settings, _build_blur(settings, values.shape)
    )


def build_case(
    values: np.ndarray, dtype: np.dtype, settings: Intensity, operator: Operator | None
) -> Case:
    """Build the case of an image or a signal whose original type was `dtype`.

    Real values are intensities unless `task.domain` is set.
    """
    double_values = np.asarray(values, np.promote_types(values.dtype, np.float64))
    domain = settings.domain or (None if np.iscomplexobj(values) else "intensity")
    source = ArraySource(lambda: double_values, dtype)
    reader = BandReader(source, Sar(settings.L, domain, bands=[1]), is_radar=False)
    properties = analyze_bands(reader, allow_decimation=operator is None).bands[0]
    (f,) = properties.read_samples()
    problem, upsample = properties.noise.build_problem(f.reshape(values.shape), operator)
    to_display_image = reader.make_display_conversion(0, properties.domain, power=1)
    return Case(
        replace(problem, default_views=DEFAULT_ENSEMBLE_SIZE),
        problem.shape if operator else values.shape,
        show_input=lambda: to_display_image(upsample(problem.f.numpy())) / settings.peak,
        to_picture=lambda u: to_display_image(u) / settings.peak,
        to_array=partial(reader.from_intensity, domain=properties.domain),
        notes=properties.noise.get_diagnostics(),
        enlarge=upsample,
    )


def build_convolution(kernel: np.ndarray, shape: tuple[int, ...]) -> Convolution:
    """Validate a user's `kernel`, and return its convolution for images of the given shape."""
    kernel = np.atleast_2d(kernel)
    if kernel.ndim != 2 or kernel.dtype.kind == "c" or not np.isfinite(kernel).all():
        raise InputError(
            "the kernel must be a finite, real, 2-D array; "
            f"got shape {kernel.shape} and dtype {kernel.dtype}"
        )
    # A kernel computed by an FFT has small negative rounding errors.
    if kernel.min() < -1e-9 * kernel.max():
        raise InputError(f"the kernel has negative entries; its minimum is {kernel.min():.3g}")
    if kernel.max() <= 0:
        raise InputError("the kernel is all zeros")
    return Convolution(torch.from_numpy(np.maximum(kernel, 0, dtype=np.float64)), shape)


def apply_mask(values: np.ndarray, mask: np.ndarray, name: str) -> np.ndarray:
    """Return `values` with NaN where `mask` is black. A 2-D mask is broadcast over a batch.

    `name` identifies the mask in error messages.
    """
    if mask.shape not in (values.shape, values.shape[-2:]):
        raise InputError(f"{name} has shape {mask.shape}, but the image has shape {values.shape}")
    # The threshold is half the range, because black is not exactly 0 in a JPEG mask.
    valid_mask = np.abs(mask) > np.nanmax(np.abs(mask), initial=0) / 2
    if not valid_mask.any():
        raise InputError(f"{name} has no nonzero pixel; zero marks a missing pixel")
    return np.where(valid_mask, values, np.nan)


def _apply_mask_file(settings: Intensity, values: np.ndarray) -> np.ndarray:
    if not (isinstance(settings, Inpainting) and settings.mask):
        return values
    mask, _ = read_single_band(Path(settings.mask))
    return apply_mask(values, mask, f"task.mask={settings.mask}")


def _build_blur(settings: Intensity, shape: tuple[int, ...]) -> Convolution | None:
    if not isinstance(settings, Deblur):
        return None
    if not settings.kernel:
        return Convolution(make_gaussian_kernel(settings.sigma), shape)
    path = Path(settings.kernel)
    kernel = read_kernel(path)
    with prefix_errors(path):
        return build_convolution(kernel, shape)

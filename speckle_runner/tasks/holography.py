"""The holography task: one aperture over the whole image, whose ground truth is the intensity."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from speckle_runner.errors import InputError, ParameterError
from speckle_runner.io.arrays.images import read_grey_levels
from speckle_runner.io.files import wrap_read_errors
from speckle_runner.io.formats import PILLOW_SUFFIXES, TIFF_SUFFIXES
from speckle_runner.io.gdal.tiff_metadata import read_tiff_metadata
from speckle_runner.io.open import open_raster
from speckle_runner.io.source import Window
from speckle_runner.models.multilook.problem import MultilookProblem
from speckle_runner.models.problem import Diagnostics
from speckle_runner.operators.sensing.blocks import BlockGrid
from speckle_runner.operators.sensing.fourier import Aperture
from speckle_runner.preprocessing.holography.focusing import focus_frames
from speckle_runner.runtime.memory import require_memory
from speckle_runner.settings.tasks import Holography
from speckle_runner.tasks.case import Case
from speckle_runner.tasks.multilook.measurement_file import (
    ARRAY_NAMES,
    Arrays,
    build_problem,
    export_arrays,
    read_arrays,
    read_problem,
)
from speckle_runner.tasks.multilook.task import case_of, simulate_looks


def simulate(settings: Holography, image: np.ndarray, rng: np.random.Generator, seed: int) -> Case:
    """Simulate y_l = F⁻¹ M F (√u ⊙ w_l) + z_l, where u is `image`."""
    require_memory(32 * settings.L * image.size, f"task.L={settings.L} for this image")
    aperture = Aperture.from_annulus(image.shape, settings.aperture, settings.inner)
    amplitude = torch.from_numpy(np.sqrt(image)).float().view(1, -1)
    sigma_z = settings.sigma_z or 0.0
    y = simulate_looks(aperture, amplitude, rng, settings.L, True, sigma_z, settings.alpha)
    problem = MultilookProblem(y, aperture, BlockGrid.from_shape(image.shape), sigma_z)
    return replace(build_case(problem), measurements=partial(export_arrays, problem))


def load(settings: Holography, path: Path) -> Case:
    """Read camera frames, or complex looks. The aperture is estimated if the file has none."""
    is_image = path.suffix.lower() in (*PILLOW_SUFFIXES, *TIFF_SUFFIXES)
    with wrap_read_errors(path, "a hologram"):
        if settings.wavelength:
            arrays = {"y": _read_frames(path)} if is_image else read_arrays(path)
            return build_camera_case(arrays, settings)
        if is_image:
            raise InputError(
                "is a camera frame, which requires task.wavelength and task.pixel_pitch, in metres"
            )
        return _build_measured_case(read_problem(path, settings.sigma_z))


def _read_frames(path: Path) -> np.ndarray:
    """Read the grey levels of an image, or the pages of a TIFF file."""
    if path.suffix.lower() not in TIFF_SUFFIXES or read_tiff_metadata(path).page_count == 1:
        return read_grey_levels(path)
    with open_raster(path) as source:
        require_memory(16 * source.band_count * math.prod(source.shape), "reading the frames")
        window = Window.from_shape(source.shape)
        return np.stack([source.read(band, window) for band in range(source.band_count)])


def build_camera_case(arrays: Arrays, settings: Holography) -> Case:
    """Focus the camera frames `arrays["y"]`, and build the case of the resulting looks."""
    if "y" not in arrays:
        raise InputError("the array y is missing")
    if unused_names := sorted(arrays.keys() & set(ARRAY_NAMES) - {"y", "sigma_z"}):
        reason = f"applies to camera frames, which cannot have the array {unused_names[0]}"
        raise ParameterError("task.wavelength", settings.wavelength, reason)
    frames = arrays["y"]
    if frames.ndim not in (2, 3):
        raise InputError(f"y has shape {frames.shape}; expected frames (H, W) or (count, H, W)")
    if frames.ndim == 3 and frames.shape[2] < frames.shape[0]:  # MATLAB's (H, W, count).
        frames = np.moveaxis(frames, 2, 0)
    hologram = focus_frames(frames.reshape(-1, *frames.shape[-2:]), settings)
    focused = hologram.arrays | {"image_shape": np.array(hologram.arrays["y"].shape[1:])}
    sigma_z = arrays.get("sigma_z") if settings.sigma_z is None else settings.sigma_z
    if sigma_z is not None:
        focused["sigma_z"] = np.asarray(sigma_z)
    problem = build_problem(focused)
    case, saved = _build_measured_case(problem), export_arrays(problem)
    notes: Diagnostics = {
        "distance": hologram.distance,
        "propagation": hologram.propagation,
        "pixel_height": hologram.pixel_size[0],
        "pixel_width": hologram.pixel_size[1],
    }
    return replace(
        case,
        notes={**notes, **case.notes},
        auxiliary_arrays={"field": saved["y"], "aperture": saved["aperture"]},
    )


def _build_measured_case(problem: MultilookProblem) -> Case:
    if not isinstance(problem.operator, Aperture):
        raise InputError("contains a matrix A instead of an aperture; use task=multilook")
    mask = problem.operator.mask
    notes = {"looks": problem.y.shape[1], "aperture_area": int(mask.count_nonzero()) / mask.numel()}
    return replace(build_case(problem), notes=notes)


def build_case(problem: MultilookProblem) -> Case:
    """Build a case whose estimate is stored as an amplitude and scored as an intensity."""
    case = case_of(problem)
    return replace(case, show_input=lambda: np.square(case.show_input()), to_picture=np.square)

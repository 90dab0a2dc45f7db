"""Timing the command on products, stacks, medical files and camera frames, at two sizes."""

import shutil
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

import speckle_runner as sr
from speckle_runner.numerics.hermitian_layout import list_elements, to_planes
from speckle_runner.studies import camera_frames
from speckle_runner.studies.api_calls import simulate_measurements
from speckle_runner.studies.common import COMMAND
from speckle_runner.studies.sentinel1 import write_product
from speckle_runner.studies.timed_cases import SIDES, add_time_ratios
from speckle_runner.studies.timing import Rows, make_benchmark_image, measure_usage

IMAGE_COUNT = 6
"""The number of dates, frames or slices of each stack."""
LENS_DISTANCE, CARRIER = 0.008, (0.23, 0.27)
OPTICS_OVERRIDES = " ".join(f"task.{key}={value}" for key, value in camera_frames.OPTICS.items())

type InputWriter = Callable[[Path, int], Path]
"""Writes an input of the given side into an empty directory, and returns its path."""


def time_file_inputs(options: Namespace, temp_directory: Path) -> Rows:
    """Yield a row for each input, solved by the default solver of its task."""
    for index, (name, overrides, write_input) in enumerate(INPUTS):
        row: dict[str, object] = {"Input": name, "Task": overrides.split()[0].removeprefix("task=")}
        for side in SIDES[: 1 if options.quick else 2]:
            (directory := temp_directory / f"{index}-{side}").mkdir()
            paths = f"input={write_input(directory, side)}", f"output={directory}-output"
            seconds, megabytes = measure_usage([*COMMAND, *overrides.split(), *paths])
            row |= {f"{side}²: command, s": seconds, f"{side}²: MB": megabytes}
        yield add_time_ratios(row)


def _write_safe(directory: Path, side: int) -> Path:
    return write_product(directory, (side, side))


def _write_zipped_safe(directory: Path, side: int) -> Path:
    product = _write_safe(directory, side)
    return Path(shutil.make_archive(str(product.with_suffix("")), "zip", directory, product.name))


def _write_dated_images(task: sr.Series | sr.Insar, directory: Path, side: int) -> Path:
    for day, image in enumerate(simulate_measurements(task, side), 1):
        dtype = np.complex64 if np.iscomplexobj(image) else np.float32
        tifffile.imwrite(directory / f"202401{day:02}.tif", image.astype(dtype))
    return directory


def _write_matrix_elements(directory: Path, side: int) -> Path:
    matrices = simulate_measurements(sr.Polsar(), side)
    for element, plane in zip(list_elements(matrices.shape[-1]), to_planes(matrices), strict=True):
        tifffile.imwrite(directory / f"{element.format_name('C')}.tif", plane.astype(np.float32))
    return directory


def _write_dicom(directory: Path, side: int) -> Path:
    from pydicom import Dataset, uid  # An optional dependency, like nibabel.

    levels = 200 + 18 * np.log(_simulate_intensities(side))
    dataset = Dataset()
    dataset.SOPClassUID, dataset.Modality = uid.UltrasoundMultiFrameImageStorage, "US"
    dataset.set_pixel_data(levels.clip(0, 255).astype(np.uint8), "MONOCHROME2", 8)
    dataset.save_as(path := directory / "cine.dcm", enforce_file_format=True)
    return path


def _write_nifti(directory: Path, side: int) -> Path:
    from nibabel.nifti1 import Nifti1Image

    voxels = _simulate_intensities(side).astype(np.float32).T
    image = Nifti1Image(voxels, np.eye(4))  # type: ignore[no-untyped-call]
    image.to_filename(path := directory / "volume.nii.gz")
    return path


def _write_camera_frame(directory: Path, side: int) -> Path:
    rng = np.random.default_rng(0)
    _, field = camera_frames.simulate_defocused_field(
        make_benchmark_image(side), LENS_DISTANCE, camera_frames.PUPIL_DIAMETER, rng
    )
    frame = camera_frames.record_frame(field, CARRIER, rng)
    Image.fromarray(frame).save(path := directory / "frame.png")
    return path


def _simulate_intensities(side: int) -> np.ndarray:
    speckle = np.random.default_rng(0).exponential(size=(IMAGE_COUNT, side, side))
    return np.asarray((0.1 + make_benchmark_image(side)) ** 2 * speckle)


INPUTS: tuple[tuple[str, str, InputWriter], ...] = (
    ("Sentinel-1 SAFE", "task=sar", _write_safe),
    ("Sentinel-1 SAFE, zipped", "task=sar", _write_zipped_safe),
    (
        f"{IMAGE_COUNT} TIFF files",
        "task=series task.domain=amplitude",
        partial(_write_dated_images, sr.Series(dates=IMAGE_COUNT)),
    ),
    ("2 complex TIFF files", "task=insar", partial(_write_dated_images, sr.Insar())),
    (
        f"{IMAGE_COUNT} complex TIFF files",
        "task=insar",
        partial(_write_dated_images, sr.Insar(dates=IMAGE_COUNT)),
    ),
    ("A directory of matrix elements", "task=polsar", _write_matrix_elements),
    (f"DICOM, {IMAGE_COUNT} frames", "task=ultrasound", _write_dicom),
    (
        f"NIfTI, a volume of {IMAGE_COUNT} slices",
        "task=oct task.volume=true task.domain=intensity",
        _write_nifti,
    ),
    ("A camera frame, with autofocus", f"task=holography {OPTICS_OVERRIDES}", _write_camera_frame),
)

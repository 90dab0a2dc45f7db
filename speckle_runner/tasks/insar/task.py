"""Construction of scenes of co-registered complex images."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import NoReturn, override

import numpy as np
import torch

from speckle_runner.errors import InputError, NoValidDataError, ResourceLimitError
from speckle_runner.io.arrays.source import ArraySource
from speckle_runner.io.files import prefix_errors
from speckle_runner.io.input_group import InputGroup
from speckle_runner.io.insar.bands import ImageSet, find_images
from speckle_runner.io.insar.discovery import open_image_file
from speckle_runner.io.insar.ordering import sort_images
from speckle_runner.io.insar.sinks import ResultFiles
from speckle_runner.io.output.schema import Columns
from speckle_runner.io.series.grid import compute_extents
from speckle_runner.io.source import Source, Window
from speckle_runner.models.gamma import NO_VALID_DATA_MESSAGE
from speckle_runner.models.noise import Noise
from speckle_runner.numerics.tiling import split_axis
from speckle_runner.preprocessing.band_reader import get_selected_window
from speckle_runner.preprocessing.fringes import MIN_TESTED_PIXELS, has_coherence
from speckle_runner.preprocessing.noise_estimation import BandNoise, estimate_band_noise
from speckle_runner.preprocessing.oversampling import Oversampling
from speckle_runner.preprocessing.sampling import SAMPLE_SIZE
from speckle_runner.settings.insar import MAX_IMAGE_COUNT, Insar
from speckle_runner.tasks.case import Case, identity
from speckle_runner.tasks.insar.reader import ImageReader
from speckle_runner.tasks.insar.simulation import compute_coherence_scores, draw_images
from speckle_runner.tasks.planes import decimate_planes
from speckle_runner.tasks.scene import BandGroup, Scene, Simulation


@dataclass
class InsarCase(Case):
    """A case whose planes have separate nodata. `show_input` returns the last interferogram."""

    nodata_mask: np.ndarray = field(kw_only=True)

    @override
    def mask_nodata(self, values: np.ndarray) -> np.ndarray:
        return np.where(self.nodata_mask, np.nan, values)


def simulate(settings: Insar, image: np.ndarray, rng: np.random.Generator, seed: int) -> Simulation:
    """Simulate complex images with the amplitude `image`, which are then read like a file."""
    measured, ground_truth = draw_images(image, settings.dates, rng)
    sources = {"": ArraySource(lambda: measured, band_axis=0)}
    return Simulation(
        lambda: measured,
        lambda: replace(build_scene(sources, settings), crop_reference=identity),
        score_result=lambda path: compute_coherence_scores(np.load(path), ground_truth),
    )


@contextmanager
def load(settings: Insar, group: InputGroup) -> Iterator[Scene]:
    """Open the files of a pair or a stack as a scene. They stay open until the context exits."""
    with ExitStack() as stack:
        sources = {}
        for name, path in group.files.items():
            with prefix_errors(path):
                sources[name] = stack.enter_context(open_image_file(path, settings.variables or ()))
        yield build_scene(sources, settings)


def build_scene(sources: Mapping[str, Source], settings: Insar) -> Scene:
    """Build a scene of one band group, whose bands are the planes of the packed estimate."""
    image_set = sort_images(find_images(sources))
    _check_layout(sources, image_set)
    first_source = image_set.images[0].parts[0].source
    crop = get_selected_window(settings, first_source.shape, first_source)
    reader = ImageReader(image_set, crop, settings.nodata)
    noise = _estimate_noise(reader)
    _check_coherence(reader, noise.summary)
    names = [image.name for image in image_set.images]
    files = ResultFiles(first_source, crop, names if len(names) > 2 else [" * conj ".join(names)])
    plane_count = 2 * len(files.band_names) + 1
    diagnostics: Columns = {"dates": reader.image_count, "reference_image": names[0]}
    group = BandGroup(
        range(plane_count),
        reader.read,
        partial(_build_case, reader, noise),
        diagnostics=diagnostics | noise.summary.get_diagnostics(),
        noise=noise,
    )
    return Scene(
        (plane_count, *crop.shape),
        [group],
        files.open_sink,
        files.suffix,
        is_tiled=True,
        crop_reference=_reject_reference,
        list_output_paths=files.list_paths,
        recorder_type="insar",
    )


def _reject_reference(image: np.ndarray) -> NoReturn:
    raise InputError("reference= does not apply to task=insar, whose result is complex")


def _check_layout(sources: Mapping[str, Source], image_set: ImageSet) -> None:
    """Require one grid for the sources that hold images, and a plausible number of images."""
    bands = [*(part for image in image_set.images for part in image.parts), *image_set.amplitudes]
    used = {name: s for name, s in sources.items() if any(band.source is s for band in bands)}
    (first_name, first_extent), *others = compute_extents(used).items()
    for name, extent in others:
        if extent != first_extent:
            raise InputError(
                f"{name} is not on the grid of {first_name}: their extents differ. Co-register the "
                "images and crop them to one grid first"
            )
    count = len(image_set.images)
    if count > first_extent.shape[1]:
        raise InputError(
            f"has {count} images of shape {first_extent.shape}; an array must have the shape "
            "(images, height, width)"
        )
    if count > MAX_IMAGE_COUNT:
        raise ResourceLimitError(
            f"has {count} images, but the limit is {MAX_IMAGE_COUNT}; split the stack into parts "
            "that share an image"
        )


def _estimate_noise(reader: ImageReader) -> BandNoise:
    """Estimate the first image's speckle. Only repeated lines are merged, as fringes can alias."""
    intensities = [
        torch.from_numpy(sample[0] ** 2 + sample[reader.image_count] ** 2)
        for sample in reader.samples
    ]
    if not intensities:
        raise NoValidDataError(NO_VALID_DATA_MESSAGE)
    oversampling = Oversampling(Oversampling.from_samples(intensities).repeats)
    merged = [oversampling.decimate(intensity)[0] for intensity in intensities]
    noise = estimate_band_noise(merged, None if reader.is_multilooked else 1.0, False)
    summary = noise.summary._replace(looks=max(1.0, float(noise.summary.looks)))
    return replace(noise, summary=summary, oversampling=oversampling)


def _check_coherence(reader: ImageReader, noise: Noise) -> None:
    """Read the scene until one window is coherent, and reject it if none is."""
    shape, valid_count = reader.crop.shape, 0
    for rows, columns in product(*(split_axis(length, SAMPLE_SIZE, 0) for length in shape)):
        planes = torch.from_numpy(reader.read(Window(rows.core, columns.core)).values)
        fields = reader.build_problem(planes, noise).fields
        interferograms = fields[:-1] * fields[1:].conj()
        test_count = len(interferograms) * shape[0] * shape[1]
        if has_coherence(interferograms, noise.compute_redundancy(), test_count):
            return
        valid_count += int((~(fields[0] * fields[1:]).isnan()).any(0).sum())
    if not valid_count:
        raise NoValidDataError("no pixel is valid in both the first image and another one")
    if valid_count >= MIN_TESTED_PIXELS * noise.compute_redundancy():
        raise InputError(
            "the images have no coherence anywhere, so their phase difference is noise. Check that "
            "they are co-registered to a fraction of a pixel, and are from the same track"
        )


def _build_case(reader: ImageReader, noise: BandNoise, values: np.ndarray) -> Case:
    planes = torch.from_numpy(values)
    full_problem = reader.build_problem(planes, noise.summary)
    decimated, upsample = decimate_planes(planes, planes[0], noise.oversampling)
    missing_mask = full_problem.compute_intensities().isnan().numpy()
    coherence_mask = missing_mask[1:] if full_problem.is_pair else missing_mask
    nodata_mask = np.concatenate([coherence_mask, coherence_mask, missing_mask[:1]])
    return InsarCase(
        reader.build_problem(decimated, noise.summary),
        nodata_mask.shape,
        lambda: (full_problem.fields[0] * full_problem.fields[-1].conj()).numpy(),
        enlarge=upsample,
        nodata_mask=nodata_mask,
    )

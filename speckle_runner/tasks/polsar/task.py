"""Construction of scenes of sample covariance matrices S, whose expectation C is estimated."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from speckle_runner.errors import InputError, NoValidDataError
from speckle_runner.io.polsar.source import MatrixSource, open_matrices, wrap_matrix_array
from speckle_runner.io.source import Patch, Window
from speckle_runner.models.gamma import NO_VALID_DATA_MESSAGE
from speckle_runner.models.wishart import (
    WishartProblem,
    has_negative_eigenvalue,
    project_semidefinite,
)
from speckle_runner.numerics.hermitian import compute_trace
from speckle_runner.numerics.hermitian_layout import (
    PAULI_VECTORS,
    compute_quadratic_forms,
    get_diagonal_indices,
    list_elements,
    to_matrices,
)
from speckle_runner.preprocessing.band_reader import MAX_VALID_MAGNITUDE, get_selected_window
from speckle_runner.preprocessing.fringes import measure_fringe_fraction
from speckle_runner.preprocessing.noise_estimation import (
    LOOKS_QUANTILES,
    BandNoise,
    estimate_band_noise,
)
from speckle_runner.preprocessing.polarimetric_noise import estimate_looks_map, estimate_shape_noise
from speckle_runner.preprocessing.sampling import read_sample_windows
from speckle_runner.settings.polsar import Polsar
from speckle_runner.tasks.case import Case
from speckle_runner.tasks.planes import decimate_planes
from speckle_runner.tasks.polsar.simulation import (
    compute_matrix_scores,
    draw_covariances,
    draw_looks,
)
from speckle_runner.tasks.scene import BandGroup, Scene, Simulation

# Cubic resampling and noise subtraction make some matrices slightly indefinite. A scene is rejected
# if more than this fraction has an eigenvalue below -EIGENVALUE_TOLERANCE times the span.
MAX_INDEFINITE_FRACTION, EIGENVALUE_TOLERANCE = 0.1, 0.02
# A scene with fringes in more of its area is interferometric. The solver restores rarer ones.
MAX_FRINGE_FRACTION = 0.15


def simulate(
    settings: Polsar, image: np.ndarray, rng: np.random.Generator, seed: int
) -> Simulation:
    """Simulate matrices with the span `image`², which are then read like those of a file."""
    settings.require("L", (settings.L or 1) % 1 == 0, "an integer in a simulation")
    ground_truth, looks = draw_covariances(image, settings.matrix, rng), settings.L or 1
    measured = draw_looks(ground_truth, looks, rng)
    source = wrap_matrix_array(lambda: measured)._replace(kind=settings.matrix)
    return Simulation(
        lambda: measured,
        partial(build_scene, source, replace(settings, L=looks)),
        score_result=lambda path: compute_matrix_scores(np.load(path), ground_truth),
    )


@contextmanager
def load(settings: Polsar, path: Path) -> Iterator[Scene]:
    """Open `path` as a scene. Its files stay open until the context exits."""
    select_window = partial(get_selected_window, settings)
    with open_matrices(path, settings.variables or (), settings.nodata, select_window) as source:
        yield build_scene(source, settings)


def build_scene(source: MatrixSource, settings: Polsar) -> Scene:
    """Build a scene with one band group per matrix image. A group's bands are its p² planes."""
    groups = [_build_band_group(source, index, settings.L) for index in range(len(source.readers))]
    if not any(group.noise for group in groups):
        raise NoValidDataError(NO_VALID_DATA_MESSAGE)
    return Scene(
        source.shape,
        groups,
        source.open_sink,
        source.suffix,
        is_tiled=True,
        list_output_paths=source.list_output_paths,
        recorder_type="polsar",
    )


def _build_band_group(source: MatrixSource, index: int, looks: float | None) -> BandGroup:
    read = partial(_read_patch, source.readers[index])
    samples = [sample.values for sample in read_sample_windows(read, source.shape)]
    plane_count, vectors = int(source.kind[1]) ** 2, np.array(PAULI_VECTORS[source.kind], float)
    bands, label = range(index * plane_count, (index + 1) * plane_count), f"matrix{index + 1}"
    if not samples:  # An acquisition that does not cover the scene has no tile to solve.
        return BandGroup(bands, read, _reject_empty_case, label)
    _check_covariances(samples, source.kind)
    noise = _estimate_noise([project_semidefinite(torch.from_numpy(s)) for s in samples], looks)
    looks_mapper = partial(estimate_looks_map, default=float(noise.summary.looks))

    def compute_span(planes: np.ndarray) -> np.ndarray:
        span: np.ndarray = planes[get_diagonal_indices(plane_count)].sum(0)
        return span

    def build_case(values: np.ndarray) -> Case:
        planes = project_semidefinite(torch.from_numpy(values))
        span = compute_trace(planes)
        decimated, upsample = decimate_planes(planes, span, noise.oversampling)
        return Case(
            WishartProblem(decimated, noise.summary, looks_mapper if noise.has_maps else None),
            values.shape,
            show_input=lambda: np.sqrt(compute_span(planes.numpy())),
            to_picture=lambda estimate: np.sqrt(compute_span(estimate)),
            speckled=span,
            enlarge=upsample,
            to_speckled=compute_span,
            colours=lambda estimate: np.vstack(
                [compute_quadratic_forms(c, vectors) for c in (values, estimate)]
            ),
        )

    diagnostics = {"matrix": source.kind, **noise.get_diagnostics()}
    return BandGroup(bands, read, build_case, label, diagnostics, noise=noise)


def _reject_empty_case(values: np.ndarray) -> Case:
    raise NoValidDataError(NO_VALID_DATA_MESSAGE)


def _read_patch(read_planes: Callable[[Window], np.ndarray], window: Window) -> Patch:
    """Read `window`. A matrix is nodata if all its elements are zero, or if any is invalid."""
    with np.errstate(over="ignore", invalid="ignore"):
        planes = read_planes(window).astype(np.float32, copy=False)
    zero_fill_mask: np.ndarray = ~np.logical_or.reduce(planes != 0)
    planes[:, zero_fill_mask | ~(abs(planes) < MAX_VALID_MAGNITUDE).all(0)] = np.nan
    _reject_undeclared_fill(planes)
    return Patch(planes, zero_fill_mask if zero_fill_mask.any() else None)


def _reject_undeclared_fill(planes: np.ndarray) -> None:
    """Reject an undeclared fill value, which the semidefinite projection would turn into data.

    A fill value is either the minimum power, if negative, or the maximum of all planes.
    """
    powers = planes[get_diagonal_indices(len(planes))]
    minimum, maximum = np.fmin.reduce(powers, None), np.fmax.reduce(planes, None)
    has_negative_fill = minimum < 0 and (powers == minimum).all(0).any()
    if has_negative_fill or (planes == maximum).all(0).any():
        fill_value = minimum if has_negative_fill else maximum
        raise InputError(
            f"contains matrices whose powers are all {fill_value:g}; set task.nodata={fill_value:g}"
        )


def _check_covariances(samples: list[np.ndarray], kind: str) -> None:
    """Raise `InputError` with the likely cause if too many sampled matrices are indefinite."""
    pixels = np.concatenate([sample[:, ~np.isnan(sample[0])] for sample in samples], 1)
    elements, diagonal = list_elements(int(kind[1])), get_diagonal_indices(len(pixels))
    planes = torch.from_numpy(pixels)[:, None]
    is_indefinite = has_negative_eigenvalue(planes, EIGENVALUE_TOLERANCE)[0].numpy()
    if is_indefinite.mean() <= MAX_INDEFINITE_FRACTION:
        return
    negative_fractions = (pixels[diagonal][:, is_indefinite] < 0).mean(1)
    cause = "the cross terms are too large, as for amplitudes or a cubic resampling of one look"
    if negative_fractions.max() > 1 / len(diagonal) / 2:
        name = elements[diagonal[negative_fractions.argmax()]].format_name(kind[0])
        cause = f"the power {name} is negative, as in dB"
    raise InputError(
        f"not a covariance: {is_indefinite.mean():.0%} of the matrices have a negative "
        f"eigenvalue; {cause}"
    )


def _reject_fringes(samples: list[torch.Tensor], noise: BandNoise) -> None:
    fraction = measure_fringe_fraction(samples, noise.summary.compute_redundancy())
    if fraction > MAX_FRINGE_FRACTION:
        raise InputError(
            f"the phase between two channels has fringes in {fraction:.0%} of the scene, so the "
            "data are interferometric, not polarimetric; use task=insar, or "
            "filter_interferogram(). An array must then have the shape (images, height, width)"
        )


def _estimate_noise(samples: list[torch.Tensor], looks: float | None) -> BandNoise:
    """Estimate the noise from the shapes of the matrices, or else from one channel's intensity.

    That channel is the dominant eigenvector, which is basis-invariant. It also gives the
    oversampling. `has_maps` tells whether the looks are to be estimated for each pixel.
    """
    signatures = torch.cat([(sample / compute_trace(sample)).flatten(1) for sample in samples], 1)
    mean_signature = to_matrices(signatures.nanmean(1, dtype=torch.float64).numpy())
    dominant = np.linalg.eigh(mean_signature)[1][:, -1:].T
    intensities = [
        torch.from_numpy(compute_quadratic_forms(sample.numpy(), dominant)[0]) for sample in samples
    ]
    noise = estimate_band_noise(intensities, looks, allow_decimation=True)
    decimated = [
        decimate_planes(sample, compute_trace(sample), noise.oversampling)[0] for sample in samples
    ]
    _reject_fringes(decimated, noise)
    if (shape_noise := estimate_shape_noise(decimated)) is None:
        return replace(noise, has_maps=False)
    summary, cell_looks = shape_noise
    if looks is not None:
        return replace(noise, summary=summary._replace(looks=looks), has_maps=False)
    low, _, high = cell_looks.quantile(cell_looks.new_tensor(LOOKS_QUANTILES)).tolist()
    diagnostics = {**noise.extra_diagnostics, "looks_low": low, "looks_high": high}
    return replace(noise, summary=summary, has_maps=True, extra_diagnostics=diagnostics)

"""Despeckling a cube of shape (acquisitions, height, width), eagerly or as a dask graph.

The graph has one task that analyses samples of the cube, and one task for each tile.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, batched, product
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from speckle_runner.api.call import emit_status_warnings
from speckle_runner.api.validation import use_keyword_names
from speckle_runner.errors import NoValidDataError
from speckle_runner.io.arrays.source import ArrayLayout, ArraySink, ArraySource
from speckle_runner.io.source import BandInfo, Window
from speckle_runner.numerics.tiling import pad_slice, split_axis
from speckle_runner.preprocessing.band_analysis import BandAnalysis
from speckle_runner.preprocessing.band_reader import BandReader
from speckle_runner.preprocessing.sampling import SAMPLE_SIZE, SAMPLES_PER_AXIS
from speckle_runner.runner.metrics.change_detection import ChangeMaps
from speckle_runner.runner.pipeline import Observer, Pipeline
from speckle_runner.runner.recording.changes import ChangeWriter
from speckle_runner.runner.tiles import get_tile_layout
from speckle_runner.runtime.devices import select_device
from speckle_runner.settings.base import SolverSettings
from speckle_runner.settings.run import CommandSettings
from speckle_runner.settings.series import Series
from speckle_runner.settings.tasks import Sar
from speckle_runner.tasks.sar import build_analyzed_scene
from speckle_runner.tasks.scene import Scene
from speckle_runner.tasks.series import SeriesFile, analyze_files, assemble_scene

if TYPE_CHECKING:
    from dask.array import Array
    from dask.delayed import Delayed


class CubeJob(NamedTuple):
    """The settings for a cube. A `Series` task solves its images jointly, a `Sar` separately."""

    task: Sar
    solver: SolverSettings
    execution_settings: CommandSettings
    uncertainty: bool = False
    stored_dtype: np.dtype | None = None
    """The dtype of the cube before it was decoded, from which its domain is inferred."""
    with_change_layers: bool = False

    @property
    def layer_count(self) -> int:
        """The number of change products, which follow the images in the first output cube."""
        return len(ChangeMaps._fields) * self.with_change_layers

    @property
    def result_count(self) -> int:
        """The number of output cubes: the estimate, then any lower and upper bounds."""
        return 3 if self.uncertainty else 1


class CubeAnalysis(NamedTuple):
    """The result of the analysis task, on which every tile task depends."""

    analysis: BandAnalysis
    solver: SolverSettings
    """The settings with their automatic values resolved."""
    misregistered_bands: Collection[int]


def despeckle_cube(
    cube: "np.ndarray | Array", band_infos: Sequence[BandInfo], job: CubeJob
) -> "np.ndarray | Array":
    """Return an array that is lazy if `cube` is.

    Its shape is (job.result_count, len(cube) + job.layer_count, height, width).
    """
    task = replace(job.task, bands=list(range(1, len(cube) + 1)), band_axis=None)
    job = job._replace(task=task)
    if isinstance(cube, np.ndarray):
        return _despeckle_eagerly(cube, band_infos, job)
    return _build_graph(cube, band_infos, job)


def _build_graph(cube: "Array", band_infos: Sequence[BandInfo], job: CubeJob) -> "Array":
    from dask import array
    from dask.delayed import delayed

    # Bound with `partial`, because dask would traverse the settings in search of collections.
    analyze, solve = (
        delayed(partial(function, band_infos=band_infos, job=job))
        for function in (_analyze_sample, _solve_tile)
    )
    is_large = math.prod(cube.shape[1:]) > (SAMPLE_SIZE * SAMPLES_PER_AXIS) ** 2
    cube_analysis = analyze(_build_sample_mosaic(cube) if is_large else cube)

    # An explicit device is not validated here, because only the workers need to have it.
    device_name = job.execution_settings.device
    device = select_device(device_name) if device_name == "auto" else torch.device(device_name)
    tile_size = get_tile_layout(device.type).tile_size
    row_tiles, column_tiles = (
        split_axis(length, tile_size, job.solver.halo) for length in cube.shape[1:]
    )
    cores = [[Window(rows.core, columns.core) for columns in column_tiles] for rows in row_tiles]
    heights, widths = (
        tuple(tile.core.stop - tile.core.start for tile in tiles)
        for tiles in (row_tiles, column_tiles)
    )
    rechunked = cube.rechunk((-1, heights, widths))  # type: ignore[no-untyped-call]
    blocks = rechunked.to_delayed(optimize_graph=False)[0].tolist()
    # The halo grows with the oversampling, which is unknown until the graph runs. Each task
    # therefore receives whole neighbouring blocks, and joins only the parts that it needs.
    radius = math.ceil(job.solver.halo / tile_size)

    def build_chunk(row: int, column: int) -> "Array":
        rows, columns = (
            slice(max(0, index - radius), index + radius + 1) for index in (row, column)
        )
        core, corner = cores[row][column], cores[rows.start][columns.start]
        origin = corner.rows.start, corner.columns.start
        neighbours = [block_row[columns] for block_row in blocks[rows]]
        shape = (job.result_count, len(cube) + job.layer_count, *core.shape)
        bounds = [(span.start, span.stop) for span in core]
        result = solve(neighbours, origin, bounds, cube_analysis)
        chunk: Array = array.from_delayed(result, shape, np.float32)  # type: ignore[no-untyped-call]
        return chunk

    chunks = [
        [build_chunk(row, column) for column in range(len(column_tiles))]
        for row in range(len(row_tiles))
    ]
    results: Array = array.block(chunks)  # type: ignore[no-untyped-call]
    return results


def _build_sample_mosaic(cube: "Array") -> "Delayed":
    """Concatenate evenly spaced windows, keeping the most valid of each 2 × 2 neighbours."""
    from dask.delayed import delayed

    def list_slice_pairs(length: int) -> list[tuple[slice, ...]]:
        size = min(SAMPLE_SIZE, length)
        count = min(2 * SAMPLES_PER_AXIS, length // size)
        starts = np.linspace(0, length - size, count).astype(int).tolist()
        return list(batched((slice(start, start + size) for start in starts), 2))

    samples = [
        delayed(_select_most_valid)([cube[:, *window] for window in product(*slice_pairs)])
        for slice_pairs in product(*map(list_slice_pairs, cube.shape[1:]))
    ]
    mosaic: Delayed = delayed(np.concatenate)(samples, 1)
    return mosaic


def _select_most_valid(windows: list[np.ndarray]) -> np.ndarray:
    return max(windows, key=lambda window: np.count_nonzero(np.nan_to_num(window)))


def _wrap_cube(cube: np.ndarray, band_infos: Sequence[BandInfo], job: CubeJob) -> ArraySource:
    return ArraySource(lambda: cube, job.stored_dtype, 0, band_infos)


def _analyze_cube(
    cube: np.ndarray, band_infos: Sequence[BandInfo], job: CubeJob
) -> SeriesFile | None:
    """Analyse the bands of `cube`, or return None if it has no valid pixel."""
    try:
        (file,), _, _ = analyze_files({"": _wrap_cube(cube, band_infos, job)}, job.task)
    except NoValidDataError:
        return None
    return file


def _build_scene(file: SeriesFile, misregistered_bands: Collection[int] | None = None) -> Scene:
    """Build a scene. The registration is checked unless its result is given."""
    if isinstance(task := file.reader.settings, Series):
        verify_registration = task.check_registration and misregistered_bands is None
        return assemble_scene(
            [file], file.reader.shape, verify_registration, False, misregistered_bands or ()
        )
    return build_analyzed_scene(file.reader, file.analysis)


def _despeckle_eagerly(
    cube: np.ndarray, band_infos: Sequence[BandInfo], job: CubeJob
) -> np.ndarray:
    if (file := _analyze_cube(cube, band_infos, job)) is None:
        results = _allocate_results(cube.shape, job)
        results[:, : len(cube)] = cube.real
        return results
    return _solve_scene(_build_scene(file), job)


# Dask runs these two after the API call has returned, so they rename parameters in errors too.
@use_keyword_names()
def _analyze_sample(
    sample: np.ndarray, band_infos: Sequence[BandInfo], job: CubeJob
) -> CubeAnalysis | None:
    if (file := _analyze_cube(sample, band_infos, job)) is None:
        return None
    scene = _build_scene(file)
    summary = _create_pipeline(scene, job, Observer()).prepare_group(scene.groups[0])
    misregistered_bands = [group.bands[0] for group in scene.groups if not group.is_registered]
    return CubeAnalysis(file.analysis.drop_samples(), summary.solver, misregistered_bands)


@use_keyword_names()
def _solve_tile(
    neighbours: list[list[np.ndarray]],
    origin: tuple[int, int],
    core_bounds: list[tuple[int, int]],
    cube_analysis: CubeAnalysis | None,
    band_infos: Sequence[BandInfo],
    job: CubeJob,
) -> np.ndarray:
    """Solve one tile, given a grid of blocks around it whose first pixel is at `origin`."""
    bands = cube_analysis.analysis.bands.values() if cube_analysis else ()
    factor = max((band.noise.oversampling.factor for band in bands), default=1)
    padded, inner = [], []
    for offset, (start, stop) in zip(origin, core_bounds, strict=True):
        # The start is aligned with the network's stride on the decimated grid, as in one pass.
        span = pad_slice(slice(start // factor, -(-stop // factor)), job.solver.halo)
        first = max(offset, span.start * factor)
        padded.append(slice(first - offset, span.stop * factor - offset))
        inner.append(slice(start - first, stop - first))
    block = _join_blocks(neighbours, Window(*padded))
    return _solve_block(block, cube_analysis, band_infos, job)[:, :, *Window(*inner)].copy()


def _join_blocks(blocks: list[list[np.ndarray]], window: Window) -> np.ndarray:
    """Return `np.block(blocks)[:, *window]` without copying the pixels outside `window`."""
    heights, widths = [row[0].shape[1] for row in blocks], [block.shape[2] for block in blocks[0]]
    row_slices, column_slices = (
        [
            slice(max(0, span.start - offset), max(0, span.stop - offset))
            for offset in accumulate(lengths[:-1], initial=0)
        ]
        for span, lengths in zip(window, (heights, widths), strict=True)
    )
    return np.block(
        [
            [block[:, rows, columns] for block, columns in zip(row, column_slices, strict=True)]
            for row, rows in zip(blocks, row_slices, strict=True)
        ]
    )


def _solve_block(
    block: np.ndarray,
    cube_analysis: CubeAnalysis | None,
    band_infos: Sequence[BandInfo],
    job: CubeJob,
) -> np.ndarray:
    if cube_analysis is None:  # The samples had no valid pixel, but this tile may have some.
        return _despeckle_eagerly(block, band_infos, job)
    reader = BandReader(_wrap_cube(block, band_infos, job), job.task)
    file = SeriesFile("", reader, cube_analysis.analysis, Window.from_shape(reader.shape))
    scene = _build_scene(file, cube_analysis.misregistered_bands)
    return _solve_scene(scene, job._replace(solver=cube_analysis.solver))


def _create_pipeline(scene: Scene, job: CubeJob, observer: Observer) -> Pipeline:
    execution = job.execution_settings
    return Pipeline(scene, job.solver, select_device(execution.device), execution.seed, observer)


def _allocate_results(cube_shape: tuple[int, ...], job: CubeJob) -> np.ndarray:
    image_count, *plane_shape = cube_shape
    shape = (job.result_count, image_count + job.layer_count, *plane_shape)
    return np.full(shape, np.nan, np.float32)


def _solve_scene(scene: Scene, job: CubeJob) -> np.ndarray:
    results = _allocate_results((len(scene.groups), *scene.shape), job)
    sink, *interval_sinks = (ArraySink(ArrayLayout(cube.shape), cube.view) for cube in results)
    writer = ChangeWriter(
        scene, [(sink, len(scene.groups) + index) for index in range(job.layer_count)]
    )
    pipeline = _create_pipeline(scene, job, writer if job.layer_count else Observer())
    emit_status_warnings(pipeline.run(sink, interval_sinks))
    writer.flush_tile()
    return results

"""Solving a scene into its sink, one window at a time and in bounded memory."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch

from speckle_runner.errors import ParameterError
from speckle_runner.io.source import Patch, Sink, Window
from speckle_runner.models.intervals import compute_interval
from speckle_runner.models.problem import Diagnostics, FitTest, Step
from speckle_runner.runner.background_io import open_background_io
from speckle_runner.runner.solver_loop import TimedStep, iterate_solver, make_generator
from speckle_runner.runner.tiles import (
    PaddedWindow,
    compute_tile_grid,
    count_streams,
    get_tile_layout,
    merge_tiles,
)
from speckle_runner.runtime.streams import map_on_streams
from speckle_runner.settings.base import SolverSettings
from speckle_runner.settings.run import BUILT_IN_SOLVERS
from speckle_runner.solvers.registry import for_scene
from speckle_runner.tasks.case import Case
from speckle_runner.tasks.scene import BandGroup, DerivedBand, Scene

logger = logging.getLogger(__name__)


class Tile(NamedTuple):
    """One problem of a scene: one band group in one padded window."""

    group_index: int
    window: PaddedWindow
    case: Case


class SolvedTile(NamedTuple):
    """A tile with its result."""

    tile: Tile
    unobserved_steps: list[TimedStep]
    """The steps that were computed in another thread, which must not call the observer."""
    last_step: TimedStep
    outputs: list[np.ndarray]
    """The values to store in the tile's core: the estimate, then any bounds."""


class Observer:
    """Callbacks of the pipeline, which do nothing by default."""

    def on_start(self, tile_count: int) -> None:
        """Handle the start of the run, before the first tile."""

    def on_step(self, tile: Tile, timed_step: TimedStep) -> None:
        """Handle one step of the solver, whose estimate is already upsampled."""

    def on_tile_end(self, tile: Tile, last_step: TimedStep) -> None:
        """Handle the completion of a tile."""

    def on_tile_skip(self) -> None:
        """Handle a tile that is not solved because its core is entirely nodata."""


@dataclass
class SolveSummary:
    """The solver's settings, time, convergence and fit for one band group, over its tiles."""

    solver: SolverSettings
    """The settings with their automatic values resolved."""
    seconds: float
    converged: bool = True
    diagnostics: Diagnostics = field(default_factory=dict)
    """Those of the last step of the last tile."""
    failed_tests: list[FitTest] = field(default_factory=list)
    """One for each tile whose estimate contradicts its measurements."""


@dataclass
class Pipeline:
    """For each window and each band group: read, solve tile by tile, and write."""

    scene: Scene
    solver: SolverSettings
    device: torch.device
    seed: int
    observer: Observer = field(default_factory=Observer)

    def run(self, sink: Sink, interval_sinks: Sequence[Sink] = ()) -> list[SolveSummary]:
        """Write the estimate to `sink`, and return a summary for each band group.

        `interval_sinks`, if given, receive the lower and the upper bounds of the intervals.
        """
        scene, sinks, windows = self.scene, [sink, *interval_sinks], self._plan_windows()
        input_bands = {band for derived in scene.derived_bands for band in derived.input_bands}
        summaries = [self.prepare_group(group) for group in scene.groups]
        tile_count = len(scene.groups) * sum(len(tiles) for _, tiles in windows)
        logger.debug("solving shape %s in %d tiles on %s", scene.shape, tile_count, self.device)
        self.observer.on_start(tile_count)
        # The solver of a series reads the other acquisitions in this thread, and most file
        # libraries are not thread-safe.
        with open_background_io(enabled=len(windows) > 1 and not scene.is_series) as file_io:
            patches = file_io.read(
                partial(group.read, window.padded)
                for window, _ in windows
                for group in scene.groups
            )
            for window, tiles in windows:
                retained: dict[int, np.ndarray] = {}
                for index, (group, summary) in enumerate(zip(scene.groups, summaries, strict=True)):
                    values, zero_fill_mask, static_values = next(patches)
                    results = self._solve_window(index, values, window, tiles, summary, len(sinks))
                    if static_values is not None:
                        static_values = window.crop_to_core(static_values)
                        np.copyto(results, static_values, where=~np.isnan(static_values))
                    retained |= {
                        band: results[0, channel].copy()
                        for channel, band in enumerate(group.bands)
                        if band in input_bands
                    }
                    if zero_fill_mask is not None:
                        zero_fill_mask = window.crop_to_core(zero_fill_mask)
                    write = partial(_write_group, sinks, group.bands, window.core)
                    file_io.write(partial(write, results, zero_fill_mask))
                    del values, results  # Release them before the next window is read.
                for derived in scene.derived_bands:
                    file_io.write(partial(_write_derived, sinks, derived, window.core, retained))
        return summaries

    def prepare_group(self, group: BandGroup) -> SolveSummary:
        """Resolve the solver's automatic settings from the group's samples, before any tile."""
        samples = [sample.to(self.device) for sample in group.build_sample_problems()]
        start_time, solver = time.perf_counter(), self.solver
        if samples:
            solver = for_scene(samples, solver, make_generator(self.seed))
        return SolveSummary(solver, time.perf_counter() - start_time)

    def _plan_windows(self) -> list[tuple[PaddedWindow, Sequence[PaddedWindow]]]:
        """Return each window that is read and written as a unit, with its tiles."""
        scene, layout = self.scene, get_tile_layout(self.device.type)
        tile_size = layout.tile_size if scene.is_tiled else max(scene.spatial_shape)
        grid = compute_tile_grid(
            scene.spatial_shape, tile_size, self.solver.halo, scene.oversampling_factor
        )
        channel_count = max((len(group.bands) for group in scene.groups), default=1)
        # All acquisitions of a tile are solved consecutively, because they share cached results.
        batch_size = 1 if scene.is_series else max(1, layout.tiles_per_window // channel_count)
        return [(merge_tiles(tiles), tiles) for row in grid for tiles in batched(row, batch_size)]

    def _solve_window(
        self,
        group_index: int,
        values: np.ndarray,
        window: PaddedWindow,
        tiles: Sequence[PaddedWindow],
        summary: SolveSummary,
        sink_count: int,
    ) -> np.ndarray:
        """Return the values to store in the window's core: (sinks, bands, height, width)."""
        group = self.scene.groups[group_index]
        results = np.full((sink_count, len(group.bands), *window.core.shape), np.nan, np.float32)
        solve = partial(
            self._solve_tile, group_index, values, window, summary.solver, sink_count > 1
        )
        stream_count = count_streams(self.device, tiles, len(group.bands))
        if stream_count > 1 and _supports_streams(group, summary.solver):
            solved_tiles = map_on_streams(solve, tiles, self.device, stream_count)
        else:
            solved_tiles = map(partial(solve, on_step=self.observer.on_step), tiles)
        for solved in solved_tiles:
            if solved is None:
                self.observer.on_tile_skip()
                continue
            self._report_tile(solved, summary)
            target = solved.tile.window.core.relative_to(window.core)
            for result, output in zip(results, solved.outputs, strict=True):
                result[:, *target] = output.reshape(-1, *target.shape)
            del solved  # Release it before the next tile is solved.
        return results

    def _solve_tile(
        self,
        group_index: int,
        values: np.ndarray,
        window: PaddedWindow,
        solver: SolverSettings,
        with_bounds: bool,
        tile_window: PaddedWindow,
        on_step: Callable[[Tile, TimedStep], None] | None = None,
    ) -> SolvedTile | None:
        """Solve one tile of `window`, unless it is nodata. This may run in a stream's thread."""
        group = self.scene.groups[group_index]
        tile_values = values[(..., *tile_window.padded.relative_to(window.padded))]
        if self.scene.is_tiled and np.isnan(tile_window.crop_to_core(tile_values)).all():
            return None
        case = group.build_case(tile_values)
        if tile_window.core != tile_window.padded:
            case = case.restrict_to_core(tile_window.inner)
        if group.attach_stack:
            case = group.attach_stack(case, tile_window.padded)
        solver = solver.enable_intervals() if with_bounds else solver
        tile, unobserved_steps = Tile(group_index, tile_window, case), []
        for timed_step in iterate_solver(case.problem, solver, self.device, self.seed):
            last_step = timed_step._replace(estimate=case.upsample_values(timed_step.estimate))
            if last_step.estimate.shape != tuple(case.shape):
                raise RuntimeError(
                    f"the estimate has shape {last_step.estimate.shape}, expected {case.shape}"
                )
            if on_step:
                on_step(tile, last_step)
            else:
                unobserved_steps.append(last_step)
        outputs = [case.convert_for_storage(last_step.estimate, check_as="the estimate")]
        if with_bounds:
            bounds = case.upsample_values(_compute_bounds(last_step.step, solver))
            last_step = last_step._replace(bounds=bounds)
            outputs += [case.convert_for_storage(bound, check_as="a bound") for bound in bounds]
        outputs = [tile_window.crop_to_core(output) for output in outputs]
        return SolvedTile(tile, unobserved_steps, last_step, outputs)

    def _report_tile(self, solved: SolvedTile, summary: SolveSummary) -> None:
        """Pass a tile to the observer and add it to `summary`, in the order of the grid."""
        tile, unobserved_steps, last_step, _ = solved
        for timed_step in unobserved_steps:
            self.observer.on_step(tile, timed_step)
        summary.seconds += last_step.seconds
        summary.converged &= last_step.step.converged
        summary.diagnostics = last_step.step.notes
        if (fit_test := last_step.step.fit_test) and fit_test.is_failed:
            summary.failed_tests.append(fit_test)
        self.observer.on_tile_end(tile, last_step)


def _supports_streams(group: BandGroup, solver: SolverSettings) -> bool:
    """Return whether the tiles of `group` may be solved in other threads.

    A user's code and the readers of a stack need not be thread-safe, and the steps of an iterative
    solver would accumulate until they are observed.
    """
    is_built_in = type(solver) in BUILT_IN_SOLVERS.values()
    is_built_in &= getattr(solver, "prior", "learned") == "learned"
    return is_built_in and getattr(solver, "T", 1) == 1 and not group.attach_stack


def _write_group(
    sinks: list[Sink],
    bands: Sequence[int],
    core: Window,
    results: np.ndarray,
    zero_fill_mask: np.ndarray | None,
) -> None:
    for sink, planes in zip(sinks, results, strict=True):
        for band, plane in zip(bands, planes, strict=True):
            sink.write(band, core, Patch(plane, zero_fill_mask))


def _write_derived(
    sinks: list[Sink], derived: DerivedBand, core: Window, retained: dict[int, np.ndarray]
) -> None:
    result = derived.compute(core, *(retained[band] for band in derived.input_bands))
    # Both bounds of a copied band equal its values. A computed band has no interval.
    for sink in sinks[1:]:
        bound = np.full_like(result, np.nan) if derived.input_bands else result.copy()
        sink.write(derived.band, core, Patch(bound))
    sinks[0].write(derived.band, core, Patch(result))


def _compute_bounds(step: Step, solver: SolverSettings) -> np.ndarray:
    """Return the lower and the upper bound on the problem's grid, stacked along axis 0."""
    if step.spread is None:
        prior = getattr(solver, "prior", None)
        origin = f"solver.prior={prior}" if prior else f"solver={solver.name}"
        raise ParameterError(
            "uncertainty",
            "true",
            f"requires a prior that returns `spread`; {origin} returned None. The bundled "
            "despeckler returns it, as do weights trained with this release",
        )
    return compute_interval(step.estimate, step.spread, step.lower_bound).detach().cpu().numpy()

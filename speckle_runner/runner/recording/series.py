"""The recorder of a series: one row per acquisition, and previews of the whole series."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from itertools import cycle
from typing import override

import numpy as np

from speckle_runner.io.output.schema import Columns, Record, to_row
from speckle_runner.models.problem import Diagnostics
from speckle_runner.runner.metrics.full_reference import compute_scores
from speckle_runner.runner.metrics.no_reference import (
    NoReferenceMetrics,
    compute_display_range,
    stretch_pair,
    to_decibels,
)
from speckle_runner.runner.overview import Overview
from speckle_runner.runner.pipeline import SolveSummary, Tile
from speckle_runner.runner.recording.changes import ChangeWriter, open_change_targets
from speckle_runner.runner.recording.history import aggregate_history
from speckle_runner.runner.recording.previews import Previews
from speckle_runner.runner.recording.recorder import (
    Recorder,
    align_ground_truth,
    compute_core_intensities,
)
from speckle_runner.runner.recording.store import ArtifactStore
from speckle_runner.runner.solver_loop import TimedStep
from speckle_runner.runner.status import build_status_columns
from speckle_runner.settings.base import SolverSettings
from speckle_runner.tasks.scene import Scene

logger = logging.getLogger(__name__)

PREVIEW_ACQUISITION_COUNT = 5
# The temporal range that the change map shows as white, typical of a flood or a ship.
WHITE_CHANGE_DB = 12


class SeriesPreviews:
    """Temporal statistics and a few acquisitions of one series, in memory independent of length."""

    def __init__(self, shape: tuple[int, int], date_count: int) -> None:
        self._extrema = Overview(shape, 2)
        # The sums of the input and of the estimate, and the number of valid acquisitions.
        self._sums = np.zeros((3, *self._extrema.planes.shape[1:]))
        positions = np.linspace(0, date_count - 1, PREVIEW_ACQUISITION_COUNT)
        indices = {date_count // 2, *positions[[0, 1, -2, -1]].round().astype(int)}
        self._acquisitions = {index: Overview(shape, 2) for index in sorted(indices)}

    def add_tile(self, index: int, pair: np.ndarray, row_offset: int, column_offset: int) -> None:
        """Add the measured and the estimated intensity of one tile of the date `index`."""
        window, decimated = self._extrema.decimate_tile(pair, row_offset, column_offset)
        estimate, (minimum, maximum) = decimated[1], self._extrema.planes
        self._sums[:, *window] += [*np.nan_to_num(decimated), ~np.isnan(estimate)]
        minimum[window] = np.fmin(minimum[window], estimate)
        maximum[window] = np.fmax(maximum[window], estimate)
        if index in self._acquisitions:
            planes = self._acquisitions[index].planes[:, *window]
            np.copyto(planes, decimated, where=np.isnan(planes))  # The slices form a mosaic.

    def render_previews(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield labelled images in rows of three, in dB and with a common contrast stretch."""
        with np.errstate(invalid="ignore"):
            means_db = to_decibels(self._sums[:2] / self._sums[2])
        display_range = compute_display_range(means_db[1])
        mean_before, mean_after, _ = stretch_pair(means_db, *display_range)
        yield "temporal-mean-before", mean_before
        yield "temporal-mean-after", mean_after
        minimum_db, maximum_db = to_decibels(self._extrema.planes)
        yield f"change-0-to-{WHITE_CHANGE_DB}-dB", (maximum_db - minimum_db) / WHITE_CHANGE_DB
        for index, overview in self._acquisitions.items():
            previews = stretch_pair(to_decibels(overview.planes), *display_range)
            for label, preview in zip(("before", "after", "ratio"), previews, strict=True):
                yield f"date-{index + 1}-{label}", preview


class SeriesRecorder(Recorder):
    """Treats each band group as an acquisition of the series that its label names.

    `ground_truth` is one image per acquisition, or a single image for all.
    """

    def __init__(
        self,
        scene: Scene,
        ground_truth: np.ndarray | None,
        solver: SolverSettings,
        save_iterates: Collection[int],
        store: ArtifactStore,
        exit_stack: ExitStack,
    ) -> None:
        super().__init__(scene, None, solver, save_iterates, store, exit_stack)
        self._ground_truths: np.ndarray | None = None
        self._estimates: np.ndarray | None = None
        if ground_truth is not None:
            self._ground_truths = _align_ground_truths(ground_truth, scene)
            self._estimates = np.full(self._ground_truths.shape, np.nan, np.float32)
        self._group_indices: dict[str, list[int]] = defaultdict(list)
        for index, group in enumerate(scene.groups):
            self._group_indices[group.label].append(index)
            self._metrics[index] = NoReferenceMetrics(
                scene.spatial_shape, group.noise, has_preview=False
            )
        self._previews = {
            label: SeriesPreviews(scene.spatial_shape, scene.groups[indices[-1]].date_index + 1)
            for label, indices in self._group_indices.items()
        }
        self._tile_diagnostics: list[list[Diagnostics]] = [[] for _ in scene.groups]
        self._change_writers = {
            label: ChangeWriter(scene, targets)
            for label, targets in open_change_targets(scene, store, [*self._group_indices]).items()
        }
        self._group_cycle = cycle(range(len(scene.groups)))

    @override
    def on_tile_end(self, tile: Tile, last_step: TimedStep) -> None:
        index, window = tile.group_index, tile.window
        group = self.scene.groups[index]
        label = group.label
        f, u = compute_core_intensities(tile, last_step.estimate)
        self._metrics[index].add_tile(f, u, *window.origin)
        self._previews[label].add_tile(group.date_index, np.stack([f, u]), *window.origin)
        self._change_writers[label].add_tile(tile, f, u)
        self._tile_diagnostics[index].append(last_step.step.notes)
        if self._estimates is not None:
            image = tile.case.convert_for_display(last_step.estimate)
            self._estimates[index, *window.core] = window.crop_to_core(image)
        ground_truth = None if self._ground_truths is None else self._ground_truths[index]
        self._finish_tile(tile, last_step, ground_truth, index == self._get_middle_index(label))

    @override
    def _count_tile(self) -> None:
        # The pipeline solves or skips every group, in order, for each window.
        index = next(self._group_cycle)
        label = self.scene.groups[index].label
        if index == self._group_indices[label][-1]:
            self._change_writers[label].flush_tile()
        super()._count_tile()

    def _get_middle_index(self, label: str) -> int:
        indices = self._group_indices[label]
        return indices[len(indices) // 2]

    @override
    def build_record(self, summaries: list[SolveSummary]) -> Record:
        rows: list[Columns] = []
        previews: Previews = {}
        is_single_series = len(self._group_indices) == 1
        for label, indices in self._group_indices.items():
            # Averaged, because the first acquisition's time includes the work that all share.
            seconds = sum(summaries[index].seconds for index in indices) / len(indices)
            name = self.store.name if is_single_series else label
            for index in indices:
                group = self.scene.groups[index]
                row = self._build_row(index, summaries[index])
                # Without times, the rows identify the acquisitions by their order.
                if self._tile_diagnostics[index] or "time" not in group.diagnostics:
                    rows.append(
                        {"series": name, "seconds": seconds, "date": group.date_index + 1, **row}
                    )
                else:
                    time = group.diagnostics["time"]
                    logger.warning("%s at %s is all nodata, and has no row", row["image"], time)
            prefix = "" if is_single_series else f"{label}-"
            for key, preview in self._previews[label].render_previews():
                previews[prefix + key] = preview
            if intervals := self._intervals.get(middle_index := self._get_middle_index(label)):
                number = self.scene.groups[middle_index].date_index + 1
                previews[f"{prefix}date-{number}-uncertainty"] = intervals.render_preview()
        rows[0] |= self.scene.diagnostics
        total_seconds = sum(summary.seconds for summary in summaries)
        return {
            "row": to_row({**build_status_columns(summaries), "seconds": total_seconds}),
            "rows": [to_row(row) for row in rows],
            "history": aggregate_history(self._tile_histories, total_seconds),
            "previews": self.store.write_previews(previews),
        }

    def _build_row(self, index: int, summary: SolveSummary) -> Columns:
        """Build an acquisition's row, with the median of each solver diagnostic over the tiles."""
        group, tile_diagnostics = self.scene.groups[index], self._tile_diagnostics[index]
        row = {"image": self.store.name, **build_status_columns([summary]), **group.diagnostics}
        if not tile_diagnostics:
            names: Columns = {key: row[key] for key in ("image", "band") if key in row}
            reason = "the acquisition is all nodata"
            return {**names, "status": "nothing_despeckled", "reason": reason}
        if self._estimates is not None and self._ground_truths is not None:
            row |= compute_scores(self._estimates[index], self._ground_truths[index])
        for key in dict.fromkeys(key for tile in tile_diagnostics for key in tile):
            # The self-comparison excludes NaN, and also accepts strings.
            values = [
                tile[key] for tile in tile_diagnostics if key in tile and tile[key] == tile[key]
            ]
            if values:
                row[key] = sorted(values)[len(values) // 2]
        # Looks that the solver estimated from the ratio images supersede the single-image range.
        if any("looks" in tile for tile in tile_diagnostics):
            row = {key: row[key] for key in row if key not in ("looks_low", "looks_high")}
        if self.region_metrics:
            row |= self.region_metrics.compute_columns(index)
        if intervals := self._intervals.get(index):
            row |= intervals.compute_columns()
        return {**row, **self._metrics[index].compute_columns()}


def _align_ground_truths(ground_truth: np.ndarray, scene: Scene) -> np.ndarray:
    """Return the ground truth with shape (acquisitions, height, width)."""
    if ground_truth.ndim == 2:
        image = align_ground_truth(ground_truth, scene)
        return np.broadcast_to(image, (len(scene.groups), *scene.shape))
    return np.array([align_ground_truth(image, scene) for image in ground_truth])

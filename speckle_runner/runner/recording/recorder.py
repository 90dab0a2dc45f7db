"""The default recorder, which builds an input's table row, history and previews."""

from collections.abc import Collection
from contextlib import ExitStack
from typing import override

import numpy as np
import torch
from tqdm import tqdm

from speckle_runner.errors import InputError
from speckle_runner.io.output.schema import Columns, Record, Row, to_row
from speckle_runner.io.source import Window
from speckle_runner.runner.metrics.full_reference import (
    compute_pooled_psnr,
    compute_psnr,
    compute_scores,
    compute_squared_error,
)
from speckle_runner.runner.metrics.intervals import IntervalSummary
from speckle_runner.runner.metrics.no_reference import NoReferenceMetrics
from speckle_runner.runner.metrics.regions import RegionMetrics
from speckle_runner.runner.pipeline import Observer, SolveSummary, Tile
from speckle_runner.runner.recording.history import HistoryEntry, aggregate_history
from speckle_runner.runner.recording.layers import LayerWriter
from speckle_runner.runner.recording.previews import Previews, normalize_previews
from speckle_runner.runner.recording.store import ArtifactStore
from speckle_runner.runner.solver_loop import TimedStep
from speckle_runner.runner.status import build_status_columns
from speckle_runner.settings.base import SolverSettings
from speckle_runner.tasks.scene import Scene

# Shorter runs show no progress bar.
PROGRESS_DELAY_SECONDS = 0.3
# Enough for four polarisations. Each group's previews occupy 8 MB until the scene is complete.
MAX_PREVIEW_GROUPS = 4
# With more groups, the per-group columns move to a separate table.
MAX_TABULATED_GROUPS = 32


class Recorder(Observer):
    """Observes the pipeline. It is the only part of a run that receives the ground truth.

    `exit_stack` closes the progress bar.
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
        if ground_truth is not None:
            if len(scene.groups) > 1:
                raise InputError("reference= requires a single band; select it with task.bands")
            ground_truth = align_ground_truth(ground_truth, scene)
        self.scene, self.ground_truth, self.solver = scene, ground_truth, solver
        self.save_iterates, self.store, self.exit_stack = save_iterates, store, exit_stack
        self.region_metrics: RegionMetrics | None = None
        self._group_columns: dict[str, Columns] = {}
        self._group_statuses: dict[str, Columns] = {}
        self._layer_writer = LayerWriter(scene, store)
        self._intervals: dict[int, IntervalSummary] = {}
        self._tile_histories: list[list[HistoryEntry]] = [[]]
        self._metrics: dict[int, NoReferenceMetrics] = {}
        self._images: Previews = {}
        self._iterates: dict[int, np.ndarray] = {}

    @override
    def on_start(self, tile_count: int) -> None:
        self._is_counting_tiles = tile_count > 1
        progress = tqdm(
            desc=self.store.name,
            total=tile_count if self._is_counting_tiles else getattr(self.solver, "T", None),
            leave=False,
            unit="tile" if self._is_counting_tiles else "it",
            disable=None,
            delay=PROGRESS_DELAY_SECONDS,
        )
        self._progress = self.exit_stack.enter_context(progress)

    @override
    def on_step(self, tile: Tile, timed_step: TimedStep) -> None:
        step, estimate, seconds, _ = timed_step
        if step.iteration in self.save_iterates:
            self._iterates[step.iteration] = estimate.copy()
        if step.iteration == 0:
            return
        error = None
        if self.ground_truth is not None:
            image = tile.window.crop_to_core(tile.case.convert_for_display(estimate))
            error = compute_squared_error(image, self._crop_to_tile(self.ground_truth, tile))
        entry = HistoryEntry(step.iteration, seconds, step.objective, error)
        self._tile_histories[-1].append(entry)
        if not self._is_counting_tiles:
            if error:
                psnr = compute_pooled_psnr(error)
                self._progress.set_postfix_str(f"{psnr:.2f} dB", refresh=False)
            self._progress.update()

    @override
    def on_tile_end(self, tile: Tile, last_step: TimedStep) -> None:
        case, index = tile.case, tile.group_index
        has_preview = index < MAX_PREVIEW_GROUPS
        if case.speckled is not None:
            if index not in self._metrics:
                shape, noise = self.scene.spatial_shape, self.scene.groups[index].noise
                self._metrics[index] = NoReferenceMetrics(shape, noise, has_preview)
            f, u = compute_core_intensities(tile, last_step.estimate)
            self._metrics[index].add_tile(f, u, *tile.window.origin)
        # Without a ground truth, a despeckled scene needs only the metrics' decimated previews.
        if self.ground_truth is not None or (case.speckled is None and self._is_full_scene(tile)):
            self._store_image("input", tile, case.show_input())
            self._store_image("estimate", tile, case.convert_for_display(last_step.estimate))
        self._finish_tile(tile, last_step, self.ground_truth, has_preview)

    @override
    def on_tile_skip(self) -> None:
        self._count_tile()

    def build_record(self, summaries: list[SolveSummary]) -> Record:
        """Write the previews and return the record. Call this after the pipeline has finished."""
        seconds = sum(summary.seconds for summary in summaries)
        row: Columns = {**build_status_columns(summaries), "seconds": seconds}
        previews, preview_psnr = self._images, {}
        if previews and self.ground_truth is not None:
            row |= compute_scores(previews["estimate"], self.ground_truth)
            preview_psnr = {
                label: compute_psnr(image, self.ground_truth)
                for label, image in previews.items()
                if image.shape == self.ground_truth.shape
            }
            previews = {"truth": self.ground_truth, **previews}
        elif previews:
            previews = normalize_previews(previews)
        for index, (group, summary) in enumerate(zip(self.scene.groups, summaries, strict=True)):
            suffix = f"-{group.label}" if index else ""
            columns = dict(group.diagnostics)
            if metrics := self._metrics.get(index):
                columns |= metrics.compute_columns()
                for label, preview in metrics.render_previews().items():
                    previews.setdefault(label + suffix, preview)
            if self.region_metrics:
                columns |= self.region_metrics.compute_columns(index)
            if intervals := self._intervals.get(index):
                columns |= intervals.compute_columns()
                if index < MAX_PREVIEW_GROUPS:
                    previews[f"uncertainty{suffix}"] = intervals.render_preview()
            self._group_columns[group.label] = {**columns, **summary.diagnostics}
            self._group_statuses[group.label] = build_status_columns([summary])
        row |= {**self._merge_group_columns(), **self.scene.diagnostics}
        if unreached := sorted(set(self.save_iterates) - self._iterates.keys()):
            row["iterates_not_reached"] = " ".join(map(str, unreached))
        return {
            "row": to_row(row),
            "history": aggregate_history(self._tile_histories, seconds),
            "previews": self.store.write_previews(previews),
            "preview_psnr": preview_psnr,
        }

    def get_table_rows(self, record: Record) -> list[Row]:
        """Return the record's columns as one row per band or acquisition, for the Python API."""
        if "rows" in record or len(self._group_columns) < 2:
            return record.get("rows", [record["row"]])
        shared_keys = ("seconds", *self.scene.diagnostics)
        shared_columns = {key: record["row"].get(key) for key in shared_keys}
        return [
            to_row(
                {"band": int(label.removeprefix("band")), **self._group_statuses[label]}
                | shared_columns
                | columns
            )
            for label, columns in self._group_columns.items()
        ]

    def _finish_tile(
        self, tile: Tile, last_step: TimedStep, ground_truth: np.ndarray | None, has_preview: bool
    ) -> None:
        """Record the tile's regions, intervals, layers and iterates, and count it as finished."""
        case, index = tile.case, tile.group_index
        if self.region_metrics:
            self.region_metrics.add_tile(tile, last_step.estimate)
        if last_step.bounds is not None:
            if index not in self._intervals:
                self._intervals[index] = IntervalSummary(self.scene.spatial_shape, has_preview)
            if ground_truth is not None:
                ground_truth = self._crop_to_tile(ground_truth, tile)
            self._intervals[index].add_tile(tile, last_step.bounds, ground_truth)
        self._tile_histories.append([])
        for name, layer in last_step.step.layers.items():
            self._layer_writer.write_tile(name, layer, tile)
        for name, values in case.auxiliary_arrays.items():
            self.store.write_array(name, values)
        for iteration, estimate in self._iterates.items():
            self.store.write_iterate(iteration, case.convert_for_storage(estimate))
            if self._images:
                self._store_image(f"t{iteration}", tile, case.convert_for_display(estimate))
        self._count_tile()

    def _count_tile(self) -> None:
        if self._is_counting_tiles:
            self._progress.update()

    def _merge_group_columns(self) -> Columns:
        """Join the groups' columns into one row, or keep the first group's and write a table."""
        labels, table_column = list(self._group_columns), {}
        if len(labels) > MAX_TABULATED_GROUPS:
            rows: list[Columns] = [
                {"band": label, **self._group_columns[label]} for label in labels
            ]
            labels, table_column = labels[:1], {"band_table": self.store.write_band_table(rows)}
        columns = {
            key + (f"_{label}" if index else ""): value
            for index, label in enumerate(labels)
            for key, value in self._group_columns[label].items()
        }
        return {**columns, **table_column}

    def _is_full_scene(self, tile: Tile) -> bool:
        return tile.window.core == Window.from_shape(self.scene.spatial_shape)

    def _crop_to_tile(self, image: np.ndarray, tile: Tile) -> np.ndarray:
        return image if self._is_full_scene(tile) else image[(..., *tile.window.core)]

    def _store_image(self, label: str, tile: Tile, image: np.ndarray) -> None:
        """Copy the core of a tile's `image` into the full-resolution image `label`."""
        if self._is_full_scene(tile):
            self._images[label] = image
            return
        if label not in self._images:
            self._images[label] = np.full(self.scene.shape, np.nan, np.float32)
        self._images[label][(..., *tile.window.core)] = tile.window.crop_to_core(image)


def align_ground_truth(ground_truth: np.ndarray, scene: Scene) -> np.ndarray:
    """Crop one image to the scene, and broadcast it to the shape of the estimate."""
    ground_truth = scene.crop_reference(ground_truth)
    if ground_truth.shape != scene.shape[-ground_truth.ndim :]:
        raise InputError(
            f"the reference has shape {ground_truth.shape}, but the estimate has {scene.shape}"
        )
    return np.broadcast_to(ground_truth, scene.shape)


def compute_core_intensities(tile: Tile, estimate: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the measured and the estimated intensity in the tile's core, in float32."""
    f, u = (
        torch.from_numpy(tile.window.crop_to_core(intensity)).float()
        for intensity in tile.case.compute_intensities(estimate)
    )
    return f, u

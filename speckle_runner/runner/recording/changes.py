"""Writing the change products of one series: `changes/NAME_mean` and `changes/NAME_step`."""

from collections.abc import Callable
from typing import override

import numpy as np
from torch import Tensor

from speckle_runner.io.arrays.source import ArrayLayout
from speckle_runner.io.source import Patch, Sink, Window
from speckle_runner.preprocessing.radiometry.domains import from_intensity
from speckle_runner.runner.metrics.change_detection import ChangeDetector, ChangeMaps
from speckle_runner.runner.pipeline import Observer, Tile
from speckle_runner.runner.recording.layers import fill_with_nan
from speckle_runner.runner.recording.recorder import compute_core_intensities
from speckle_runner.runner.recording.store import ArtifactStore, DirectoryStore
from speckle_runner.runner.solver_loop import TimedStep
from speckle_runner.tasks.scene import Scene

FILE_BANDS = {"mean": ChangeMaps._fields[:1], "step": ChangeMaps._fields[1:]}

type BandTarget = tuple[Sink, int]


def open_change_targets(
    scene: Scene, store: ArtifactStore, labels: list[str]
) -> dict[str, list[BandTarget]]:
    """Return, by series label, the sink and the band index for each field of `ChangeMaps`.

    In memory each field is a layer, with a leading axis if there are several series.
    """
    targets: dict[str, list[BandTarget]] = {label: [] for label in labels}
    if not isinstance(store, DirectoryStore):
        layout = ArrayLayout((len(labels),) * (len(labels) > 1) + scene.spatial_shape)
        for field in ChangeMaps._fields:
            sink = store.open_layer_sink(field, layout)
            fill_with_nan(sink, len(labels), scene.spatial_shape)
            for index, label in enumerate(labels):
                targets[label].append((sink, index))
        return targets
    assert scene.open_map_sink
    for label in labels:
        name = store.name if len(labels) == 1 else f"{store.name}_{label}"
        for suffix, band_names in FILE_BANDS.items():
            stem = store.output_directory / "changes" / f"{name}_{suffix}"
            sink, path = store.exit_stack.enter_context(scene.open_map_sink(stem, band_names))
            store.layer_paths.append(path)
            fill_with_nan(sink, len(band_names), scene.spatial_shape)
            targets[label] += [(sink, index) for index in range(len(band_names))]
    return targets


class ChangeWriter(Observer):
    """Collects the acquisitions of each tile of one series, and writes their change products."""

    def __init__(self, scene: Scene, targets: list[BandTarget]) -> None:
        self._scene, self._targets = scene, targets
        self._pending: tuple[ChangeDetector, Window] | None = None
        self._convert_mean: Callable[[np.ndarray], np.ndarray] | None = None
        if domain := scene.map_domain:
            self._convert_mean = lambda mean: from_intensity(mean, domain)

    @override
    def on_tile_end(self, tile: Tile, last_step: TimedStep) -> None:
        self.add_tile(tile, *compute_core_intensities(tile, last_step.estimate))

    def add_tile(self, tile: Tile, f: Tensor, u: Tensor) -> None:
        """Add the measured and the estimated intensity in the core of `tile`."""
        group = self._scene.groups[tile.group_index]
        if not group.is_registered:
            return
        if self._pending and self._pending[1] != tile.window.core:
            self.flush_tile()
        # The files may differ in their domain. By default the mean has that of the first.
        self._convert_mean = self._convert_mean or tile.case.to_array
        self._pending = self._pending or (ChangeDetector(u), tile.window.core)
        assert group.noise
        speckle = group.noise.summary._replace(looks=1.0)
        redundancy = 1 / speckle.compute_independent_looks()
        self._pending[0].add_acquisition(group.date_index, f, u, redundancy)

    def flush_tile(self) -> None:
        """Write the products of the current tile, if it has any valid acquisition."""
        if self._pending is None or self._convert_mean is None:
            return
        (detector, window), self._pending = self._pending, None
        mean, *step_maps = (values.numpy() for values in detector.compute_maps())
        with np.errstate(divide="ignore", invalid="ignore"):
            planes = [self._convert_mean(mean), *step_maps]
        for (sink, band), plane in zip(self._targets, planes, strict=True):
            sink.write(band, window, Patch(plane.astype(np.float32)))

"""Creating the recorder that a scene requests."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from speckle_runner.errors import ParameterError
from speckle_runner.runner.metrics.regions import RegionMetrics
from speckle_runner.runner.recording.insar import InsarRecorder
from speckle_runner.runner.recording.polsar import PolsarRecorder
from speckle_runner.runner.recording.recorder import Recorder
from speckle_runner.runner.recording.series import SeriesRecorder
from speckle_runner.runner.recording.store import ArtifactStore
from speckle_runner.runtime.memory import check_solver_memory
from speckle_runner.settings.base import SolverSettings
from speckle_runner.tasks.scene import RecorderType, Scene

RECORDER_CLASSES: dict[RecorderType, type[Recorder]] = {
    "bands": Recorder,
    "series": SeriesRecorder,
    "polsar": PolsarRecorder,
    "insar": InsarRecorder,
}


def create_recorder(
    scene: Scene,
    ground_truth: np.ndarray | None,
    solver: SolverSettings,
    save_iterates: Collection[int],
    store: ArtifactStore,
    exit_stack: ExitStack,
    region_labels: np.ndarray | None = None,
) -> Recorder:
    """Create the recorder of `scene.recorder_type`.

    The pipeline must solve `recorder.scene`, which is not tiled if `save_iterates` is set, because
    tiles stop at different iterations.
    """
    if save_iterates:
        if len(scene.groups) > 1:
            reason = "requires a single band; select it with task.bands"
            raise ParameterError("save_iterates", list(save_iterates), reason)
        if scene.is_tiled:
            check_solver_memory(scene.shape)
        scene = replace(scene, is_tiled=False)
    recorder_class = RECORDER_CLASSES[scene.recorder_type]
    recorder = recorder_class(scene, ground_truth, solver, save_iterates, store, exit_stack)
    if region_labels is not None:
        labels = scene.crop_reference(region_labels)
        recorder.region_metrics = RegionMetrics(labels, scene)
    return recorder

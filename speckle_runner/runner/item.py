"""Processing one input, from its file to its record."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from speckle_runner.datasets.builtin import BUILTIN_IMAGES
from speckle_runner.errors import ParameterError
from speckle_runner.io.arrays.files import write_arrays
from speckle_runner.io.arrays.images import read_image
from speckle_runner.io.files import prefix_errors
from speckle_runner.io.input_group import InputGroup
from speckle_runner.io.medical import may_show_patient_text
from speckle_runner.io.output.directory import get_file_sizes
from speckle_runner.io.output.schema import Record, to_row
from speckle_runner.io.source import Sink
from speckle_runner.runner.export import export_results
from speckle_runner.runner.pipeline import Pipeline
from speckle_runner.runner.plan import InputItem
from speckle_runner.runner.recording.factory import create_recorder
from speckle_runner.runner.recording.store import DirectoryStore
from speckle_runner.settings.base import TaskSettings
from speckle_runner.settings.run import RunSettings
from speckle_runner.tasks.regions import load_region_labels
from speckle_runner.tasks.registry import load, simulate
from speckle_runner.tasks.scene import Simulation


def run_item(
    item: InputItem, settings: RunSettings, output_directory: Path, device: torch.device
) -> Record:
    """Solve one input, write its files, and return its record."""
    task, solver, score_result = settings.task, settings.solver, None
    input_paths = _list_input_paths(item)
    region_labels = load_region_labels(task, input_paths[0] if input_paths else None)
    with ExitStack() as exit_stack:
        if settings.input:
            assert not isinstance(item.source, str)
            ground_truth = _read_ground_truth(item.reference, task) if item.reference else None
            if isinstance(item.source, Path):  # For a group, the task names the file at fault.
                exit_stack.enter_context(prefix_errors(item.source))
            scene = exit_stack.enter_context(load(task, item.source))
        else:
            assert not isinstance(item.source, InputGroup)
            image = _crop_image(_read_ground_truth(item.source, task), settings.crop)
            simulation = _run_simulation(image, item.name, settings, output_directory)
            scene, score_result = simulation.build_scene(), simulation.score_result
            ground_truth = simulation.get_ground_truth() if simulation.get_ground_truth else image
        result_path = output_directory / "arrays" / f"{item.name}{scene.suffix}"
        output_paths = list(scene.list_output_paths(result_path))
        has_previews = not any(map(may_show_patient_text, input_paths))
        store = DirectoryStore(item.name, output_directory, exit_stack, has_previews)
        recorder = create_recorder(
            scene, ground_truth, solver, settings.save_iterates, store, exit_stack, region_labels
        )
        pipeline = Pipeline(recorder.scene, solver, device, settings.seed, recorder)
        with ExitStack() as sink_stack:
            sink = sink_stack.enter_context(scene.open_sink(result_path))
            interval_sinks: list[Sink] = []
            if settings.uncertainty:
                *interval_sinks, interval_paths = sink_stack.enter_context(
                    scene.open_interval_sinks(output_directory / "uncertainty" / item.name)
                )
                output_paths += interval_paths
            summaries = pipeline.run(sink, interval_sinks)
    record = recorder.build_record(summaries)
    if not has_previews:
        for row in record.get("rows", [record["row"]]):
            row["previews"] = "omitted: DICOM without BurnedInAnnotation=NO"
    if score_result:
        record["row"] = to_row({**record["row"], **score_result(result_path)})
    export_results(output_paths, store.layer_paths, settings, record["row"])
    record["files"] = get_file_sizes([*output_paths, *store.layer_paths], output_directory)
    return record


def _list_input_paths(item: InputItem) -> list[Path]:
    if isinstance(item.source, InputGroup):
        return list(item.source.files.values())
    return [item.source] if isinstance(item.source, Path) else []


def _run_simulation(
    image: np.ndarray, name: str, settings: RunSettings, output_directory: Path
) -> Simulation:
    simulation = simulate(settings.task, image, settings.seed)
    if settings.save_measurements:
        if simulation.get_measurements is None:
            reason = f"task={settings.task.name} has no measurement file format"
            raise ParameterError("save_measurements", "true", reason)
        write_arrays(output_directory / "measurements", name, simulation.get_measurements())
    return simulation


def _read_ground_truth(source: Path | str, task: TaskSettings) -> np.ndarray:
    """Read an image. A 1-D task takes a single column as its signal, and else the middle row."""
    image = read_image(source) if isinstance(source, Path) else BUILTIN_IMAGES[source]()
    if task.dimensions == 2:
        return np.atleast_2d(image)
    return image.ravel() if image.size == len(image) else image[len(image) // 2]


def _crop_image(image: np.ndarray, box: list[int] | None) -> np.ndarray:
    if box is None:
        return image
    column, row, width, height = box
    if image.ndim != 2 or row + height > image.shape[0] or column + width > image.shape[1]:
        raise ParameterError("crop", box, f"exceeds the image, whose shape is {image.shape}")
    return image[row : row + height, column : column + width]

"""Execution of one API call with the command's pipeline and recorder, entirely in memory."""

import inspect
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import torch

from speckle_runner.api.result import Result, convert_arrays, stack_results
from speckle_runner.api.types import ArrayInput, Device, Output
from speckle_runner.api.validation import to_numeric_array
from speckle_runner.errors import InputError, ParameterError
from speckle_runner.io.arrays.images import to_unit_range
from speckle_runner.io.arrays.source import ArrayLayout, ArraySink
from speckle_runner.io.polsar.arrays import MatrixArraySink, MatrixLayout
from speckle_runner.io.source import Sink
from speckle_runner.preprocessing.region_mask import convert_labels
from speckle_runner.runner.pipeline import Observer, Pipeline, SolveSummary
from speckle_runner.runner.recording.factory import create_recorder
from speckle_runner.runner.recording.store import MemoryStore
from speckle_runner.runner.status import describe_poor_fit
from speckle_runner.runtime.devices import select_device
from speckle_runner.settings.base import SolverSettings
from speckle_runner.settings.run import CommandSettings, check_requested_outputs
from speckle_runner.tasks.case import Case
from speckle_runner.tasks.scene import Scene


class PreparedInput(NamedTuple):
    """One input as a scene, with the array layout of its result."""

    scene: Scene
    output_layout: ArrayLayout | MatrixLayout
    input_layout: ArrayLayout | None = None
    """Set only if `input_bands` is known."""
    input_bands: Sequence[int] = ()
    """For each band of the result, its index in the input."""

    @classmethod
    def from_case(cls, case: Case) -> Self:
        """Wrap a single in-memory problem."""
        scene = Scene.from_case(case)
        return cls(scene, ArrayLayout(scene.shape))

    def extract_ground_truth(self, reference: np.ndarray) -> np.ndarray | None:
        """Select the ground truth from one image, or an array in the input or output layout."""
        scene, output_layout, input_layout, input_bands = self
        if not scene.groups:
            return None
        if reference.ndim <= len(scene.shape):
            return reference
        bands = [group.bands[0] for group in scene.groups]
        if input_layout and reference.shape == input_layout.shape:
            planes = [input_layout.get_plane(reference, input_bands[band]) for band in bands]
        elif isinstance(output_layout, ArrayLayout) and reference.shape == output_layout.shape:
            planes = [output_layout.get_plane(reference, band) for band in bands]
        elif (image := reference.squeeze()).ndim <= len(scene.shape):
            return image
        else:
            shape = output_layout.shape if isinstance(output_layout, ArrayLayout) else scene.shape
            raise InputError(
                f"the reference has shape {reference.shape}, but the estimate has shape {shape}"
            )
        return np.stack(planes) if scene.is_series else planes[0]

    def arrange_labels(self, labels: np.ndarray | None) -> np.ndarray | None:
        """Convert a mask in the input's layout to (bands, height, width); keep any other."""
        layout = self.input_layout
        if labels is None or labels.ndim == 2 or not layout or labels.shape != layout.shape:
            return labels
        bands = range(math.prod(layout.band_shape))
        return np.stack([layout.get_plane(labels, band) for band in bands])

    def allocate_output(self) -> tuple[np.ndarray, Sink]:
        """Return an uninitialised output array and a sink that writes to it."""
        if isinstance(self.output_layout, MatrixLayout):
            matrices = np.empty(self.output_layout.output_shape, np.complex64)
            return matrices, MatrixArraySink(self.output_layout, lambda: matrices)
        values = np.empty(self.output_layout.shape, np.float32)
        return values, ArraySink(self.output_layout, lambda: values)


@dataclass
class Request:
    """The validated arguments that all solving functions share."""

    solver: SolverSettings
    device: Device
    seed: int
    full: bool
    uncertainty: bool
    reference: ArrayInput | None
    save_iterates: Sequence[int]
    regions: ArrayInput | None = None

    def __post_init__(self) -> None:
        self.execution_settings = CommandSettings(device=str(self.device), seed=self.seed)
        if np.ndim(self.save_iterates) != 1:
            raise ParameterError(
                "save_iterates", self.save_iterates, "must be a list of iterations"
            )
        check_requested_outputs(self.solver, self.save_iterates, self.uncertainty)
        self.region_labels = None
        if self.regions is not None:
            labels = to_numeric_array(self.regions, range(2, 5), "regions")
            self.region_labels = convert_labels(labels)
        is_scored = self.reference is not None or self.regions is not None
        self.needs_record = self.full or is_scored or len(self.save_iterates) > 0
        self.returns_result = self.needs_record or self.uncertainty

    def resolve_device(self, argument: object) -> torch.device:
        """Return the solver's device. "auto" selects that of `argument`, if it is a CUDA tensor."""
        name = self.execution_settings.device
        if name == "auto" and isinstance(argument, torch.Tensor) and argument.is_cuda:
            name = str(argument.device)
        return select_device(name)

    def run(
        self,
        argument: object,
        values: np.ndarray,
        batch_ndim: int,
        prepare_input: Callable[[np.ndarray], PreparedInput],
    ) -> Output:
        """Solve each item along the first `batch_ndim` axes of `values` independently.

        `argument` is the caller's original input. If it is a tensor, the outputs are tensors on
        its device.
        """
        input_device = argument.device if isinstance(argument, torch.Tensor) else None
        device = self.resolve_device(argument)
        batch_shape = values.shape[: max(0, batch_ndim)]
        references = self._split_reference(batch_shape)
        results = [
            self._solve_item(prepare_input(values[index]), references[index], device)
            for index in np.ndindex(batch_shape)
        ]
        result = stack_results(results, batch_shape) if batch_shape else results[0]
        if input_device is None:
            return result if self.returns_result else result.estimate
        tensors = convert_arrays(result, lambda array: torch.from_numpy(array).to(input_device))
        return tensors if self.returns_result else tensors.estimate

    def _split_reference(
        self, batch_shape: tuple[int, ...]
    ) -> dict[tuple[int, ...], np.ndarray | None]:
        """Map each batch index to its reference in [0, 1]."""
        if self.reference is None:
            return dict.fromkeys(np.ndindex(batch_shape))
        reference = to_numeric_array(self.reference, range(1, 6), "reference")
        if reference.ndim == 2:  # A single image applies to every item.
            reference = np.broadcast_to(reference, (*batch_shape, *reference.shape))
        if reference.shape[: len(batch_shape)] != batch_shape:
            raise InputError(
                f"the reference has shape {reference.shape}, but the batch has shape {batch_shape}"
            )
        return {
            index: to_unit_range(reference[index], "reference") for index in np.ndindex(batch_shape)
        }

    def _solve_item(
        self, prepared: PreparedInput, reference: np.ndarray | None, device: torch.device
    ) -> Result[np.ndarray]:
        estimate, sink = prepared.allocate_output()
        bounds = [prepared.allocate_output() for _ in range(2 * self.uncertainty)]
        store, rows, history = MemoryStore(), [], []

        def run_pipeline(scene: Scene, observer: Observer) -> list[SolveSummary]:
            pipeline = Pipeline(scene, self.solver, device, self.seed, observer)
            summaries = pipeline.run(sink, [bound_sink for _, bound_sink in bounds])
            emit_status_warnings(summaries)
            return summaries

        if self.returns_result:
            ground_truth = None if reference is None else prepared.extract_ground_truth(reference)
            with ExitStack() as stack:
                recorder = create_recorder(
                    prepared.scene,
                    ground_truth,
                    self.solver,
                    self.save_iterates,
                    store,
                    stack,
                    prepared.arrange_labels(self.region_labels),
                )
                record = recorder.build_record(run_pipeline(recorder.scene, recorder))
            rows, history = recorder.get_table_rows(record), record["history"]
        else:
            run_pipeline(prepared.scene, Observer())
        return Result(
            estimate,
            np.stack([values for values, _ in bounds]) if bounds else None,
            pd.DataFrame(rows).drop(columns="image", errors="ignore"),
            pd.DataFrame(history),
            {t: _reshape_iterate(iterate, estimate) for t, iterate in store.iterates.items()},
            store.layers,
        )


def emit_status_warnings(summaries: Sequence[SolveSummary]) -> None:
    """Warn of the statuses `max_iterations` and `poor_fit`."""
    if not all(summary.converged for summary in summaries):
        is_sampled = any("r_hat" in summary.diagnostics for summary in summaries)
        alternative = ", or its chains need more samples (see r_hat)" * is_sampled
        emit_warning(f"the solver reached its iteration limit T before its tolerance{alternative}")
    if reason := describe_poor_fit(summaries):
        emit_warning(f"poor_fit: the estimate contradicts the data: {reason}")


def emit_warning(message: str) -> None:
    """Issue a `RuntimeWarning` that is attributed to the first caller outside this package."""
    package_directory, level, frame = str(Path(__file__).parents[1]), 1, inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(package_directory):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def _reshape_iterate(iterate: np.ndarray, estimate: np.ndarray) -> np.ndarray:
    """Add the singleton band axis that `estimate` may have inherited from the input."""
    is_compatible = iterate.squeeze().shape == estimate.squeeze().shape
    return iterate.reshape(estimate.shape) if is_compatible else iterate

"""Simulation of measurements from a clean image."""

from collections.abc import Mapping, Sequence
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from speckle_runner.api.result import stack_batch
from speckle_runner.api.types import Array, ArrayInput
from speckle_runner.api.validation import (
    get_batch_shape,
    reject_unused_keys,
    to_numeric_array,
    validate_arguments,
)
from speckle_runner.errors import ParameterError
from speckle_runner.io.arrays.images import to_unit_range
from speckle_runner.settings.base import TaskSettings
from speckle_runner.settings.insar import Insar
from speckle_runner.settings.polsar import Polsar
from speckle_runner.settings.run import CommandSettings
from speckle_runner.settings.tasks import Gamma, Holography, SimulatedMultilook
from speckle_runner.tasks import registry

type SimulationOutput = Array | Tensor | Mapping[str, Array | Tensor]


@overload
def simulate[T: (Array, Tensor)](
    picture: T | Sequence[Any], task: Gamma | Polsar | Insar, *, seed: int = ...
) -> T: ...
@overload
def simulate[T: (Array, Tensor)](
    picture: T | Sequence[Any], task: SimulatedMultilook | Holography, *, seed: int = ...
) -> dict[str, T]: ...
@overload
def simulate(picture: ArrayInput, task: TaskSettings, *, seed: int = ...) -> SimulationOutput: ...
@validate_arguments
def simulate(picture: ArrayInput, task: TaskSettings, *, seed: int = 0) -> SimulationOutput:
    """Simulate speckled measurements of a clean image, as the command's `images=` does.

    Parameters
    ----------
    picture : array or tensor of shape (..., height, width)
        A greyscale image: floats in [0, 1], or unsigned integers. For `Signal` the shape is
        (..., samples). Up to two leading axes are batch axes.
    task : TaskSettings
        The measurement model, such as `Ormm(rate=0.25)` or `Sar(L=4)`.
    seed : int, default 0
        Seed of the noise and of the sensing matrix, from 0 to 2³² - 1. The items of a batch share
        the matrix.

    Returns
    -------
    array, tensor or dict
        The data that `save_measurements=true` writes. The multilook tasks and `Holography` return
        a dict for `reconstruct`. The other tasks return one array for `despeckle`,
        `despeckle_series`, `despeckle_covariance`, `filter_interferogram` or `restore`.
        If `picture` is a tensor, all
        numeric outputs are tensors on its device, in single precision.

    Raises
    ------
    InputError
        If `picture` is not a greyscale image in the valid range, `task` cannot simulate, or a
        field of `task` has no effect in a simulation.

    Examples
    --------
    >>> import numpy as np
    >>> import speckle_runner as sr
    >>> image = np.full((32, 32), 0.5)
    >>> sr.simulate(image, sr.Sar(L=4)).shape
    (32, 32)
    >>> sr.simulate(image, sr.Ormm(rate=0.25, block=8, L=10))["y"].shape
    (16, 16, 10)
    """
    if not isinstance(task, TaskSettings):
        raise ParameterError(
            "task", task, "must be a settings object, such as Ormm(rate=0.25) or Sar(L=4)"
        )
    input_only_keys = dict.fromkeys(task.input_keys, "in a simulation")
    reject_unused_keys(task.get_ignored_key_messages() | task.format_ignored_keys(input_only_keys))
    values = to_numeric_array(picture, range(task.dimensions, task.dimensions + 3), "picture")
    batch_shape = get_batch_shape(values, task.dimensions)
    items: list[Any] = []
    for index in np.ndindex(batch_shape):
        ground_truth = to_unit_range(values[index], "picture")
        simulation = registry.simulate(task, ground_truth, CommandSettings(seed=seed).seed)
        if simulation.get_measurements is None:
            raise ParameterError("task", task.name, "does not export its measurements")
        items.append(simulation.get_measurements())

    def stack_items(arrays: list[np.ndarray]) -> np.ndarray:
        return stack_batch(arrays, batch_shape) if batch_shape else arrays[0]

    def match_input_type(array: np.ndarray) -> Array | Tensor:
        if isinstance(picture, Tensor) and array.dtype.kind != "U":
            dtype = {"f": np.float32, "c": np.complex64}.get(array.dtype.kind, array.dtype)
            return torch.from_numpy(array.astype(dtype, copy=False)).to(picture.device)
        return array

    if isinstance(items[0], np.ndarray):
        return match_input_type(stack_items(items))
    # A depends only on the seed, so the first item's applies to the whole batch.
    arrays = items[0] | {"y": stack_items([item["y"] for item in items])}
    return {name: match_input_type(array) for name, array in arrays.items()}

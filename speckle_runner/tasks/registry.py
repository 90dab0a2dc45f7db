"""Dispatch from task settings to code: a built-in module, or the settings' own methods."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import cast

import numpy as np

from speckle_runner.errors import ParameterError
from speckle_runner.io.input_group import InputGroup
from speckle_runner.settings.base import TaskSettings, find_implementation
from speckle_runner.settings.insar import Insar
from speckle_runner.settings.polsar import Polsar
from speckle_runner.settings.series import Series
from speckle_runner.settings.simulation_limits import check_simulation_size
from speckle_runner.settings.tasks import Holography, Intensity, Multilook, Sar, SimulatedMultilook
from speckle_runner.tasks.case import Case
from speckle_runner.tasks.scene import Scene, Simulation

TASK_MODULES: dict[type, str] = {
    Holography: "holography",
    Insar: "insar.task",
    Intensity: "restoration",
    Multilook: "multilook.task",
    Polsar: "polsar.task",
    Sar: "sar",
    Series: "series.task",
    SimulatedMultilook: "multilook.task",
}
"""The modules of this package that define `simulate(settings, image, rng, seed)` and
`load(settings, source)`. Each is imported on first use, with the libraries that it needs.
"""


def simulate(task: TaskSettings, picture: np.ndarray, seed: int) -> Simulation:
    """Simulate the measurements of a ground-truth image.

    Parameters
    ----------
    task : TaskSettings
        The settings of a built-in or custom task.
    picture : ndarray of shape (height, width) or (length,)
        The ground truth, in [0, 1].
    seed : int
        The noise depends only on this seed and on the pixel values of `picture`.

    Returns
    -------
    Simulation
        The measurements, and a function that builds their scene.
    """
    check_simulation_size(task, picture.size)
    # Quantised to 16 bits, so that an image gets the same noise from any file format.
    digest = hashlib.sha256(np.rint(picture * 65535).astype("<u2").tobytes()).digest()
    rng = np.random.default_rng([seed, *digest[:8]])
    simulated = _get_task_function(task, "simulate")(picture, rng, seed)
    if isinstance(simulated, Case):
        return Simulation(simulated.measurements, partial(Scene.from_case, simulated))
    return cast(Simulation, simulated)


@contextmanager
def load(task: TaskSettings, path: Path | InputGroup) -> Iterator[Scene]:
    """Open measured data as a scene.

    Parameters
    ----------
    task : TaskSettings
        The settings of a built-in or custom task.
    path : Path or InputGroup
        The input file, or one element of `task.find_input_groups` for a multi-file task.

    Yields
    ------
    Scene
        The analysed input. Its files stay open until the context exits.
    """
    loaded = _get_task_function(task, "load")(path)
    if isinstance(loaded, Case):
        yield Scene.from_case(loaded)
    else:
        with cast(AbstractContextManager[Scene], loaded) as scene:
            yield scene


def _get_task_function(task: TaskSettings, name: str) -> Callable[..., object]:
    if method := getattr(task, name, None):
        return cast(Callable[..., object], method)
    if module_name := find_implementation(task, TASK_MODULES):
        return partial(getattr(import_module(f".{module_name}", __package__), name), task)
    raise ParameterError("task", task.name, f"{type(task).__name__} has no method {name}")

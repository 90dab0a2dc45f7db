"""Settings of the paper's trained baselines, and the selection of their weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import override

from safetensors import safe_open

from speckle_runner.errors import ParameterError
from speckle_runner.io.files import wrap_read_errors
from speckle_runner.settings.base import SolverSettings, TaskSettings
from speckle_runner.settings.priors import BUNDLED_WEIGHTS_DIRECTORY
from speckle_runner.settings.tasks import Brmm, SimulatedMultilook


def format_training_arguments(network: str, task: SimulatedMultilook) -> str:
    """Return the `speckle-train` arguments for `task`, which weights store as `trained_for`."""
    if task.sigma_z:
        raise ParameterError(
            "task.sigma_z",
            task.sigma_z,
            f"{network} has no model of additive noise; use solver=auto",
        )
    for key in ("kernel", "matrix_per_look"):
        if value := getattr(task, key, None):
            reason = f"{network} supports only the paper's matrices; use solver=auto"
            raise ParameterError(f"task.{key}", value, reason)
    # GRMM reduces to ORMM.
    rate = task.row_count / task.block**2
    matrix = "brmm" if isinstance(task, Brmm) else f"ormm task.rate={rate:g}"
    arguments = f"network={network} task={matrix} task.L={task.L} task.block={task.block}"
    return arguments + " task.complex=true" * task.complex


def _read_training_arguments(path: Path) -> str:
    with wrap_read_errors(path, "safetensors weights"), safe_open(path, "numpy") as file:
        metadata: dict[str, str] = file.metadata() or {}
    return metadata.get("trained_for", "an unknown task")


@dataclass
class Baseline(SolverSettings):
    """A baseline network of the paper, trained for one type of A and one number of looks.

    Parameters
    ----------
    weights : str, optional
        A weights file from `speckle-train`. By default, the bundled weights that match the task.
    """

    models = ("multilook",)

    weights: str | None = None

    @override
    def check_task(self, task: TaskSettings) -> None:
        if isinstance(task, SimulatedMultilook):
            self.find_weights(task)

    def find_weights(self, task: SimulatedMultilook) -> Path:
        """Return the weights file for `task`, or raise an error that gives the training command."""
        expected = format_training_arguments(self.name, task)
        bundled = BUNDLED_WEIGHTS_DIRECTORY.glob(f"{self.name}_*")
        for path in [Path(self.weights)] if self.weights else bundled:
            if _read_training_arguments(path) == expected:
                return path
        remedy = (
            f"Run `speckle-train {expected} output=DIR`, "
            "then set solver.weights=DIR/weights.safetensors"
        )
        if self.weights:
            actual = _read_training_arguments(Path(self.weights))
            reason = f"the network was trained for {actual}. {remedy}"
            raise ParameterError("solver.weights", self.weights, reason)
        raise ParameterError("solver", self.name, f"has no weights for this task. {remedy}")


@dataclass
class DnCnn(Baseline):
    """The paper's DnCNN baseline, `x = DnCNN(mean_l |Aᴴ y_l|)`.

    Parameters
    ----------
    weights : str, optional
        A weights file from `speckle-train`. By default, the bundled weights that match the task.
    """

    name = "dncnn"


@dataclass
class IstaNet(Baseline):
    """The paper's ISTANet-M² baseline: unrolled, learned stages `x ← prox(x - ρ ∇f(x))`.

    Parameters
    ----------
    weights : str, optional
        As in `DnCnn`.
    """

    name = "istanet"


@dataclass
class IstaNetPlus(Baseline):
    """The paper's ISTANet-M²+ baseline: `IstaNet` with a learned gain `α_t` on each stage.

    Parameters
    ----------
    weights : str, optional
        As in `DnCnn`.
    """

    name = "istanet_plus"

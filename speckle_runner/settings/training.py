"""Settings of `speckle-train`. The YAML files in `conf/` document each key."""

from dataclasses import dataclass
from pathlib import Path
from typing import override

from speckle_runner.errors import ParameterError
from speckle_runner.settings.base import TaskSettings
from speckle_runner.settings.baselines import format_training_arguments
from speckle_runner.settings.priors import BUNDLED_DESPECKLERS, BUNDLED_WEIGHTS_DIRECTORY
from speckle_runner.settings.run import CommandSettings
from speckle_runner.settings.series import Series
from speckle_runner.settings.tasks import SimulatedMultilook

MIN_CROP_SIZE = 32
# These networks serve all tasks; a baseline is trained for one.
GENERAL_NETWORKS = ("despeckler", "small", "estimator")
DEFAULT_WEIGHTS = {
    "despeckler": BUNDLED_DESPECKLERS["base"],
    "estimator": BUNDLED_WEIGHTS_DIRECTORY / "estimator.safetensors",
}


@dataclass
class TrainingSettings(CommandSettings):
    """A network, its training data and the optimisation parameters."""

    network: str = "despeckler"
    task: TaskSettings | None = None
    """The simulation that a baseline is trained for; or, with `input`, how the files are read."""
    images: str | None = None
    input: str | list[str] | None = None
    validation: str | None = None
    start: str | None = None
    teacher: str | None = None
    steps: int = 48_000
    batch: int | None = None
    crop: int = 96
    learning_rate: float = 5e-4
    checkpoint_every: int = 500
    bfloat16: bool = True

    @override
    def check(self) -> None:
        super().check()
        self.require_choice("network", *GENERAL_NETWORKS, "dncnn", "istanet", "istanet_plus")
        self.require_positive("steps", "batch", "learning_rate", "checkpoint_every")
        if self.teacher and self.network not in ("despeckler", "small"):
            raise ParameterError("teacher", self.teacher, "requires network=despeckler or small")
        if self.start == "default" and self.network not in DEFAULT_WEIGHTS:
            reason = f"network={self.network} requires a weights file"
            raise ParameterError("start", self.start, reason)
        if self.input is not None:
            self._check_input()
        if self.network in GENERAL_NETWORKS:
            self.require("crop", self.crop >= MIN_CROP_SIZE, f"at least {MIN_CROP_SIZE}")
            if self.task and not self.input:
                reason = f"the {self.network} is trained for all tasks; remove task="
                raise ParameterError("task", self.task.name, reason)
            return
        if not isinstance(self.task, SimulatedMultilook):
            raise ParameterError("network", self.network, "requires task=ormm or task=brmm")
        is_multiple = self.crop > 0 and self.crop % self.task.block == 0
        self.require("crop", is_multiple, f"a multiple of task.block={self.task.block}")
        format_training_arguments(self.network, self.task)  # Rejects additive noise.

    def _check_input(self) -> None:
        self.require("input", bool(self.input), "a file, a directory or a glob")
        is_despeckler = self.network in ("despeckler", "small")
        self.require("network", is_despeckler, "despeckler or small with input=")
        self.require("task", isinstance(self.task, Series), "omitted with input=")
        for key in ("images", "teacher"):
            self.require(key, not getattr(self, key), "omitted with input=")

    @property
    def start_path(self) -> Path | None:
        """The initial weights file, where `default` is the bundled one of `network`."""
        if self.start == "default":
            return DEFAULT_WEIGHTS[self.network]
        return Path(self.start) if self.start else None

    @property
    def batch_size(self) -> int:
        """`batch`, or the network's default on a CPU."""
        return self.batch or (12 if self.network in ("despeckler", "small") else 8)

    @property
    def teacher_path(self) -> Path | None:
        """The teacher's weights file, where `default` is the bundled despeckler."""
        if self.teacher == "default":
            return BUNDLED_DESPECKLERS["base"]
        return Path(self.teacher) if self.teacher else None

    @property
    def trained_for(self) -> str:
        """The arguments that identify the network and its task, stored with the weights."""
        if isinstance(self.task, SimulatedMultilook):
            return format_training_arguments(self.network, self.task)
        return f"network={self.network}"

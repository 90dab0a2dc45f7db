"""Settings of one run. `conf/config.yaml` documents each key."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import override

from speckle_runner.errors import InputError, ParameterError
from speckle_runner.settings import baselines, insar, polsar, series, solvers, window_filters
from speckle_runner.settings.base import Settings, SolverSettings, TaskSettings
from speckle_runner.settings.simulation_limits import check_simulation_size

AUXILIARY_FILE_KEYS = ("task.mask", "task.kernel", "task.regions", "solver.weights")
# A resumed run compares the contents of the files that these keys name, not their paths.
PATH_KEYS = (
    "images",
    "input",
    "reference",
    *AUXILIARY_FILE_KEYS,
    "validation",
    "start",
    "output",
    "data_dir",
)
# These keys select directories and the device, and do not affect the result.
EXECUTION_KEYS = ("output", "data_dir", "device")

BUILT_IN_SOLVERS: dict[str, type[SolverSettings]] = {
    solver.name: solver
    for solver in (
        vars(solvers)
        | vars(window_filters)
        | vars(baselines)
        | vars(series)
        | vars(polsar)
        | vars(insar)
    ).values()
    if isinstance(solver, type) and issubclass(solver, SolverSettings) and hasattr(solver, "name")
}


@dataclass
class CommandSettings(Settings):
    """The keys that every command has: `output`, `data_dir`, `seed` and `device`."""

    output: str | None = None
    data_dir: str = "."
    seed: int = 0
    device: str = "auto"

    @override
    def check(self) -> None:
        self.require("seed", 0 <= self.seed < 2**32, "an integer from 0 to 2³² - 1")
        is_valid_device = re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device) is not None
        self.require("device", is_valid_device, "auto, cpu, cuda or cuda:N")
        is_url = re.match(r"\w[\w+.-]+://|/vsi\w+/", self.output or "") is not None
        self.require("output", self.output != "" and not is_url, "a local directory")

    def to_flat_dict(self) -> dict[str, object]:
        """Return all values by dotted key. The keys `task` and `solver` map to their names."""
        values: dict[str, object] = {}
        for key, value in vars(self).items():
            if isinstance(value, TaskSettings | SolverSettings):
                values[key] = value.name
                values |= {f"{key}.{name}": item for name, item in asdict(value).items()}
            else:
                values[key] = value
        return values

    def get_result_settings(self) -> dict[str, object]:
        """Return the values that a resumed run must match. Files are compared by hash instead."""
        excluded = (*PATH_KEYS, *EXECUTION_KEYS)
        return {key: value for key, value in self.to_flat_dict().items() if key not in excluded}


@dataclass
class RunSettings(CommandSettings):
    """A task, a solver, their data (`images` or `input`) and the optional outputs."""

    task: TaskSettings = field(kw_only=True)
    solver: SolverSettings = field(kw_only=True)
    images: str | None = None
    input: str | list[str] | None = None
    reference: str | None = None
    crop: list[int] | None = None
    save_measurements: bool = False
    save_iterates: list[int] = field(default_factory=list)
    uncertainty: bool = False
    cog: bool = True

    @override
    def check(self) -> None:
        super().check()
        task = self.task
        for key in ("images", "input", "reference"):
            self.require(key, getattr(self, key) not in ("", []), "a file, a directory or a glob")
        if self.images and self.input:
            raise InputError("images= simulates and input= reads measurements: give only one")
        if self.reference and not self.input:
            reason = "requires input=; a simulation is scored against images="
            raise ParameterError("reference", self.reference, reason)
        for key in ("save_measurements", "crop") if self.input else ():
            if value := getattr(self, key):
                raise ParameterError(key, value, "applies only to a simulation, not with input=")
        self.require_box("crop")
        if self.input and not task.input_suffixes:
            reason = "only simulates; read input= with task=multilook"
            raise ParameterError("task", task.name, reason)
        if not self.input and not task.image_suffixes:
            reason = f"requires input=FILE ({', '.join(task.input_suffixes)})"
            raise ParameterError("task", task.name, reason)
        if not self.input:
            check_simulation_size(task)
        check_solver_model(self.solver, task.model, f"task={task.name}")
        check_requested_outputs(self.solver, self.save_iterates, self.uncertainty)
        self.solver.check_task(task)

    @override
    def get_non_default_keys(self) -> list[str]:
        nested_keys = [
            f"{settings.group}.{key}"
            for settings in (self.task, self.solver)
            for key in settings.get_non_default_keys()
        ]
        return [*super().get_non_default_keys(), *nested_keys]

    @override
    def get_result_settings(self) -> dict[str, object]:
        unused = {f"task.{key}" for key in self.task.simulation_keys if self.input}
        values = super().get_result_settings()
        return {key: value for key, value in values.items() if key not in unused}

    @override
    def get_ignored_key_messages(self) -> dict[str, str]:
        task = self.task
        unused = dict.fromkeys(task.input_keys, "in a simulation")
        if self.input:
            unused = dict.fromkeys(task.simulation_keys, "with input=")
            if not self.reference:
                unused |= dict.fromkeys(task.scoring_keys, "without reference=")
        return (
            task.get_ignored_key_messages()
            | task.format_ignored_keys(unused)
            | self.solver.get_ignored_key_messages()
        )


def check_solver_model(solver: SolverSettings, model: str, subject: str) -> None:
    """Reject a solver that does not support `model`. The message calls the problem `subject`."""
    if model not in solver.models:
        names = ", ".join(name for name, cls in BUILT_IN_SOLVERS.items() if model in cls.models)
        reason = f"does not support {subject}; the supported solvers are {names}"
        raise ParameterError("solver", solver.name, reason)


def check_requested_outputs(
    solver: SolverSettings, save_iterates: Sequence[int], uncertainty: bool
) -> None:
    """Reject a request for iterates or intervals that `solver` does not produce."""
    last_iteration = getattr(solver, "T", None) or float("inf")
    if not all(0 <= iteration <= last_iteration for iteration in save_iterates):
        reason = f"must be iterations from 0 to {last_iteration}"
        raise ParameterError("save_iterates", save_iterates, reason)
    if uncertainty and not solver.tells_spread:
        prior = " with solver.prior=tv" * (getattr(solver, "prior", None) == "tv")
        raise InputError(
            f"uncertainty=true: solver={solver.name}{prior} gives no intervals. The default "
            "solvers of the multilook tasks, holography, sar, series, inpainting and deblur do, "
            "as do bcd and bcd_log"
        )

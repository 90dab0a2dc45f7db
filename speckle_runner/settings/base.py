"""Base classes of task and solver settings."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from numbers import Integral
from pathlib import Path
from typing import ClassVar, Self

from speckle_runner.errors import ParameterError
from speckle_runner.io.files import find_files
from speckle_runner.io.input_group import InputGroup

IMAGE_SUFFIXES = (".png", ".tif", ".tiff", ".jpg", ".jpeg", ".bmp", ".npy")
NUMERIC_TYPES = (int, float, int | None, float | None)


@dataclass
class Settings:
    """A dataclass whose fields are configuration keys, validated on construction.

    Attributes
    ----------
    group : str
        The prefix of the command-line keys, such as `task` in `task.L`; empty for top-level keys.
    """

    group: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type in NUMERIC_TYPES and value is not None:
                self.require(
                    field.name, not isinstance(value, str), f"a number, not the string {value!r}"
                )
            self.require(field.name, not isinstance(value, float) or math.isfinite(value), "finite")
        self.check()

    def check(self) -> None:
        """Validate the fields. Subclasses override this hook, which runs on construction.

        Raises
        ------
        InputError
            If a value, or a combination of values, is invalid.
        """

    def idle_keys(self) -> dict[str, str]:
        """List the keys that have no effect, given the values of the other keys.

        Subclasses override this hook. A run that sets such a key is rejected.

        Returns
        -------
        dict of str to str
            For each field name, the condition that completes "has no effect", such as
            "without solver.R=wavelet".
        """
        return {}

    def get_non_default_keys(self) -> list[str]:
        """Return the names of the fields whose values differ from their defaults."""
        defaults = {
            field.name: field.default
            if field.default_factory is MISSING
            else field.default_factory()
            for field in fields(self)
        }
        return [key for key, default in defaults.items() if getattr(self, key) != default]

    def get_ignored_key_messages(self) -> dict[str, str]:
        """Return an error message, by dotted key, for each key that is set but has no effect."""
        return self.format_ignored_keys(self.idle_keys())

    def format_ignored_keys(self, unused: Mapping[str, str]) -> dict[str, str]:
        """Return such messages for `unused`, which has the format of `idle_keys`."""
        dotted = {key: self._qualify_key(key) for key in self.get_non_default_keys()}
        return {
            name: f"{name}={getattr(self, key)} has no effect {unused[key]}"
            for key, name in dotted.items()
            if key in unused
        }

    def _qualify_key(self, key: str) -> str:
        return f"{self.group}.{key}" if self.group else key

    def require(self, key: str, condition: bool, requirement: str) -> None:
        """Reject the value of a field unless a condition holds.

        Parameters
        ----------
        key : str
            The field name.
        condition : bool
            Whether the value is valid.
        requirement : str
            The text that completes "must be", such as "at least 2".

        Raises
        ------
        ParameterError
            If `condition` is false.
        """
        if not condition:
            raise ParameterError(
                self._qualify_key(key), getattr(self, key), f"must be {requirement}"
            )

    def require_positive(self, *keys: str) -> None:
        """Raise `ParameterError` unless each of the fields `keys` is positive or None."""
        for key in keys:
            self.require(key, getattr(self, key) is None or getattr(self, key) > 0, "positive")

    def require_box(self, key: str) -> None:
        """Raise `ParameterError` unless the field `key` is [column, row, width, height] or None."""
        box = getattr(self, key)
        if box is None:
            return
        has_four_integers = len(box) == 4 and all(isinstance(item, Integral) for item in box)
        is_valid = has_four_integers and min(box[:2]) >= 0 and min(box[2:]) >= 1
        self.require(key, is_valid, "[column,row,width,height]")

    def require_choice(self, key: str, *choices: str | None) -> None:
        """Raise `ParameterError` unless the field `key` equals one of `choices`."""
        names = ", ".join(choice for choice in choices if choice)
        self.require(key, getattr(self, key) in choices, f"one of {names}")


@dataclass
class TaskSettings(Settings):
    """Base class of tasks, which build a problem from a ground-truth image or a measured file.

    A subclass is a dataclass. Its fields are its parameters, and become the keys `task.NAME`.
    It sets the class attributes below.

    Attributes
    ----------
    name : str
        The value of `task=`. Required.
    model : {"multilook", "sar", "series", "polsar", "insar", "inverse", "signal"}
        The measurement model, which determines the applicable solvers. Required.
    image_suffixes : tuple of str
        The file suffixes that `images=` selects in a directory; empty if the task cannot simulate.
    input_suffixes : tuple of str
        The file suffixes that `input=` selects in a directory; empty if the task only simulates.
    simulation_keys : tuple of str
        The fields that apply only to a simulation. They are rejected with `input=`.
    input_keys : tuple of str
        The fields that apply only with `input=`.
    file_keys : tuple of str
        The fields that apply only to an input or result file. The Python API has no such keyword.
    rejected_keys : tuple of str
        Inherited fields that must keep their defaults. The Python API has no such keyword.
    scoring_keys : tuple of str
        The fields that apply only if there is a ground truth.
    dimensions : int
        2 for images, 1 for signals.
    default_image : str
        The ground truth that is simulated if neither `images=` nor `input=` is given.

    Notes
    -----
    A custom task defines one or both of these methods, each of which returns a `Case`:

    `simulate(image, rng, seed)`
        Simulate measurements of `image`, an array of shape (height, width). Draw the noise from
        the NumPy generator `rng`, and anything that all images share, such as A, from `seed`.
    `load(path)`
        Read the measurements in the file `path`.

    `speckle_runner.tasks.registry` maps the built-in tasks to their implementations.
    """

    group = "task"
    name: ClassVar[str]
    model: ClassVar[str]
    image_suffixes: ClassVar[tuple[str, ...]] = IMAGE_SUFFIXES
    input_suffixes: ClassVar[tuple[str, ...]] = ()
    simulation_keys: ClassVar[tuple[str, ...]] = ()
    input_keys: ClassVar[tuple[str, ...]] = ()
    file_keys: ClassVar[tuple[str, ...]] = ()
    rejected_keys: ClassVar[tuple[str, ...]] = ()
    scoring_keys: ClassVar[tuple[str, ...]] = ()
    dimensions: ClassVar[int] = 2
    default_image: ClassVar[str] = "builtin:camera"

    def check_input(self, path: Path) -> None:
        """Raise `InputError` if `path`, the value of `input=`, is known to be unsupported."""

    def find_inputs(self, pattern: str) -> list[Path]:
        """Return the files that `pattern`, the value of `input=`, selects."""
        return find_files("input", pattern, self.input_suffixes)

    def find_input_groups(self, pattern: str) -> list[InputGroup]:
        """Return the inputs that consist of several files; if none, `find_inputs` applies."""
        return []

    def group_inputs(self, files: dict[str, Path]) -> list[InputGroup]:
        """Group the `files` that a list enumerates; if none is returned, each is one input."""
        return []

    def split_input(self, path: Path) -> dict[str, Path]:
        """Return the subdatasets of `path` that are separate inputs, by name; usually none."""
        return {}

    def list_dependent_files(self, path: Path) -> list[Path]:
        """Return every file that is read with `path`. A resumed run compares their hashes."""
        return [path]


@dataclass
class SolverSettings(Settings):
    """Base class of solvers, which yield a `Step` after each outer iteration.

    A subclass is a dataclass. Its fields are its parameters, and become the keys `solver.NAME`.
    It sets the class attributes below.

    Attributes
    ----------
    name : str
        The value of `solver=`. Required.
    models : tuple of str
        The supported values of `TaskSettings.model`. Required.
    halo : int
        The context, in pixels, that each side of a tile needs when a scene is tiled. The default,
        32, covers a window filter and the smoothing radius of `bcd`.

    Notes
    -----
    A custom solver defines the first of these methods, and optionally the second:

    `solve(problem, generator)`
        Yield a `Step` after each outer iteration. Draw random numbers from `generator`, a
        `torch.Generator`.
    `for_scene(samples, generator)`
        Return these settings with every automatic parameter resolved from `samples`, a sequence
        of problems. It is called once for a scene, before any tile is solved.

    `speckle_runner.solvers.registry` maps the built-in solvers to their implementations.
    """

    group = "solver"
    name: ClassVar[str]
    models: ClassVar[tuple[str, ...]]
    halo: ClassVar[int] = 32

    @property
    def tells_spread(self) -> bool:
        """Whether the last `Step` has a `spread`, which `uncertainty=true` requires."""
        return False

    def enable_intervals(self) -> Self:
        """Return the settings to solve with if `uncertainty=true`; by default, these."""
        return self

    def check_task(self, task: TaskSettings) -> None:
        """Raise `InputError` if the settings `task` are incompatible with this solver."""


def find_implementation[Implementation](
    settings: Settings, implementations: Mapping[type, Implementation]
) -> Implementation | None:
    """Return the entry for the class of `settings` or its nearest base class, or else None."""
    classes = type(settings).__mro__
    return next((implementations[cls] for cls in classes if cls in implementations), None)

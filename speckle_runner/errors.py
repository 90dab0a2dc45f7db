"""The exceptions that report unusable input.

Messages name parameters by their command-line keys, such as `task.L`. The Python API replaces these
with its keywords, such as `looks`, through `InputError.rename_parameters`.
"""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Self


class InputError(ValueError):
    """A setting, an array or a file cannot be used. The message names it and the cause."""

    def rename_parameters(self, names: Mapping[str, str]) -> None:
        """Replace each dotted key in the message that `names` maps to another name."""
        message = re.sub(r"\b\w+\.\w+", lambda match: names.get(match[0], match[0]), str(self))
        self.args = (message,)

    def add_prefix(self, prefix: str) -> Self:
        """Prepend context, such as a file name, to the message, and return this exception."""
        self.args = (f"{prefix}: {self}",)
        return self


class ParameterError(InputError):
    """A parameter has an invalid value.

    Parameters
    ----------
    parameter : str
        The command-line key, such as `task.L`, or the keyword of a Python function.
    value : object
        The rejected value.
    reason : str
        The violated requirement, such as "must be positive".
    """

    def __init__(self, parameter: str, value: object, reason: str) -> None:
        super().__init__(f"{parameter}={value}: {reason}")
        self.parameter = parameter
        self.value = str(value) if isinstance(value, PurePath) else value
        self.reason = reason

    def rename_parameters(self, names: Mapping[str, str]) -> None:
        """Replace the keys in the message and in `parameter`."""
        super().rename_parameters(names)
        self.parameter = names.get(self.parameter, self.parameter)

    def __reduce__(self) -> tuple[type[Self], tuple[str, object, str], dict[str, object]]:
        # Worker processes serialise exceptions, and `args` does not match the constructor.
        return type(self), (self.parameter, self.value, self.reason), {"args": self.args}


class FileFormatError(InputError):
    """A file is unreadable, or its contents violate its format."""


class NoValidDataError(InputError):
    """An image or a window contains no valid pixel."""


class ModelMismatchError(InputError):
    """The measurements contradict the measurement model."""


class ResourceLimitError(InputError):
    """A problem exceeds the available memory or a documented size limit."""


class OutputDirectoryError(InputError):
    """An output directory is locked, or belongs to a different run."""

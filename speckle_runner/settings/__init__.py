"""Settings of tasks, solvers and commands.

They are plain dataclasses that do not import PyTorch, so that validation and `--help` are fast.
The top-level package exports the built-in tasks and solvers.
"""

from speckle_runner.settings.base import Settings, SolverSettings, TaskSettings

__all__ = ["Settings", "SolverSettings", "TaskSettings"]

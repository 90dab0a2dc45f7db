"""The multilook tasks and their measurement file format."""

from speckle_runner.tasks.multilook.task import case_of

__all__ = ["case_of"]

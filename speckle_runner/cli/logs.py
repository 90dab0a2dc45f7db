"""Output of the package's log records on stderr."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import override

from tqdm import tqdm

from speckle_runner.io.urls import redact_urls

PACKAGE_LOGGER = logging.getLogger("speckle_runner")


class _StderrHandler(logging.Handler):
    """Writes `level: message` lines without corrupting active progress bars."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(f"{record.levelname.lower()}: {redact_urls(self.format(record))}", sys.stderr)


@contextmanager
def log_to_stderr(level: int = logging.NOTSET) -> Iterator[None]:
    """Print the package's records within the context. `NOTSET` keeps the logger's level."""
    previous_level, previous_handlers = PACKAGE_LOGGER.level, list(PACKAGE_LOGGER.handlers)
    # A sweep's job may run in the process of the command, which has a handler already.
    if not any(isinstance(handler, _StderrHandler) for handler in previous_handlers):
        PACKAGE_LOGGER.addHandler(_StderrHandler())
    PACKAGE_LOGGER.setLevel(level or previous_level)
    try:
        yield
    finally:
        PACKAGE_LOGGER.setLevel(previous_level)
        PACKAGE_LOGGER.handlers = previous_handlers

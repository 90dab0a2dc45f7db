"""Prefetching reads and deferring writes while the solver computes."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import override


class SynchronousIO:
    """Runs each operation immediately, in the calling thread."""

    def read[Value](self, operations: Iterable[Callable[[], Value]]) -> Iterator[Value]:
        """Yield the result of each read operation, in order."""
        return (operation() for operation in operations)

    def write(self, operation: Callable[[], None]) -> None:
        """Run a write operation after all earlier ones."""
        operation()


class BackgroundIO(SynchronousIO):
    """Runs all operations in one worker thread, because few file libraries are thread-safe.

    At most one read is prefetched and one write is pending, which bounds the memory.
    """

    def __init__(self, executor: ThreadPoolExecutor) -> None:
        self._executor = executor
        self._pending_write: Future[None] | None = None

    @override
    def read[Value](self, operations: Iterable[Callable[[], Value]]) -> Iterator[Value]:
        pending_reads: list[Future[Value]] = []
        for operation in operations:
            pending_reads.append(self._executor.submit(operation))
            if len(pending_reads) > 1:
                yield pending_reads.pop(0).result()
        if pending_reads:
            yield pending_reads.pop().result()

    @override
    def write(self, operation: Callable[[], None]) -> None:
        self.wait_for_write()
        self._pending_write = self._executor.submit(operation)

    def wait_for_write(self) -> None:
        """Block until the pending write completes, and re-raise its exception."""
        if self._pending_write:
            self._pending_write.result()


@contextmanager
def open_background_io(enabled: bool) -> Iterator[SynchronousIO]:
    """Yield a background scheduler if `enabled`; all operations are complete on exit."""
    if not enabled:
        yield SynchronousIO()
        return
    with ThreadPoolExecutor(1, "speckle-files") as executor:
        background_io = BackgroundIO(executor)
        yield background_io
        background_io.wait_for_write()

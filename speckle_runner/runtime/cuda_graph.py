"""Repeating a step of many small kernels as a CUDA graph, which costs one launch per step."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

# The largest difference between a replay and an eager step, as a fraction of that step's update.
MAX_RELATIVE_DIFFERENCE = 0.01


class StepRepeater:
    """Repeats a step eagerly on a CPU, and as a verified CUDA graph on a GPU.

    The step must always run the same kernels on the same buffers, and never synchronise. `state`
    lists every tensor that it updates and that the next step reads.
    """

    def __init__(self, state: Sequence[Tensor]) -> None:
        self._state = state
        self._graph: torch.cuda.CUDAGraph | None = None
        self._is_capture_pending = state[0].is_cuda

    def repeat_step(self, step: Callable[[], None], count: int) -> None:
        """Run `step` `count` times. It must be the same step in every call."""
        if self._is_capture_pending and count >= 2:
            self._is_capture_pending = False
            step()  # cuBLAS cannot initialise during a capture.
            self._graph = self._capture_and_verify(step)
            count -= 2
        run_step = step if self._graph is None else self._graph.replay
        for _ in range(count):
            run_step()

    def _capture_and_verify(self, step: Callable[[], None]) -> torch.cuda.CUDAGraph | None:
        """Take one eager step, and return its graph if a replay from the same state agrees."""
        initial_state = [tensor.clone() for tensor in self._state]
        graph, failure = None, "its replay differs from the eager step"
        try:
            graph = _capture_graph(step, self._state[0].device)
            graph.replay()
        except RuntimeError as error:
            graph, failure = None, str(error).partition("\n")[0]
        replayed_state = [tensor.clone() for tensor in self._state]
        for tensor, initial in zip(self._state, initial_state, strict=True):
            tensor.copy_(initial)
        step()
        if graph is not None and all(
            (replayed - eager).norm() <= MAX_RELATIVE_DIFFERENCE * (eager - initial).norm()
            for replayed, eager, initial in zip(
                replayed_state, self._state, initial_state, strict=True
            )
        ):
            return graph
        logger.warning("continuing without a CUDA graph, which is slower: %s", failure)
        return None


def _capture_graph(step: Callable[[], None], device: torch.device) -> torch.cuda.CUDAGraph:
    """Record the kernels of `step` without running them."""
    # A stream has one cuBLAS workspace, which is freed with any graph that was captured on it.
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
    torch.cuda.synchronize(device)
    # `torch.cuda.graph` would empty the allocator's cache, and stay on `stream` after a failure.
    with torch.cuda.stream(stream):
        # Other threads may use the device meanwhile.
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            step()
        finally:
            graph.capture_end()
    return graph

"""Limits on the keys that determine the size of a simulation."""

from speckle_runner.runtime.memory import require_memory
from speckle_runner.settings.base import TaskSettings
from speckle_runner.settings.polsar import Polsar
from speckle_runner.settings.series import Series
from speckle_runner.settings.tasks import Sar, SimulatedMultilook

MAX_SIMULATED_IMAGES = 10_000
"""The limit on the looks or dates of a simulation that draws a whole image for each."""
SERIES_BYTES_PER_PIXEL = 40
"""Five float64 arrays hold the ground truth, the measurements and their intermediate values."""


def check_simulation_size(task: TaskSettings, pixel_count: int = 1) -> None:
    """Raise `InputError` if `task` is too large to simulate for an image of `pixel_count`."""
    limit = f"at most {MAX_SIMULATED_IMAGES} in this simulation"
    if isinstance(task, Polsar) or (isinstance(task, Sar) and task.bandwidth):
        task.require("L", (task.L or 1) <= MAX_SIMULATED_IMAGES, limit)
    if isinstance(task, Series):
        task.require("dates", task.dates <= MAX_SIMULATED_IMAGES, limit)
        required_bytes = SERIES_BYTES_PER_PIXEL * task.dates * pixel_count
        require_memory(required_bytes, f"task.dates={task.dates} for this image")
    if isinstance(task, SimulatedMultilook):
        # Any image is padded to at least one block. The operator takes a few float32 looks' worth.
        required_bytes = 4 * (task.L + 8) * task.block**2
        require_memory(required_bytes, f"task.L={task.L} with task.block={task.block}")

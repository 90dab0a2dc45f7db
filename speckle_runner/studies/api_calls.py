"""Calls of the Python API on simulated measurements, for the benchmarks and the GPU check."""

from collections.abc import Callable
from functools import partial
from typing import Any

import speckle_runner as sr
from speckle_runner.operators.convolution import make_gaussian_kernel
from speckle_runner.settings.base import SolverSettings, TaskSettings
from speckle_runner.studies.timing import make_benchmark_image


def build_api_call(
    task: TaskSettings, solver: SolverSettings | str, side: int, device: str = "auto"
) -> Callable[[], object]:
    """Return a function that calls the API on simulated measurements of `task`."""
    return partial(get_api_function(task), simulate_measurements(task, side), solver, device=device)


def get_api_function(task: TaskSettings) -> Callable[..., Any]:
    """Return the function that solves a simulation of `task`, given its data and a solver."""
    functions: dict[str, Callable[..., Any]] = {
        "multilook": sr.reconstruct,
        "sar": partial(sr.despeckle, domain="amplitude"),
        "series": partial(sr.despeckle_series, domain="amplitude"),
        "polsar": sr.despeckle_covariance,
        "insar": sr.filter_interferogram,
    }
    kernel = make_gaussian_kernel(task.sigma).numpy() if isinstance(task, sr.Deblur) else None
    return functions.get(task.model, partial(sr.restore, kernel=kernel))


def simulate_measurements(task: TaskSettings, side: int) -> Any:
    """Simulate `task` on the benchmark image. A signal has `side`² / 16 samples."""
    ground_truth = make_benchmark_image(side)
    return sr.simulate(ground_truth if task.dimensions == 2 else ground_truth.ravel()[::16], task)

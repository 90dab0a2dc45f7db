"""Timing every task, solver and format, through both the command and the API."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import rasterio

import speckle_runner as sr
from speckle_runner.io.arrays.files import write_arrays
from speckle_runner.settings.base import TaskSettings
from speckle_runner.settings.run import BUILT_IN_SOLVERS
from speckle_runner.studies.api_calls import build_api_call, simulate_measurements
from speckle_runner.studies.common import COMMAND
from speckle_runner.studies.timing import (
    Rows,
    measure_usage,
    time_call,
    write_scene,
)

# Each task with its default solver. Only that solver is also timed on the larger input.
TASKS: tuple[tuple[TaskSettings, str], ...] = (
    (sr.Ormm(), "auto"),
    (sr.Grmm(rate=0.25), "auto"),
    (sr.Brmm(), "auto"),
    (sr.Holography(), "auto"),
    (sr.Sar(), "learned"),
    (sr.Series(dates=6), "temporal"),
    (sr.Polsar(), "wishart"),
    (sr.Insar(), "fringe"),
    (sr.Inpainting(), "learned"),
    (sr.Deblur(), "learned"),
    (sr.Signal(), "bcd_log"),
)
# Each larger input has ten times as many pixels.
SIDES = (256, 832)
FORMAT_SIDES = (512, 1632)
# These share their code with a timed solver, have a separate benchmark, or reject a compressive A.
EXCLUDED_SOLVERS = {"vamp", "istanet_plus", "dipm2", "dipm3", "rms"}
# On these tasks, the other solvers cost the same as on ORMM or do not apply.
DEFAULT_SOLVER_ONLY = {"grmm", "brmm", "holography"}
API_BUDGET_SECONDS = 0.3


def time_solvers(options: Namespace, temp_directory: Path) -> Rows:
    """Yield a row for each task and solver."""
    for task, default in TASKS:
        for solver in (
            [default] if task.name in DEFAULT_SOLVER_ONLY else list_applicable_solvers(task)
        ):
            row: dict[str, object] = {"Task": task.name, "Solver": solver}
            for side in SIDES[: 2 if solver == default and not options.quick else 1]:
                write_arrays(temp_directory, "input", simulate_measurements(task, side))
                path = temp_directory / ("input.npz" if task.model == "multilook" else "input.npy")
                output = temp_directory / f"{task.name}-{solver}-{side}"
                overrides = [
                    *_get_task_overrides(task),
                    f"solver={solver}",
                    f"input={path}",
                    f"output={output}",
                ]
                row |= _time_command_and_api(side, overrides, build_api_call(task, solver, side))
            yield add_time_ratios(row)


def time_formats(options: Namespace, temp_directory: Path) -> Rows:
    """Time `task=sar` on a scene in each format. The API time includes reading, but not writing."""
    import xarray  # An optional dependency, which only this benchmark needs.

    rows: dict[str, dict[str, object]] = {}
    for side in FORMAT_SIDES[: 1 if options.quick else 2]:
        path = write_scene(temp_directory, side)
        values = _read_raster(path)
        dataset = xarray.Dataset({"VV": (("y", "x"), values)})
        dataset.to_netcdf(path.with_suffix(".nc"))
        dataset.to_zarr(path.with_suffix(".zarr"), consolidated=False)
        with h5py.File(path.with_suffix(".h5"), "w") as file:
            file["VV"] = values
        readers: dict[str, tuple[str, Callable[[Path], Any]]] = {
            "GeoTIFF": (".tif", _read_raster),
            "NetCDF": (".nc", xarray.load_dataset),
            "Zarr": (".zarr", partial(xarray.load_dataset, engine="zarr", consolidated=False)),
            "HDF5": (".h5", _read_hdf5),
        }
        for name, (suffix, read) in readers.items():
            source = path.with_suffix(suffix)
            overrides = [
                "task=sar",
                f"input={source}",
                f"output={temp_directory / f'{name}-{side}'}",
            ]
            timings = _time_command_and_api(side, overrides, partial(_despeckle_file, read, source))
            rows.setdefault(name, {"Format": name}).update(timings)
    yield from map(add_time_ratios, rows.values())


def add_time_ratios(row: dict[str, Any]) -> dict[str, object]:
    """Add the ratio of the larger input's times to the smaller one's, if `row` has both."""
    ratios = {}
    for name in ("command", "API"):
        times = [value for column, value in row.items() if column.endswith(f"²: {name}, s")]
        if len(times) == 2:
            ratios[f"Ratio, {name}"] = times[1] / times[0]
    return row | ratios


def list_applicable_solvers(task: TaskSettings) -> Iterator[str]:
    """Yield the names of the benchmarked solvers that support `task`."""
    for name, solver_class in BUILT_IN_SOLVERS.items():
        if task.model in solver_class.models and name not in EXCLUDED_SOLVERS:
            with suppress(sr.InputError):
                solver_class().check_task(task)
                yield name


def _get_task_overrides(task: TaskSettings) -> list[str]:
    if task.model == "multilook":
        return ["task=multilook"]
    return [f"task={task.name}", *["task.domain=amplitude"] * (task.model in ("sar", "series"))]


def _time_command_and_api(
    side: int, overrides: list[str], call: Callable[[], object]
) -> dict[str, object]:
    seconds, megabytes = measure_usage([*COMMAND, *overrides])
    timings = {
        "command, s": seconds,
        "API, s": time_call(call, API_BUDGET_SECONDS),
        "MB": megabytes,
    }
    return {f"{side}²: {name}": value for name, value in timings.items()}


def _despeckle_file(read: Callable[[Path], Any], path: Path) -> object:
    return sr.despeckle(read(path))


def _read_raster(path: Path) -> np.ndarray:
    with rasterio.open(path) as file:
        return np.asarray(file.read(1))


def _read_hdf5(path: Path) -> np.ndarray:
    with h5py.File(path) as file:
        return np.asarray(file["VV"][:])

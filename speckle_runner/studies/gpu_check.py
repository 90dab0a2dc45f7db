"""Compare a GPU's results and times with the CPU's, for every task and solver.

This uses the Python API alone, so it runs on a machine without Hydra or GDAL.
"""

import argparse
import cProfile
import logging
import pstats
import re
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

import speckle_runner as sr
from speckle_runner.cli.command import EXIT_FAILURE, Argv, wrap_command
from speckle_runner.cli.logs import PACKAGE_LOGGER
from speckle_runner.io.files import write_text
from speckle_runner.report.tables import format_markdown, format_text
from speckle_runner.runtime.devices import describe_device, select_device
from speckle_runner.settings.tasks import SimulatedMultilook
from speckle_runner.studies import literal
from speckle_runner.studies.api_calls import get_api_function
from speckle_runner.studies.gpu_cases import BASELINE_SOLVERS, SIDE, CheckCase, list_cases
from speckle_runner.studies.provenance import describe_environment
from speckle_runner.studies.timing import time_call

CPU = torch.device("cpu")
# The largest ‖device - CPU‖ / ‖CPU‖ that passes. It is far below the solvers' own errors.
MAX_RELATIVE_DIFFERENCE = 0.01
# A call is repeated for this long. A longer one is timed once on the CPU, which needs no warm-up.
TIMING_BUDGET_SECONDS = 0.3
QUICK_SIDE, QUICK_DIP_STEPS = 64, 10
PROFILE_FUNCTION_COUNT = 60
COLUMNS = [
    *("Case", "Side", "CPU, s", "Device, s", "Speed-up", "Baseline", "Its s"),
    *("Device, MB", "Difference, %", "Status"),
]
Row = dict[str, object]
_time_literal_iteration = cache(literal.time_iteration)


class Measurement(NamedTuple):
    """The outcome of one call on one device."""

    arrays: list[np.ndarray]
    """The estimate, and its intervals if they were requested."""
    seconds: float
    messages: set[str]
    """The warnings of the call, without their numbers."""


@wrap_command
def main(argv: Argv) -> int:
    """Run the selected cases and write their table. The exit status is 1 unless all pass."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="default: CUDA if available, else the CPU")
    parser.add_argument("--only", metavar="REGEX", default="", help="select cases by their names")
    parser.add_argument("--quick", action="store_true", help="small inputs and no baselines")
    parser.add_argument("--profile", action="store_true", help="also write the host's profiles")
    parser.add_argument("--results", type=Path, default=Path("results"), help="default: results")
    options = parser.parse_args(argv)
    device = select_device(options.device)
    cases = [case for case in list_cases() if re.search(options.only, case.name)]
    if device == CPU:  # The large cases would take most of the time, and test only CUDA's paths.
        cases = [case for case in cases if case.side <= SIDE]
    if not cases:
        parser.error(f"--only {options.only} matches no case")
    path = options.results / ("gpu_check_quick.md" if options.quick else "gpu_check.md")
    profile_path = path.with_suffix(".profile.txt") if options.profile else None
    if profile_path:
        write_text(profile_path, "")
    environment, start_time, rows = describe_environment(device), time.perf_counter(), []
    for case in map(_shrink_case, cases) if options.quick else cases:
        rows.append(check_case(case, device, not options.quick, profile_path))
        print(f"{case.name}: {rows[-1]['Status']}", file=sys.stderr, flush=True)
        # The file is rewritten after each case, so that an interrupted check leaves its rows.
        table = pd.DataFrame(rows, columns=COLUMNS)
        passed_count = sum(row["Status"] == "ok" for row in rows)
        summary = (
            f"{passed_count} of {len(cases)} cases passed in "
            f"{time.perf_counter() - start_time:.0f} s; {environment}"
        )
        write_text(path, f"{format_markdown(table)}\n\n{summary}\n")
    print(f"{format_text(table)}\n\n{summary}\ntable: {path}")
    return 0 if passed_count == len(cases) else EXIT_FAILURE


def check_case(
    case: CheckCase, device: torch.device, with_baseline: bool, profile_path: Path | None = None
) -> Row:
    """Return the table row of `case`. An exception becomes its status, after any finished cells."""
    row: Row = {"Case": case.name, "Side": case.side}
    try:
        measurements = case.simulate(case.task, case.side)
        expected = _measure_call(_bind_call(case, measurements, CPU), CPU)
        row["CPU, s"] = expected.seconds
        call = _bind_call(case, measurements, device)
        with _record_peak_memory(device, row):
            actual = _measure_call(call, device)
        row |= {"Device, s": actual.seconds, "Speed-up": expected.seconds / actual.seconds}
        row |= compare_measurements(actual, expected)
        if with_baseline:
            row |= _time_baseline(case, measurements, device)
        if profile_path:
            _append_profile(profile_path, f"{case.name} on {describe_device(device)}", call)
    except Exception as error:
        traceback.print_exc()
        row["Status"] = f"{type(error).__name__}: {error}".splitlines()[0]
    return row


def compare_measurements(actual: Measurement, expected: Measurement) -> Row:
    """Return the largest relative difference, and a status that also reports new warnings."""
    differences = []
    for values, reference in zip(actual.arrays, expected.arrays, strict=True):
        # A pixel that is NaN on one device only makes the difference NaN, which fails.
        mask = ~(np.isnan(values) & np.isnan(reference))
        squared_error = np.sum(abs(values - reference)[mask] ** 2, dtype=np.float64)
        differences.append(squared_error / np.sum(abs(reference[mask]) ** 2, dtype=np.float64))
    difference = float(np.sqrt(np.max(differences)))
    failures = sorted(actual.messages - expected.messages)
    if not difference <= MAX_RELATIVE_DIFFERENCE:
        failures.insert(0, "mismatch")
    return {"Difference, %": 100 * difference, "Status": "; ".join(failures) or "ok"}


def _shrink_case(case: CheckCase) -> CheckCase:
    if isinstance(case.solver, sr.DipM2):
        case = case._replace(solver=replace(case.solver, T_inner=QUICK_DIP_STEPS))
    return case._replace(side=QUICK_SIDE)


def _bind_call(case: CheckCase, measurements: Any, device: torch.device) -> Callable[[], Any]:
    if case.has_tensor_input:
        measurements = torch.as_tensor(measurements, device=device)
    function = get_api_function(case.task)
    return partial(function, measurements, case.solver, device=device, **case.options)


def _measure_call(call: Callable[[], Any], device: torch.device) -> Measurement:
    """Time `call`, which synchronises with the device because it assembles a result on the host."""
    with _collect_warnings() as messages:
        start_time = time.perf_counter()
        result = call()
        seconds = time.perf_counter() - start_time
        if device != CPU or seconds < TIMING_BUDGET_SECONDS:
            seconds = time_call(call, TIMING_BUDGET_SECONDS)
    outputs = [result.estimate, result.intervals] if isinstance(result, sr.Result) else [result]
    return Measurement([torch.as_tensor(x).numpy(force=True) for x in outputs], seconds, messages)


def _time_baseline(case: CheckCase, measurements: Any, device: torch.device) -> Row:
    """Time the literal DIP-M³ or the model's plain method on `device`, if `case` has either."""
    task, solver = case.task, case.solver
    if isinstance(solver, sr.DipM2) and isinstance(task, SimulatedMultilook):
        seconds = solver.T * _time_literal_iteration(task.row_count, device)
        return {"Baseline": "literal", "Its s": seconds}
    name = BASELINE_SOLVERS.get(task.model)
    if name in (None, solver.name):
        return {}
    call = partial(get_api_function(task), measurements, name, device=device)
    return {"Baseline": name, "Its s": _measure_call(call, device).seconds}


@contextmanager
def _collect_warnings() -> Iterator[set[str]]:
    """Yield a set that receives the context's runtime warnings and logged warnings on exit."""
    messages: set[str] = set()
    handler = BufferingHandler(sys.maxsize)
    handler.setLevel(logging.WARNING)
    PACKAGE_LOGGER.addHandler(handler)
    try:
        with warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as log:
            yield messages
    finally:
        PACKAGE_LOGGER.removeHandler(handler)
    texts = [str(entry.message) for entry in log or () if entry.category is RuntimeWarning]
    texts += [record.getMessage() for record in handler.buffer]
    messages.update(re.sub(r"\d[\d.e+-]*", "…", text) for text in texts)


@contextmanager
def _record_peak_memory(device: torch.device, row: Row) -> Iterator[None]:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    yield
    if device.type == "cuda":
        row["Device, MB"] = round(torch.cuda.max_memory_allocated(device) / 1e6)


def _append_profile(path: Path, title: str, call: Callable[[], object]) -> None:
    with cProfile.Profile() as profile, _collect_warnings():
        call()
    with path.open("a", encoding="utf-8") as file:
        print(f"\n## {title}", file=file)
        stats = pstats.Stats(profile, stream=file).strip_dirs()
        stats.sort_stats("cumulative").print_stats(PROFILE_FUNCTION_COUNT)

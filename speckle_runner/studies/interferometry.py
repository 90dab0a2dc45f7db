"""The cost of interferometry: a pair beside one despeckled image, and a stack beside dolphin."""

from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
import tifffile

import speckle_runner as sr
from speckle_runner.studies.common import COMMAND
from speckle_runner.studies.timing import (
    Rows,
    make_benchmark_image,
    measure_usage,
    run_script,
    time_call,
)

STACK_DATES = 12
# The first scene is one tile of the largest size. The others are wider than a read window.
MEMORY_CASES = (("fringe", 960), ("boxcar", 2304), ("boxcar", 4608))
BLOCK_SIDE = 192
# The first call compiles dolphin's kernels, so the second one is timed.
DOLPHIN_SCRIPT = """
import sys, time, numpy
from dolphin import HalfWindow
from dolphin.phase_link import run_phase_linking
stack = numpy.load(sys.argv[1])
for _ in range(2):
    start = time.perf_counter()
    numpy.asarray(run_phase_linking(stack, half_window=HalfWindow(4, 4)).cpx_phase)
print(time.perf_counter() - start)
"""


def time_interferometry(options: Namespace, temp_directory: Path) -> Rows:
    """Yield the default solver's time in Python, and its multiple of each reference's time."""

    def build_row(job: str, seconds: float, peer: str, peer_seconds: float) -> dict[str, object]:
        times = {"Ours": job, "s": seconds, "Beside": peer, "its s": peer_seconds}
        return times | {"Relative cost": seconds / peer_seconds}

    pair_side, stack_side = (256, 64) if options.quick else (1024, 256)
    pair = sr.simulate(make_benchmark_image(pair_side), sr.Insar())
    yield build_row(
        f"pair, {pair_side}²",
        time_call(partial(sr.filter_interferogram, pair)),
        "despeckle, one image",
        time_call(partial(sr.despeckle, abs(pair[0]), domain="amplitude"), budget=3),
    )
    stack = sr.simulate(make_benchmark_image(stack_side), sr.Insar(STACK_DATES))
    job = f"stack of {STACK_DATES}, {stack_side}²"
    seconds = time_call(partial(sr.filter_interferogram, stack))
    yield build_row(job, seconds, "emi", time_call(partial(sr.filter_interferogram, stack, "emi")))
    if options.dolphin:
        np.save(path := temp_directory / "stack.npy", stack)
        (peer_seconds,) = run_script(options.dolphin, DOLPHIN_SCRIPT, [path])
        yield build_row(job, seconds, "dolphin's EMI, 9 × 9", peer_seconds)


def measure_pair_memory(options: Namespace, temp_directory: Path) -> Rows:
    """Measure one tile with the default solver, and two scenes with the boxcar."""
    block = sr.simulate(make_benchmark_image(BLOCK_SIDE), sr.Insar())
    for index, (solver, full_side) in enumerate(MEMORY_CASES):
        side, path = BLOCK_SIDE if options.quick else full_side, temp_directory / "pair.tif"
        images = np.tile(block, (side // BLOCK_SIDE, side // BLOCK_SIDE))
        tifffile.imwrite(
            path, images, planarconfig="separate", photometric="minisblack", tile=(256, 256)
        )
        overrides = f"solver={solver}", f"input={path}", f"output={temp_directory / str(index)}"
        usage = measure_usage([*COMMAND, "task=insar", *overrides])
        yield {"Side": side, "Solver": solver, "MB": usage.megabytes}

"""Speed relative to a baseline: literal DIP-M³, a single run, bfloat16 or an earlier release."""

import sys
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image

import speckle_runner as sr
from speckle_runner.io.arrays.files import write_arrays
from speckle_runner.runner.solver_loop import iterate_solver
from speckle_runner.runtime.devices import has_fast_bfloat16, select_device
from speckle_runner.studies.api_calls import build_api_call, simulate_measurements
from speckle_runner.studies.common import COMMAND
from speckle_runner.studies.timing import (
    Rows,
    make_benchmark_image,
    measure_usage,
    run_script,
    time_call,
    write_scene,
)
from speckle_runner.tasks.registry import simulate

DIP_TASKS = {"ORMM 25 %": sr.Ormm(rate=0.25), "ORMM 50 %": sr.Ormm(), "BRMM": sr.Brmm()}
# OpenMP's default, for subprocesses that must not inherit the commands' lower spin count.
DEFAULT_SPIN_COUNT = {"GOMP_SPINCOUNT": "300000"}
LITERAL_SCRIPT = """
import sys
from speckle_runner.runtime.devices import select_device
from speckle_runner.studies.literal import time_iteration
print(*(time_iteration(int(row_count), select_device("auto")) for row_count in sys.argv[1:]))
"""
# This also runs under release 0.1.0. Arguments: a file, a function, a solver and a time budget.
API_CALL_SCRIPT = """
import sys, time, numpy, speckle_runner
measured, function = numpy.load(sys.argv[1]), getattr(speckle_runner, sys.argv[2])
measured, times = measured if isinstance(measured, numpy.ndarray) else dict(measured), []
while len(times) < 2 or sum(times) < float(sys.argv[4]):
    start = time.perf_counter()
    function(measured, sys.argv[3])
    times.append(time.perf_counter() - start)
print(min(times))
"""
CALL_BUDGET_SECONDS = 2.0
# These disable AVX-512, and thus bfloat16, in oneDNN and PyTorch.
WITHOUT_BFLOAT16 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
TRAIN_SCRIPT = "import sys; from speckle_runner.cli.train import main; sys.exit(main())"


def time_dip(options: Namespace, temp_directory: Path) -> Rows:
    """Compare with one outer iteration of the literal DIP-M³, on 256 x 256 pixels."""
    device, default_threads = select_device("auto"), torch.get_num_threads()
    tasks = {"ORMM 50 %": sr.Ormm()} if options.quick else DIP_TASKS
    is_multithreaded = device.type != "cuda" and default_threads > 1
    for threads in [default_threads, 1] if is_multithreaded else [default_threads]:
        environment = {"OMP_NUM_THREADS": str(threads), **DEFAULT_SPIN_COUNT}
        literal = run_script(
            sys.executable, LITERAL_SCRIPT, [t.row_count for t in tasks.values()], environment
        )
        torch.set_num_threads(threads)
        try:
            for (name, task), baseline_seconds in zip(tasks.items(), literal, strict=True):
                scene = simulate(task, make_benchmark_image(256), 0).build_scene()
                problem = scene.build_full_case().problem
                steps = iterate_solver(problem, sr.DipM3(T=3 if options.quick else 5), device, 0)
                times = {"dipm3, an iteration": np.median(np.diff([t.seconds for t in steps]))}
                if task == sr.Ormm():
                    times["auto, the whole image"] = time_call(build_api_call(task, "auto", 256), 2)
                for job, seconds in times.items():
                    row = {"Task": name, "Ours": job, "Threads": threads, "s": float(seconds)}
                    yield row | {
                        "Literal, s": baseline_seconds,
                        "Ratio": baseline_seconds / float(seconds),
                    }
        finally:
            torch.set_num_threads(default_threads)


def time_concurrent_runs(options: Namespace, temp_directory: Path) -> Rows:
    """Compare two concurrent commands, each using all threads, with a single one."""
    jobs = {"speckle-run": ["seed=0"]}
    if not options.quick:
        jobs["sar, 2048²"] = ["task=sar", f"input={write_scene(temp_directory, 2048)}"]
        jobs["dipm3, 8 iterations"] = ["solver=dipm3", "solver.T=8"]
    for index, (name, overrides) in enumerate(jobs.items()):
        single, *pair = (
            [*COMMAND, *overrides, f"output={temp_directory / f'{index}{c}'}"] for c in "abc"
        )
        single_seconds = measure_usage(single).seconds
        with ThreadPoolExecutor(len(pair)) as pool:
            pair_seconds = max(pool.map(measure_usage, pair)).seconds
        yield {
            "Job": name,
            "One, s": single_seconds,
            "Two at once, s": pair_seconds,
            "Ratio": pair_seconds / single_seconds,
        }


def time_training(options: Namespace, temp_directory: Path) -> Rows:
    """Time a training step of the despeckler, with the full instruction set and with AVX2 only."""
    cpu, steps = torch.device("cpu"), 2 if options.quick else 8
    levels = np.rint(255 * make_benchmark_image(256)).astype(np.uint8)
    for name, pixels in {"train.png": levels, "validate.png": levels.T[:96, :96]}.items():
        Image.fromarray(pixels).save(temp_directory / name)
    overrides = [
        f"images={temp_directory / 'train.png'}",
        f"validation={temp_directory / 'validate.png'}",
    ]
    overrides += ["device=cpu", f"steps={2 * steps}", f"checkpoint_every={steps}"]
    precision = "with bfloat16" if has_fast_bfloat16(cpu) else "without bfloat16"
    times: list[float] = []
    environments = {f"This one, {precision}": {}, "Held to AVX2": WITHOUT_BFLOAT16}
    for name, environment in environments.items():
        output_directory = temp_directory / str(len(times))
        measure_usage(
            [sys.executable, "-c", TRAIN_SCRIPT, *overrides, f"output={output_directory}"],
            variables=environment,
        )
        # The first checkpoint interval includes kernel compilation, so the last one is timed.
        times.append(
            float(pd.read_csv(output_directory / "validation.csv").seconds.diff().iloc[-1]) / steps
        )
        yield {"Processor": name, "s a step": times[-1], "Ratio": times[-1] / times[0]}


def compare_releases(options: Namespace, temp_directory: Path) -> Rows:
    """Time slow API calls, and compare with the release that `--before` names, if given."""
    side = 64 if options.quick else 256
    jobs = {
        "bcd_log, ϑ automatic, 4,096 samples": (sr.Signal(), 256, "restore", "bcd_log"),
        "bcd, ϑ automatic, 4,096 samples": (sr.Signal(), 256, "restore", "bcd"),
        f"em, BRMM with σ_z = 0.003, {side}²": (sr.Brmm(sigma_z=0.003), side, "reconstruct", "em"),
    }
    for name, (task, size, function, solver) in jobs.items():
        write_arrays(temp_directory, "input", simulate_measurements(task, size))
        path = temp_directory / ("input.npz" if task.model == "multilook" else "input.npy")
        arguments = [path, function, solver, CALL_BUDGET_SECONDS]
        (seconds,) = run_script(sys.executable, API_CALL_SCRIPT, arguments, DEFAULT_SPIN_COUNT)
        row: dict[str, object] = {"Job": name, "s": seconds}
        if options.before:
            (baseline_seconds,) = run_script(
                options.before, API_CALL_SCRIPT, arguments, DEFAULT_SPIN_COUNT
            )
            row |= {"Before, s": baseline_seconds, "Ratio": baseline_seconds / seconds}
        yield row

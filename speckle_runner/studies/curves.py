"""Reproduce the paper's curves: DIP-M³'s sensitivity to λ (Figure 2), and its Figure 9.

The runs use no Hydra. Each writes one CSV file, so the study resumes, and machines can share it.
"""

import argparse
import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from itertools import product
from multiprocessing.queues import Queue
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from speckle_runner.cli.command import Argv, wrap_command
from speckle_runner.errors import OutputDirectoryError
from speckle_runner.io.arrays.images import read_image
from speckle_runner.report.charts import Line, create_figure, draw_lines, save_print_figure
from speckle_runner.report.tables import write_csv
from speckle_runner.settings.run import CommandSettings
from speckle_runner.settings.solvers import DipM3
from speckle_runner.settings.tasks import Brmm, Ormm
from speckle_runner.studies.common import (
    build_study_parser,
    load_study_config,
    mark_quick_table,
    publish_table,
    require_data,
)
from speckle_runner.studies.provenance import describe_hardware, get_commit
from speckle_runner.version import VERSION

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PSNR_LABEL = "PSNR (dB)"
TASKS = {"ormm50": Ormm, "brmm": Brmm}
# The looks of Figure 2 and of the paper's tables.
DEFAULT_LOOKS = 50
RUN_COLUMNS = ["scenario", "L", "lam", "image"]
PROVENANCE_COLUMNS = ["release", "commit", "hardware", "device"]

_worker_device = "auto"


class Run(NamedTuple):
    """One reconstruction by DIP-M³, and the CSV file of its PSNR by iteration."""

    scenario: str
    looks: int
    lam: float
    image_name: str
    image_path: Path
    solver: DipM3
    csv_path: Path


@wrap_command
def main(argv: Argv) -> int:
    """Execute the missing runs, write the tables and the figures, and return the exit status."""
    parser = build_study_parser(__doc__, with_overrides=False)
    parser.add_argument(
        "--devices",
        nargs="+",
        default=["auto"],
        metavar="DEVICE",
        help="auto, cpu, cuda or cuda:N. Each entry of several is a process with one thread",
    )
    options = parser.parse_args(argv)
    config = load_study_config("paper")
    variant = config["quick" if options.quick else "full"]
    output_directory = options.results / ("paper-quick" if options.quick else "paper")
    runs = list(_list_runs(config, variant, options, output_directory / "curves"))
    _execute_pending_runs(runs, [CommandSettings(device=name).device for name in options.devices])

    history = pd.concat([_load_history(run) for run in runs], ignore_index=True)
    _write_tables(output_directory, history, options.quick)
    labels = {name: config["scenarios"][name]["label"] for name in TASKS}
    for name, figure in {
        "figure02_sensitivity": _draw_sensitivity(history, labels),
        "figure09_looks_and_lambda": _draw_looks(history, variant["convergence_lams"]),
    }.items():
        if options.quick:
            figure.suptitle("Quick run: not the paper's protocol")
        save_print_figure(output_directory / name, figure)
        print(f"{output_directory / name}.pdf and .png")
    return 0


def _list_runs(
    config: dict[str, Any], variant: dict[str, Any], options: argparse.Namespace, directory: Path
) -> Iterator[Run]:
    files = list(config["images"].items())[: variant["image_count"]]
    images = {name: options.data_dir / "set11" / file for name, file in files}
    require_data(list(images.values()))
    for scenario, lams in variant["lams"].items():
        all_looks = variant["looks"] if scenario == "ormm50" else [DEFAULT_LOOKS]
        for looks, lam, (name, path) in product(all_looks, lams, images.items()):
            solver = DipM3(lam=lam, peak=1, **variant["curve_iterations"])
            stem = f"{scenario}_L{looks}_lam{lam}_T{solver.T}_{name}"
            yield Run(scenario, looks, lam, name, path, solver, directory / f"{stem}.csv")


def _execute_pending_runs(runs: Sequence[Run], devices: Sequence[str]) -> None:
    pending = [run for run in runs if not run.csv_path.exists()]
    for run in runs:  # A figure must not mix the results of different releases.
        if run.csv_path.exists() and (release := _load_history(run)["release"][0]) != VERSION:
            raise OutputDirectoryError(
                f"{run.csv_path} is from release {release}, not {VERSION}; remove its directory"
            )
    print(f"{len(pending)} of {len(runs)} runs remain. Repeating the command resumes them.")
    for number, summary in enumerate(_distribute_runs(pending, devices), 1):
        print(f"run {number} of {len(pending)}: {summary}", flush=True)


def _distribute_runs(runs: Sequence[Run], devices: Sequence[str]) -> Iterator[str]:
    """Execute `runs` in one process per entry of `devices`, and yield their summaries."""
    if len(devices) == 1:
        yield from (_execute_run(run, devices[0]) for run in runs)
        return
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
    device_queue: Queue[str] = context.Queue()
    for device in devices:
        device_queue.put(device)
    pool = ProcessPoolExecutor(len(devices), context, _initialize_worker, (device_queue,))
    try:
        for future in as_completed([pool.submit(_execute_run, run) for run in runs]):
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _initialize_worker(device_queue: "Queue[str]") -> None:
    import torch

    global _worker_device
    _worker_device = device_queue.get()
    torch.set_num_threads(1)


def _execute_run(run: Run, device_name: str | None = None) -> str:
    """Simulate and reconstruct as `speckle-run` does with seed 0, and write the run's file."""
    from speckle_runner.runner.metrics.full_reference import compute_psnr
    from speckle_runner.runner.solver_loop import iterate_solver
    from speckle_runner.runtime.devices import describe_device, select_device
    from speckle_runner.tasks.registry import simulate

    image, device = read_image(run.image_path), select_device(device_name or _worker_device)
    case = simulate(TASKS[run.scenario](L=run.looks), image, 0).build_scene().build_full_case()
    history = pd.DataFrame(
        {
            "iteration": timed.step.iteration,
            "psnr": compute_psnr(timed.estimate, image),
            "seconds": timed.seconds,
        }
        for timed in iterate_solver(case.problem, run.solver, device, 0)
    )
    provenance = (VERSION, get_commit(), describe_hardware(), describe_device(device))
    columns = dict(zip(PROVENANCE_COLUMNS, provenance, strict=True))
    write_csv(run.csv_path, history.assign(**columns))
    last = history.iloc[-1]
    return f"{run.csv_path.stem}, {last.psnr:.2f} dB in {last.seconds:.0f} s on {device}"


def _load_history(run: Run) -> pd.DataFrame:
    history = pd.read_csv(run.csv_path, dtype=dict.fromkeys(PROVENANCE_COLUMNS, str))
    return history.assign(scenario=run.scenario, L=run.looks, lam=run.lam, image=run.image_name)


def _select_last_iteration(history: pd.DataFrame) -> pd.DataFrame:
    return history[history.iteration == history.iteration.max()]


def _average_over_images(history: pd.DataFrame) -> pd.DataFrame:
    keys = ["scenario", "L", "lam", "iteration"]
    return history.groupby(keys, sort=False, as_index=False).psnr.mean()


def _write_tables(output_directory: Path, history: pd.DataFrame, is_quick: bool) -> None:
    last = _select_last_iteration(history)
    tables = {
        "curves_by_image": last[[*RUN_COLUMNS, "iteration", "psnr"]],
        "curves_by_iteration": _average_over_images(history),
    }
    for stem, table in tables.items():
        write_csv(output_directory / f"{stem}.csv", mark_quick_table(table.round(4), is_quick))
    run_counts = last.groupby(PROVENANCE_COLUMNS).size().reset_index(name="runs")
    publish_table(output_directory, "curves_runs", run_counts, is_quick)


def _build_lines(table: pd.DataFrame, x_column: str, label_column: str) -> list[Line]:
    prefix = "L = " if label_column == "L" else ""
    return [
        Line(f"{prefix}{label}", rows[x_column].tolist(), rows.psnr.tolist())
        for label, rows in table.groupby(label_column, sort=False)
    ]


def _draw_sensitivity(history: pd.DataFrame, labels: dict[str, str]) -> "Figure":
    last, figure = _select_last_iteration(history), create_figure(11, 4)
    for index, (scenario, label) in enumerate(labels.items(), 1):
        rows = last[(last.scenario == scenario) & (last["L"] == DEFAULT_LOOKS)]
        title = f"{label}, L = {DEFAULT_LOOKS}, T = {last.iteration.max()}"
        axes = figure.add_subplot(1, 2, index, title=title)
        lines = _build_lines(rows, "lam", "image")
        draw_lines(axes, lines, "λ", PSNR_LABEL, legend_outside=index == len(labels))
        if index < len(labels):
            axes.legend([], []).remove()
    return figure


def _draw_looks(history: pd.DataFrame, convergence_lams: Sequence[float]) -> "Figure":
    means = _average_over_images(history[history.scenario == "ormm50"])
    row_count = len(convergence_lams) // 3 + 1
    figure = create_figure(13, 3.5 * row_count)
    axes = figure.add_subplot(row_count, 3, 1, title=f"T = {means.iteration.max()}")
    draw_lines(axes, _build_lines(_select_last_iteration(means), "lam", "L"), "λ", PSNR_LABEL)
    for index, lam in enumerate(sorted(convergence_lams, reverse=True), 2):
        axes = figure.add_subplot(row_count, 3, index, title=f"λ = {lam}", sharey=axes)
        lines = _build_lines(means[means.lam == lam], "iteration", "L")
        draw_lines(axes, lines, "iteration", PSNR_LABEL)
    return figure

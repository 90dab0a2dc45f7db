"""The paper's experiments as sweeps over its test images, shared by the tables and the figures."""

import json
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from speckle_runner.cli.config.overrides import quote_value
from speckle_runner.datasets.builtin import load_camera
from speckle_runner.io.files import MANIFEST_NAME, wrap_read_errors, write_text
from speckle_runner.io.output.directory import read_manifest, require_current_release
from speckle_runner.report.results import Entry, load_results
from speckle_runner.studies.common import (
    compose_settings,
    load_study_config,
    require_data,
    run_command,
)
from speckle_runner.studies.provenance import describe_hardware, get_commit

MAIN_SCENARIOS = ("ormm25", "ormm50", "brmm")
MATRIX_SCENARIOS = ("ormm25", "grmm25", "ormm50", "grmm50")
# The first iteration includes the setup, so the second is the one to extrapolate from.
TIMED_ITERATIONS = 2
# Written when a sweep has finished: its commit and hardware.
PROVENANCE_NAME = "origin.json"


@dataclass(frozen=True)
class Sweep:
    """One configuration, run on every test image."""

    name: str
    overrides: tuple[str, ...]


class PaperProtocol:
    """The paper's protocol, in its full or quick variant, and the runs in its output directory."""

    def __init__(self, options: Namespace) -> None:
        self.config = load_study_config("paper")
        self.variant = self.config["quick" if options.quick else "full"]
        self.output_directory: Path = options.results / (
            "paper-quick" if options.quick else "paper"
        )
        self.is_quick, self.extra_overrides = options.quick, options.set
        self.selected_solvers = getattr(options, "solvers", None) or list(self.config["solvers"])
        files = list(self.config["images"].items())[: self.variant["image_count"]]
        self.images = {name: options.data_dir / "set11" / file for name, file in files}
        require_data(list(self.images.values()))

    def build_sweep(self, scenario: str, solver: str, *changes: str) -> Sweep:
        """Build the sweep of `solver` in `scenario`, with the additional overrides `changes`."""
        column = self.config["solvers"][solver]
        overrides = self.config["scenarios"][scenario]["overrides"].split()
        overrides += column["overrides"].split()
        if solver.startswith("dip"):
            overrides += self.variant["iterative"].split()
        if column.get("keeps_iterates") and not changes:
            overrides.append(f"save_iterates={self.variant['iterates']}".replace(" ", ""))
        name = "_".join([scenario, solver, *(change.partition(".")[2] for change in changes)])
        return Sweep(name.replace("=", ""), (*overrides, *changes))

    def get_scenario_label(self, scenario: str) -> str:
        """Return the display name of `scenario`."""
        return str(self.config["scenarios"][scenario]["label"])

    def get_solver_label(self, solver: str) -> str:
        """Return the display name of `solver`."""
        return str(self.config["solvers"][solver]["label"])

    def list_solvers(self, scenario: str) -> list[str]:
        """Return the selected solvers that apply to `scenario`."""
        return [
            name
            for name, column in self.config["solvers"].items()
            if scenario not in column.get("skips", []) and name in self.selected_solvers
        ]

    def format_images_override(self) -> str:
        """Return the override that sweeps over the test images."""
        return "images=" + ",".join(quote_value(str(path)) for path in self.images.values())

    def run_sweeps(self, sweeps: Sequence[Sweep]) -> None:
        """Print the estimated duration, then run the sweeps that have not finished."""
        counts = {sweep: self._count_pending_images(sweep) for sweep in sweeps}
        pending = {sweep: count for sweep, count in counts.items() if count}
        for directory in map(self._get_directory, sweeps if pending else []):
            # A table must not mix the results of different releases.
            if (directory / MANIFEST_NAME).exists():
                require_current_release(directory, read_manifest(directory))
        total = len(counts) * len(self.images)
        print(
            f"{sum(counts.values())} of {total} runs remain. Repeating the command resumes them.",
            flush=True,
        )
        if self.is_quick:
            print(
                "These are quick runs: they show the layout, not the paper's results.", flush=True
            )
        elif pending:  # Estimating the duration would take about as long as a quick run.
            progress = tqdm(pending.items(), "timing", leave=False, unit="sweep")
            minutes = sum(count * self._estimate_seconds(sweep) for sweep, count in progress) / 60
            print(f"They take about {minutes:.0f} min here, run sequentially.", flush=True)
        images = self.format_images_override()
        for number, sweep in enumerate(pending, 1):
            print(f"\nsweep {number} of {len(pending)}: {sweep.name}", flush=True)
            provenance = {"commit": get_commit(), "hardware": describe_hardware()}
            directory = self._get_directory(sweep)
            run_command(["-m", *sweep.overrides, images, *self.extra_overrides], directory)
            write_text(directory / PROVENANCE_NAME, json.dumps(provenance, indent=1) + "\n")

    def load_entries(self, sweep: Sweep) -> dict[str, Entry]:
        """Load the results of `sweep` by image name."""
        return dict(zip(self.images, load_results(self._get_directory(sweep)).entries, strict=True))

    def load_psnrs(self, sweep: Sweep) -> list[float]:
        """Load the PSNR of `sweep` on each image."""
        return [entry.record["row"]["psnr"] for entry in self.load_entries(sweep).values()]

    def load_provenance(self, sweep: Sweep) -> dict[str, str]:
        """Load the command, commit, hardware and device of `sweep`."""
        directory = self._get_directory(sweep)
        with wrap_read_errors(path := directory / PROVENANCE_NAME, "JSON"):
            provenance = json.loads(path.read_bytes())
        command = " ".join(["speckle-run", *sweep.overrides])
        device = read_manifest(directory / "0")["device"]
        return {"command": command, **provenance, "device": device}

    def _get_directory(self, sweep: Sweep) -> Path:
        return self.output_directory / "runs" / sweep.name

    def _count_pending_images(self, sweep: Sweep) -> int:
        directory = self._get_directory(sweep)
        if not (directory / MANIFEST_NAME).exists():
            return len(self.images)
        is_finished = (directory / PROVENANCE_NAME).exists()
        return len(load_results(directory).failures) or int(not is_finished)

    def _estimate_seconds(self, sweep: Sweep) -> float:
        """Extrapolate the time per image from the first iterations on a built-in image."""
        # Only this method needs PyTorch, whose import would delay the first message.
        from speckle_runner.runner.solver_loop import iterate_solver
        from speckle_runner.runtime.devices import select_device
        from speckle_runner.tasks.registry import simulate

        settings = compose_settings([*sweep.overrides, *self.extra_overrides])
        problem = simulate(settings.task, load_camera(), 0).build_scene().build_full_case().problem
        start = time.perf_counter()
        seconds = [0.0]
        remaining = max(0, (getattr(settings.solver, "T", None) or 0) - TIMED_ITERATIONS)
        for timed in iterate_solver(problem, settings.solver, select_device(settings.device), 0):
            seconds.append(timed.seconds)
            if remaining and timed.step.iteration == TIMED_ITERATIONS:
                break
        return time.perf_counter() - start + remaining * (seconds[-1] - seconds[-2])

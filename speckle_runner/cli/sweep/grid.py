"""Grid sweeps: validate every job, then pass the unfinished ones to a Hydra launcher."""

import json
import logging
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePath

from omegaconf import DictConfig

from speckle_runner.cli.config.compose import Composer, ConfigError, resolve_config, to_yaml
from speckle_runner.cli.config.hydra_keys import get_subdir_template, resolve_subdir
from speckle_runner.cli.sweep.axes import expand_grid, parse_axes
from speckle_runner.cli.sweep.launch import (
    Assignment,
    compose_launcher_config,
    is_local_launcher,
    launch_jobs,
)
from speckle_runner.cli.sweep.planner import PlannedJob, Planner, deduplicate_jobs, validate_jobs
from speckle_runner.errors import InputError
from speckle_runner.io.output.directory import (
    get_job_directories,
    is_finished,
    lock_output_directory,
    read_manifest,
    require_current_release,
    resolve_output_directory,
    write_manifest,
)
from speckle_runner.io.output.resume import PACKAGE_NAME, assign_job_indices
from speckle_runner.io.output.schema import KeyValues, Manifest
from speckle_runner.runner.retry import adopt_repairs
from speckle_runner.runner.skipped_inputs import format_names
from speckle_runner.version import VERSION

logger = logging.getLogger(__name__)

# The stems of the files that a sweep writes next to its job directories; "" matches hidden files.
RESERVED_STEMS = (
    "",
    "run",
    "metrics",
    "history",
    "summary",
    "report",
    "figures",
    "optimization_results",
)

type Trial = dict[str, float]
"""A number for each searched key: a value in an interval, or an index into a range or a list."""


def run_sweep(compose: Composer, first_config: DictConfig, arguments: Namespace) -> Path:
    """Run every combination of the swept values, and return the output directory.

    `first_config` is the config of the first job. Its experiment may add swept keys.
    """
    sweeper_params = first_config.hydra.sweeper.params
    axes = parse_axes(arguments.overrides, sweeper_params)
    planner = Planner(compose, [key for key, axis in axes.items() if axis.is_swept], sweeper_params)
    jobs = deduplicate_jobs(map(planner, expand_grid(axes.values())))
    validate_jobs(jobs, arguments)
    sweep = Sweep(compose, first_config)
    with sweep.lock_directory(jobs):
        sweep.run_jobs(jobs)
    return sweep.output_directory


class Sweep:
    """An output directory to which jobs can be added. `design` must be equal on resume."""

    def __init__(
        self, compose: Composer, first_config: DictConfig, design: KeyValues | None = None
    ) -> None:
        self.output_directory = resolve_output_directory(resolve_config(first_config).get("output"))
        self.design = dict(design or {})
        if subdir := get_subdir_template(first_config):
            self.design["hydra.sweep.subdir"] = subdir
        self.job_directories: dict[str, Path] = {}
        """The directory of each job, by `PlannedJob.identity`."""
        self._launcher_config = compose_launcher_config(
            compose, first_config, self.output_directory
        )

    @contextmanager
    def lock_directory(
        self, jobs: Sequence[PlannedJob], trials: list[Trial] | None = None
    ) -> Iterator[None]:
        """Lock the output directory, and write its report on exit, even after an exception.

        `jobs` must include every job that the directory already holds.
        """
        from speckle_runner.report.build import write_report
        from speckle_runner.report.results import load_results

        if is_local_launcher(self._launcher_config):
            _require_devices({planned.job.settings.device for planned in jobs if planned.job})
        manifest = self._build_manifest(jobs, range(len(jobs)), [], trials)
        with lock_output_directory(self.output_directory, manifest, update=adopt_repairs):
            try:
                yield
            finally:
                write_report(load_results(self.output_directory), self.output_directory)

    def run_jobs(self, jobs: Sequence[PlannedJob], trials: list[Trial] | None = None) -> None:
        """Launch the unfinished jobs, and store a search's `trials` in the manifest.

        Stored jobs keep their directories, and new jobs are numbered after them.
        """
        stored = read_manifest(self.output_directory)
        job_manifests = json.loads(json.dumps([planned.manifest for planned in jobs]))
        indices = assign_job_indices(
            stored, {"versions": {PACKAGE_NAME: VERSION}, "jobs": job_manifests}
        )
        manifest = self._build_manifest(jobs, indices, get_job_directories(stored), trials)
        subdirs, pending, finished = get_job_directories(manifest), [], []
        has_new_trials = trials is not None and stored["trials"] != trials
        has_new_work = len(jobs) > len(stored["jobs"]) or has_new_trials
        for index, planned in zip(indices, jobs, strict=True):
            is_attempted = planned.identity in self.job_directories
            directory = self.output_directory / subdirs[index]
            self.job_directories[planned.identity] = directory
            if (job := planned.job) is None or is_attempted:
                continue
            is_unfinished = not all(is_finished(directory, item.name) for item in job.items)
            has_new_work |= is_unfinished
            if is_unfinished or not (directory / "report.html").exists():
                config_yaml = to_yaml(replace(job.settings, output=str(directory)))
                pending.append(Assignment(job, directory, config_yaml))
            else:
                finished.append(subdirs[index])
        if finished:
            logger.warning("skipped, as already finished: jobs %s", format_names(finished))
        if has_new_work:
            require_current_release(self.output_directory, stored)
            write_manifest(self.output_directory, manifest)
        launch_jobs(self._launcher_config, pending)

    def _build_manifest(
        self,
        jobs: Sequence[PlannedJob],
        indices: Sequence[int],
        stored_subdirs: list[str],
        trials: list[Trial] | None,
    ) -> Manifest:
        """List `jobs` in the order of `indices`. The first jobs keep `stored_subdirs`."""
        pairs = sorted(zip(indices, jobs, strict=True), key=lambda pair: pair[0])
        ordered = [planned for _, planned in pairs]
        manifest: Manifest = {
            "kind": "sweep",
            "versions": {PACKAGE_NAME: VERSION},
            "design": self.design,
        }
        if "hydra.sweep.subdir" in self.design:
            new_subdirs = [
                resolve_subdir(ordered[index].config, index)
                for index in range(len(stored_subdirs), len(ordered))
            ]
            manifest["folders"] = _validate_subdirs([*stored_subdirs, *new_subdirs])
        manifest["jobs"] = [planned.manifest for planned in ordered]
        if trials is not None:
            manifest["trials"] = trials
        return manifest


def _validate_subdirs(subdirs: list[str]) -> list[str]:
    """Normalise job directories, and reject those that overlap or are outside the sweep's."""
    paths = [PurePath(subdir) for subdir in subdirs]
    occupied = {parent for path in paths for parent in path.parents}
    for path in paths:
        if (
            path.anchor
            or ".." in path.parts
            or path.as_posix().split("/")[0].split(".")[0] in RESERVED_STEMS
        ):
            raise ConfigError(
                f"hydra.sweep.subdir resolves to '{path}', which is reserved or outside the "
                "output directory"
            )
        if path in occupied:
            raise InputError(
                f"hydra.sweep.subdir puts two jobs into '{path}'; "
                "include every swept key in it, or ${hydra.job.num}"
            )
        occupied.add(path)
    return [path.as_posix() for path in paths]


def _require_devices(device_names: set[str]) -> None:
    for name in device_names - {"auto", "cpu"}:
        from speckle_runner.runtime.devices import select_device

        select_device(name)

"""Execution of a sweep's jobs with Hydra's launchers."""

import copy
import logging
import os
import re
import sys
import traceback
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.experimental.callback import Callback
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, read_write

from speckle_runner.cli.command import tune_process
from speckle_runner.cli.config.compose import Composer, ConfigError, get_overrides
from speckle_runner.cli.config.overrides import quote_value
from speckle_runner.cli.logs import PACKAGE_LOGGER, log_to_stderr
from speckle_runner.cli.sweep.encryption import Encrypted, encrypt_for_jobs
from speckle_runner.cli.sweep.resources import assign_resources, count_cores, get_max_parallel_jobs
from speckle_runner.io.urls import redact_urls
from speckle_runner.runner.plan import Job

# Otherwise Hydra would reconfigure the root logger and write its own files for every job.
QUIET_OVERRIDES = (
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
    "hydra.verbose=false",
    "hydra.output_subdir=null",
)
# Submitit ignores these in `update_parameters`.
SUBMITIT_CONSTRUCTOR_KEYS = {"slurm_max_num_timeout", "slurm_python"}


class Assignment(NamedTuple):
    """A job, with its output directory and the config that repeats it."""

    job: Job
    output_directory: Path
    config_yaml: str


@dataclass(frozen=True)
class Worker:
    """A picklable callable that runs one assignment in the process that the launcher selects."""

    job_count: int
    jobs_per_machine: int
    environment: dict[str, str | None] = field(default_factory=dict)
    """The values to restore for variables that the launcher overwrites; None unsets one."""
    log_level: int = logging.NOTSET

    def __call__(self, job_number: int, assignment: Assignment | Encrypted[Assignment]) -> None:
        """Run `assignment`, which has the zero-based `job_number` among `job_count` jobs."""
        if isinstance(assignment, Encrypted):
            try:
                return self(job_number, assignment.decrypt())
            except Exception:  # Submitit writes the traceback to disk.
                raise RuntimeError(redact_urls(traceback.format_exc())) from None
        for name, value in self.environment.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        tune_process()

        from speckle_runner.runner.job import run_job
        from speckle_runner.runtime.devices import select_device

        job, output_directory, config_yaml = assignment
        with log_to_stderr(self.log_level):
            device = select_device(job.settings.device)
            if self.jobs_per_machine > 1:
                device = assign_resources(device, job_number, self.jobs_per_machine)
            # A job of an earlier, killed sweep may still hold the lock on this directory.
            run_job(job, output_directory, device, config_yaml, wait=True)
        progress = f"{job_number + 1} of {self.job_count}"
        print(f"finished job {output_directory.name} ({progress})", file=sys.stderr)
        return None

    def checkpoint(self, *arguments: object) -> object:
        """Requeue a job that has timed out, so that it resumes. Submitit calls this by name."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, *arguments)


def compose_launcher_config(
    compose: Composer, first_config: DictConfig, output_directory: Path
) -> DictConfig:
    """Compose the launcher's config, with its logs in `output_directory/.launcher`."""
    overrides = [
        redact_urls(override)
        for override in get_overrides(first_config, "task", "hydra")
        if not re.match(r"[+~]*hydra[./]sweep", override)
    ]
    log_directory = quote_value(str(output_directory / ".launcher"))
    config = compose(
        [*overrides, *QUIET_OVERRIDES, f"hydra.sweep.dir={log_directory}", "hydra.sweep.subdir=."]
    )
    if config.hydra.launcher.get("backend") == "threading":
        raise ConfigError("hydra.launcher.backend cannot be threading: each job needs a process")
    return config


def is_local_launcher(config: DictConfig) -> bool:
    """Return whether the launcher runs its jobs on this machine."""
    return "Slurm" not in config.hydra.launcher._target_


def launch_jobs(config: DictConfig, assignments: list[Assignment]) -> None:
    """Run `assignments` and print their errors.

    Jobs store their results in their directories, so a launcher failure loses no finished work.
    """
    if not assignments:
        return
    jobs_per_machine = _get_jobs_per_machine(config, assignments)
    if "Joblib" in config.hydra.launcher._target_:
        config = copy.deepcopy(config)
        with read_write(config.hydra.launcher):
            config.hydra.launcher.n_jobs = jobs_per_machine
    environment = _get_overwritten_variables(config)
    worker = Worker(len(assignments), jobs_per_machine, environment, PACKAGE_LOGGER.level)
    is_submitit = "hydra_submitit_launcher" in config.hydra.launcher._target_
    launch = _launch_with_submitit if is_submitit else _launch_with_hydra
    try:
        errors = launch(config, worker, assignments)
    except Exception as launcher_error:
        errors = [launcher_error]
    for error in filter(None, errors):
        print(redact_urls(f"error: {type(error).__name__}: {error}"), file=sys.stderr)


def _launch_with_hydra(
    config: DictConfig, worker: Worker, assignments: list[Assignment]
) -> Sequence[BaseException | None]:
    """Run the jobs with a Hydra launcher, and return the exception of each, or None."""
    callbacks: Any = Callback()
    loader: Any = _ConstantConfigLoader()
    context = HydraContext(loader, callbacks)
    task_function = partial(_run_assignment, worker, assignments)
    launcher = Plugins.instance().instantiate_launcher(context, task_function, config)
    return [result.return_value for result in launcher.launch([[]] * len(assignments), 0)]


class _ConstantConfigLoader:
    """Replaces Hydra's config loader, since jobs receive validated settings and no overrides."""

    def load_sweep_config(self, config: DictConfig, _: list[str]) -> DictConfig:
        return copy.deepcopy(config)


def _run_assignment(
    worker: Worker, assignments: list[Assignment], _: DictConfig
) -> Exception | None:
    job_number = HydraConfig.get().job.num
    try:
        worker(job_number, assignments[job_number])
    except Exception as error:
        return error
    return None


def _launch_with_submitit(
    config: DictConfig, worker: Worker, assignments: list[Assignment]
) -> Sequence[BaseException | None]:
    """Call submitit directly, since Hydra's plugin stops waiting when the first job dies."""
    import submitit
    from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf

    options: Any = OmegaConf.to_container(config.hydra.launcher, resolve=True)
    cluster = "local" if is_local_launcher(config) else "slurm"
    del options["_target_"]
    common_keys = {option.name for option in fields(BaseQueueConf)}
    options = {
        key if key in common_keys else f"{cluster}_{key}": value for key, value in options.items()
    }
    constructor_options = {
        key: options.pop(key) for key in options.keys() & SUBMITIT_CONSTRUCTOR_KEYS
    }
    executor = submitit.AutoExecutor(options.pop("submitit_folder"), cluster, **constructor_options)
    executor.update_parameters(**options)
    text = repr([(job.settings.input, job.items) for job, *_ in assignments])
    has_credentials = redact_urls(text) != text
    with (
        encrypt_for_jobs(assignments) if has_credentials else nullcontext(assignments) as arguments
    ):
        jobs = executor.map_array(worker, range(len(assignments)), arguments)
    return [job.exception() for job in jobs]


def _get_jobs_per_machine(config: DictConfig, assignments: list[Assignment]) -> int:
    launcher, job_count = config.hydra.launcher, len(assignments)
    if "Joblib" not in launcher._target_:
        return job_count if "LocalLauncher" in launcher._target_ else 1
    # As in joblib, -1 means all cores and -2 all but one.
    n_jobs = launcher.n_jobs if launcher.n_jobs > 0 else max(1, count_cores() + 1 + launcher.n_jobs)
    requested = min(job_count, n_jobs)
    device_names = {assignment.job.settings.device for assignment in assignments}
    allowed = get_max_parallel_jobs(requested, device_names)
    if allowed < requested:
        print(f"running {allowed} of the jobs at a time, as GPU memory allows", file=sys.stderr)
    return allowed


def _get_overwritten_variables(config: DictConfig) -> dict[str, str | None]:
    """Save the user's GPU selection; submitit exposes no GPU, or only the first, to local jobs."""
    launcher = config.hydra.launcher
    if "LocalLauncher" not in launcher._target_ or launcher.gpus_per_node == 0:
        return {}
    return {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")}

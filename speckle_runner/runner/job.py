"""Running every input of a job into one output directory."""

import logging
import platform
import traceback
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch
from tqdm import tqdm

from speckle_runner.errors import InputError
from speckle_runner.io.files import write_text
from speckle_runner.io.output.directory import (
    is_finished,
    lock_output_directory,
    require_current_release,
    write_record,
)
from speckle_runner.io.output.resume import PACKAGE_NAME
from speckle_runner.io.output.schema import Manifest, Record
from speckle_runner.io.urls import redact_urls
from speckle_runner.report.build import write_report
from speckle_runner.report.results import load_results
from speckle_runner.runner.item import run_item
from speckle_runner.runner.plan import InputItem, Job
from speckle_runner.runner.retry import adopt_repairs
from speckle_runner.runner.skipped_inputs import format_names
from speckle_runner.runtime.devices import describe_device
from speckle_runner.version import VERSION

logger = logging.getLogger(__name__)

RECORDED_PACKAGES = ("torch", "numpy", "scipy", "scikit-image", "pillow", "hydra-core")


@cache
def get_package_versions() -> dict[str, str]:
    """Return the versions of Python, this package and its main dependencies, for the manifest."""
    dependencies = {name: version(name) for name in RECORDED_PACKAGES}
    return {"python": platform.python_version(), PACKAGE_NAME: VERSION, **dependencies}


def run_job(
    job: Job, output_directory: Path, device: torch.device, config_yaml: str, wait: bool = False
) -> None:
    """Process the job's unfinished inputs, and write the tables and the report.

    `config_yaml` is the configuration that repeats the run. With `wait`, a locked output directory
    blocks instead of raising.
    """
    manifest: Manifest = {
        **job.manifest,
        "device": describe_device(device),
        "versions": get_package_versions(),
    }
    with lock_output_directory(output_directory, manifest, wait, adopt_repairs) as stored_manifest:
        pending = [item for item in job.items if not is_finished(output_directory, item.name)]
        logger.debug("%s: %d of %d inputs pending", output_directory, len(pending), len(job.items))
        _log_skipped_inputs(job, pending)
        if pending:
            require_current_release(output_directory, stored_manifest)
        if len(pending) == len(job.items) or not (output_directory / "config.yaml").exists():
            write_text(output_directory / "config.yaml", config_yaml)
        # A missing report marks the tables as out of date.
        (output_directory / "report.html").unlink(missing_ok=True)
        try:
            for item in tqdm(pending, unit="image", leave=False, disable=len(pending) < 2 or None):
                write_record(output_directory, _try_run_item(item, job, output_directory, device))
        finally:
            # Figures would add 0.2 s to every job; speckle-report draws them on request.
            write_report(load_results(output_directory), output_directory, with_figures=False)


def _log_skipped_inputs(job: Job, pending: list[InputItem]) -> None:
    if job.skipped_paths:
        names = format_names([path.name + "/" * path.is_dir() for path in job.skipped_paths])
        logger.warning("skipped, as not input of task=%s: %s", job.settings.task.name, names)
    pending_names = {item.name for item in pending}
    if finished := [item.name for item in job.items if item.name not in pending_names]:
        logger.warning("skipped, as already finished: %s", format_names(finished))


def _try_run_item(
    item: InputItem, job: Job, output_directory: Path, device: torch.device
) -> Record:
    """Run one input, and convert any exception to a failed record so that the others still run."""
    try:
        record = run_item(item, job.settings, output_directory, device)
    except Exception as error:
        logger.debug("%s failed", item.name, exc_info=True)
        is_expected = isinstance(error, InputError | FloatingPointError | OSError)
        reason = str(error) if is_expected else f"{type(error).__name__}: {error}"
        if isinstance(error.__cause__ or error, UnicodeEncodeError):
            reason = f"the file name is not valid UTF-8, so rename the file ({reason})"
        reason = redact_urls(reason).encode(errors="backslashreplace").decode()
        record = {
            "row": {"status": "failed", "reason": reason},
            "traceback": redact_urls(traceback.format_exc()),
        }
    record["row"]["image"] = item.name
    return record

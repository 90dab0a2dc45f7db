"""Changes that a stored run may adopt, because no finished result depends on them."""

import re
from pathlib import Path

from speckle_runner.io.output.directory import get_job_directories, read_record
from speckle_runner.io.output.resume import get_job_key
from speckle_runner.io.output.schema import JobManifest, Manifest

# The labels that `runner.plan` gives to the files of an input.
INPUT_LABEL = re.compile(r"(?:input|images|reference) (.*?)(?:, part \d+ \(.*\)|, source)?", re.S)


def adopt_repairs(directory: Path, stored: Manifest, requested: Manifest) -> Manifest:
    """Return `stored` with the requested files of its failed inputs.

    A run without any result is replaced by `requested`, so that its settings can be corrected.
    """
    if stored["kind"] == requested["kind"] == "run":
        if not _has_results(directory):
            return requested
        return {**stored, **_adopt_input_files(directory, stored, requested)}
    if not stored["kind"] == requested["kind"] == "sweep":
        return stored
    jobs, first_job = [], stored["jobs"][0]
    requested_jobs = {get_job_key(job, first_job): job for job in requested["jobs"]}
    for subdirectory, job in zip(get_job_directories(stored), stored["jobs"], strict=True):
        match = requested_jobs.get(get_job_key(job, first_job))
        if match and "error" not in match and "error" not in job:
            job = job | _adopt_input_files(directory / subdirectory, job, match)
        jobs.append(job)
    return {**stored, "jobs": jobs}


def _has_results(directory: Path) -> bool:
    """Return whether any input has succeeded, or has written a file other than its record."""
    files = (path for path in directory.glob("*/**/[!.]*") if path.is_file())
    return not all(
        path.parent == directory / "records" and _has_failed(directory, path.stem) for path in files
    )


def _has_failed(directory: Path, name: str) -> bool:
    record = read_record(directory, name)
    return record is not None and record["row"]["status"] == "failed"


def _adopt_input_files(directory: Path, stored: JobManifest, requested: JobManifest) -> JobManifest:
    """Return the manifest entries that change if the failed inputs are repaired or removed."""
    names = {name for name in stored["images"] if _has_failed(directory, name)}
    if not names:
        return {}
    if not names.issubset(requested["images"]):  # A removed file may have been renamed.
        names |= set(requested["images"]) - set(stored["images"])
    groups = [manifest.get("groups", {}) for manifest in (stored, requested)]
    names |= {member for name in names for group in groups for member in group.get(name, [])}

    def is_adopted(label: str) -> bool:
        match = INPUT_LABEL.fullmatch(label)
        return match is not None and match[1] in names

    files = {label: digest for label, digest in stored["files"].items() if not is_adopted(label)}
    files |= {label: digest for label, digest in requested["files"].items() if is_adopted(label)}
    return {"images": requested["images"], "files": files, "groups": groups[1]}

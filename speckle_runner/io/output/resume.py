"""Comparison of a stored manifest with a requested one, so that resuming cannot mix results."""

import re
from collections import defaultdict
from collections.abc import Mapping

from speckle_runner.io.output.schema import JobManifest, KeyValues, Manifest

PACKAGE_NAME = "speckle-runner"
# The sweep manifests of this release contain no version.
FIRST_RELEASE = "0.1.0"
# Matches the label that `runner.plan` gives to a file that is read along with an input.
DEPENDENT_FILE_LABEL = re.compile(r".*, part \d+")


def get_release(manifest: Manifest) -> str:
    """Return the version of this package that created the output directory."""
    return manifest.get("versions", {}).get(PACKAGE_NAME, FIRST_RELEASE)


def compare_manifests(stored: Manifest, requested: Manifest) -> list[str]:
    """Describe each difference that could change the results. A sweep may gain jobs."""
    if stored["kind"] != requested["kind"]:
        return [f"it is a {stored['kind']}, not a {requested['kind']}"]
    is_same_release = get_release(stored) == get_release(requested)
    if stored["kind"] != "sweep":
        return _compare_jobs(stored, requested, is_same_release)
    if differences := _compare_values(stored.get("design", {}), requested.get("design", {})):
        return differences
    stored_jobs, requested_jobs = stored["jobs"], requested["jobs"]
    for index in sorted(set(range(len(stored_jobs))) - set(assign_job_indices(stored, requested))):
        job_key = get_job_key(stored_jobs[index], stored_jobs[0])
        matches = [job for job in requested_jobs if get_job_key(job, stored_jobs[0]) == job_key]
        if matches and "error" in matches[0]:
            differences.append(f"job {index} cannot run now ({matches[0]['error']})")
        elif matches and (
            job_differences := _compare_jobs(stored_jobs[index], matches[0], is_same_release)
        ):
            differences += job_differences
        else:
            axis_differences = _compare_values(
                _format_axes(stored_jobs), _format_axes(requested_jobs), placeholder="not swept"
            )
            differences += axis_differences or [f"job {index} is missing"]
    return list(dict.fromkeys(differences))


def assign_job_indices(stored: Manifest, requested: Manifest) -> list[int]:
    """Return, for each requested job, the index of the identical stored job or else a new index."""
    stored_jobs = stored["jobs"]
    is_same_release = get_release(stored) == get_release(requested)
    unassigned: dict[str, list[int]] = defaultdict(list)
    for index, job in enumerate(stored_jobs):
        unassigned[get_job_key(job, stored_jobs[0])].append(index)
    indices, next_index = [], len(stored_jobs)
    for job in requested["jobs"]:
        candidates = unassigned[get_job_key(job, stored_jobs[0])]
        # A job that could not be planned has no results, so its index can be reused.
        matches = (
            index
            for index in candidates
            if "error" in stored_jobs[index]
            or not _compare_jobs(stored_jobs[index], job, is_same_release)
        )
        if (index := next(matches, next_index)) == next_index:
            next_index += 1
        else:
            candidates.remove(index)
        indices.append(index)
    return indices


def get_job_key(job: JobManifest, reference_job: JobManifest) -> str:
    """Return the job's values of the keys that `reference_job` sweeps, as a hashable string."""
    return repr([job["swept"].get(key) for key in reference_job["swept"]])


def _format_axes(jobs: list[JobManifest]) -> dict[str, str]:
    """Return the distinct values of each swept key, joined by commas."""
    return {
        key: ",".join(dict.fromkeys(str(job["swept"][key]) for job in jobs))
        for key in jobs[0]["swept"]
    }


def _compare_jobs(stored: JobManifest, requested: JobManifest, is_same_release: bool) -> list[str]:
    differences = _compare_values(
        _get_comparable_settings(stored, requested), _get_comparable_settings(requested, stored)
    )
    before, after = stored["files"], requested["files"]
    if not is_same_release:
        # Releases list different dependent files under different labels, so require only that
        # each stored hash is still present.
        current_hashes = set(after.values())
        before = {
            label: file_hash
            for label, file_hash in before.items()
            if not (DEPENDENT_FILE_LABEL.match(label) and file_hash in current_hashes)
        }
        after = {label: after[label] for label in after if not DEPENDENT_FILE_LABEL.match(label)}
    elif stored.get("weights") != requested.get("weights"):
        differences.append("the bundled weights have changed")
    old_hashes, new_hashes = _group_hashes(before), _group_hashes(after)
    for label in old_hashes | new_hashes:
        if label not in old_hashes:
            differences.append(f"{label} is new")
        elif label not in new_hashes:
            differences.append(f"{label} is missing")
        elif old_hashes[label] != new_hashes[label]:
            differences.append(f"{label} has changed")
    return differences


def _group_hashes(hashes: Mapping[str, str]) -> dict[str, list[str]]:
    """Key dependent files by name, because adding or removing one renumbers the others."""
    groups = defaultdict(list)
    for label, file_hash in hashes.items():
        groups[re.sub(r", part \d+ \(", " (file ", label)].append(file_hash)
    return groups


def _get_comparable_settings(job: JobManifest, other: JobManifest) -> KeyValues:
    """Omit the keys that have their default values and that the other job's release lacked."""
    non_default_keys = job.get("chosen", [])
    return {
        key: value
        for key, value in job["settings"].items()
        if key in other["settings"] or key in non_default_keys
    }


def _compare_values(
    before: Mapping[str, object], after: Mapping[str, object], placeholder: str = "not set"
) -> list[str]:
    return [
        f"{key} was {before.get(key, placeholder)} and is now {after.get(key, placeholder)}"
        for key in {**before, **after}
        if before.get(key) != after.get(key)
    ]

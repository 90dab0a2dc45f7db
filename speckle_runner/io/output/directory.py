"""The manifest, the lock and the per-input records of an output directory.

Tables and reports are derived from these files, so an interrupted run can always be resumed.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import cast

from filelock import FileLock, Timeout

from speckle_runner.errors import OutputDirectoryError
from speckle_runner.io.files import (
    MANIFEST_NAME,
    PARTIAL_PREFIX,
    remove_path,
    wrap_read_errors,
    write_text,
)
from speckle_runner.io.output.resume import compare_manifests, get_release
from speckle_runner.io.output.schema import Manifest, Record
from speckle_runner.io.urls import redact_urls
from speckle_runner.version import VERSION

FORMAT_VERSION = 1
NOT_APPLICABLE = ""
"""A job's value for a swept key that its task or solver does not have."""
# Limits the length of the error message.
MAX_REPORTED_DIFFERENCES = 4


def resolve_output_directory(output: str | None) -> Path:
    """Return the absolute path of `output`, or a new timestamped path under `results/`."""
    default = Path("results", f"{datetime.now():%Y-%m-%d_%H-%M-%S_%f}")
    return (Path(output).expanduser() if output else default).absolute()


def format_swept_value(value: object) -> float | int | str:
    """Convert a swept value to a table cell: a number, or else its command-line spelling."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return value if isinstance(value, int | float) else redact_urls(str(value))


def get_job_directories(manifest: Manifest) -> list[str]:
    """Return the subdirectory of each job of a sweep, which by default is the job's index."""
    return manifest.get("folders") or [str(index) for index in range(len(manifest["jobs"]))]


def read_manifest(directory: Path) -> Manifest:
    """Read `run.json`, and raise `InputError` if it is missing, corrupt or of another format."""
    path = directory / MANIFEST_NAME
    if not path.is_file():
        raise OutputDirectoryError(
            f"{directory} is not an output directory: it has no {MANIFEST_NAME}"
        )
    with wrap_read_errors(path, "JSON"):
        manifest: Manifest = json.loads(path.read_bytes())
    if manifest.get("format") != FORMAT_VERSION:
        raise OutputDirectoryError(
            f"{directory} has format {manifest.get('format')}, "
            f"but this release reads format {FORMAT_VERSION}"
        )
    return manifest


def write_manifest(directory: Path, manifest: Manifest) -> None:
    """Write `run.json`, adding the format version."""
    _write_json(directory / MANIFEST_NAME, {"format": FORMAT_VERSION, **manifest})


@contextmanager
def lock_output_directory(
    directory: Path,
    manifest: Manifest,
    wait: bool = False,
    update: Callable[[Path, Manifest, Manifest], Manifest] = lambda _, stored, __: stored,
) -> Iterator[Manifest]:
    """Lock `directory` and yield its stored manifest, writing `manifest` if there is none.

    Raise `OutputDirectoryError` if the directory contains other files or a different run, or if
    another process holds the lock and `wait` is false. `update` maps the directory and the stored
    and requested manifests to the manifest that is compared, and then stored.
    """
    try:
        if not (directory / MANIFEST_NAME).exists() and _has_visible_files(directory):
            raise OutputDirectoryError(
                f"output={directory} contains other files; choose a new or empty directory"
            )
        directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(directory / ".lock").acquire(blocking=wait)
    except Timeout:
        raise OutputDirectoryError(f"output={directory} is in use by another run") from None
    except OSError as error:
        raise OutputDirectoryError(
            f"output={directory} cannot be written: {error.strerror}"
        ) from error
    with lock:
        if not (directory / MANIFEST_NAME).exists():
            write_manifest(directory, manifest)
        # The round trip through JSON normalises the types, such as tuples to lists.
        original, requested = read_manifest(directory), json.loads(json.dumps(manifest))
        stored = update(directory, original, requested)
        if differences := compare_manifests(stored, requested):
            if (omitted_count := len(differences) - MAX_REPORTED_DIFFERENCES) > 0:
                differences[MAX_REPORTED_DIFFERENCES:] = [f"and {omitted_count} more"]
            raise OutputDirectoryError(
                f"output={directory} contains a different run: {'; '.join(differences)}. "
                "Repeat that run to resume it, or choose another output"
            )
        if stored != original:
            write_manifest(directory, stored)
        # The jobs of a sweep may still be running, and each removes its own partial files.
        if "jobs" not in manifest:
            for partial_path in list(directory.rglob(f"{PARTIAL_PREFIX}*")):
                remove_path(partial_path)
        yield stored


def require_current_release(directory: Path, manifest: Manifest) -> None:
    """Reject adding results to a directory of another release, whose results may differ."""
    if (release := get_release(manifest)) != VERSION:
        raise OutputDirectoryError(
            f"output={directory} was created by release {release}, and {VERSION} cannot add to it. "
            "Choose another output; speckle-report still opens this one"
        )


def get_file_sizes(paths: Iterable[Path], directory: Path) -> dict[str, int]:
    """Return the size of each path in bytes, keyed by the path relative to `directory`."""
    return {path.relative_to(directory).as_posix(): _get_size(path) for path in paths}


def write_record(directory: Path, record: Record) -> None:
    """Write a record, which marks its input as processed and so must follow its other files."""
    _write_json(directory / "records" / f"{record['row']['image']}.json", record)


def read_record(directory: Path, name: str) -> Record | None:
    """Read the record of the input `name`, or return None if it is missing or corrupt."""
    try:
        record = json.loads((directory / "records" / f"{name}.json").read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    match record:
        case {"row": {"image": str(), "status": "failed", "reason": str()}} | {
            "row": {"image": str(), "status": str()},
            "history": list(),
            "previews": dict(),
        }:
            return cast(Record, record)
    return None


def is_finished(directory: Path, name: str) -> bool:
    """Return whether the input `name` succeeded and none of its results is missing or truncated."""
    record = read_record(directory, name)
    if record is None or record["row"]["status"] == "failed":
        return False
    if "files" not in record:  # Release 0.1.0 did not list them.
        paths = (directory / "arrays" / f"{name}{suffix}" for suffix in (".npy", ".tif"))
        return any(path.exists() for path in paths)
    # A result may grow, for example when a GIS adds overviews to it.
    sizes = {directory / path: size for path, size in record["files"].items()}
    return all(path.exists() and _get_size(path) >= size for path, size in sizes.items())


def _write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=1) + "\n")


def _has_visible_files(directory: Path) -> bool:
    return any(not path.name.startswith(".") for path in directory.glob("*"))


def _get_size(path: Path) -> int:
    """Sum a directory recursively, because a Zarr store with missing chunks still opens."""
    return sum(map(_get_size, path.iterdir())) if path.is_dir() else path.stat().st_size

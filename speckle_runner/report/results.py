"""Loading the records of output directories into tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from speckle_runner.errors import OutputDirectoryError
from speckle_runner.io.output.directory import (
    NOT_APPLICABLE,
    format_swept_value,
    get_job_directories,
    read_manifest,
    read_record,
)
from speckle_runner.io.output.schema import JobManifest, KeyValues, Record
from speckle_runner.report.charts import Panel

LEADING_COLUMNS = ["image", "task", "solver", "status", "seconds"]


@dataclass(frozen=True)
class Entry:
    """The result for one image of one job."""

    directory: Path
    settings: KeyValues
    labels: KeyValues
    """The values that identify the job in a sweep: its directory and its swept values."""
    record: Record

    @property
    def title(self) -> str:
        """The image name, followed by the swept values."""
        swept = [f"{k}={v}" for k, v in self.labels.items() if k != "job" and v != NOT_APPLICABLE]
        return ", ".join(filter(None, [self.record["row"]["image"], *swept]))

    def load_preview(self, label: str) -> np.ndarray:
        """Load a preview, scaled to [0, 1]. It is grey, or RGB if it marks missing pixels."""
        with Image.open(self.directory / self.record["previews"][label]) as image:
            return np.asarray(image, dtype=np.float64) / 255

    def get_preview_psnr(self, label: str) -> float | None:
        """Return a preview's PSNR, if it has one. Release 0.1.0 scored only the estimate."""
        scores = {"estimate": self.record["row"].get("psnr"), **self.record.get("preview_psnr", {})}
        return scores.get(label)

    def load_panel(self, label: str) -> Panel:
        """Load a preview and its PSNR for an image grid."""
        return Panel(self.load_preview(label), self.get_preview_psnr(label))

    def load_array(self) -> np.ndarray:
        """Load the estimate from its `.npy` file."""
        path = self.directory / "arrays" / f"{self.record['row']['image']}.npy"
        return np.asarray(np.load(path))


@dataclass(frozen=True)
class Results:
    """The entries of a run or a sweep, its swept keys, and its device and package versions."""

    entries: list[Entry]
    swept_keys: list[str]
    environment: KeyValues

    @property
    def failures(self) -> list[Entry]:
        """The entries whose status is `failed`."""
        return self.select_entries("failed")

    def select_entries(self, status: str) -> list[Entry]:
        """Return the entries that have `status`."""
        return [entry for entry in self.entries if entry.record["row"]["status"] == status]

    def list_reasons(self, status: str) -> list[tuple[str, str]]:
        """Return the title and the reason of each entry that has `status`."""
        entries = self.select_entries(status)
        return [(entry.title, entry.record["row"]["reason"]) for entry in entries]

    def build_metrics_table(self) -> pd.DataFrame:
        """Build `metrics.csv`: one row per image, or per acquisition of a series."""
        rows = [
            {**{key: entry.settings.get(key) for key in ("task", "solver")}, **row, **entry.labels}
            for entry in self.entries
            for row in entry.record.get("rows", [entry.record["row"]])
        ]
        present = dict.fromkeys(column for row in rows for column in row)
        labels = [label for label in self.entries[0].labels if label not in LEADING_COLUMNS]
        scores = [column for column in ("psnr", "ssim") if column in present]
        columns = dict.fromkeys([*labels, *LEADING_COLUMNS, *scores, *present])
        order = sorted(columns, key=lambda column: column == "reason")
        return pd.DataFrame(rows, columns=order)

    def build_history_table(self) -> pd.DataFrame:
        """Build `history.csv`: one row per image and iteration."""
        rows = [
            {**entry.labels, "image": entry.record["row"]["image"], **step}
            for entry in self.entries
            for step in entry.record.get("history", [])
        ]
        return pd.DataFrame(rows, columns=None if rows else ["image", "iteration", "seconds"])


def load_results(directory: Path) -> Results:
    """Load a run or a sweep. An unfinished image gets a row with the status `failed`."""
    manifest = read_manifest(directory)
    environment: KeyValues = {
        key: manifest.get(key) for key in ("device", "versions") if key in manifest
    }
    if manifest["kind"] == "run":
        return Results(_load_entries(directory, manifest, {}), [], environment)
    if manifest["kind"] != "sweep":
        raise OutputDirectoryError(
            f"{directory} contains a {manifest['kind']}, not a run or a sweep"
        )
    entries = [
        entry
        for name, job in zip(get_job_directories(manifest), manifest["jobs"], strict=True)
        for entry in _load_entries(directory / name, job, {"job": name, **job["swept"]})
    ]
    return Results(entries, list(manifest["jobs"][0]["swept"]), environment)


def merge_results(directories: Sequence[Path]) -> Results:
    """Load several runs or sweeps as one sweep over the keys in which they differ."""
    entries = [entry for directory in directories for entry in load_results(directory).entries]
    job_values = [entry.settings | entry.labels for entry in entries]
    # Different solvers have different keys, so a key's values are compared only among the jobs
    # with the same solver; likewise for tasks.
    distinct_values: dict[tuple[str, object], set[str]] = {}
    for values in job_values:
        for key in values.keys() - {"job"}:
            group = values.get(key.split(".")[0]) if "." in key else None
            distinct_values.setdefault((key, group), set()).add(str(values[key]))
    varying_keys = {key for (key, _), distinct in distinct_values.items() if len(distinct) > 1}
    all_keys = dict.fromkeys(key for values in job_values for key in values)
    swept_keys = [key for key in all_keys if key in varying_keys]
    merged = []
    for entry, values in zip(entries, job_values, strict=True):
        swept = {key: format_swept_value(values.get(key, NOT_APPLICABLE)) for key in swept_keys}
        labels: KeyValues = {"job": str(entry.directory), **swept}
        merged.append(Entry(entry.directory, entry.settings, labels, entry.record))
    return Results(merged, swept_keys, {})


def _load_entries(directory: Path, job: JobManifest, labels: KeyValues) -> list[Entry]:
    reason = job.get("error", "did not finish; repeat the command with this output= to resume")
    return [
        Entry(
            directory,
            job["settings"],
            labels,
            read_record(directory, name)
            or Record(row={"image": name, "status": "failed", "reason": reason}),
        )
        for name in job["images"]
    ]

"""Aggregating a sweep into a pivot table of means, with the best method marked for each task."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, cast

import pandas as pd

from speckle_runner.io.output.directory import NOT_APPLICABLE
from speckle_runner.io.output.schema import KeyValues
from speckle_runner.report.labels import format_value
from speckle_runner.report.results import Entry, Results

BEST_MARK = " (best)"
# A sweep is ranked by the first of these columns that it has.
METRIC_NAMES = {"psnr": "PSNR in dB", "cnr": "CNR", "seconds": "seconds"}
# The number that fits the width of a terminal.
MAX_PIVOT_COLUMNS = 8
# These keys and `task.*` define the problem. All others define the method, and methods are ranked
# only on the same problem.
TASK_KEYS = ("task", "experiment", "images", "input", "reference", "crop", "seed")


@dataclass
class Configuration:
    """One combination of swept values, with its entries for all images and seeds."""

    labels: KeyValues
    entries: list[Entry]
    is_best: bool = False

    @property
    def failure_count(self) -> int:
        """The number of entries whose status is `failed`."""
        return self.count_status("failed")

    def count_status(self, status: str) -> int:
        """Return the number of entries that have `status`."""
        return sum(entry.record["row"]["status"] == status for entry in self.entries)

    def compute_mean(self, column: str) -> float:
        """Average `column` over the images, then over the seeds; NaN if no image has it."""
        return fmean(self._compute_seed_means(column) or [math.nan])

    def compute_seed_std(self, column: str) -> float:
        """Return the sample standard deviation of `column` over seeds; NaN for fewer than two."""
        means, mean = self._compute_seed_means(column), self.compute_mean(column)
        if len(means) < 2:
            return math.nan
        return math.sqrt(sum((value - mean) ** 2 for value in means) / (len(means) - 1))

    def get_values(self, keys: Iterable[str]) -> tuple[Hashable, ...]:
        """Return the swept values of `keys`."""
        return tuple(self.labels[key] for key in keys)

    def _compute_seed_means(self, column: str) -> list[float]:
        scored = (entry for entry in self.entries if column in entry.record["row"])
        return [
            fmean(cast(float, entry.record["row"].get(column)) for entry in entries)
            for entries in group_by(scored, lambda entry: entry.labels.get("seed")).values()
        ]


class Pivot(NamedTuple):
    """Configurations indexed by their values of `row_keys`, then of `column_key`, if any."""

    row_keys: list[str]
    column_key: str | None
    columns: list[Hashable]
    rows: dict[tuple[Hashable, ...], dict[Hashable, Configuration]]


class Comparison:
    """The configurations of a sweep, grouped by task. A run has one configuration and no keys."""

    def __init__(self, results: Results) -> None:
        # Seeds are repetitions of one configuration, unless no other key is swept.
        keys = [key for key in results.swept_keys if key != "seed"] or results.swept_keys
        self.task_keys = [key for key in keys if key.partition(".")[0] in TASK_KEYS]
        self.method_keys = [key for key in keys if key not in self.task_keys]
        self.keys = [*self.task_keys, *self.method_keys]
        self.has_seeds = "seed" in results.swept_keys and "seed" not in keys
        columns = {column for entry in results.entries for column in entry.record["row"]}
        self.metric = next((metric for metric in METRIC_NAMES if metric in columns), "seconds")
        groups = group_by(results.entries, lambda entry: tuple(entry.labels[k] for k in self.keys))
        configurations = [
            Configuration(dict(zip(self.keys, values, strict=True)), entries)
            for values, entries in groups.items()
        ]
        self.configurations: list[Configuration] = []
        for candidates in group_by(configurations, lambda c: c.get_values(self.task_keys)).values():
            self.configurations += candidates
            if best := self.find_best(candidates, self.metric):
                best.is_best = True

    @staticmethod
    def find_best(candidates: Sequence[Configuration], column: str) -> Configuration | None:
        """Return the best of two or more `candidates` in `column`, or None.

        Means over different images are not comparable, so fewer failures take precedence.
        """
        scored = [c for c in candidates if not math.isnan(c.compute_mean(column))]
        if len(candidates) < 2 or not scored:
            return None
        sign = 1 if column == "seconds" else -1
        return min(scored, key=lambda c: (c.failure_count, sign * c.compute_mean(column)))

    def get_key_values(self, key: str) -> list[Hashable]:
        """Return the distinct values of `key`, in sweep order."""
        return list(dict.fromkeys(c.labels[key] for c in self.configurations))

    def build_pivot(self, max_columns: int) -> Pivot:
        """Pivot on a key with at most `max_columns` values, preferring a task key."""
        candidates = [*self.task_keys[::-1], *self.method_keys[::-1]] if len(self.keys) > 1 else []
        column_key = next((key for key in candidates if self._can_pivot_on(key, max_columns)), None)
        row_keys = [key for key in self.keys if key != column_key]
        groups = group_by(self.configurations, lambda c: c.get_values(row_keys))
        rows: dict[tuple[Hashable, ...], dict[Hashable, Configuration]] = {
            values: {c.labels[column_key] if column_key else None: c for c in configurations}
            for values, configurations in groups.items()
        }
        columns: list[Hashable] = self.get_key_values(column_key) if column_key else [None]
        return Pivot(row_keys, column_key, columns, rows)

    def _can_pivot_on(self, key: str, max_columns: int) -> bool:
        values = self.get_key_values(key)
        other_keys = [other for other in self.keys if other != key]
        row_count = len({c.get_values(other_keys) for c in self.configurations})
        is_full_grid = row_count * len(values) == len(self.configurations)
        return is_full_grid and len(values) <= max_columns and NOT_APPLICABLE not in values


def group_by[Item, Key](items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Group `items` by `key`, in order of first appearance."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def build_summary_table(comparison: Comparison, metrics: pd.DataFrame) -> pd.DataFrame:
    """Build the summary: one row per image for a run, or the pivot table for a sweep."""
    if not comparison.keys:
        table = metrics.drop(columns=["task", "solver", "reason"], errors="ignore")
        if len(table) == 1:
            return table
        means = table.filter(["seconds", "psnr", "ssim", "cnr", "gcnr"]).astype(float).mean()
        return pd.DataFrame([*table.to_dict("records"), {"image": "mean", **means.to_dict()}])
    pivot, metric = comparison.build_pivot(MAX_PIVOT_COLUMNS), comparison.metric
    headers = [f"{pivot.column_key}={format_value(value)}" for value in pivot.columns]
    rows = [
        [*map(format_value, values), *(_format_cell(row.get(key), metric) for key in pivot.columns)]
        for values, row in pivot.rows.items()
    ]
    headers = headers if pivot.column_key else [f"mean {metric}"]
    return pd.DataFrame(rows, columns=[*pivot.row_keys, *headers])


def format_caption(comparison: Comparison, metrics: pd.DataFrame) -> str:
    """Return the caption of the summary table."""
    if not comparison.keys:
        return f"task={metrics.task[0]} solver={metrics.solver[0]}"
    text = f"Mean {METRIC_NAMES[comparison.metric]} over the images"
    text += ", ± the standard deviation over seeds" * comparison.has_seeds
    has_groups = bool(comparison.task_keys and comparison.method_keys)
    return text + f"; the best for each {' and '.join(comparison.task_keys)}" * has_groups


def format_score(configuration: Configuration, metric: str) -> str:
    """Format the mean of `metric`, its standard deviation over seeds and any status counts."""
    mean, std = configuration.compute_mean(metric), configuration.compute_seed_std(metric)
    if math.isnan(mean):
        return "failed" if configuration.failure_count else ""
    text = f"{mean:.2f}" if math.isnan(std) else f"{mean:.2f} ± {std:.2f}"
    for status in ("failed", "poor_fit"):
        if count := configuration.count_status(status):
            text += f" ({count} {status})"
    return text


def _format_cell(configuration: Configuration | None, metric: str) -> str:
    if configuration is None:
        return ""
    return format_score(configuration, metric) + BEST_MARK * configuration.is_best

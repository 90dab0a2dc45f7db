"""The data of a report's charts: the metric against each swept key, and the convergence."""

import math
import re
from collections.abc import Sequence
from statistics import fmean
from typing import Literal, NamedTuple

import pandas as pd

from speckle_runner.io.output.directory import NOT_APPLICABLE
from speckle_runner.report.charts import MAX_CURVES, Chart, Line
from speckle_runner.report.labels import format_key, format_key_values
from speckle_runner.report.results import Entry
from speckle_runner.report.summary import Comparison, Configuration, group_by

Quantity = Literal["psnr", "objective"]


class _CurveLabel(NamedTuple):
    """The text of a curve's legend entry, and its parts that name the method and the task."""

    text: str
    method: str
    task: str


class _Palette:
    """The colours of all charts of a report. A method has one, and its tasks differ in dashes."""

    def __init__(self, comparison: Comparison) -> None:
        keys = _sort_label_keys(comparison.method_keys)
        methods = (format_key_values(c.labels, keys) for c in comparison.configurations)
        self._indices = {
            method: index for index, method in enumerate(filter(None, dict.fromkeys(methods)))
        }

    def apply_styles(self, lines: Sequence[tuple[_CurveLabel, Line]]) -> list[Line]:
        """Return the `lines` of one chart with their colours and dashes."""
        tasks = list(dict.fromkeys(label.task for label, _ in lines if label.method))
        styled = []
        for label, line in lines:
            index = self._indices.setdefault(label.method or label.task, len(self._indices))
            style_index = tasks.index(label.task) if label.method and len(tasks) > 1 else None
            styled.append(line._replace(colour_index=index, style_index=style_index))
        return styled


def build_charts(comparison: Comparison) -> list[Chart]:
    """Build the charts, averaging over keys that would give more than `MAX_CURVES` curves."""
    palette = _Palette(comparison)
    charts = [_build_metric_chart(key, comparison, palette) for key in comparison.keys]
    # Convergence is shown in PSNR if there is a ground truth, and otherwise in the objective.
    convergence = _build_convergence_chart("psnr", comparison, palette)
    if not convergence.lines:
        convergence = _build_convergence_chart("objective", comparison, palette)
    return [chart for chart in (*charts, convergence) if chart.lines]


def _build_metric_chart(key: str, comparison: Comparison, palette: _Palette) -> Chart:
    metric = comparison.metric
    scored = [c for c in comparison.configurations if math.isfinite(c.compute_mean(metric))]
    other_keys = [other for other in comparison.keys if other != key]
    curves, title = _group_into_curves(scored, other_keys, comparison)
    lines = []
    for label, configurations in curves.items():
        points = group_by(configurations, lambda configuration: configuration.labels[key])
        means = {x: fmean(c.compute_mean(metric) for c in group) for x, group in points.items()}
        # Configurations that do not have the key become a horizontal reference line.
        if (level := means.pop(NOT_APPLICABLE, None)) is not None:
            suffix = f" without {format_key(key)}" if means or not label.text else ""
            lines.append((label, Line((label.text + suffix).strip(), [], [level])))
        if means:
            std = [
                points[x][0].compute_seed_std(metric) if len(points[x]) == 1 else 0 for x in means
            ]
            lines.append((label, Line(label.text, list(means), list(means.values()), std)))
    name = re.sub(r"[^\w.]", "_", key)
    return Chart(name, palette.apply_styles(lines), format_key(key), format_key(metric), title)


def _build_convergence_chart(
    quantity: Quantity, comparison: Comparison, palette: _Palette
) -> Chart:
    def list_histories(configuration: Configuration) -> list[dict[int, float]]:
        histories = (_get_history(entry, quantity) for entry in configuration.entries)
        return [history for history in histories if history]

    iterative = [c for c in comparison.configurations if list_histories(c)]
    curves, title = _group_into_curves(iterative, comparison.keys, comparison)
    lines = []
    for label, configurations in curves.items():
        histories = [history for c in configurations for history in list_histories(c)]
        # A run that stops early contributes its last value to later iterations.
        mean = pd.DataFrame(histories).T.sort_index().ffill().dropna().mean(axis=1)
        lines.append((label, Line(label.text, mean.index.tolist(), mean.tolist())))
        if len(histories) > 1 and not title:
            title = "Mean over the images" + " and seeds" * comparison.has_seeds
    return Chart(
        "convergence", palette.apply_styles(lines), "Iteration", format_key(quantity), title
    )


def _get_history(entry: Entry, quantity: Quantity) -> dict[int, float]:
    """Return `quantity` by iteration; empty for a solver that takes a single step."""
    steps = entry.record.get("history", [])
    history = {step["iteration"]: step[quantity] for step in steps if quantity in step}
    return history if len(history) > 1 else {}


def _sort_label_keys(keys: Sequence[str]) -> list[str]:
    return sorted(keys, key=lambda key: key not in ("solver", "task"))


def _group_into_curves(
    configurations: Sequence[Configuration], keys: Sequence[str], comparison: Comparison
) -> tuple[dict[_CurveLabel, list[Configuration]], str]:
    """Return the configurations by curve label, and a title that names the averaged keys."""
    label_keys: list[str] = []
    for key in _sort_label_keys(keys):
        if len({c.get_values([*label_keys, key]) for c in configurations}) <= MAX_CURVES:
            label_keys.append(key)

    method_keys = [key for key in label_keys if key in comparison.method_keys]
    task_keys = [key for key in label_keys if key in comparison.task_keys]

    # A curve that spans several methods, as along λ, has the colour of the first.
    all_method_keys = _sort_label_keys(comparison.method_keys)
    first_methods = {
        format_key_values(c.labels, method_keys): format_key_values(c.labels, all_method_keys)
        for c in reversed(configurations)
    }

    def format_label(configuration: Configuration) -> _CurveLabel:
        parts = (label_keys, method_keys, task_keys)
        text, method, task = (format_key_values(configuration.labels, part) for part in parts)
        return _CurveLabel(text, method and first_methods[method], task)

    averaged = ", ".join(format_key(key) for key in keys if key not in label_keys)
    return group_by(configurations, format_label), averaged and f"Mean over: {averaged}"

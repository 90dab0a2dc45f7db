"""A figure for a paper: the previews of a sweep by image and method, with zoomed insets."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from speckle_runner.errors import InputError, ParameterError
from speckle_runner.report.charts import Box, Panel, draw_image_grid, save_print_figure
from speckle_runner.report.labels import format_key_values
from speckle_runner.report.results import Entry
from speckle_runner.report.summary import Comparison, group_by

logger = logging.getLogger(__name__)

# A larger grid is illegible on a page.
MAX_ROWS, MAX_METHODS, MAX_GRIDS = 11, 10, 20
# These keys select the rows of a grid. The other task keys select the grid.
IMAGE_KEYS = ("images", "input", "reference", "crop")
# The side of a default inset's region, as a fraction of the image's shorter side.
INSET_FRACTION = 0.2
REFERENCE_PREVIEWS = {"truth": "Ground truth", "input": "Input"}

Grid = dict[str, dict[str, Panel]]


@dataclass(frozen=True)
class GridOptions:
    """The images to show, by default all, and the insets by image name; "" stands for any image."""

    image_names: Sequence[str] = ()
    insets: Mapping[str, Box] = field(default_factory=dict)


def build_image_grids(comparison: Comparison, options: GridOptions) -> dict[str, Grid]:
    """Return the panels of each task configuration's grid, by the grid's title."""
    entries = [entry for c in comparison.configurations for entry in c.entries]
    known_names = list(dict.fromkeys(map(_get_image_name, entries)))
    for name in (*options.image_names, *filter(None, options.insets)):
        if name not in known_names:
            raise InputError(f"no image is named {name!r}; the first are {known_names[:MAX_ROWS]}")
    names = list(options.image_names) or known_names
    entries = [entry for name in names for entry in entries if _get_image_name(entry) == name]
    grid_keys = [key for key in comparison.task_keys if key not in IMAGE_KEYS]
    groups = group_by(entries, lambda entry: format_key_values(entry.labels, grid_keys))
    if len(groups) > MAX_GRIDS:
        raise InputError(f"--grid draws up to {MAX_GRIDS} task configurations, not {len(groups)}")
    return {title: _build_grid(group, comparison, options) for title, group in groups.items()}


def save_image_grids(grids: Mapping[str, Grid], output_directory: Path) -> None:
    """Save `grid.pdf` and `grid.png`, or several numbered and titled grids."""
    for number, (title, grid) in enumerate(grids.items(), 1):
        stem = f"grid_{number}" if len(grids) > 1 else "grid"
        save_print_figure(output_directory / stem, draw_image_grid(grid, title=title))


def _get_image_name(entry: Entry) -> str:
    return entry.record["row"]["image"]


def _build_grid(entries: Sequence[Entry], comparison: Comparison, options: GridOptions) -> Grid:
    def format_method(entry: Entry) -> str:
        label = format_key_values(entry.labels, comparison.method_keys, "\n")
        return label or str(entry.settings.get("solver"))

    methods = list(group_by(entries, format_method))
    if len(methods) > MAX_METHODS:
        raise InputError(f"--grid draws up to {MAX_METHODS} methods, not {len(methods)}")
    row_keys = [key for key in comparison.task_keys if key in IMAGE_KEYS]
    rows = group_by(entries, lambda e: (_get_image_name(e), *(e.labels[key] for key in row_keys)))
    if len(rows) > MAX_ROWS:
        logger.warning("the grid shows %d of %d images; select with --images", MAX_ROWS, len(rows))
    references = {
        label: title
        for label, title in REFERENCE_PREVIEWS.items()
        if any(label in entry.record.get("previews", {}) for entry in entries)
    }
    grid: Grid = {}
    for (name, *_), row_entries in list(rows.items())[:MAX_ROWS]:
        # Every method of a row must have had the same measurements.
        seed = row_entries[0].labels.get("seed")
        by_method = {format_method(e): e for e in row_entries if e.labels.get("seed") == seed}
        source = next((e for e in by_method.values() if e.record.get("previews")), None)
        panels = {title: _load_panel(source, label) for label, title in references.items()}
        # The trailing space keeps a method that is named like a reference in its own column.
        panels |= {f"{m} ": _load_panel(by_method.get(m), "estimate") for m in methods}
        # The preview of a signal is a plot.
        if source and source.settings.get("task") != "signal":
            box = _select_inset(panels, str(name), options)
            panels = {title: panel._replace(inset=box) for title, panel in panels.items()}
        grid[f"{name} ({len(grid) + 1})" if name in grid else str(name)] = panels
    return grid


def _load_panel(entry: Entry | None, label: str) -> Panel:
    if entry and label in entry.record.get("previews", {}):
        panel = entry.load_panel(label)
        is_poor_fit = label == "estimate" and entry.record["row"]["status"] == "poor_fit"
        return panel._replace(note="poor fit" * is_poor_fit)
    return Panel(None, note="failed" if entry and entry.record["row"]["status"] == "failed" else "")


def _select_inset(panels: Mapping[str, Panel], name: str, options: GridOptions) -> Box | None:
    """Return the given inset, or else the region with the most detail."""
    from scipy import ndimage

    image = next((panel.image for panel in panels.values() if panel.image is not None), None)
    if image is None:
        return None
    height, width = image.shape[:2]
    if box := options.insets.get(name, options.insets.get("")):
        if box.column + box.width > width or box.row + box.height > height:
            reason = f"exceeds the preview of {name}, which has {width} columns and {height} rows"
            raise ParameterError("--inset", ",".join(map(str, box)), reason)
        return box
    # The region is chosen on the ground truth or the input, so that it favours no method.
    side = max(1, round(INSET_FRACTION * min(height, width)))
    edges = ndimage.gaussian_gradient_magnitude(np.atleast_3d(image).mean(2), max(1, side / 32))
    detail = ndimage.uniform_filter(edges, side)[side // 2 :, side // 2 :]
    detail = detail[: height - side + 1, : width - side + 1]
    row, column = np.unravel_index(detail.argmax(), detail.shape)
    return Box(int(column), int(row), side, side)

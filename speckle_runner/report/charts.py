"""Line charts and image grids. Matplotlib is slow to import, so it is imported on first use."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from speckle_runner.io.files import atomic_write

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, FigureBase

# The length of Matplotlib's default colour cycle.
MAX_CURVES = 10
# The resolution that journals require of bitmaps.
PRINT_DPI = 300
LEGEND_INCHES_PER_CHARACTER = 0.085
# Tick labels with more characters in total are rotated.
MAX_TICK_CHARACTERS = 40
# Matplotlib's default colours, then their light variants, as indices of its "tab20".
COLOUR_INDICES = (*range(0, 20, 2), *range(1, 20, 2))
# The lengths are coprime, so that up to 20 curves of one colour differ in one of the two.
LINE_STYLES, MARKERS = ("-", "--", ":", "-."), "os^Dv"
# The longer side of an inset as a fraction of its panel, and the colour of its frame.
INSET_SIZE, INSET_COLOUR = 0.45, "#ffc800"


class Line(NamedTuple):
    """A curve, with error bars if `std` is given. If `x` is empty, a horizontal line at `y[0]`."""

    label: str
    x: Sequence[Any]
    y: Sequence[float]
    std: Sequence[float] | None = None
    colour_index: int | None = None
    """By default, the curve's index in its chart."""
    style_index: int | None = None
    """Selects the dashes and the marker. By default a curve is solid, and a level is dashed."""


class Chart(NamedTuple):
    """Curves on one pair of axes. `name` is the stem of the chart's files."""

    name: str
    lines: Sequence[Line]
    x_label: str
    y_label: str
    title: str = ""


def create_figure(
    width: float, height: float, layout: Literal["constrained"] | None = "constrained"
) -> "Figure":
    """Create a figure, sized in inches, without pyplot's global state."""
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout=layout)


def save_figure(path: Path, figure: "Figure", dpi: int = 120) -> None:
    """Save `figure` in the format that the suffix of `path` names."""
    with atomic_write(path) as temporary_path:
        figure.savefig(temporary_path, dpi=dpi)


def save_print_figure(stem: Path, figure: "Figure") -> None:
    """Save `figure` at print resolution, as `STEM.pdf` and `STEM.png`."""
    from matplotlib import rc_context

    with rc_context({"pdf.fonttype": 42}):  # Publishers reject the default, Type 3 fonts.
        for suffix in ("pdf", "png"):
            save_figure(stem.with_name(f"{stem.name}.{suffix}"), figure, PRINT_DPI)


def draw_lines(
    axes: "Axes", lines: Sequence[Line], x_label: str, y_label: str, legend_outside: bool = False
) -> None:
    """Draw `lines`. The x axis is logarithmic over a wide range, and categorical if not numeric."""
    from matplotlib import color_sequences
    from matplotlib.ticker import MaxNLocator

    positions = [x for line in lines for x in line.x]
    is_numeric = all(isinstance(x, int | float) for x in positions)
    handles: list[Any] = []
    for index, line in enumerate(lines):
        colour_index = index if line.colour_index is None else line.colour_index
        colour = color_sequences["tab20"][COLOUR_INDICES[colour_index % len(COLOUR_INDICES)]]
        style_index = int(not len(line.x)) if line.style_index is None else line.style_index
        dashes = LINE_STYLES[style_index % len(LINE_STYLES)]
        marker = MARKERS[style_index % len(MARKERS)]
        if not len(line.x):
            handles.append(axes.axhline(line.y[0], color=colour, linestyle=dashes))
            continue
        order = np.argsort(line.x) if is_numeric else np.arange(len(line.x))
        x = [line.x[i] if is_numeric else _escape_math(line.x[i]) for i in order]
        std = None if line.std is None else np.nan_to_num(line.std)[order]
        # Categories cannot be interpolated, so they get markers only.
        style = (marker * (len(x) < 20) + dashes) if is_numeric else marker
        y = np.array(line.y)[order]
        handles.append(axes.errorbar(x, y, std, fmt=style, color=colour, capsize=3, markersize=4))
    if is_numeric and positions:
        if x_label.lower() != "iteration" and 0 < 30 * min(positions) <= max(positions):
            axes.set_xscale("log")
        elif all(isinstance(x, int) for x in positions):
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    elif positions:
        axes.margins(x=0.2)
    if not is_numeric and sum(len(str(x)) for x in set(positions)) > MAX_TICK_CHARACTERS:
        axes.tick_params("x", labelrotation=90)
    if any(line.label for line in lines):
        anchor: dict[str, Any] = (
            {"loc": "upper left", "bbox_to_anchor": (1, 1)} if legend_outside else {}
        )
        labels = [f" {_escape_math(line.label)}" for line in lines]
        axes.legend(handles, labels, fontsize="small", **anchor)
    axes.set(xlabel=_escape_math(x_label), ylabel=y_label)
    axes.grid(alpha=0.3)


def build_chart_figure(chart: Chart, is_for_print: bool) -> "Figure":
    """Build the figure of `chart`, without rendering it."""
    max_label_length = max(len(line.label) for line in chart.lines)
    legend_width = min(LEGEND_INCHES_PER_CHARACTER * max_label_length, 4)
    # Constrained layout dominates the drawing time, and one unlabelled curve does not need it.
    is_constrained = is_for_print or legend_width > 0
    figure = create_figure(4.8 + legend_width, 3.4, "constrained" if is_constrained else None)
    axes = figure.add_subplot() if is_constrained else figure.add_axes((0.17, 0.14, 0.8, 0.77))
    draw_lines(axes, chart.lines, chart.x_label, chart.y_label, legend_outside=True)
    axes.set_title(_escape_math(chart.title), fontsize="medium")
    return figure


def draw_chart(chart: Chart, output_directory: Path | None) -> bytes:
    """Return `chart` as SVG, and save it for print in `output_directory`, if given."""
    from matplotlib import rc_context

    figure = build_chart_figure(chart, output_directory is not None)
    svg = io.BytesIO()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg", metadata={"Date": None})
    if output_directory:
        figure.set_layout_engine("none")  # Saving the SVG has computed the layout.
        save_print_figure(output_directory / chart.name, figure)
    return svg.getvalue()


class Box(NamedTuple):
    """A region of an image, in pixels."""

    column: int
    row: int
    width: int
    height: int


class Panel(NamedTuple):
    """An image, or None for a blank. It is RGB, or grey in [0, 1] with NaN drawn red."""

    image: np.ndarray | None
    psnr: float | None = None
    inset: Box | None = None
    """A region that is enlarged in the corner farthest from it."""
    note: str = ""


def draw_image_grid(
    panels: Mapping[str, Mapping[str, Panel]], side: float = 1.7, title: str = ""
) -> "Figure":
    """Draw `panels[row label][column label]` in a new figure, each `side` inches wide."""
    first_row = next(iter(panels.values()))
    row_heights = [side * ratio + 0.2 for ratio in _list_aspect_ratios(panels)]
    line_count = max(label.count("\n") for label in first_row) + bool(title)
    figure = create_figure(side * len(first_row) + 0.3, sum(row_heights) + 0.3 + 0.25 * line_count)
    draw_panels(figure, panels)
    if title:
        figure.suptitle(_escape_math(title))
    return figure


def _list_aspect_ratios(panels: Mapping[str, Mapping[str, Panel]]) -> list[float]:
    """Return the height over the width of each row's first image, limited to fit a page."""
    images = ([p.image for p in row.values() if p.image is not None] for row in panels.values())
    return [min(2, len(row[0]) / row[0].shape[1]) if row else 1 for row in images]


def draw_panels(figure: "FigureBase", panels: Mapping[str, Mapping[str, Panel]]) -> None:
    """Draw `panels[row label][column label]` as a grid in a figure or a subfigure."""
    from matplotlib import colormaps

    colormap = colormaps["gray"].with_extremes(bad="#dc1e1e")
    first_row = next(iter(panels.values()))
    ratios = _list_aspect_ratios(panels)
    grid = figure.subplots(len(panels), len(first_row), squeeze=False, height_ratios=ratios)
    style = {"cmap": colormap, "vmin": 0, "vmax": 1, "interpolation": "none"}
    for (label, row), row_axes in zip(panels.items(), grid, strict=True):
        row_axes[0].set_ylabel(_escape_math(label))
        for (title, (image, psnr, inset, note)), axes in zip(row.items(), row_axes, strict=True):
            if image is None:
                axes.set_frame_on(False)
            else:
                axes.imshow(image, **style)
                if inset:
                    _draw_inset(axes, image, inset, style)
            axes.set(xticks=[], yticks=[], title=_escape_math(title) if row is first_row else "")
            score = "" if psnr is None else f"{psnr:.2f} dB"
            axes.set_xlabel(", ".join(filter(None, [score, note])), labelpad=2)


def _draw_inset(axes: "Axes", image: np.ndarray, box: Box, style: dict[str, Any]) -> None:
    from matplotlib.patches import Rectangle

    height, width = image.shape[:2]
    corner = (box.column - 0.5, box.row - 0.5)
    axes.add_patch(Rectangle(corner, box.width, box.height, fill=False, color=INSET_COLOUR))
    zoom = INSET_SIZE * min(width / box.width, height / box.height)
    inset_width, inset_height = zoom * box.width / width, zoom * box.height / height
    left = 0 if 2 * box.column + box.width > width else 1 - inset_width
    bottom = 1 - inset_height if 2 * box.row + box.height > height else 0
    inset = axes.inset_axes((left, bottom, inset_width, inset_height), xticks=[], yticks=[])
    inset.imshow(image[box.row :, box.column :][: box.height, : box.width], **style)
    inset.spines[:].set(color=INSET_COLOUR, linewidth=1)


def save_signal(path: Path, signal: np.ndarray, y_max: float) -> None:
    """Save a plot of `signal`, with a y axis from 0 to `y_max`."""
    figure = create_figure(4, 2.4)
    axes = figure.add_subplot(xlabel="sample", ylim=(0, y_max))
    axes.plot(signal, linewidth=0.8)
    save_figure(path, figure)


def _escape_math(text: object) -> str:
    """Escape dollar signs, which Matplotlib would parse as mathtext delimiters."""
    return str(text).replace("$", r"\$")

"""Writing the files of an output directory that are derived from its records."""

from collections.abc import Mapping
from pathlib import Path

from speckle_runner.io.files import write_text
from speckle_runner.report.charts import draw_chart
from speckle_runner.report.curves import build_charts
from speckle_runner.report.html import render_page
from speckle_runner.report.image_grid import GridOptions, build_image_grids, save_image_grids
from speckle_runner.report.latex import format_comparison_latex
from speckle_runner.report.method_names import rename_methods
from speckle_runner.report.results import Results
from speckle_runner.report.summary import Comparison, build_summary_table, format_caption
from speckle_runner.report.tables import format_markdown, format_text, write_csv, write_tables


def write_report(
    results: Results,
    output_directory: Path,
    with_figures: bool = True,
    method_names: Mapping[str, str] | None = None,
    grid_options: GridOptions | None = None,
) -> None:
    """Write the tables, `figures/` and, last, `report.html`.

    `method_names` apply to the summaries and figures, and `grid_options` requests the image grids.
    """
    named_results = rename_methods(results, method_names or {})
    metrics, comparison = results.build_metrics_table(), Comparison(named_results)
    if grid_options:
        save_image_grids(build_image_grids(comparison, grid_options), output_directory / "figures")
    write_csv(output_directory / "metrics.csv", metrics)
    write_csv(output_directory / "history.csv", results.build_history_table())
    write_tables(output_directory, "metrics", metrics)
    if named_results.swept_keys:
        summary = build_summary_table(comparison, metrics)
        write_text(output_directory / "summary.md", format_markdown(summary) + "\n")
        write_text(output_directory / "summary.tex", format_comparison_latex(comparison) + "\n")
    figure_directory = output_directory / "figures" if with_figures else None
    charts = [(chart, draw_chart(chart, figure_directory)) for chart in build_charts(comparison)]
    write_text(
        output_directory / "report.html", render_page(named_results, metrics, comparison, charts)
    )


def format_terminal_summary(results: Results) -> str:
    """Format the caption and the summary table as plain text."""
    metrics, comparison = results.build_metrics_table(), Comparison(results)
    summary = build_summary_table(comparison, metrics)
    return f"{format_caption(comparison, metrics)}\n{format_text(summary)}"

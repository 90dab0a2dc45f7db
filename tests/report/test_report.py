"""Tables, charts and the HTML page, built from synthetic records."""

from itertools import product
from pathlib import Path

import pandas as pd
import pytest

from speckle_runner.report.build import format_terminal_summary, write_report
from speckle_runner.report.curves import build_charts
from speckle_runner.report.latex import format_comparison_latex
from speckle_runner.report.results import Entry, Results
from speckle_runner.report.summary import Comparison
from speckle_runner.report.tables import format_cells

pytestmark = pytest.mark.usefixtures("disable_charts")


def build_sweep_results(keys, jobs):
    """Each job is a tuple of its swept values, its PSNR by iteration and its SSIM."""
    entries = []
    for *values, curve, ssim in jobs:
        row = {"image": "a", "status": "ok", "seconds": 1.0, "psnr": curve[-1], "ssim": ssim}
        history = [{"iteration": t, "psnr": psnr} for t, psnr in enumerate(curve, 1)]
        record = {"row": row, "history": history, "previews": {}}
        entries.append(Entry(Path(), {}, dict(zip(keys, values, strict=True)), record))
    return Results(entries, keys, {})


@pytest.fixture
def two_task_sweep():
    jobs = [
        (1, "dipm3", 0.1, [20], 0.5),
        (1, "dipm3", 0.2, [22], 0.6),
        (1, "my_solver", "", [21], 0.7),
        (9, "dipm3", 0.1, [30], 0.9),
        (9, "dipm3", 0.2, [28], 0.8),
        (9, "my_solver", "", [29], 0.8),
    ]
    return build_sweep_results(["task.L", "solver", "solver.lam"], jobs)


def test_summary_marks_best_method_per_task_configuration(two_task_sweep):
    table = format_terminal_summary(two_task_sweep)
    assert table.count("(best)") == 2
    assert "22.00 (best)" in table
    assert "30.00 (best)" in table


def test_summary_ranks_configurations_with_failures_last():
    results = build_sweep_results(
        ["solver"], [("a", [30], 1), ("a", [0], 0), ("b", [20], 1), ("b", [20], 1)]
    )
    results.entries[1].record["row"] = {"image": "b", "status": "failed", "reason": ""}
    assert "30.00 (1 failed)\nb" in format_terminal_summary(results)
    assert "20.00 (best)" in format_terminal_summary(results)


def test_latex_has_display_names_ssim_and_bold_best_scores(two_task_sweep):
    lines = format_comparison_latex(Comparison(two_task_sweep)).splitlines()
    assert r"\multicolumn{2}{c}{Looks = 9}" in lines[2]
    assert lines[4] == r"Solver & \ensuremath{\lambda} & PSNR (dB) & SSIM & PSNR (dB) & SSIM \\"
    assert lines[6:9] == [
        r"dipm3 & 0.1 & 20.00 & 0.500 & \textbf{30.00} & \textbf{0.900} \\",
        r"dipm3 & 0.2 & \textbf{22.00} & 0.600 & 28.00 & 0.800 \\",
        r"my\_solver & -- & 21.00 & \textbf{0.700} & 29.00 & 0.800 \\",
    ]


def test_chart_draws_horizontal_line_for_solver_without_swept_key(two_task_sweep):
    chart = {chart.name: chart for chart in build_charts(Comparison(two_task_sweep))}["solver.lam"]
    assert [line[:3] for line in chart.lines[:2]] == [
        ("dipm3, Looks = 1", [0.1, 0.2], [20, 22]),
        ("my_solver, Looks = 1", [], [21]),
    ]


def test_convergence_chart_averages_histories_of_different_lengths():
    results = build_sweep_results(
        ["solver", "seed"], [("a", 0, [10, 20], 1), ("a", 1, [12, 22, 30], 1)]
    )
    assert build_charts(Comparison(results))[-1].lines[0][:3] == ("a", [1, 2, 3], [11, 21, 25])


def test_report_limits_curves_and_rows_of_large_sweep():
    jobs = [(L, lam, [0, L + lam], 1) for L, lam in product(range(5), range(100))]
    results = build_sweep_results(["task.L", "solver.lam"], jobs)
    by_looks, by_lam, convergence = build_charts(Comparison(results))
    assert (by_looks.title, by_looks.lines[0].y[0]) == ("Mean over: λ", 49.5)
    assert len(by_lam.lines) == len(convergence.lines) == 5
    write_report(results, Path())
    assert "300 more are in" in Path("report.html").read_text("utf-8")


def test_format_cells_rounds_each_column_by_type():
    row = {"objective": 207263.2, "looks": 3.98765, "steps": 12.0, "solver.lam": 0.12345}
    row |= {"mean_change": -1e-9, "enl_after": 99.99}
    assert format_cells(pd.DataFrame([row]))[1] == [
        "207263",
        "3.99",
        "12",
        "0.12345",
        "0.0000",
        "100",
    ]


def test_scene_report_shows_previews_with_psnr_before_tables(run_cli, image_path):
    result = run_cli(f"task=sar solver=lee images={image_path}")
    page = (result.output_directory / "report.html").read_text("utf-8")
    assert f"estimate, {result.metrics.psnr[0]:.2f} dB" in page
    assert "input, 1" in page
    assert page.index("<figure>") < page.index("<table>")

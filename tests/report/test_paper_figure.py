"""Display names, the colours of methods, and the grid of images by methods."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import speckle_runner as sr
from speckle_runner.cli import report
from speckle_runner.report import charts
from speckle_runner.report.curves import build_charts
from speckle_runner.report.image_grid import GridOptions, build_image_grids
from speckle_runner.report.method_names import rename_methods
from speckle_runner.report.results import Entry, Results
from speckle_runner.report.summary import Comparison
from tests.report.test_report import build_sweep_results

pytestmark = pytest.mark.usefixtures("disable_charts")


@pytest.fixture
def sweep():
    jobs = [
        (looks, *method, curve, 1)
        for looks in (1, 9)
        for *method, curve in (("auto", "", [25]), ("dipm3", 0.1, [1, 20]), ("dipm3", 1.0, [1, 9]))
    ]
    return build_sweep_results(["task.L", "solver", "solver.lam"], jobs)


def test_method_has_one_colour_in_all_charts_and_tasks_differ_in_dashes(sweep):
    by_looks, _, by_lam, convergence = build_charts(Comparison(sweep))
    colours = {line.label: line.colour_index for line in by_looks.lines}
    assert list(colours.values()) == [0, 1, 2]
    assert {line.colour_index for line in by_lam.lines if "auto" in line.label} == {colours["auto"]}
    styles = {line.label: (line.colour_index, line.style_index) for line in convergence.lines}
    assert styles["dipm3, Looks = 1, λ = 1"] == (colours["dipm3, λ = 1"], 0)
    assert styles["dipm3, Looks = 9, λ = 1"] == (colours["dipm3, λ = 1"], 1)


def test_most_specific_selector_names_method(sweep):
    named = rename_methods(sweep, {"dipm3": "DIP-M³", "dipm3 solver.lam=1": "DIP-M²"})
    labels = [line.label for line in build_charts(Comparison(named))[0].lines]
    assert labels == ["auto", "DIP-M³, λ = 0.1", "DIP-M²"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"lee": "Lee"}, "selects no method"),
        ({"task.L=1": "One look"}, "solver keys"),
        ({"solver.lam=1": "auto"}, "same name"),
    ],
)
def test_invalid_name_is_rejected(sweep, names, message):
    with pytest.raises(sr.InputError, match=message):
        rename_methods(sweep, names)


def test_grid_zooms_on_detail_of_ground_truth_and_marks_failure(save_png):
    truth = np.zeros((40, 60))
    truth[30:33, 10:13] = 1
    save_png("truth.png", truth)
    previews = dict.fromkeys(("truth", "estimate"), "truth.png")
    records = {
        "a": {"row": {"image": "x", "status": "failed"}},
        "b": {"row": {"image": "x", "status": "ok", "psnr": 30.0}, "previews": previews},
    }
    entries = [Entry(Path(), {}, {"solver": name}, record) for name, record in records.items()]
    comparison = Comparison(Results(entries, ["solver"], {}))
    (grid,) = build_image_grids(comparison, GridOptions()).values()
    reference, failed, solved = grid["x"].values()
    assert (failed.image, failed.note, solved.psnr) == (None, "failed", 30)
    column, row, width, height = solved.inset
    assert truth[row : row + height, column : column + width].sum() == 9
    inset_axes = charts.draw_image_grid(grid).axes[0].child_axes[0]
    np.testing.assert_array_equal(inset_axes.images[0].get_array().sum(), reference.image.sum())
    with pytest.raises(sr.InputError, match="60 columns"):
        build_image_grids(comparison, GridOptions(insets={"x": charts.Box(55, 0, 8, 8)}))


def test_command_writes_grid_and_keeps_solver_names_in_metrics(run_cli, monkeypatch):
    monkeypatch.setattr(charts, "PRINT_DPI", 20)
    directory = run_cli("-m task=signal solver.vartheta=0.1,1 solver.T=1").output_directory
    assert report.main([str(directory), "--grid", "--name", "bcd_log", "$Ours_1"]) == 0
    assert sorted(path.name for path in directory.glob("figures/*")) == ["grid.pdf", "grid.png"]
    assert r"\$Ours\_1" in (directory / "summary.tex").read_text("utf-8")
    assert set(pd.read_csv(directory / "metrics.csv").solver) == {"bcd_log"}

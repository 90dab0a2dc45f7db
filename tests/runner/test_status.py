"""A failed goodness-of-fit test reaches the table, the terminal, the report and Python."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import xarray as xr

import speckle_runner as sr
from speckle_runner.models.problem import FitTest, Step
from speckle_runner.settings.base import SolverSettings
from speckle_runner.solvers.gamma import lee
from speckle_runner.solvers.series import quegan

REASON = "the misfit is 3, above the limit of 2"


@dataclass
class MeanLimit(SolverSettings):
    """Fails its test where the mean intensity exceeds 2."""

    def solve(self, problem, generator):
        yield Step(1, problem.f, fit_test=FitTest("the misfit", round(float(problem.f.mean())), 2))


@pytest.fixture
def replace_solvers(monkeypatch):
    for module in (lee, quegan):
        monkeypatch.setattr(module, "solve", lambda problem, *_: MeanLimit().solve(problem, None))


@pytest.fixture
def bands(rng):
    return np.array([1, 3, 1])[:, None, None] * rng.gamma(4, 1 / 4, (3, 32, 32))


@pytest.mark.parametrize(
    ("value", "expected"), [(1, False), (2, False), (3, True), (math.nan, True)]
)
def test_fit_test_fails_above_limit(value, expected):
    assert FitTest("the misfit", value, 2).is_failed == expected


@pytest.mark.usefixtures("replace_solvers", "disable_charts")
def test_command_reports_poor_fit_and_does_not_repeat_it(run_cli, bands):
    np.save("scene.npy", bands[1])
    command = "task=sar solver=lee task.domain=intensity input=scene.npy"
    result = run_cli(command, output="out")
    assert result.exit_code == 0
    assert (result.metrics.status[0], result.metrics.reason[0]) == ("poor_fit", REASON)
    assert f"poor fit: scene: {REASON}" in result.stderr
    assert REASON in (result.output_directory / "report.html").read_text()
    path = result.output_directory / "arrays" / "scene.npy"
    modification_time = path.stat().st_mtime_ns
    assert REASON in run_cli(command, output="out").stderr
    assert path.stat().st_mtime_ns == modification_time
    assert "(1 poor_fit)" in run_cli(f"-m {command} solver.window=3,5").stdout


@pytest.mark.usefixtures("replace_solvers")
@pytest.mark.parametrize(
    ("despeckle", "solver"), [(sr.despeckle, "lee"), (sr.despeckle_series, "quegan")]
)
def test_api_warns_and_marks_only_the_failed_band(bands, despeckle, solver):
    with pytest.warns(RuntimeWarning, match=REASON):
        table = despeckle(bands, solver, domain="intensity", bands=[1, 2, 3], full=True).table
    assert table.status.tolist() == ["ok", "poor_fit", "ok"]
    assert table.reason[1] == REASON


@pytest.mark.usefixtures("replace_solvers")
def test_xarray_input_warns(bands):
    with pytest.warns(RuntimeWarning, match=REASON):
        sr.despeckle(xr.DataArray(bands[1], dims=("y", "x")), "lee", domain="intensity")


@pytest.mark.usefixtures("replace_solvers")
def test_reason_has_worst_tile_and_count(rng, set_tile_size):
    set_tile_size(128)
    f = np.repeat([1, 3, 9], 128) * rng.gamma(40, 1 / 40, (32, 384))
    with pytest.warns(RuntimeWarning, match=r"is [7-9], .*worst of 2 tiles"):
        sr.despeckle(f, "lee", domain="intensity")

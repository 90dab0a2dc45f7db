import warnings

import numpy as np
import pytest
import torch

import speckle_runner as sr
from speckle_runner.settings.base import TaskSettings
from speckle_runner.settings.run import BUILT_IN_SOLVERS
from speckle_runner.studies import gpu_check
from speckle_runner.studies.gpu_cases import CheckCase, list_cases
from speckle_runner.studies.gpu_check import Measurement, compare_measurements


@pytest.fixture(autouse=True)
def shorten_timing(monkeypatch):
    monkeypatch.setattr(gpu_check, "TIMING_BUDGET_SECONDS", 1e-9)


def test_cases_cover_every_solver_and_task():
    cases = list_cases()
    tasks = {
        cls for cls in vars(sr).values() if isinstance(cls, type) and issubclass(cls, TaskSettings)
    }
    assert {case.solver.name for case in cases} == set(BUILT_IN_SOLVERS)
    assert {type(case.task) for case in cases} == tasks
    assert len({case.name for case in cases}) == len(cases)


def test_failed_case_is_reported_and_later_cases_run(monkeypatch, tmp_path):
    def fail(task, side):
        raise RuntimeError("no kernel image\nsecond line")

    cases = [
        CheckCase(sr.Sar(), sr.Lee(), simulate=fail),
        CheckCase(sr.Ormm(block=8), sr.Auto(prior="tv"), side=16),
        CheckCase(sr.Polsar(), sr.Boxcar()),
    ]
    monkeypatch.setattr(gpu_check, "list_cases", lambda: cases)
    argv = ["--device", "cpu", "--only", "sar lee|ormm", "--profile", "--results", str(tmp_path)]
    assert gpu_check.main(argv) == 1
    _, _, failed, passed, _, summary = (tmp_path / "gpu_check.md").read_text().splitlines()
    cells = [cell.strip() for cell in passed.strip("|").split("|")]
    assert "RuntimeError: no kernel image |" in failed
    assert (cells[0], cells[5], *cells[-2:]) == ("ormm auto", "average", "0", "ok")
    assert summary.startswith("1 of 2 cases passed")
    assert "(reconstruct)" in (tmp_path / "gpu_check.profile.txt").read_text()


@pytest.mark.parametrize(
    ("values", "messages", "status"),
    [
        ([1.005, np.nan], set(), "ok"),
        ([1.02, np.nan], set(), "mismatch"),
        ([1, 1], set(), "mismatch"),
        ([np.nan, np.nan], set(), "mismatch"),
        ([1, np.nan], {"on both", "poor_fit"}, "poor_fit"),
    ],
)
def test_status_reports_differences_and_new_warnings(values, messages, status):
    expected = Measurement([np.array([1, np.nan])], 1.0, {"on both"})
    actual = Measurement([np.array(values)], 1.0, messages)
    assert compare_measurements(actual, expected)["Status"] == status


def test_warnings_are_collected_without_numbers():
    def warn():
        warnings.warn("the misfit is 1.5e-3 here", RuntimeWarning, stacklevel=1)
        gpu_check.PACKAGE_LOGGER.warning("no graph")
        return np.ones(1)

    measurement = gpu_check._measure_call(warn, torch.device("cpu"))
    assert measurement.messages == {"the misfit is … here", "no graph"}

"""One small run of each study, on synthetic substitutes for the benchmark data."""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import tifffile

import speckle_runner as sr
from speckle_runner.cli.run import main
from speckle_runner.datasets.builtin import load_camera, load_phantom
from speckle_runner.report import build, charts
from speckle_runner.studies import (
    bench,
    common,
    curves,
    figures,
    gallery,
    local_minima,
    paper,
    poster,
    provenance,
    quality,
    real_scenes,
    speedups,
    tables,
    timed_cases,
)

SMALL_VARIANT = {
    "image_count": 1,
    "iterative": "solver.T=2 solver.T_inner=2",
    "iterates": [0, 2],
    "curve_iterations": {"T": 2, "T_inner": 2},
    "lams": {"ormm50": [0.5, 1.0], "brmm": [1.0]},
    "convergence_lams": [1.0],
    "looks": [50],
}


@pytest.fixture(autouse=True)
def small_in_process_studies(monkeypatch, image, save_png):
    def run_in_process(command, **_):
        return SimpleNamespace(returncode=main(command[len(common.COMMAND) :]))

    monkeypatch.setattr(common, "subprocess", SimpleNamespace(run=run_in_process))
    monkeypatch.setattr(build, "draw_chart", lambda *_: b"")
    monkeypatch.setattr(charts, "PRINT_DPI", 20)
    config = common.load_study_config("paper") | {"quick": SMALL_VARIANT}
    for module in (paper, curves, provenance):
        monkeypatch.setattr(module, "get_commit", lambda: "unknown")
    for module in (paper, curves):
        monkeypatch.setattr(module, "load_study_config", lambda _: config)
    monkeypatch.setattr(paper, "load_camera", lambda: image[:32, :32])
    save_png(Path(os.environ["SPECKLE_DATA"], "set11/barbara.tif"), image[:32, :32])


def test_paper_tables_reuse_runs_of_figures(capsys):
    assert figures.main(["--quick"]) == 0
    assert len(list(Path("results/paper-quick").glob("figure*.p[dn][fg]"))) == 16
    assert "quick runs" in capsys.readouterr().out.splitlines()[1]
    for number in "123":
        assert tables.main([number, "--quick"]) == 0
    assert capsys.readouterr().out.count("\n0 of ") >= 2
    table = pd.read_csv("results/paper-quick/table1.csv")
    assert table.Protocol.tolist() == ["quick"] * 3
    assert table.filter(regex="paper|diff").columns.empty
    assert (table["Default"] > table["DIP-M³"] + 3).all()


def test_curves_equal_command_results_and_resume(monkeypatch, capsys):
    assert curves.main(["--quick"]) == 0
    assert len(list(Path("results/paper-quick").glob("figure0[29]*.p[dn][fg]"))) == 4
    table = pd.read_csv("results/paper-quick/curves_by_image.csv").set_index(["scenario", "lam"])
    solver = ["solver=dipm3", "solver.lam=0.5", "solver.peak=1", "solver.T=2", "solver.T_inner=2"]
    assert main(["task=ormm", "images=data/set11/barbara.tif", *solver, "output=single"]) == 0
    expected = pd.read_csv("single/metrics.csv").psnr[0]
    assert table.psnr["ormm50", 0.5] == pytest.approx(expected, abs=1e-3)

    monkeypatch.setattr(curves, "save_print_figure", lambda *_: None)
    next(Path("results/paper-quick/curves").glob("brmm*")).unlink()
    assert curves.main(["--quick"]) == 0
    assert "1 of 3 runs remain" in capsys.readouterr().out
    monkeypatch.setattr(curves, "VERSION", "99.0.0")
    assert curves.main(["--quick"]) == 2


def test_full_table_estimates_duration_and_compares_with_published_psnr(monkeypatch, capsys):
    config = common.load_study_config("paper") | {"full": SMALL_VARIANT}
    monkeypatch.setattr(paper, "load_study_config", lambda _: config)
    monkeypatch.setattr(tables, "MATRIX_SCENARIOS", ["ormm25"])
    assert tables.main(["3"]) == 0
    assert " min here" in capsys.readouterr().out
    _, measured, published, difference = pd.read_csv("results/paper/table3.csv").iloc[0]
    assert (published, difference) == (22.49, pytest.approx(measured - 22.49))


def test_poster_objective_is_lower_at_smooth_estimate_than_at_ground_truth(monkeypatch):
    monkeypatch.setattr(local_minima, "VARTHETAS", [0.1])
    monkeypatch.setattr(local_minima, "load_phantom", lambda: load_phantom()[:96, 152:248])
    from_data, from_truth = local_minima.compare_initializations(
        common.compose_settings(["experiment=poster_deblur"])
    )
    assert from_data["at the end"] < from_truth["objective at the start"] - 500
    assert from_data["at the end"] == pytest.approx(from_truth["at the end"], abs=5)


def test_poster_writes_figures_and_u_step_table(image, rng, monkeypatch):
    monkeypatch.setattr(local_minima, "VARTHETAS", [0.1])
    Path("data/sar").mkdir()
    field = np.tile(image, (7, 1)) * rng.standard_normal((448, 128)).view(complex)
    tifffile.imwrite("data/sar/s1_slc_cint16.tif", field.astype(np.complex64))
    assert poster.main(["--quick", "--set", "solver.T=1", "solver.T_inner=1"]) == 0
    assert len(list(Path("results/poster-quick").glob("*.png"))) == 5
    table = pd.read_csv("results/poster-quick/u_step.csv")
    assert len(table) == 12
    assert np.isfinite(table.objective).all()


def test_quality_writes_solver_and_bagged_dip_tables(save_png, monkeypatch):
    config = common.load_study_config("quality")
    config["cases"] = [case for case in config["cases"] if case["label"] == "SAR, L = 1"]
    monkeypatch.setattr(quality, "load_study_config", lambda _: config)
    save_png("data/set11/barbara.tif", load_camera()[:160, :160])
    crop = ["--set", "crop=[96,64,16,16]"]
    config["intervals"] = []
    assert quality.main(["--quick", "--only", "solvers", "bagged_dip", *crop]) == 0
    table = pd.read_csv("results/quality-quick/solvers.csv").set_index("Case")
    assert table.learned["SAR, L = 1"] > table.lee["SAR, L = 1"]
    assert len(pd.read_csv("results/quality-quick/bagged_dip.csv")) == 6


def test_quality_scores_real_scenes_and_draws_gallery(image, rng, monkeypatch):
    scene = 0.01 + image[:48, :48] ** 2
    for directory in ("rtc_test", "slc_test", "sar"):
        Path("data", directory).mkdir()
    for day in range(8):
        acquisition = (scene * rng.gamma(8, 1 / 8, scene.shape)).astype(np.float32)
        tifffile.imwrite(f"data/rtc_test/OPERA_L2_RTC-S1_burst_{day}_VV.tif", acquisition)
        np.save(f"data/slc_test/site_{day}.npy", np.sqrt(scene * rng.gamma(1, 1, scene.shape)))
    field = image * rng.standard_normal((64, 128)).view(complex)
    tifffile.imwrite("data/sar/s1_slc_cint16.tif", field.astype(np.complex64))
    monkeypatch.setattr(gallery, "COAST_WINDOW", np.s_[:, :])
    monkeypatch.setattr(gallery, "load_camera", lambda: image[:32, :32])
    assert quality.main(["--quick", "--only", "real", "gallery"]) == 0
    table = pd.read_csv("results/quality-quick/real.csv")
    assert (table["Default"] < table["Lee 7 × 7"]).all()
    assert Path("results/quality-quick/before_after.png").exists()
    assert real_scenes.compute_error_db(scene, 1.01 * scene) == pytest.approx(
        10 * np.log10(1.01), rel=0.01
    )


@pytest.mark.filterwarnings("ignore:the solver reached its iteration limit")
def test_benchmark_selects_only_applicable_solvers():
    for solver in timed_cases.list_applicable_solvers(sr.Ormm()):
        assert timed_cases.build_api_call(sr.Ormm(), solver, 32)().shape == (32, 32)


def test_bench_writes_solver_table(monkeypatch):
    monkeypatch.setattr(timed_cases, "TASKS", [(sr.Inpainting(), "learned")])
    monkeypatch.setattr(timed_cases, "SIDES", [32])
    monkeypatch.setattr(timed_cases, "BUILT_IN_SOLVERS", {"learned": sr.Learned})
    assert bench.main(["--quick", "--only", "solvers"]) == 0
    assert "| inpainting | learned" in Path("results/bench-quick/solvers.md").read_text("utf-8")


@pytest.mark.parametrize(("looks", "acquisition_count"), [(1, 5), (2, 4), (8, 21)])
def test_leave_one_out_reference_is_unbiased(looks, acquisition_count, rng):
    stack = 3 * rng.gamma(looks, 1 / looks, (acquisition_count, 128, 128))
    trial = real_scenes.build_leave_one_out_trial(stack, slice(None), looks)
    assert trial.reference.mean() == pytest.approx(3, rel=0.025)


def test_literal_benchmark_script_imports_existing_names(monkeypatch):
    monkeypatch.setattr("sys.argv", ["script"])
    namespace = {}
    exec(speedups.LITERAL_SCRIPT, namespace)
    assert namespace["time_iteration"].__module__ == "speckle_runner.studies.literal"

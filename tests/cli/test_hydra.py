"""Hydra's flags, directories, experiments and the Optuna search."""

import re
from pathlib import Path

import pytest
import yaml

from speckle_runner.cli import report
from speckle_runner.cli.run import main

LEE = "task=sar solver=lee images=photo.png"
SEARCH = "hydra/sweeper=optuna task=sar solver=bcd_log solver.T=2 images=photo.png"
pytestmark = pytest.mark.usefixtures("image_path", "disable_charts")


def test_jobs_keep_their_subdirectories_when_sweep_is_extended(run_cli):
    overrides = f"-m {LEE} hydra.sweep.subdir=L=${{task.L}}/${{hydra.job.num}}"
    run_cli(f"{overrides} task.L=2,4", output="extended")
    result = run_cli(f"{overrides} task.L=1,2,4", output="extended")
    assert result.metrics.job.tolist() == ["L=2/0", "L=4/1", "L=1/2"]
    assert report.main(["extended"]) == report.main(["extended/L=1/2"]) == 0
    assert "hydra.sweep.subdir was" in run_cli(f"-m {LEE} task.L=1,2,4", output="extended").stderr


@pytest.mark.parametrize("name", ["hydra.job.override_dirname", "hydra_override_dirname:"])
def test_subdir_interpolates_override_dirname(run_cli, name):
    result = run_cli(f"-m {LEE} hydra.sweep.subdir=${{{name}}}")
    assert (
        result.output_directory / "images=photo.png,solver=lee,task=sar/arrays/photo.npy"
    ).exists()


def test_output_interpolates_hydra_keys():
    assert main([*LEE.split(), "output=${hydra:job.name}/${hydra_override_dirname:}"]) == 0
    assert Path("speckle-run/images=photo.png,solver=lee,task=sar/arrays/photo.npy").exists()


def test_null_deselects_config_group(run_cli):
    assert run_cli(f"{LEE} launcher=null experiment=null").exit_code == 0


def test_experiment_can_select_launcher(run_cli):
    Path("lab/experiment").mkdir(parents=True)
    text = "defaults: [override /launcher: joblib]\nhydra: {launcher: {n_jobs: 1}}"
    Path("lab/experiment/parallel.yaml").write_text(f"# @package _global_\n{text}")
    result = run_cli(f"--config-dir lab experiment=parallel {LEE} task.L=1,2")
    assert result.metrics.status.tolist() == ["ok", "ok"]


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ("-m seed=0,1 hydra.sweep.subdir=same", "two jobs"),
        ("-m hydra.sweep.subdir=../out", "reserved or outside"),
        ("-m hydra.sweep.subdir=figures", "reserved or outside"),
        ("hydra.sweep.subdir=one", "without -m"),
        ("-m solver=auto,average solver.lam=0.1", "solver.lam is not a key"),
        ("-m solver=dipm3 solver.lam=interval(0,1)", "hydra/sweeper=optuna"),
        ("hydra/sweeper=optuna seed=0,1", "nothing to search"),
        ("hydra/sweeper=optuna solver.lam=interval(0,1)", "solver.lam is not a key"),
        ("hydra/sweeper=optuna task.L=1,2 hydra.sweeper.metric=seconds", "direction"),
        ("hydra/sweeper=optuna task.L=1,2 +hydra.sweeper.storage=x", "storage"),
        ("hydra/sweeper=optuna task=sar input=photo.png task.L=1,2", "reference="),
        ("task=null", "task"),
        ("crop={a:1}", "crop"),
        ("crop=[[1,2],3,4,5]", "crop"),
        (
            "hydra/sweeper=optuna task.L=1,2 hydra.sweeper.sampler.n_startup_trials=a",
            "must be an integer",
        ),
        ("launcher=joblib hydra.launcher.backend=threading", "backend"),
        ("--cfg job -p nothing", "nothing"),
    ],
)
def test_invalid_config_is_rejected_before_any_job(run_cli, overrides, expected_message):
    result = run_cli(overrides)
    assert (result.exit_code, result.output_directory.exists()) == (2, False)
    assert expected_message in result.stderr


def test_swept_key_applies_only_to_solvers_that_define_it(run_cli):
    result = run_cli(
        f"-m {LEE} solver=bcd_log,lee solver.window=3,5 ++solver.vartheta=2 solver.T=1"
    )
    assert result.exit_code == 0, result.stderr
    assert result.metrics["solver.window"].fillna(0).tolist() == [0, 3, 5]
    assert result.metrics.vartheta[0] == 2


def test_cfg_and_info_print_config_and_defaults_tree(run_cli):
    printed = run_cli("--cfg job -p solver +experiment=poster_inpainting").stdout
    assert printed.startswith("# @package solver")
    assert yaml.safe_load(printed)["vartheta"] == 0.5
    assert "${" not in run_cli("--cfg job --resolve").stdout
    assert "solver: lee" in run_cli("solver=lee --info defaults-tree").stdout


@pytest.mark.parametrize("name", ["main", "config"])
def test_config_dir_can_hold_primary_config(run_cli, name):
    Path("lab").mkdir()
    base = "config, {override solver: lee}" if name == "main" else "{solver: lee}"
    Path(f"lab/{name}.yaml").write_text(f"defaults: [_self_, {base}]\noutput: null\n")
    printed = run_cli(f"--config-dir lab --config-name {name} --cfg job -p solver._target_")
    assert printed.stdout.strip().endswith("Lee"), printed.stderr


def test_documented_experiment_runs(run_cli):
    page = (Path(__file__).parents[2] / "docs/sweeps.md").read_text("utf-8")
    Path("lab/experiment").mkdir(parents=True)
    Path("lab/experiment/looks.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.S)[1])
    result = run_cli("--config-dir lab +experiment=looks images=photo.png solver=lee")
    assert result.metrics["task.L"].tolist() == [1, 4]


@pytest.mark.parametrize(
    ("partial_command", "expected"),
    [
        ("solver=dip", "solver=dipm2 solver=dipm3"),
        ("+experiment=poster_deblur solver.var", "solver.vartheta="),
        ("--config-dir lab experiment=mi", "experiment=mine"),
        ("task.L=( solver.", ""),
    ],
)
def test_shell_completion_lists_candidates(monkeypatch, capsys, partial_command, expected):
    Path("lab/experiment").mkdir(parents=True)
    Path("lab/experiment/mine.yaml").write_text("{}")
    monkeypatch.setenv("COMP_LINE", f"speckle-run {partial_command}")
    assert main(["-sc", "query=bash"]) == 0
    assert capsys.readouterr().out.strip() == expected


def test_search_reports_best_trial_and_resumes_deterministically(run_cli):
    overrides = f"{SEARCH} solver.vartheta=tag(log,interval(0.01,10))"
    overrides += " hydra.sweeper.sampler.n_startup_trials=2"
    uninterrupted = run_cli(f"{overrides} hydra.sweeper.n_trials=3")
    partial = run_cli(f"{overrides} hydra.sweeper.n_trials=2", output="out").metrics
    resumed = run_cli(f"{overrides} hydra.sweeper.n_trials=3", output="out").metrics
    assert resumed["solver.vartheta"].nunique() == 3
    assert resumed["solver.vartheta"].tolist() == uninterrupted.metrics["solver.vartheta"].tolist()
    assert resumed.seconds[:2].tolist() == partial.seconds.tolist()
    stored = yaml.safe_load(
        (uninterrupted.output_directory / "optimization_results.yaml").read_text()
    )
    best = uninterrupted.metrics.loc[uninterrupted.metrics.psnr.idxmax()]
    assert stored["best_params"] == {"solver.vartheta": pytest.approx(best["solver.vartheta"])}
    assert (
        "solver.vartheta was"
        in run_cli(f"{SEARCH} solver.vartheta=interval(1,2)", output="out").stderr
    )


def test_search_replicates_trials_over_seeds_and_tolerates_invalid_values(run_cli):
    trials = "hydra/sweeper/sampler=random hydra.sweeper.n_trials=6 hydra.sweeper.n_jobs=3"
    result = run_cli(f"hydra/sweeper=optuna {LEE} solver.window=-1,5 seed=0,1 {trials}")
    assert sorted(result.metrics.status) == ["failed", "failed", "ok", "ok"]
    assert f"best trial: solver.window=5, psnr {result.metrics.psnr.mean():.4g}" in result.stdout

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from speckle_runner.cli import command
from speckle_runner.cli.run import main
from speckle_runner.models.problem import Step
from speckle_runner.solvers.multilook import average

SMALL_RUN = "task.block=8 task.L=8 solver=average"
# In dB, from the metrics.csv that release 0.2.0 wrote with stored/config_0.2.0/config.yaml.
RELEASE_PSNR = 21.230


def test_default_command_recovers_builtin_image(capsys):
    assert main([]) == 0
    (output_directory,) = Path("results").iterdir()
    record = json.loads((output_directory / "records" / "camera.json").read_text())
    assert record["row"]["psnr"] > 28
    assert record["row"]["method"] == "vamp"
    assert f"{record['row']['psnr']:.2f}" in capsys.readouterr().out


def test_output_directory_is_complete(run_cli, image_path):
    overrides = f"images={image_path} solver=dipm3 solver.T=3 solver.T_inner=2 save_iterates=[0,2]"
    result = run_cli(overrides, "save_measurements=true")
    assert list(result.metrics)[:7] == [
        "image",
        "task",
        "solver",
        "status",
        "seconds",
        "psnr",
        "ssim",
    ]
    assert result.history.iteration.tolist() == [1, 2, 3]
    assert result.history.seconds.is_monotonic_increasing
    assert result.history.psnr.iloc[-1] == pytest.approx(result.metrics.psnr[0])
    assert result.load_array("photo").dtype == np.float32
    for name in ("iterates/photo_t0.npy", "iterates/photo_t2.npy", "measurements/photo.npz"):
        assert (result.output_directory / name).exists()
    page = (result.output_directory / "report.html").read_text()
    assert page.count("data:image/png") == 5
    assert "http" not in page
    assert json.loads((result.output_directory / "run.json").read_text())["versions"]["torch"]


def test_stored_config_repeats_the_run(run_cli, image_path):
    first = run_cli(f"images={image_path} {SMALL_RUN} seed=5")
    repeated = run_cli(f"--config-path {first.output_directory}")
    np.testing.assert_array_equal(first.load_array("photo"), repeated.load_array("photo"))


@pytest.mark.usefixtures("disable_charts")
def test_config_stored_by_previous_release_repeats_the_run(run_cli):
    result = run_cli("--config-path", str(Path(__file__).parents[1] / "stored/config_0.2.0"))
    assert result.exit_code == 0, result.stderr
    assert result.metrics.psnr[0] == pytest.approx(RELEASE_PSNR, abs=0.01)


@pytest.mark.parametrize("argument", ["--help", "task.rat=1", "task=nope", "solver=lee"])
def test_help_and_usage_errors_do_not_import_torch(argument):
    code = f"from speckle_runner.cli.run import main; main([{argument!r}])"
    code += "; import sys; print('torch' in sys.modules)"
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert process.stdout.endswith("False\n")


@pytest.mark.usefixtures("image_path", "disable_charts")
@pytest.mark.parametrize(("overrides", "process_count"), [("", 1), ("-m seed=0,1", 3)])
def test_command_and_each_worker_tune_their_process(run_cli, monkeypatch, overrides, process_count):
    calls = []
    for name in ("limit_spin_count", "tune_allocator"):
        monkeypatch.setattr(command, name, partial(calls.append, name))
    assert run_cli(f"{SMALL_RUN} images=photo.png {overrides}").exit_code == 0
    assert calls == ["limit_spin_count", "tune_allocator"] * process_count


def test_help_lists_keys_of_selected_solver(run_cli):
    assert "vartheta" in run_cli("task=deblur solver=bcd --help").stdout


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ("task.rat=1", "task.rat"),
        ("+task.rat=1", "task.rat"),
        ("task.L=many", "task.L"),
        ("task.rate=1.5", "task.rate"),
        ("task.rate=nan", "task.rate"),
        ("solver=dipm3 solver.lam=1.2", "[0, 1]"),
        ("solver=lee", "dipm3"),
        ("task=multilook", "input="),
        ("images=absent.png", "absent.png"),
        ("images=a input=b", "only one"),
        ("task.L=1,2", "-m"),
        ("task=grmm task.block=1024", "memory"),
        ("task=sar solver=bcd solver.beta=1", "solver.beta"),
        ("task=sar solver=bcd solver.r=0", "solver.r"),
        ("task=sar solver=bcd solver.vartheta=-1", "solver.vartheta"),
        (f"device=cuda:{torch.cuda.device_count()}", "CUDA"),
        ("solver=istanet task.rate=0.1", "speckle-train network=istanet task=ormm task.rate=0.099"),
        ("task=brmm solver=istanet", "speckle-train network=istanet task=brmm"),
        ("experiment=poster_sar", "speckle-data"),
    ],
)
def test_usage_error_is_reported_before_any_output(run_cli, overrides, expected_message):
    result = run_cli(overrides)
    assert result.exit_code == 2
    assert expected_message in result.stderr
    assert "Traceback" not in result.stderr
    assert not result.output_directory.exists()


@pytest.mark.parametrize(
    "name",
    ["my photos", "été", "a,b", "[1] (x)", "k=v", "2024_01", "1e3", "it's", "$x {y}", "true"],
)
def test_paths_need_no_hydra_quoting(image, save_png, name):
    save_png(f"{name}/{name}.png", image)
    assert main([*SMALL_RUN.split(), f"images={name}", f"output={name} out"]) == 0
    assert Path(f"{name} out", "arrays", f"{name}.npy").exists()
    assert (
        main(["-m", *SMALL_RUN.split(), "seed=0,1", f"images={name}", f"output={name} sweep"]) == 0
    )
    assert Path(f"{name} sweep", "1", "arrays", f"{name}.npy").exists()


def test_home_directory_is_expanded(run_cli, image_path, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert run_cli(f"{SMALL_RUN} images=~/{image_path}").exit_code == 0


def test_measurements_depend_only_on_seed_and_image(run_cli, image, save_png):
    save_png("both/a.png", image.T)
    save_png("both/b.png", image)

    def simulate_looks(overrides):
        result = run_cli(f"task.block=8 save_measurements=true {overrides}")
        return np.load(result.output_directory / "measurements" / "b.npz")["y"]

    expected = simulate_looks("images=both/b.png solver=average")
    np.testing.assert_array_equal(expected, simulate_looks("images=both solver=auto"))
    assert not np.allclose(expected, simulate_looks("images=both/b.png solver=average seed=1"))


def test_non_empty_output_directory_is_rejected(run_cli, image_path):
    Path("occupied").mkdir()
    Path("occupied/notes.txt").write_text("mine")
    assert run_cli(f"{SMALL_RUN} images={image_path}", output="occupied").exit_code == 2
    assert [path.name for path in Path("occupied").iterdir()] == ["notes.txt"]


@pytest.mark.skipif(os.name != "posix" or os.geteuid() == 0, reason="needs file permissions")
def test_read_only_output_is_rejected(run_cli):
    Path("locked").mkdir(mode=0o555)
    assert "cannot be written" in run_cli(SMALL_RUN, output="locked/out").stderr


def test_output_under_a_file_is_rejected(run_cli, image_path):
    assert "cannot be written" in run_cli(SMALL_RUN, output=f"{image_path}/out").stderr


def test_non_finite_estimate_gives_failed_row(run_cli, image_path, monkeypatch):
    monkeypatch.setattr(average, "solve", lambda *_: iter([Step(1, torch.full((64, 64), np.nan))]))
    result = run_cli(f"{SMALL_RUN} images={image_path}")
    assert (result.exit_code, result.metrics.status[0]) == (1, "failed")
    assert "not finite" in result.metrics.reason[0]
    assert not list(result.output_directory.glob("arrays/*"))
    assert not (result.output_directory / "images").exists()

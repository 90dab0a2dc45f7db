import json
import re
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from speckle_runner.cli import report

SMALL_RUN = "task.block=8 solver=average images=photo.png"
pytestmark = pytest.mark.usefixtures("image_path")


@pytest.mark.render_charts
def test_sweep_writes_one_table(run_cli):
    result = run_cli(f"-m {SMALL_RUN} task.rate=0.25,0.5 task.L=4,40 seed=0,1")
    assert len(result.metrics) == 8
    assert {"task.rate", "task.L", "seed"} < set(result.metrics)
    best = result.metrics.query("`task.rate` == 0.5 and `task.L` == 40").psnr
    assert f"{best.mean():.2f} ± {best.std():.2f}" in result.stdout
    assert "(best)" not in result.stdout  # More looks are an easier task, not a better method.
    assert (result.output_directory / "report.html").read_text().count("image/svg") == 2
    assert (result.output_directory / "figures/task.L.pdf").read_bytes().startswith(b"%PDF")
    assert (result.output_directory / "figures/task.rate.png").read_bytes().startswith(b"\x89PNG")
    for name in ("summary.md", "summary.tex"):
        assert f"{best.mean():.2f}" in (result.output_directory / name).read_text()


@pytest.mark.parametrize(
    "launcher", ["launcher=joblib hydra.launcher.n_jobs=2", "hydra/launcher=submitit_local"]
)
@pytest.mark.usefixtures("disable_charts")
def test_launchers_give_the_same_rows_with_failures(run_cli, launcher):
    Path("broken.png").write_text("not an image")
    overrides = f"-m {SMALL_RUN} images=photo.png,broken.png task.rate=0.5,7"
    basic, other = run_cli(overrides), run_cli(f"{overrides} {launcher}")
    assert basic.exit_code == other.exit_code == 1
    assert basic.metrics.status.tolist() == ["ok", "failed", "failed", "failed"]
    pd.testing.assert_frame_equal(
        *(result.metrics.drop(columns="seconds") for result in (basic, other))
    )


@pytest.mark.usefixtures("disable_charts")
def test_launcher_creates_one_job_per_glob_match(run_cli, image, save_png):
    save_png("other.png", image.T)
    result = run_cli(f"{SMALL_RUN} images=glob(*.png) launcher=joblib hydra.launcher.n_jobs=1")
    assert result.metrics[["job", "image"]].to_numpy().tolist() == [[0, "other"], [1, "photo"]]


@pytest.mark.parametrize(
    "signal_number", [signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGKILL", 9)]
)
@pytest.mark.usefixtures("disable_charts")
def test_killed_sweep_resumes(run_cli, signal_number):
    overrides = f"-m {SMALL_RUN} seed=range(12)"
    command = [sys.executable, "-m", "speckle_runner", *overrides.split(), "output=killed"]
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, preexec_fn=restore_sigint) as process:
        while not Path("killed/2/records/photo.json").exists() and process.poll() is None:
            time.sleep(0.002)
        process.send_signal(signal_number)
    finished = {path: path.read_bytes() for path in Path("killed").glob("*/records/photo.json")}
    resumed = run_cli(overrides, output="killed")
    assert 3 <= len(finished) < 12
    assert all(path.read_bytes() == content for path, content in finished.items())
    np.testing.assert_allclose(resumed.metrics.psnr, run_cli(overrides).metrics.psnr)
    assert not list(Path("killed").rglob(".partial*"))


@pytest.mark.parametrize("flag", ["", "-m"])
def test_changed_run_is_rejected_with_the_difference(run_cli, image, save_png, flag):
    assert run_cli(f"{flag} {SMALL_RUN}", output="out").exit_code == 0
    assert (
        "task.L was 50 and is now 9" in run_cli(f"{flag} {SMALL_RUN} task.L=9", output="out").stderr
    )
    save_png("photo.png", image.T)
    assert "photo has changed" in run_cli(f"{flag} {SMALL_RUN}", output="out").stderr


def test_newer_format_is_rejected(run_cli):
    manifest = run_cli(SMALL_RUN, output="out").output_directory / "run.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    assert "format 99" in run_cli(SMALL_RUN, output="out").stderr


@pytest.mark.usefixtures("disable_charts")
def test_reports_are_rebuilt_and_merged(run_cli):
    first, second = run_cli(SMALL_RUN), run_cli(f"-m {SMALL_RUN} task.L=3,9")
    before = first.metrics
    (first.output_directory / "metrics.csv").unlink()
    assert report.main([str(first.output_directory)]) == 0
    pd.testing.assert_frame_equal(first.metrics, before)
    assert (
        report.main([str(first.output_directory), str(second.output_directory), "-o", "merged"])
        == 0
    )
    assert pd.read_csv("merged/metrics.csv")["task.L"].tolist() == [50, 3, 9]


@pytest.mark.render_charts
def test_image_names_are_escaped_in_reports(run_cli):
    name = "=1+1 <b>_50%"
    Path("photo.png").rename(f"{name}.png")
    result = run_cli("task.block=8 solver=average", f"images={name}.png")
    assert result.metrics.image[0] == f"'{name}"
    assert "=1+1 &lt;b&gt;_50%" in (result.output_directory / "report.html").read_text()
    assert r"=1+1 &lt;b&gt;\_50%" in (result.output_directory / "metrics.md").read_text()
    assert (
        r"=1+1 \ensuremath{<}b\ensuremath{>}\_50\%"
        in (result.output_directory / "metrics.tex").read_text()
    )


@pytest.mark.parametrize(
    "encode", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")]
)
def test_documented_extension_tutorial_runs(encode):
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text("utf-8")
    for name, content in re.findall(r"`(mine/\S+)`:\n\n```\w+\n(.*?)```", page, re.S):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(encode(content))
    argv = re.search(r"^speckle-run (.*)", page, re.M)[1].split()
    command = [sys.executable, "-m", "speckle_runner", *argv, "images=photo.png", "output=out"]
    subprocess.run(command, check=True)
    metrics = pd.read_csv("out/metrics.csv")
    assert metrics.solver.tolist() == ["richardson_lucy", "bcd"]
    assert metrics.psnr.min() > 16


def test_experiment_with_bom_and_crlf_is_loaded(run_cli):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/few.yaml").write_bytes(
        "# @package _global_\r\ntask:\r\n  L: 3\r\n".encode("utf-8-sig")
    )
    result = run_cli(f"--config-dir mine experiment=few {SMALL_RUN}")
    assert result.exit_code == 0, result.stderr
    assert json.loads((result.output_directory / "run.json").read_text())["settings"]["task.L"] == 3

"""A resumed run processes the unfinished inputs, and never mixes results of different runs."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio
import tifffile
import zarr
from rasterio.shutil import copy

from speckle_runner.cli import report, run
from speckle_runner.runner import plan

SMALL_JOB = "task.block=8 solver=average images=photo.png"
SAR_JOB = "task=sar solver=lee task.domain=intensity"
STORED_SWEEP = (
    "-m solver=average task.block=4 task.L=2 crop=[96,64,8,8] save_measurements=true seed=0,1"
)
pytestmark = pytest.mark.usefixtures("image_path", "disable_charts")


def edit_manifest(directory, modify):
    path = Path(directory, "run.json")
    manifest = json.loads(path.read_text())
    modify(manifest)
    path.write_text(json.dumps(manifest))


def read_records(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("records/*.json")}


@pytest.mark.parametrize("flag", ["", "-m"])
@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("arrays/photo.npy", None),
        ("arrays/photo.npy", b"cut"),
        ("records/photo.json", b'{"row": {"ima'),
        ("records/photo.json", b"[]"),
        ("records/photo.json", b'{"row": {}}'),
        ("records/photo.json", b"\xff\x00\xfe"),
    ],
)
def test_missing_estimate_or_corrupt_record_is_recomputed(run_cli, flag, file, content):
    expected_psnr = run_cli(f"{flag} {SMALL_JOB}", output="out").metrics.psnr[0]
    job_directory = Path("out/0" if flag else "out")
    expected_estimate = np.load(job_directory / "arrays/photo.npy")
    if content is None:
        (job_directory / file).unlink()
    else:
        (job_directory / file).write_bytes(content)
    resumed = run_cli(f"{flag} {SMALL_JOB}", output="out")
    assert (resumed.exit_code, resumed.metrics.psnr[0]) == (0, expected_psnr)
    np.testing.assert_array_equal(np.load(job_directory / "arrays/photo.npy"), expected_estimate)


@pytest.mark.parametrize("flag", ["", "-m"])
def test_changed_bundled_weights_are_rejected(run_cli, monkeypatch, tmp_path, flag):
    monkeypatch.setattr(plan, "BUNDLED_WEIGHTS_DIRECTORY", tmp_path)
    Path("despeckler.safetensors").write_text("one")
    assert run_cli(f"{flag} {SMALL_JOB}", output="out").exit_code == 0
    Path("despeckler.safetensors").write_text("another")
    assert "weights have changed" in run_cli(f"{flag} {SMALL_JOB}", output="out").stderr


def test_run_of_another_release_opens_but_rejects_new_results(run_cli):
    run_cli(SMALL_JOB, output="out")
    other_release = {"versions": {"speckle-runner": "0.0.9"}, "weights": {}}
    edit_manifest("out", lambda manifest: manifest.update(other_release))
    original_records = read_records("out")
    assert run_cli(SMALL_JOB, output="out").exit_code == 0
    assert read_records("out") == original_records
    Path("out/arrays/photo.npy").unlink()
    rejected = run_cli(SMALL_JOB, output="out")
    assert rejected.exit_code == 2
    assert "release 0.0.9" in rejected.stderr
    assert Path("out/report.html").exists()


def test_sweep_of_first_release_rejects_new_jobs(run_cli):
    shutil.copytree(Path(__file__).parents[1] / "stored/format1", "old")
    original_manifest = Path("old/run.json").read_bytes()
    assert "release 0.1.0" in run_cli(f"{STORED_SWEEP},2", output="old").stderr
    assert Path("old/run.json").read_bytes() == original_manifest
    assert report.main(["old"]) == 0


def test_newly_added_key_is_accepted_only_at_its_default(run_cli):
    run_cli(SMALL_JOB, output="out")
    edit_manifest("out", lambda manifest: manifest["settings"].pop("task.sigma_z"))
    assert run_cli(SMALL_JOB, output="out").exit_code == 0
    rejected = run_cli(f"{SMALL_JOB} task.sigma_z=0.1", output="out")
    assert "task.sigma_z was not set" in rejected.stderr


def test_sidecar_is_compared_without_its_statistics(run_cli, rng):
    tifffile.imwrite("s.tif", rng.gamma(4, 0.25, (32, 32)).astype("f4"))
    assert run_cli(f"{SAR_JOB} input=s.tif", output="out").exit_code == 0
    with rasterio.open("s.tif") as dataset:
        dataset.stats()
    sidecar = Path("s.tif.aux.xml")
    assert run_cli(f"{SAR_JOB} input=s.tif", output="out").exit_code == 0
    sidecar.write_text(sidecar.read_text().replace("<Metadata>", "<Scale>2</Scale><Metadata>"))
    assert "s.tif.aux.xml) is new" in run_cli(f"{SAR_JOB} input=s.tif", output="out").stderr


def test_changed_and_new_zarr_chunks_are_named(run_cli, rng):
    values = rng.gamma(4, 0.25, (32, 32))
    array = zarr.create_array("s.zarr", name="VV", shape=(96, 32), chunks=(32, 32), dtype="f4")
    array[32:64] = array[64:] = values
    assert run_cli(f"{SAR_JOB} input=s.zarr", output="out").exit_code == 0
    array[:32] = array[64:] = 2 * values
    expected = "run: input s (file VV/c/2/0) has changed; input s (file VV/c/0/0) is new."
    assert expected in run_cli(f"{SAR_JOB} input=s.zarr", output="out").stderr


def test_sources_of_nested_vrt_are_compared(run_cli, rng):
    tifffile.imwrite("s.tif", rng.gamma(4, 0.25, (32, 32)).astype("f4"))
    copy("s.tif", "inner.vrt", driver="VRT")
    Path("outer.vrt").write_text(Path("inner.vrt").read_text().replace("s.tif", "inner.vrt"))
    assert run_cli(f"{SAR_JOB} input=outer.vrt", output="out").exit_code == 0
    tifffile.imwrite("s.tif", rng.gamma(4, 0.25, (32, 32)).astype("f4"))
    assert "s.tif) has changed" in run_cli(f"{SAR_JOB} input=outer.vrt", output="out").stderr


@pytest.mark.parametrize(
    "extended_axes", ["task.L=2,4,8 seed=1,0,2", "task.L=4,8 seed=0,1 task.rate=0.25,0.5"]
)
def test_extended_sweep_runs_only_new_jobs(run_cli, extended_axes):
    run_cli(f"-m {SMALL_JOB} task.L=4,8 seed=0,1", output="out")
    original_records = read_records("out")
    command_line = f"-m {SMALL_JOB} {extended_axes}"
    extended, fresh = run_cli(command_line, output="out"), run_cli(command_line)
    assert extended.exit_code == 0
    assert original_records.items() < read_records("out").items()
    assert extended.stderr.count("finished job") == len(fresh.metrics) - len(original_records)
    keys = [override.partition("=")[0] for override in extended_axes.split()]
    scores = [result.metrics.set_index(keys).psnr.sort_index() for result in (extended, fresh)]
    pd.testing.assert_series_equal(*scores)
    assert "finished job" not in run_cli(command_line, output="out").stderr


def test_sweep_that_drops_or_changes_jobs_is_rejected(run_cli):
    run_cli(f"-m {SMALL_JOB} task.L=4,8", output="out")
    dropped = run_cli(f"-m {SMALL_JOB} task.L=4,9", output="out")
    assert "task.L was 4,8 and is now 4,9" in dropped.stderr
    changed = run_cli(f"-m {SMALL_JOB} task.L=4,8,9 seed=1", output="out")
    assert "seed was 0 and is now 1" in changed.stderr


def test_job_with_missing_file_runs_once_file_exists(run_cli):
    command_line = f"-m {SMALL_JOB} images=photo.png,later.png"
    assert run_cli(command_line, output="out").exit_code == 1
    shutil.copy("photo.png", "later.png")
    assert run_cli(command_line, output="out").metrics.status.tolist() == ["ok", "ok"]


def test_submitit_waits_for_other_jobs_after_crash(run_cli, monkeypatch):
    Path("mine/solver").mkdir(parents=True)
    Path("mine/solver/crashing.yaml").write_text("_target_: crashing.Crashing\ncrash: false\n")
    Path("mine/crashing.py").write_text(
        "import dataclasses, os, pathlib, time\n"
        "from speckle_runner.settings.solvers import Average\n"
        "from speckle_runner.solvers.multilook import average\n"
        "@dataclasses.dataclass\n"
        "class Crashing(Average):\n"
        "    crash: bool = False\n"
        "    def solve(self, problem, generator):\n"
        "        if self.crash:\n"
        "            pathlib.Path('crashed').touch()\n"
        "            os._exit(9)\n"
        "        while not os.path.exists('crashed'):\n"
        "            time.sleep(0.1)\n"
        "        time.sleep(3)\n"
        "        return average.solve(problem, self, generator)\n"
    )
    # By default, Submitit waits another 15 seconds for the crashed job's result.
    monkeypatch.setattr("submitit.Job._results_timeout_s", 0)
    monkeypatch.setenv("PYTHONPATH", "")
    command_line = f"--config-dir mine {SMALL_JOB} solver=crashing solver.crash=true,false"
    result = run_cli(f"{command_line} hydra/launcher=submitit_local")
    assert result.metrics.status.tolist() == ["failed", "ok"]


@pytest.fixture
def scene_directory(rng):
    Path("in").mkdir()
    for name in ("20240101", "20240113"):
        tifffile.imwrite(f"in/{name}.tif", rng.gamma(4, 0.25, (32, 32)).astype("f4"))


@pytest.mark.usefixtures("scene_directory")
@pytest.mark.parametrize("flag", ["", "-m"])
def test_repaired_input_is_retried_and_finished_one_is_reported(run_cli, flag):
    command_line, path = f"{flag} {SAR_JOB} input=in", Path("in/20240113.tif")
    content = path.read_bytes()
    path.write_bytes(content[:2000])
    assert run_cli(command_line, output="out").metrics.status.tolist() == ["ok", "failed"]
    path.write_bytes(content)
    resumed = run_cli(command_line, output="out")
    assert resumed.metrics.status.tolist() == ["ok", "ok"]
    assert "already finished: 20240101" in resumed.stderr
    shutil.copy("in/20240101.tif", path)
    assert "input 20240113 has changed" in run_cli(command_line, output="out").stderr


@pytest.mark.usefixtures("scene_directory")
def test_repaired_series_is_retried(run_cli):
    for name in ("20240101", "20240113"):
        shutil.copy(f"in/{name}.tif", f"in/{name}_VV.tif")
    Path("in/20240113_VV.tif").write_text("truncated")
    command_line = "task=series solver=quegan task.domain=intensity input=in"
    assert run_cli(command_line, output="out").exit_code == 1
    shutil.copy("in/20240113.tif", "in/20240113_VV.tif")
    assert run_cli(command_line, output="out").metrics.status.tolist() == ["ok"] * 4


@pytest.mark.usefixtures("scene_directory")
def test_run_without_results_accepts_corrected_settings(run_cli):
    assert run_cli("task=sar solver=lee input=in", output="out").exit_code == 1
    assert run_cli(f"{SAR_JOB} input=in", output="out").exit_code == 0
    assert "domain: intensity" in Path("out/config.yaml").read_text()


@pytest.mark.usefixtures("scene_directory")
@pytest.mark.parametrize("pattern", ["**/*.tif", "*/*/*.tif"])
def test_glob_excludes_output_directory(run_cli, pattern):
    Path("site").mkdir()
    shutil.move("in", "site")
    for _ in range(2):
        result = run_cli(f"{SAR_JOB} input={pattern}", output="out")
        assert (result.exit_code, len(result.metrics)) == (0, 2)


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems reject such names")
@pytest.mark.usefixtures("scene_directory")
def test_unusual_names_and_other_files_do_not_stop_the_run(run_cli):
    shutil.copy(b"in/20240101.tif", b"in/caf\xe9.tif")
    shutil.copy("in/20240101.tif", f"in/{'z' * 251}.tif")
    Path("in/notes.txt").touch()
    Path("in/more").mkdir()
    result = run_cli(f"{SAR_JOB} input=in", output="out")
    assert result.metrics.status.tolist() == ["ok", "ok", "failed", "ok"]
    assert "rename the file" in result.stderr
    assert "task=sar: more/, notes.txt" in result.stderr
    os.rename(b"in/caf\xe9.tif", "in/café.tif")
    assert run_cli(f"{SAR_JOB} input=in", output="out").metrics.status.tolist() == ["ok"] * 4


def test_other_subdataset_is_rejected(run_cli, rng):
    pages = rng.gamma(4, 0.25, (2, 32, 32)).astype("f4")
    tifffile.imwrite("s.tif", pages, photometric="minisblack")
    exit_codes = [
        run_cli(f"{SAR_JOB} input=GTIFF_DIR:{page}:s.tif", output="out").exit_code
        for page in (1, 1, 2)
    ]
    assert exit_codes == [0, 0, 2]


@pytest.mark.usefixtures("scene_directory")
def test_edited_module_of_custom_prior_is_rejected(run_cli, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    Path("resumed_prior.py").write_text(
        "def scale(s, noise):\n    from resumed_gain import GAIN\n    return GAIN * s\n"
    )
    Path("resumed_gain.py").write_text("GAIN = 1\n")
    command_line = "task=sar task.domain=intensity input=in solver.prior=resumed_prior.scale"
    for _ in range(2):
        assert run_cli(command_line, output="out").exit_code == 0
    Path("resumed_gain.py").write_text("GAIN = 0.5\n")
    assert "source code of resumed_gain has changed" in run_cli(command_line, output="out").stderr


def test_output_url_is_rejected():
    assert run.main(["task=sar", "output=nosuchscheme://bucket/out"]) == 2
    assert not Path("nosuchscheme:").exists()

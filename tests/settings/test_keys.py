"""Every key either takes effect or is rejected."""

from pathlib import Path

import numpy as np
import pytest

import speckle_runner as sr
from speckle_runner.cli.run import main

LEE_OVERRIDES = "task=sar solver=lee images=photo.png"
pytestmark = pytest.mark.usefixtures("image_path")


@pytest.mark.parametrize(
    ("command_line", "key"),
    [
        ("task=sar input=photo.png task.bandwidth=0.5", "task.bandwidth"),
        ("task=inpainting input=photo.png task.keep=0.5", "task.keep"),
        ("task=inpainting task.mask=photo.png task.keep=0.5", "task.keep"),
        ("task=inpainting input=photo.png task.peak=2", "task.peak"),
        ("task=deblur task.kernel=photo.png task.sigma=1", "task.sigma"),
        ("task=signal task.column=2", "task.column"),
        ("task=signal solver.wavelet=db2", "solver.wavelet"),
        ("-m task=signal solver.levels=1,3 solver.wavelet=db2", "solver.wavelet"),
        ("solver.prior=tv solver.weights=photo.png", "solver.weights"),
        (f"{LEE_OVERRIDES} save_iterates=[2]", "save_iterates"),
        ("hydra.job.chdir=true", "hydra.job.chdir"),
        ("-m hydra.job.chdir=true", "hydra.job.chdir"),
        ("hydra.job.name=custom", "hydra.job.name"),
        ("+hydra.job.env_set.A=1", "hydra.job.env_set"),
        ("hydra.output_subdir=custom", "hydra.output_subdir"),
        ("hydra/job_logging=stdout", "hydra.job_logging"),
        ("hydra.searchpath=[.]", "--config-dir"),
        ("hydra.sweep.dir=custom", "hydra.run.dir"),
        ("-m hydra.run.dir=custom", "hydra.sweep.dir"),
        ("-m hydra.sweeper.max_batch_size=2", "hydra.sweeper.max_batch_size"),
        ("experiment=poster_signal hydra.mode=RUN", "hydra.sweeper.params"),
        ("-m experiment=poster_signal,poster_deblur", "different keys"),
        ("hydra.run.dir=custom", "only one"),
        ("--resolve", "--cfg"),
    ],
)
def test_key_without_effect_is_rejected(run_cli, command_line, key):
    result = run_cli(command_line)
    assert (result.exit_code, result.output_directory.exists()) == (2, False)
    assert key in result.stderr


def test_key_used_by_some_jobs_is_accepted_and_each_job_is_repeatable(run_cli):
    result = run_cli(
        "-m task=signal solver.R=gradient,wavelet solver.wavelet=db2 solver.vartheta=0.01"
    )
    assert result.exit_code == 0
    assert (
        run_cli(f"--config-path {result.output_directory / '0'}").metrics.psnr[0]
        == result.metrics.psnr[0]
    )


def test_api_rejects_key_without_effect():
    with pytest.raises(sr.InputError, match=r"solver\.levels"):
        sr.restore(np.ones(9), sr.BcdLog(levels=3))


def test_sar_simulation_applies_window_scale_and_bands(run_cli):
    full, windowed = (
        run_cli(LEE_OVERRIDES),
        run_cli(f"{LEE_OVERRIDES} task.window=[8,0,32,40] task.scale=0.5"),
    )
    assert windowed.load_array("photo").shape == (40, 32)
    expected = full.load_array("photo")[:37, 11:37]
    np.testing.assert_allclose(windowed.load_array("photo")[:37, 3:29] / 2, expected, rtol=1e-5)
    assert "task.bands" in run_cli(f"{LEE_OVERRIDES} task.bands=[7]").stderr


def test_unreached_iterates_are_reported(run_cli):
    result = run_cli("task=signal solver.vartheta=0.01 save_iterates=[1,499]")
    assert result.metrics.iterates_not_reached[0] == 499


@pytest.mark.parametrize(
    ("argv", "output_directory"),
    [
        (["hydra.run.dir=my runs/2024_01"], "my runs/2024_01"),
        (["hydra.run.dir=${hydra.job.name}_${seed}", "hydra.job.name=a"], "a_0"),
        (["hydra.run.dir=${hydra:runtime.choices.task}"], "sar"),
        (["-m", "seed=0,1", "hydra.sweep.dir=swept"], "swept"),
        (["output=a", "hydra.job.chdir=false", "hydra/job_logging=disabled"], "a"),
    ],
)
def test_hydra_directory_keys_set_output_directory(argv, output_directory):
    assert main([*LEE_OVERRIDES.split(), *argv]) == 0
    assert Path(output_directory, "metrics.csv").exists()


def test_hydra_keys_in_experiment_file_are_applied_or_rejected(run_cli):
    Path("custom/experiment").mkdir(parents=True)
    for name, keys in {
        "with_directory": "{run: {dir: custom_output}}",
        "unsupported": "{job: {chdir: true}}",
    }.items():
        Path(f"custom/experiment/{name}.yaml").write_text(f"# @package _global_\nhydra: {keys}\n")
    assert main(f"--config-dir custom experiment=with_directory {LEE_OVERRIDES}".split()) == 0
    assert Path("custom_output/metrics.csv").exists()
    assert (
        "hydra.job.chdir"
        in run_cli(f"--config-dir custom experiment=unsupported {LEE_OVERRIDES}").stderr
    )


def test_help_lists_shared_keys(run_cli):
    assert all(
        key in run_cli("task=ormm solver=dipm3 --help").stdout for key in ("block:", "T_inner:")
    )


def test_invalid_value_raises_parameter_error_with_key_and_value():
    with pytest.raises(sr.ParameterError, match=r"^task\.L=-1: must be positive$") as raised:
        sr.Ormm(L=-1)
    assert (raised.value.parameter, raised.value.value) == ("task.L", -1)

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from safetensors.torch import load_file, save_file

from speckle_runner.cli.train import main
from speckle_runner.networks.despeckler import Despeckler, DespecklerConfig
from speckle_runner.priors.base import DenoiserOutput
from speckle_runner.settings.priors import BUNDLED_DESPECKLERS
from speckle_runner.settings.series import Series
from speckle_runner.settings.training import TrainingSettings
from speckle_runner.studies.fine_tuning import simulate_sensor
from speckle_runner.training import trainer
from speckle_runner.training.data.complex_parts import symmetrize_spectrum
from speckle_runner.training.data.measured import (
    count_valid_pixels,
    plan_inputs,
    read_measured_data,
)
from speckle_runner.training.recipes.self_supervised import SelfSupervisedRecipe

SHORT_RUN = "input=slc.npy start=tiny.safetensors steps=3 checkpoint_every=1 batch=1 crop=32"


@pytest.fixture
def training_files(image, rng):
    np.save("slc.npy", simulate_sensor(image + 0.1, rng))
    torch.manual_seed(0)
    save_file(Despeckler(DespecklerConfig((4, 4, 4), 1)).state_dict(), "tiny.safetensors")


def read_data(pattern, **keys):
    settings = TrainingSettings(input=pattern, task=Series(**keys))
    return read_measured_data(plan_inputs(pattern, settings), [], seed=0)


def compute_cross_correlation(field):
    """Return the largest correlation of the real part with the imaginary part at a small lag."""
    field = field.nan_to_num().sgn()
    shifts = [(row, column) for row in range(-2, 3) for column in range(-2, 3)]
    products = [(field.roll(shift, (0, 1)).real * field.imag).mean().abs() for shift in shifts]
    return 2 * max(products) / field.abs().mean()


@pytest.mark.parametrize("drift", [0, 0.007])
def test_parts_are_uncorrelated_under_a_skewed_and_drifting_spectrum(rng, drift):
    chirp = np.exp(1j * np.pi * drift * np.arange(160)[:, None] ** 2).astype(np.complex64)
    field = torch.from_numpy(simulate_sensor(np.ones((160, 160)), rng) * chirp)
    field[:, :20] = torch.nan
    symmetric = symmetrize_spectrum(field)
    assert compute_cross_correlation(field[:40]) > 0.2
    assert max(map(compute_cross_correlation, symmetric.chunk(4))) < 0.07
    assert torch.equal(symmetric.isnan(), field.isnan())


def test_dates_in_db_with_nodata_give_independent_targets_that_keep_changes(rng):
    u = np.ones((4, 48, 60))
    u[0, 8:40, 20:44] = 6
    f = 10 * np.log10(u * rng.gamma(4, 1 / 4, u.shape)).astype(np.float32)
    f[:, :, :8] = -99
    Path("dates").mkdir()
    for index in range(5):  # The last file repeats a date.
        tifffile.imwrite(f"dates/{index}.tif", f[min(index, 3)])
    data = read_data("dates", domain="db", nodata=-99)
    assert len(data.training) == len(data.validation) == 4
    assert sum(map(count_valid_pixels, data.training + data.validation)) == 4 * 48 * 52
    contrasts = []
    for image in data.training:
        contrasts.append(image[:2, 12:36, 24:40].mean((1, 2)) / image[:2, :5].nanmean((1, 2)))
        assert abs(torch.corrcoef(image[:2, 12:36, 24:40].flatten(1))[0, 1]) < 0.2
    np.testing.assert_allclose(np.sort(contrasts, 0), [[1, 1]] * 3 + [[6, 6]], rtol=0.25)


def test_loss_is_minimal_at_the_true_reflectivity(rng):
    class Constant(torch.nn.Linear):
        def forward(self, inputs):
            return DenoiserOutput(self.bias.expand_as(inputs.intensity))

    np.save("flat.npy", simulate_sensor(np.ones((96, 96)), rng))
    data, network, losses = read_data("flat.npy"), Constant(1, 1), []
    recipe = SelfSupervisedRecipe(network, data, batch_size=8, crop=96)
    batch, mean = next(recipe.iter_batches()), data.training[0][:2].square().mean()
    for factor in (0.85, 1, 1.15):
        network.bias.data.fill_(factor * mean)
        losses.append(recipe.compute_loss(batch).item())
    assert np.argmin(losses) == 1


@pytest.mark.parametrize(("losses", "best_step"), [((2, 3, 3, 3), 0), ((2, 3, 1, 1.5), 2)])
def test_best_weights_are_kept_across_a_resume(
    training_files, monkeypatch, capsys, losses, best_step
):
    remaining, snapshots = iter(losses), []
    save = trainer.save_checkpoint

    def save_and_interrupt(directory, network, *arguments):
        save(directory, network, *arguments)
        snapshots.append({name: w.half() for name, w in network.state_dict().items()})
        if len(snapshots) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(trainer, "save_checkpoint", save_and_interrupt)
    monkeypatch.setattr(
        SelfSupervisedRecipe,
        "compute_validation_scores",
        lambda _: {"validation_loss": next(remaining)},
    )
    argv = [*SHORT_RUN.split(), "learning_rate=0.1", "output=out"]
    assert [main(argv), main(argv)] == [130, 0]
    assert f"lowest validation loss: step {best_step}" in capsys.readouterr().out
    assert pd.read_csv("out/validation.csv").step.tolist() == [0, 1, 2, 3]
    kept = load_file("out/weights.safetensors")
    matches = [all(torch.equal(kept[name], w[name]) for name in kept) for w in snapshots]
    assert matches == [step == best_step for step in range(4)]


def test_training_lowers_the_held_out_loss_and_its_weights_run(training_files, run_cli, capsys):
    argv = [*SHORT_RUN.split(), "steps=20", "checkpoint_every=20", "learning_rate=0.03"]
    assert main([*argv, "task=sar", "output=out"]) == 0
    before, after = pd.read_csv("out/validation.csv").validation_loss
    assert after < before
    assert run_cli("task=sar input=slc.npy solver.weights=out/weights.safetensors").exit_code == 0
    np.save("slc.npy", np.load("slc.npy").T)
    assert main([*argv, "output=out"]) == 2
    assert "a different run" in capsys.readouterr().err


def test_default_start_is_the_bundled_despeckler():
    assert TrainingSettings(start="default").start_path == BUNDLED_DESPECKLERS["base"]


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("input=detected.npy task.domain=amplitude", "no independent target"),
        ("input=phaseless.npy", "the phase is smooth"),
        ("input=repeated.npy task.domain=intensity task.L=4", "share their speckle"),
        ("input=slc.npy images=detected.npy", "omitted with input="),
        ("input=slc.npy network=estimator", "despeckler or small"),
        ("images=slc.npy", "use input="),
        ("images=speckled.png", "use input="),
    ],
)
def test_unsuitable_data_are_rejected(training_files, save_png, rng, capsys, overrides, cause):
    amplitude = abs(np.load("slc.npy"))
    np.save("detected.npy", amplitude)
    np.save("phaseless.npy", amplitude * np.complex64(1 + 1j))
    np.save("repeated.npy", rng.gamma(4, 1, (48, 48)) * rng.gamma(80, 1, (2, 48, 48)))
    save_png("speckled.png", amplitude.clip(0, 1))
    assert main([*overrides.split(), "output=out"]) == 2
    assert cause in capsys.readouterr().err
    assert not Path("out").exists()

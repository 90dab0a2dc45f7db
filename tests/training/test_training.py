import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from speckle_runner.cli.train import main
from speckle_runner.networks.loading import SMALL, read_despeckler
from speckle_runner.settings.training import TrainingSettings
from speckle_runner.training import job, trainer
from speckle_runner.training.data.corpus import Corpus
from speckle_runner.training.data.crop_sampler import RandomCropSampler
from speckle_runner.training.data.degradations import apply_speckle
from speckle_runner.training.data.scenes import draw_photographs
from speckle_runner.training.data.speckle import draw_white_speckle
from speckle_runner.training.muon import Muon
from speckle_runner.training.recipes import despeckler as despeckler_recipe
from speckle_runner.training.recipes.despeckler import DespecklerRecipe

SHORT_RUN = "images=photos steps=4 checkpoint_every=2 batch=2 crop=32 bfloat16=false"


@pytest.fixture(autouse=True)
def training_images(image, save_png):
    for index, pixels in enumerate((image, image.T, 1 - image)):
        save_png(f"photos/{index}.png", pixels)


def test_training_exits_without_leak_warnings(image, image_path, save_png):
    save_png("other.png", image.T)
    code = "import sys; from speckle_runner.cli.train import main; sys.exit(main())"
    argv = f"images={image_path} validation=other.png steps=1 batch=2 crop=32".split()
    argv.append("network=estimator")
    process = subprocess.run([sys.executable, "-c", code, *argv], capture_output=True, check=True)
    assert b"leaked" not in process.stderr


def test_crops_cover_all_windows_and_dihedral_transforms():
    torch.manual_seed(0)
    small, large = torch.arange(4.0).view(1, 2, 2), torch.arange(10.0, 30).view(1, 4, 5)
    windows = [large[0, r : r + 3, c : c + 3] for r in range(2) for c in range(3)]
    windows.append(small[0, [0, 1, 1]][:, [0, 1, 1]])
    views = [
        view.rot90(turns) for window in windows for view in (window, window.T) for turns in range(4)
    ]
    crops = RandomCropSampler([small, large]).sample_crops(3000, 3)
    assert {str(crop[0].tolist()) for crop in crops} == {str(view.tolist()) for view in views}


def test_resumed_training_matches_uninterrupted_training(monkeypatch, run_cli):
    assert main([*SHORT_RUN.split(), "output=uninterrupted"]) == 0
    save = trainer.save_checkpoint

    def save_and_interrupt(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(trainer, "save_checkpoint", save_and_interrupt)
        assert main([*SHORT_RUN.split(), "output=resumed"]) == 130
    assert main([*SHORT_RUN.split(), "seed=1", "output=resumed"]) == 2
    assert main([*SHORT_RUN.split(), "output=resumed"]) == 0
    torch.testing.assert_close(
        *(load_file(f"{f}/weights.safetensors") for f in ("uninterrupted", "resumed"))
    )
    assert pd.read_csv("resumed/validation.csv").step.tolist() == [2, 4]
    assert (
        run_cli("task=sar images=photos/0.png solver.weights=resumed/weights.safetensors").exit_code
        == 0
    )


@pytest.mark.parametrize("network", ["dncnn", "istanet", "istanet_plus"])
def test_suggested_training_command_produces_usable_weights(run_cli, network):
    overrides = f"solver={network} task.rate=0.3 task.block=8 task.L=9 images=photos/0.png"
    command = run_cli(overrides).stderr.split("`")[1].split()
    assert main([*command[1:], *SHORT_RUN.split()]) == 0
    weights = "solver.weights=DIR/weights.safetensors"
    assert run_cli(overrides, weights).exit_code == 0
    assert "was trained for" in run_cli(overrides, weights, "task.L=10").stderr
    if network != "dncnn":
        alphas = load_file("DIR/checkpoint.safetensors")["network/alphas"]
        assert (alphas != 1).all() == (network == "istanet_plus")


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("", "speckle-data"),
        ("images=photos", "crop=96"),
        ("images=photos/0.png", "no training image remains"),
        ("network=dncnn", "task=ormm"),
        ("task=ormm", "remove task="),
        ("steps=0", "steps"),
    ],
)
def test_invalid_settings_are_rejected(capsys, overrides, cause):
    assert main([*overrides.split(), "output=out"]) == 2
    assert cause in capsys.readouterr().err
    assert not Path("out").exists()


def test_distillation_has_zero_divergence_gradient_at_the_teacher(image):
    sampler = RandomCropSampler([torch.tensor(image).float()[None]])
    settings = TrainingSettings(teacher="default", batch=2, crop=32, bfloat16=False)
    student = read_despeckler(settings.teacher_path)
    recipe = DespecklerRecipe(student, Corpus(sampler, sampler, None), [], settings)
    torch.manual_seed(0)
    batch = apply_speckle(draw_photographs(recipe.corpus, 2, 32), draw_white_speckle)

    def compute_gradient_norm():
        student.zero_grad()
        recipe.compute_loss(batch).backward()
        return student.unet.tail.weight.grad.norm()

    with mock.patch.multiple(despeckler_recipe, BIAS_WEIGHT=0.0, SPREAD_WEIGHT=0.0):
        distilled_norm = compute_gradient_norm()
        recipe.teacher = None
        assert distilled_norm < 1e-3 * compute_gradient_norm()


def test_small_network_loads_with_its_own_size():
    assert main([*SHORT_RUN.split(), "network=small", "steps=1", "output=out"]) == 0
    assert read_despeckler(Path("out/weights.safetensors")).config == SMALL


@pytest.mark.parametrize(
    ("gigabytes", "batch", "expected"), [(1, None, 12), (8, None, 48), (80, None, 240), (80, 5, 5)]
)
def test_default_batch_grows_with_gpu_memory(monkeypatch, gigabytes, batch, expected):
    properties = SimpleNamespace(total_memory=gigabytes * 10**9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    assert job.choose_batch_size(TrainingSettings(batch=batch), torch.device("cuda")) == expected


def test_estimator_training_has_finite_scores():
    assert main([*SHORT_RUN.split(), "network=estimator", "output=out"]) == 0
    assert pd.read_csv("out/validation.csv").notna().all(axis=None)


def test_non_finite_loss_saves_no_weights(capsys):
    assert main([*SHORT_RUN.split(), "learning_rate=1e30", "output=out"]) == 2
    assert "is not finite" in capsys.readouterr().err
    assert not Path("out/weights.safetensors").exists()


def test_training_on_default_datasets_has_finite_loss(image, save_png, rng):
    colours = np.dstack([image, image.T, 1 - image, image])
    for name, channel_count in {"clic/a/0.png": 3, "gb82/0.png": 3, "naip/0.tif": 4}.items():
        save_png(f"data/{name}", colours[..., :channel_count])
    for date in range(3):
        Path(f"data/rtc/{date}").mkdir(parents=True)
        speckled = (image * rng.gamma(8, 1 / 8, image.shape)).astype(np.float32)
        Image.fromarray(speckled).save(f"data/rtc/{date}/OPERA_L2_RTC-S1_T1_{date}_VV.tif")
    assert main([*SHORT_RUN.split()[1:], "validation=photos", "output=out"]) == 0
    assert pd.read_csv("out/validation.csv").loss.notna().all()


@pytest.mark.parametrize(("dtype", "error"), [(torch.bfloat16, 1e-6), (torch.float32, 0.03)])
@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
def test_muon_matches_pytorch(shape, dtype, error):
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(shape, generator=generator)
    actual, expected = start.clone(), start.clone()
    optimizers = (
        Muon([actual], 0.01, 0.03, dtype),
        torch.optim.Muon([expected], 0.01, 0.03, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(4):
        actual.grad = expected.grad = torch.randn(shape, generator=generator)
        for optimizer in optimizers:
            optimizer.step()
    assert (actual - expected).norm() < error * (expected - start).norm()
    assert optimizers[0].state[actual].keys() == optimizers[1].state[expected].keys()


@pytest.mark.parametrize("is_fast", [False, True])
def test_training_uses_bfloat16_only_on_supported_hardware(monkeypatch, is_fast):
    dtypes = set()

    class DtypeRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            dtypes.update(arg.dtype for arg in args if isinstance(arg, torch.Tensor))
            return func(*args, **(kwargs or {}))

    monkeypatch.setattr(job, "has_fast_bfloat16", lambda _: is_fast)
    with DtypeRecorder():
        assert main(["images=photos", "steps=1", "batch=1", "crop=32"]) == 0
    assert (torch.bfloat16 in dtypes) == is_fast

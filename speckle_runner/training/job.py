"""One training run: its files, its recipe and its output directory."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from speckle_runner.io.files import hash_file, write_text
from speckle_runner.io.output.directory import lock_output_directory
from speckle_runner.io.output.schema import Manifest
from speckle_runner.networks.despeckler import Despeckler
from speckle_runner.networks.loading import SMALL, load_weights, read_despeckler
from speckle_runner.runner.job import get_package_versions
from speckle_runner.runtime.devices import describe_device, has_fast_bfloat16
from speckle_runner.settings.tasks import SimulatedMultilook
from speckle_runner.settings.training import TrainingSettings
from speckle_runner.training.data.files import TrainingFiles, find_training_files
from speckle_runner.training.data.measured import plan_inputs, read_measured_data
from speckle_runner.training.recipes.baselines import BaselineRecipe
from speckle_runner.training.recipes.despeckler import DespecklerRecipe
from speckle_runner.training.recipes.noise_estimator import EstimatorRecipe
from speckle_runner.training.recipes.self_supervised import SelfSupervisedRecipe
from speckle_runner.training.trainer import Recipe, train_network

# A bound on the memory for each pixel of a batch, most of which is for the pool of examples.
TRAINING_BYTES_PER_PIXEL = 16_000
MAX_BATCH_FACTOR = 20

type RecipeBuilder = Callable[[TrainingSettings, torch.device], Recipe[Any]]


def run_training(
    settings: TrainingSettings, output_directory: Path, device: torch.device, config_yaml: str
) -> int:
    """Train or resume a network, and return the step whose weights are kept.

    `config_yaml` is stored to repeat the run.
    """
    hashes, build_recipe = (_plan_self_supervised if settings.input else _plan_supervised)(settings)
    weight_paths = {"start": settings.start_path, "teacher": settings.teacher_path}
    hashes |= {key: _hash_files([path]) for key, path in weight_paths.items() if path}
    manifest: Manifest = {
        "kind": "training run",
        "settings": settings.get_result_settings(),
        "files": hashes,
        "device": describe_device(device),
        "versions": get_package_versions(),
    }
    # The manifest keeps the requested precision, so that a run can resume on other hardware.
    settings = replace(settings, bfloat16=settings.bfloat16 and has_fast_bfloat16(device))
    settings = replace(settings, batch=choose_batch_size(settings, device))
    recipe = build_recipe(settings, device)
    with _use_default_device(device), lock_output_directory(output_directory, manifest):
        write_text(output_directory / "config.yaml", config_yaml)
        return train_network(recipe, settings, output_directory)


def choose_batch_size(settings: TrainingSettings, device: torch.device) -> int:
    """Return `batch` if it is set; otherwise the CPU's default, multiplied to fill a GPU."""
    if settings.batch or device.type != "cuda":
        return settings.batch_size
    # The total memory, unlike the free memory, is the same when the run is resumed.
    memory = torch.cuda.get_device_properties(device).total_memory
    factor = memory // (TRAINING_BYTES_PER_PIXEL * settings.batch_size * settings.crop**2)
    return settings.batch_size * max(1, min(int(factor), MAX_BATCH_FACTOR))


def _use_default_device(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` the default, on which weights and examples are drawn."""
    return device if device.type == "cuda" else nullcontext()


def _plan_supervised(settings: TrainingSettings) -> tuple[dict[str, str], RecipeBuilder]:
    """Find and hash the ground-truth images."""
    files = find_training_files(settings)
    # These labels are keys of stored manifests.
    hashes = {
        "the set of training pictures": _hash_files(files.training),
        "the set of validation pictures": _hash_files(files.validation),
    }
    return hashes, partial(_build_supervised_recipe, files)


def _plan_self_supervised(settings: TrainingSettings) -> tuple[dict[str, str], RecipeBuilder]:
    """Find and hash the speckled data."""
    jobs = {
        key: plan_inputs(pattern, settings) if pattern else []
        for key, pattern in {"input": settings.input, "validation": settings.validation}.items()
    }
    hashes = {
        key: _join_hashes(digest for job in jobs[key] for digest in job.manifest["files"].values())
        for key in jobs
    }

    def build_recipe(settings: TrainingSettings, device: torch.device) -> Recipe[Any]:
        data = read_measured_data(jobs["input"], jobs["validation"], settings.seed)
        torch.manual_seed(settings.seed)
        network = _build_despeckler(settings, device)
        return SelfSupervisedRecipe(network, data, settings.batch_size, settings.crop)

    return hashes, build_recipe


def _build_despeckler(settings: TrainingSettings, device: torch.device) -> Despeckler:
    start, config = settings.start_path, SMALL if settings.network == "small" else None
    with _use_default_device(device):
        return (read_despeckler(start) if start else Despeckler(config)).to(device)


def _build_supervised_recipe(
    files: TrainingFiles, settings: TrainingSettings, device: torch.device
) -> Recipe[Any]:
    """Build the recipe, with the weights of `start` or with random ones."""
    start, validation = settings.start_path, files.read_validation(device)
    torch.manual_seed(settings.seed)
    recipe: Recipe[Any]
    if isinstance(settings.task, SimulatedMultilook):
        images = files.read_images(settings.crop, device, with_pyramid=False)
        with _use_default_device(device):
            recipe = BaselineRecipe(images, validation, settings.task, settings)
    else:
        corpus = files.read_corpus(settings.crop, device)
        with _use_default_device(device):
            if settings.network != "estimator":
                network = _build_despeckler(settings, device)
                return DespecklerRecipe(network, corpus, validation, settings)
            recipe = EstimatorRecipe(corpus, validation, settings.batch_size, settings.crop)
    if start:
        load_weights(recipe.network, start)
    return recipe


def _hash_files(paths: list[Path]) -> str:
    return _join_hashes(map(hash_file, paths))


def _join_hashes(digests: Iterable[str]) -> str:
    return hashlib.sha256("".join(digests).encode()).hexdigest()

"""The training loop: seeded, validated and resumable."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from tqdm import tqdm

from speckle_runner.errors import ParameterError
from speckle_runner.settings.training import TrainingSettings
from speckle_runner.training.checkpoints import (
    restore_checkpoint,
    save_checkpoint,
    select_step,
)
from speckle_runner.training.muon import Muon

# The optimizers' moment estimates converge in about this many steps.
WARMUP_STEPS = 100
# Most of the improvement occurs while the learning rate decays, so the decay is long.
DECAY_FRACTION = 0.5
MAX_SKIPPED_FRACTION = 0.05


class Recipe[Batch](Protocol):
    """The parts of training that depend on the network. They use PyTorch's global generator."""

    @property
    def network(self) -> nn.Module:
        """The module to train."""

    def iter_batches(self) -> Iterator[Batch]:
        """Yield batches indefinitely."""

    def compute_loss(self, batch: Batch) -> Tensor:
        """Compute the scalar loss of one batch."""

    def compute_validation_scores(self) -> dict[str, float]:
        """Compute the columns of `validation.csv`."""


def train_network[Batch](
    recipe: Recipe[Batch], settings: TrainingSettings, output_directory: Path
) -> int:
    """Train or resume the recipe's network, and return the step whose weights are kept.

    Each interval between checkpoints has its own seed, so resuming does not change the result.
    """
    network = recipe.network
    optimizers = _build_optimizers(network, settings)
    history = restore_checkpoint(output_directory, network, optimizers)
    if settings.input and not history:  # The initial weights are candidates too.
        scores = _validate_network(recipe, settings.seed)
        history.append({"step": 0, "seconds": 0.0, "loss": math.nan} | scores)
        save_checkpoint(output_directory, network, optimizers, history, settings.trained_for)
    first_step, seconds = (
        (int(history[-1]["step"]), history[-1]["seconds"]) if history else (0, 0.0)
    )
    with tqdm(total=settings.steps, initial=first_step, unit="step", disable=None) as progress:
        for start in range(first_step, settings.steps, settings.checkpoint_every):
            steps = range(start, min(start + settings.checkpoint_every, settings.steps))
            torch.manual_seed(settings.seed * 1_000_003 + start + 1)
            start_time = time.perf_counter()
            loss = _run_steps(recipe, optimizers, steps, settings, progress.update)
            seconds += time.perf_counter() - start_time
            scores = _validate_network(recipe, settings.seed)
            if not all(map(math.isfinite, scores.values())):
                raise _make_divergence_error(steps.stop, settings)
            history.append({"step": steps.stop, "seconds": seconds, "loss": loss} | scores)
            progress.set_postfix(scores)
            save_checkpoint(output_directory, network, optimizers, history, settings.trained_for)
    return select_step(history)


@torch.no_grad()
def _validate_network[Batch](recipe: Recipe[Batch], seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    recipe.network.eval()
    scores = recipe.compute_validation_scores()
    recipe.network.train()
    return scores


def _run_steps[Batch](
    recipe: Recipe[Batch],
    optimizers: list[Optimizer],
    steps: range,
    settings: TrainingSettings,
    on_step_end: Callable[[], object],
) -> float:
    """Run `steps` and return their mean loss, skipping occasional batches that are not finite."""
    network, losses, skipped_count = recipe.network, [], 0
    device = next(network.parameters()).device
    for step, batch in zip(steps, recipe.iter_batches(), strict=False):
        with torch.autocast(device.type, torch.bfloat16, enabled=settings.bfloat16):
            loss = recipe.compute_loss(batch)
        network.zero_grad()
        torch.autograd.backward(loss)
        if (loss + nn.utils.clip_grad_norm_(network.parameters(), 1.0)).isfinite():
            _update_weights(optimizers, _compute_rate_factor(step, settings.steps))
            losses.append(loss.item())
        elif (skipped_count := skipped_count + 1) > MAX_SKIPPED_FRACTION * len(steps):
            raise _make_divergence_error(step + 1, settings)
        on_step_end()
    return statistics.fmean(losses)


def _make_divergence_error(step: int, settings: TrainingSettings) -> ParameterError:
    return ParameterError(
        "learning_rate",
        settings.learning_rate,
        f"the loss is not finite at step {step}, and those weights were not saved; "
        "use a lower rate and a new output directory",
    )


def _compute_rate_factor(step: int, step_count: int) -> float:
    """Compute the schedule: a linear warm-up, a constant phase, and a linear decay to zero."""
    return min((step + 1) / WARMUP_STEPS, 1.0, (step_count - step) / (DECAY_FRACTION * step_count))


def _build_optimizers(network: nn.Module, settings: TrainingSettings) -> list[Optimizer]:
    """Use Muon for hidden weight matrices, where it needs fewer steps, and Adam for the rest."""
    parameters = dict(network.named_parameters())
    hidden = [
        name for name, weight in parameters.items() if weight.ndim == 2 and "tail" not in name
    ]
    matrices = [parameters.pop(name) for name in hidden]
    rate = settings.learning_rate
    dtype = torch.bfloat16 if settings.bfloat16 else torch.float32
    return [
        Muon(matrices, lr=rate, weight_decay=0.03, dtype=dtype),
        torch.optim.Adam(parameters.values(), lr=rate / 3, betas=(0.9, 0.99)),
    ]


def _update_weights(optimizers: list[Optimizer], rate_factor: float) -> None:
    for optimizer in optimizers:
        optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * rate_factor
        optimizer.step()

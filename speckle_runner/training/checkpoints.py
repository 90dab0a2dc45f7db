"""The files of a training run: weights, validation history and the resumable checkpoint."""

import json
from pathlib import Path

import pandas as pd
from safetensors import safe_open
from safetensors.torch import load, save
from torch import Tensor, nn
from torch.optim import Optimizer

from speckle_runner.io.files import atomic_write, write_text

CHECKPOINT_NAME = "checkpoint.safetensors"
History = list[dict[str, float]]
"""One row for each checkpoint: the step, the seconds, the loss and the validation scores."""
VALIDATION_LOSS = "validation_loss"
"""A score of this name selects the weights that are kept."""


def select_step(history: History) -> int:
    """Return the first step with the lowest `VALIDATION_LOSS`, or the last step without any."""
    if VALIDATION_LOSS not in history[-1]:
        return int(history[-1]["step"])
    return int(min(history, key=lambda row: row[VALIDATION_LOSS])["step"])


def save_weights(directory: Path, weights: dict[str, Tensor], trained_for: str) -> None:
    """Write `weights.safetensors`, in float16."""
    with atomic_write(directory / "weights.safetensors") as temporary_path:
        compact = {name: w.half() if w.is_floating_point() else w for name, w in weights.items()}
        temporary_path.write_bytes(save(compact, {"trained_for": trained_for}))


def save_checkpoint(
    directory: Path,
    network: nn.Module,
    optimizers: list[Optimizer],
    history: History,
    trained_for: str,
) -> None:
    """Write `validation.csv` and the checkpoint, and the float16 weights if they are selected."""
    weights = network.state_dict()
    tensors = {f"network/{name}": weight for name, weight in weights.items()}
    for optimizer_index, optimizer in enumerate(optimizers):
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"{optimizer_index}/{index}/{name}": value for name, value in state.items()}
    if select_step(history) == history[-1]["step"]:
        save_weights(directory, weights, trained_for)
    write_text(directory / "validation.csv", pd.DataFrame(history).round(4).to_csv(index=False))
    # Written last, so that every step in the checkpoint's history has its files on disk.
    with atomic_write(directory / CHECKPOINT_NAME) as temporary_path:
        temporary_path.write_bytes(save(tensors, {"history": json.dumps(history)}))


def restore_checkpoint(directory: Path, network: nn.Module, optimizers: list[Optimizer]) -> History:
    """Load the checkpoint into `network` and `optimizers`; the history is empty without one."""
    path = directory / CHECKPOINT_NAME
    if not path.exists():
        return []
    weights, states = {}, [optimizer.state_dict() for optimizer in optimizers]
    # Read into memory, because Windows cannot replace a memory-mapped file.
    for key, tensor in load(path.read_bytes()).items():
        match key.split("/"):
            case ["network", name]:
                weights[name] = tensor
            case [optimizer_index, index, name]:
                states[int(optimizer_index)]["state"].setdefault(int(index), {})[name] = tensor
    network.load_state_dict(weights)
    for optimizer, state in zip(optimizers, states, strict=True):
        optimizer.load_state_dict(state)
    with safe_open(path, "pt") as file:
        history: History = json.loads(file.metadata()["history"])
    return history

"""Loading of network weights from safetensors files, which contain no code."""

from collections.abc import Callable
from fnmatch import fnmatch
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import cast

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from speckle_runner.errors import FileFormatError
from speckle_runner.io.files import wrap_read_errors
from speckle_runner.networks.despeckler import (
    INPUT_CHANNELS,
    OUTPUT_CHANNELS,
    Despeckler,
    DespecklerConfig,
)
from speckle_runner.networks.noise_estimator import NoiseEstimator
from speckle_runner.runtime.devices import use_float32_defaults
from speckle_runner.settings.priors import BUNDLED_WEIGHTS_DIRECTORY

SMALL = DespecklerConfig(widths=(32, 48, 96), middle_blocks=2)
FORMAT_1 = DespecklerConfig(
    widths=(48, 96, 128), middle_blocks=2, floor_sharpening=0.0, predicts_spread=False
)
FORMAT_1_INPUT_CHANNELS, FORMAT_1_OUTPUT_CHANNELS = 32, 28
HEAD, TAIL, TAIL_BIAS = "unet.head.weight", "unet.tail.weight", "unet.tail.bias"
TAP_COUNT = 9
# Concurrent tiles would each load a network, and restore the random generator in any order.
_cache_lock = Lock()


def load_weights(network: nn.Module, path: Path) -> None:
    """Load a weight file into `network`."""
    with wrap_read_errors(path, "safetensors weights"):
        _load_state(network, load_file(path))


def read_despeckler(path: Path) -> Despeckler:
    """Read a despeckler of any size. Format 1 gets zero weights for the channels it lacks."""
    with wrap_read_errors(path, "safetensors weights"):
        state = load_file(path)
        shapes = [tuple(state[name].shape) for name in (HEAD, TAIL_BIAS, TAIL) if name in state]
        width = FORMAT_1.widths[0]
        is_format_1 = shapes == [
            (width, TAP_COUNT * FORMAT_1_INPUT_CHANNELS),
            (FORMAT_1_OUTPUT_CHANNELS,),
            (FORMAT_1_OUTPUT_CHANNELS, TAP_COUNT * width),
        ]
        network = Despeckler(FORMAT_1 if is_format_1 else _infer_config(state))
        _load_state(network, _migrate_format_1(state) if is_format_1 else state)
    return network


def load_despeckler(weights: str | None, device: torch.device) -> Despeckler:
    """Return a cached despeckler for inference, with the given or the bundled weights."""
    path = Path(weights or BUNDLED_WEIGHTS_DIRECTORY / "despeckler.safetensors")
    return _load_for_inference(read_despeckler, path, device)


def load_noise_estimator(device: torch.device) -> NoiseEstimator:
    """Return the bundled noise estimator, cached, for inference."""
    path = BUNDLED_WEIGHTS_DIRECTORY / "estimator.safetensors"
    return _load_for_inference(_read_noise_estimator, path, device)


def _read_noise_estimator(path: Path) -> NoiseEstimator:
    network = NoiseEstimator()
    load_weights(network, path)
    return network


def _load_for_inference[Network: nn.Module](
    read_network: Callable[[Path], Network], path: Path, device: torch.device
) -> Network:
    # The modification time is part of the cache key, since training may replace the file.
    mtime = path.exists() and path.stat().st_mtime_ns
    with _cache_lock:
        return cast(Network, _load_cached_network(read_network, path, mtime, device))


@lru_cache(maxsize=8)
def _load_cached_network(
    read_network: Callable[[Path], nn.Module], path: Path, mtime: int, device: torch.device
) -> nn.Module:
    # Weight initialisation must not advance the caller's random generator.
    with torch.random.fork_rng([]), torch.device("cpu"), use_float32_defaults():
        network = read_network(path)
    return network.to(device).requires_grad_(False).eval()


def _load_state(network: nn.Module, state: dict[str, Tensor]) -> None:
    expected_shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
    if expected_shapes != {name: tensor.shape for name, tensor in state.items()}:
        raise FileFormatError(f"the weights do not match the network {type(network).__name__}")
    network.load_state_dict(state)


def _infer_config(state: dict[str, Tensor]) -> DespecklerConfig | None:
    """Infer the U-Net's size from its biases; return None if the weights are another network's."""
    names = ("unet.head.bias", "unet.downs.0.bias", "unet.downs.1.bias")
    if not all(name in state for name in names):
        return None
    middle_blocks = sum(fnmatch(name, "unet.middle.*.first.bias") for name in state)
    return DespecklerConfig(tuple(state[name].numel() for name in names), middle_blocks)


def _migrate_format_1(state: dict[str, Tensor]) -> dict[str, Tensor]:
    head = torch.unflatten(state[HEAD], 1, (TAP_COUNT, FORMAT_1_INPUT_CHANNELS))
    added_outputs = OUTPUT_CHANNELS - FORMAT_1_OUTPUT_CHANNELS
    return state | {
        HEAD: functional.pad(head, (0, INPUT_CHANNELS - FORMAT_1_INPUT_CHANNELS)).flatten(1),
        TAIL: functional.pad(state[TAIL], (0, 0, 0, added_outputs)),
        TAIL_BIAS: functional.pad(state[TAIL_BIAS], (0, added_outputs)),
    }

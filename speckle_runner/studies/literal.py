"""A literal implementation of DIP-M³: the baseline for its speed, and the oracle for its tests."""

import time

import torch
from torch import Tensor, nn

from speckle_runner.networks.deep_decoder import CHANNELS, LATENT_SCALE


def build_reference_decoder() -> nn.Sequential:
    """Build the paper's decoder from standard PyTorch modules."""
    network = nn.Sequential()
    for index, channels in enumerate(CHANNELS[1:]):
        network.append(nn.Conv2d(CHANNELS[index], channels, kernel_size=1, bias=False))
        if channels > 1:
            network.extend([nn.ReLU(), nn.BatchNorm2d(channels), nn.UpsamplingBilinear2d(None, 2)])
    return network.append(nn.Sigmoid())


def compute_reference_gradient(x: Tensor, a: Tensor, y: Tensor) -> Tensor:
    """Evaluate the paper's equation 3 with an explicit inverse; `y` is (blocks, m, looks)."""
    x_matrix = torch.diag_embed(x)
    backprojector = a.T @ torch.linalg.inv(a @ x_matrix**2 @ a.T)
    return (
        2
        * x
        * (
            torch.diagonal(backprojector @ a, dim1=-2, dim2=-1)
            - torch.mean((backprojector @ y) ** 2, -1)
        )
    )


def time_iteration(row_count: int, device: torch.device) -> float:
    """Return the seconds of the faster of two iterations, for 64 blocks, L = 50 and T′ = 200."""
    with device:
        a = nn.init.orthogonal_(torch.empty(row_count, 1024))
        x = torch.full((64, 1024), 0.5)
        y = a @ (x[..., None] * torch.randn(64, 1024, 50))
        decoder, z = build_reference_decoder(), LATENT_SCALE * torch.randn(64, CHANNELS[0], 4, 4)
    # All constants are the paper's, for ORMM on 256 x 256 pixels.
    adam = torch.optim.Adam(decoder.parameters(), 1e-4, weight_decay=5e-4)
    x.cpu()
    timestamps = [time.perf_counter()]
    for _ in range(2):
        gradient_step = torch.clip(x - 0.01 * compute_reference_gradient(x, a, y), 0.001, 1)
        for _ in range(200):
            adam.zero_grad()
            torch.mean((decoder(z).flatten(1) - gradient_step) ** 2).backward()  # type: ignore[no-untyped-call]
            adam.step()
        x = torch.lerp(gradient_step, decoder(z).flatten(1).detach(), 0.12)
        x.cpu()  # Synchronises with the device.
        timestamps.append(time.perf_counter())
    return min(timestamps[1] - timestamps[0], timestamps[2] - timestamps[1])

"""The folded decoder, compared with standard PyTorch layers and `torch.optim.Adam`."""

from itertools import chain

import pytest
import torch
from torch import nn

from speckle_runner.networks.deep_decoder import DeepDecoder
from speckle_runner.studies.literal import build_reference_decoder


@pytest.fixture
def decoders():
    generator = torch.Generator().manual_seed(1)
    target = torch.rand(5, 32, 32, generator=generator, dtype=torch.float64)
    folded, reference = (
        DeepDecoder(target, generator, 1e-3, 5e-4),
        build_reference_decoder().double(),
    )
    for tensor in (*folded.parameters[2::3], *folded.parameters[3::3]):
        tensor.add_(0.3 * torch.randn(tensor.shape, generator=generator))
    for tensor, reference_tensor in zip(
        folded.parameters, list_reference_parameters(reference), strict=True
    ):
        reference_tensor.data.copy_(tensor.view_as(reference_tensor))
    return folded, reference, folded.latent.view(100, 4, 4, 5).permute(3, 0, 1, 2), target


def list_reference_parameters(reference):
    norms = [layer for layer in reference if isinstance(layer, nn.BatchNorm2d)]
    weights = [layer.weight for layer in reference if isinstance(layer, nn.Conv2d)]
    layers = [(w, norm.weight, norm.bias) for w, norm in zip(weights[1:], norms, strict=True)]
    return [weights[0], *chain(*layers)]


def test_values_and_gradients_match_reference_layers(decoders):
    folded, reference, latent, target = decoders
    assert sum(map(torch.numel, folded.parameters)) == 6680
    torch.testing.assert_close(folded(), reference(latent)[:, 0], rtol=1e-10, atol=1e-12)
    nn.functional.mse_loss(reference(latent)[:, 0], target).backward()
    folded.fit(target, 1)
    for tensor, reference_tensor in zip(
        folded.gradients, list_reference_parameters(reference), strict=True
    ):
        torch.testing.assert_close(
            tensor.view_as(reference_tensor), reference_tensor.grad, rtol=1e-8, atol=1e-14
        )


def test_fit_matches_torch_adam_across_calls(decoders):
    folded, reference, latent, target = decoders
    adam = torch.optim.Adam(reference.parameters(), lr=1e-3, weight_decay=5e-4)
    for _ in range(20):
        adam.zero_grad()
        nn.functional.mse_loss(reference(latent)[:, 0], target).backward()
        adam.step()
    folded.fit(target, 8)
    folded.fit(target, 12)
    torch.testing.assert_close(folded(), reference(latent)[:, 0], rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("side", [2, 7, 20])
def test_fit_converges_for_any_block_side(side):
    target = torch.full((1, side, side), 0.8)
    decoder = DeepDecoder(target, torch.Generator().manual_seed(0), 1e-2, 0.0)
    decoder.fit(target, 200)
    torch.testing.assert_close(decoder(), target, atol=0.02, rtol=0)

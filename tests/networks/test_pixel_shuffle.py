import pytest
import torch
from torch.nn import functional

from speckle_runner.networks.pixel_shuffle import shuffle_channels, unshuffle_planes


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("shape", [(2, 3, 6, 10), (1, 3, 2, 2)])
def test_conversions_equal_those_of_pytorch(rng, shape, dtype):
    planes = torch.from_numpy(rng.random(shape)).to(dtype)
    expected = functional.pixel_unshuffle(planes, 2)
    channels = unshuffle_planes(planes.split([1, 2], 1))
    assert channels.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(channels.to(dtype), expected)
    assert torch.equal(shuffle_channels(channels).to(dtype), planes)
    assert torch.equal(shuffle_channels(expected).to(dtype), planes)


def test_conversions_are_differentiable(rng):
    planes = torch.from_numpy(rng.random((1, 2, 4, 2))).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: shuffle_channels(unshuffle_planes([x]) ** 2), planes)

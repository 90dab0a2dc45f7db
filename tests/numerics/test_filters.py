import pytest
import torch

from speckle_runner.numerics.filters import upsample_bilinear


@pytest.mark.parametrize("shape", [(2, 3, 5, 4), (1, 1, 1, 7), (1, 2, 3, 1)])
@pytest.mark.parametrize("factor", [4, 8])
def test_bilinear_upsampling_equals_that_of_pytorch(rng, shape, factor):
    cells = torch.from_numpy(rng.random(shape))
    expected = torch.nn.functional.interpolate(cells, scale_factor=factor, mode="bilinear")
    torch.testing.assert_close(upsample_bilinear(cells, factor), expected)

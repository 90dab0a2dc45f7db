"""The fallback for pixel-scale texture that is far stronger than speckle."""

import numpy as np
import pytest
import torch

import speckle_runner as sr
from speckle_runner.models.gamma import clamp_positive
from speckle_runner.priors.base import DenoiserOutput
from speckle_runner.solvers.gamma.rough_texture import restore_rough_texture
from tests.support.speckle import draw_speckle


@pytest.mark.parametrize("given_looks", [None, 4])
def test_white_texture_is_no_worse_than_its_measurements(rng, given_looks):
    u = 10 ** (1.5 * rng.normal(size=(48, 48)))
    f = u * draw_speckle(rng, 4, u.shape)
    actual = sr.despeckle(f, domain="intensity", looks=given_looks)
    assert np.mean(np.log(actual / u) ** 2) < 1.05 * np.mean(np.log(f / u) ** 2)


def test_edges_and_clipped_noise_are_not_rough(rng):
    speckle = draw_speckle(rng, 1, (96, 96))
    for values in (speckle * np.where(np.arange(96) % 24 < 12, 1, 1e3), (speckle - 1).clip(0)):
        f = clamp_positive(torch.from_numpy(values).float())[None, None]
        assert (restore_rough_texture(f, DenoiserOutput(torch.ones_like(f)), 1).estimate == 1).all()

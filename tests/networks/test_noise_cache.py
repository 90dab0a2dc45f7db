from dataclasses import replace

import pytest
import torch

import speckle_runner as sr
from speckle_runner.networks.noise_estimator import NoiseEstimator
from speckle_runner.networks.noise_maps import NoiseMapper, estimate_cell_noise


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_noise_of_a_small_scene_is_estimated_once(rng, monkeypatch, dtype):
    shapes, forward = [], NoiseEstimator.forward

    def record_shape(self, intensity):
        shapes.append(intensity.shape[-2:])
        return forward(self, intensity)

    monkeypatch.setattr(NoiseEstimator, "forward", record_shape)
    sr.despeckle(rng.gamma(2, 30, (43, 50)).astype(dtype), domain="intensity")
    assert shapes == [(43, 50)]


def test_cache_does_not_change_the_maps_of_any_image(rng):
    sample, other = (torch.from_numpy(rng.gamma(looks, 1, (32, 32))) for looks in (1, 9))
    mapper = NoiseMapper()
    estimate_cell_noise(sample, mapper.cache)
    assert len(mapper.cache) == 1
    for image in (sample, other):
        f = (image / image.mean()).float()[None, None]
        torch.testing.assert_close(mapper(f), replace(mapper, cache={})(f))

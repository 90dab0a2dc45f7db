"""The schedule of λ, the decoder's channels, and DIP-M³ under an aperture."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import speckle_runner as sr
from speckle_runner.errors import ParameterError
from speckle_runner.networks.deep_decoder import DeepDecoder
from speckle_runner.runner.metrics.full_reference import compute_psnr

SMALL_DECODER = {"T_inner": 2, "channels": [8, 4]}


def test_schedule_interpolates_lam_over_iterations(image):
    measurements = sr.simulate(image[:16, :16], sr.Ormm(block=8))

    def reconstruct(lam, iteration_count=3):
        return sr.reconstruct(measurements, sr.DipM3(lam=lam, T=iteration_count, **SMALL_DECODER))

    np.testing.assert_array_equal(reconstruct([0.3, 0.3]), reconstruct(0.3))
    np.testing.assert_array_equal(reconstruct([1, 0]), reconstruct([1, 0.5, 0]))
    np.testing.assert_array_equal(reconstruct([1, 0], 1), reconstruct(1, 1))
    assert np.abs(reconstruct([1, 0]) - reconstruct([0, 1])).max() > 0.05


@pytest.mark.parametrize(
    "keys",
    [{"lam": []}, {"lam": [0.1, 2]}, {"lam": "0.1"}, {"channels": [8]}, {"channels": [8, 0]}],
)
def test_invalid_schedule_or_channels_are_rejected(keys):
    with pytest.raises(ParameterError, match=f"solver.{next(iter(keys))}"):
        sr.DipM3(**keys)


def test_decoder_with_other_channels_matches_standard_layers():
    target = torch.zeros(3, 16, 16, dtype=torch.float64)
    decoder = DeepDecoder(target, torch.Generator().manual_seed(0), 1e-3, 0.0, [7, 5, 3])
    first_weight, *later_weights = decoder.parameters[0], *decoder.parameters[1::3]
    latent = decoder.latent.view(7, 4, 4, 3).permute(3, 0, 1, 2)
    x = functional.conv2d(latent, first_weight[..., None, None])
    for weight in later_weights:
        x = functional.batch_norm(x.relu(), None, None, training=True)
        x = functional.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)
        x = functional.conv2d(x, weight[..., None, None])
    torch.testing.assert_close(decoder(), x.sigmoid()[:, 0])


def test_dipm3_improves_hologram_whose_shape_is_no_multiple_of_blocks(image):
    intensity = image[:30, :44]
    measurements = sr.simulate(intensity, sr.Holography(L=16, aperture=0.8))
    solver = sr.DipM3(T=15, T_inner=5, learning_rate=1e-2, channels=[16, 8, 8])
    initial_psnr, dip_psnr = (
        compute_psnr(sr.reconstruct(measurements, each) ** 2, intensity)
        for each in ("average", solver)
    )
    assert dip_psnr > initial_psnr + 3

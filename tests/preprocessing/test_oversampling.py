"""Detection and decimation of oversampled scenes."""

import numpy as np
import pytest
import torch
from scipy import ndimage

import speckle_runner as sr
from speckle_runner.preprocessing.oversampling import Oversampling
from tests.support.speckle import draw_speckle


@pytest.mark.parametrize(
    ("zoom", "order", "factor"), [(1, 0, 1), (2.5, 0, 2), (4, 0, 4), (2, 1, 1), (8, 3, 4)]
)
def test_upsampling_is_detected_and_inverted(rng, zoom, order, factor):
    f = ndimage.zoom(
        draw_speckle(rng, 8, (48, 48)), zoom, order=order, mode="nearest", grid_mode=True
    )
    oversampling = Oversampling.from_samples([torch.from_numpy(f)])
    decimated, upsample = oversampling.decimate(torch.from_numpy(f))
    assert oversampling.factor == factor
    assert np.std(upsample(decimated.numpy()) - f) <= 0.2 * order * f.std() / 3


def test_upsampling_is_detected_despite_missing_pixels(rng):
    f = np.kron(draw_speckle(rng, 4, (32, 32)), np.ones((4, 4)))
    f[np.hypot(*(np.indices(f.shape) - 64)) > 60] = np.nan
    f[rng.random(f.shape) < 0.3] = np.nan
    for result in (sr.despeckle(f, domain="intensity", full=True), sr.restore(f, full=True)):
        assert result.noise.oversampling[0] == 4
        assert result.estimate[~np.isnan(f)].std() < 0.12


@pytest.mark.parametrize("zoom", [5, 10])
def test_upsampled_and_warped_speckle_leaves_no_block_artefacts(rng, zoom):
    blocks = np.kron(draw_speckle(rng, 4, (30, 30)), np.ones((zoom, zoom)))
    f = ndimage.rotate(blocks, 20, order=0, reshape=False, cval=np.nan)
    actual = sr.despeckle(f, domain="intensity", full=True)
    assert actual.noise.oversampling[0] >= zoom / 3
    assert np.nanstd(actual.estimate) < 0.4 * np.nanstd(f)


def test_constant_area_is_not_detected_as_oversampling():
    f = sr.simulate(np.ones((192, 192)), sr.Sar(4, "intensity", bandwidth=0.35))
    f[:150, :150] = 0.01
    assert Oversampling.from_samples([torch.from_numpy(f)]) == Oversampling()


@pytest.mark.parametrize("offset", range(4))
def test_decimation_preserves_lattice_position(offset):
    ramp = np.add.outer(np.arange(64.0), 2 * np.arange(64.0))
    f = np.full(ramp.shape, np.nan)
    f[offset::4, offset::4] = ramp[offset::4, offset::4]
    decimated, upsample = Oversampling(strides=(4, 4)).decimate(torch.from_numpy(f))
    np.testing.assert_allclose(upsample(decimated.numpy())[4:-8, 4:-8], ramp[4:-8, 4:-8])

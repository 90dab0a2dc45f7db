"""Inpainting and deblurring with the learned solver."""

import numpy as np
import pytest
from scipy import ndimage

import speckle_runner as sr
from tests.support.speckle import draw_speckle


def test_large_gap_is_inpainted_without_discontinuities():
    f = np.tile(np.geomspace(1, 10, 128), (128, 1))
    f[24:104, 24:104] = np.nan
    steps = np.diff(np.log(sr.restore(f, looks=100)[40:88, 36:92]), axis=1)
    assert steps.max() < 3.5 * np.log(10) / 127


def test_bright_point_is_deblurred_without_ringing(rng):
    kernel = np.pad(np.full((5, 5), 1 / 25), (0, 16))
    u = np.ones((64, 64))
    u[32, 32] = 1e6
    actual = sr.restore(ndimage.convolve(u, kernel) * draw_speckle(rng, 10, u.shape), kernel=kernel)
    assert actual[32, 32] == pytest.approx(1e6, rel=0.2)
    actual[29:36, 29:36] = 1
    assert actual[16:48, 16:48].mean() < 1.3

"""A test image, and white speckle of its shape."""

from speckle_runner.datasets.builtin import load_camera

AMPLITUDE = 0.1 + 0.8 * load_camera()[32:224, 32:224]


def draw_speckle(rng, looks, shape=AMPLITUDE.shape):
    return rng.gamma(looks, 1 / looks, shape)

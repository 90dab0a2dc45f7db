"""Simulated complex images with a known phase and coherence."""

import numpy as np


def draw_speckle(shape, rng):
    return rng.standard_normal((*shape, 2)).view(complex)[..., 0] / 2**0.5


def make_ramp(period, size):
    return np.tile(2 * np.pi * np.arange(size) / period, (size, 1))


def draw_images(phase, coherence, rng, count=2):
    """Draw images of unit power. Each has `phase` and `coherence` relative to its successor."""
    images = [draw_speckle(phase.shape, rng)]
    for _ in range(count - 1):
        innovation = np.sqrt(1 - coherence**2) * draw_speckle(phase.shape, rng)
        images.append((coherence * images[-1] + innovation) * np.exp(-1j * phase))
    return np.array(images, np.complex64)


def compute_phase_rmse(estimate, phase):
    return np.sqrt(np.mean(np.angle(estimate * np.exp(-1j * phase)) ** 2))

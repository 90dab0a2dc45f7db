"""Simulation of interferometric pairs and stacks, and full-reference scores of their estimates."""

import numpy as np

from speckle_runner.models.problem import Diagnostics

# A radar never measures zero power.
MIN_AMPLITUDE = 0.02
# The phase of each image is a sum of Gaussian fields, given as (correlation length in pixels, RMS
# in radians). The deformation grows linearly to its RMS, and the atmosphere is independent.
DEFORMATION, ATMOSPHERE = (24.0, 8.0), (8.0, 0.5)


def draw_images(
    image: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw `count` complex images with the amplitude `image`, and their coherences with the first.

    Each segment of `image` has a persistent fraction of its power, and a decaying remainder.
    """
    from scipy.ndimage import gaussian_filter  # Slow to import.
    from skimage.segmentation import felzenszwalb

    def draw_phase(length: float, rms: float) -> np.ndarray:
        noise = rng.standard_normal(image.shape) * (rms * 2 * np.sqrt(np.pi) * length)
        return np.asarray(gaussian_filter(noise, length))

    def draw_speckle() -> np.ndarray:
        return np.asarray(rng.standard_normal((*image.shape, 2)).view(complex)[..., 0] / 2**0.5)

    labels = felzenszwalb(image, scale=100, sigma=1, min_size=128)
    persistence, memory = rng.uniform((0.1, 0.2), (0.5, 0.9), (labels.max() + 1, 2)).T[:, labels]
    deformation, stable, decaying = draw_phase(*DEFORMATION), draw_speckle(), draw_speckle()
    speckles, phases = [], []
    for index in range(count):
        speckles.append(np.sqrt(persistence) * stable + np.sqrt(1 - persistence) * decaying)
        phases.append(deformation * index / (count - 1) + draw_phase(*ATMOSPHERE))
        decaying = memory * decaying + np.sqrt(1 - memory**2) * draw_speckle()
    phasors = np.exp(1j * (np.array(phases) - phases[0]))
    images = np.maximum(image, MIN_AMPLITUDE) * np.array(speckles) * phasors.conj()
    coherences = persistence + (1 - persistence) * memory ** np.arange(count)[:, None, None]
    return images.astype(np.complex64), coherences * phasors


def compute_coherence_scores(estimate: np.ndarray, ground_truth: np.ndarray) -> Diagnostics:
    """Compute the RMSE of the wrapped phase and of the coherence, without the reference image."""
    estimate, expected = estimate if estimate.ndim == 2 else estimate[1:], ground_truth[1:]
    return {
        "phase_rmse": float(np.sqrt(np.mean(np.angle(estimate * expected.conj()) ** 2))),
        "coherence_rmse": float(np.sqrt(np.mean((abs(estimate) - abs(expected)) ** 2))),
    }

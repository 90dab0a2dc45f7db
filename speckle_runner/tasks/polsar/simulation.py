"""Simulation of polarimetric scenes, and full-reference scores of their estimates."""

import numpy as np
import torch

from speckle_runner.models.problem import Diagnostics
from speckle_runner.models.wishart import compute_divergence
from speckle_runner.numerics.hermitian_layout import SQRT_HALF, to_planes

LEXICOGRAPHIC = np.array([[1, 0, 0, 0], [0, SQRT_HALF, SQRT_HALF, 0], [0, 0, 0, 1]])
PAULI = np.array([[SQRT_HALF, 0, SQRT_HALF], [SQRT_HALF, 0, -SQRT_HALF], [0, 1, 0]])
BASES = {
    "C2": np.eye(4)[[3, 2]],
    "C3": LEXICOGRAPHIC,
    "T3": PAULI @ LEXICOGRAPHIC,
    "C4": np.eye(4),
}
"""Maps from the channels (HH, HV, VH, VV) to each kind's scattering vector. C2 is (VV, VH)."""
# Thermal noise as a fraction of the span: -13 dB.
NOISE_FRACTION = 0.05
# A radar never measures zero power, and the divergence from a zero matrix would be infinite.
MIN_AMPLITUDE = 0.02


def draw_covariances(image: np.ndarray, kind: str, rng: np.random.Generator) -> np.ndarray:
    """Draw covariances (H, W, p, p) with the span `image`² and a random signature per segment."""
    from skimage.segmentation import felzenszwalb  # Slow to import.

    labels = felzenszwalb(image, scale=100, sigma=1, min_size=128)
    signatures = np.array([_draw_signature(BASES[kind], rng) for _ in range(labels.max() + 1)])
    span = np.maximum(image, MIN_AMPLITUDE)[..., None, None] ** 2
    covariances: np.ndarray = span * signatures[labels]
    return covariances


def _draw_signature(basis: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a unit-trace Freeman-Durden mixture of surface, rotated dihedral and dipole volume."""
    surface = np.array([rng.uniform(0.3, 1), 0, 0, 1])
    angle = rng.normal(0, 0.2)
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    upright_dihedral = np.diag([rng.lognormal(0, 0.3), -np.exp(0.4j * rng.normal())])
    dihedral = rotation @ upright_dihedral @ rotation.T
    mechanisms = [np.outer(k, k.conj()) for k in (surface, dihedral.ravel())]
    mechanisms.append(np.array([[3, 0, 0, 1], [0, 1, 1, 0], [0, 1, 1, 0], [1, 0, 0, 3]]))
    fractions = rng.dirichlet(np.ones(3))
    mixture = np.tensordot(fractions, [matrix / matrix.trace() for matrix in mechanisms], 1)
    projected, size = basis @ mixture @ basis.T, len(basis)
    signal = (1 - NOISE_FRACTION) * projected / projected.trace()
    signature: np.ndarray = signal + NOISE_FRACTION * np.eye(size) / size
    return signature


def draw_looks(covariances: np.ndarray, looks: float, rng: np.random.Generator) -> np.ndarray:
    """Draw complex64 sample covariances, each the mean of `int(looks)` independent looks."""
    factors, total = np.linalg.cholesky(covariances), np.zeros(covariances.shape, complex)
    for _ in range(int(looks)):
        field = factors @ rng.standard_normal((*covariances.shape[:-1], 2)).view(complex)
        total += field * field.conj().swapaxes(-1, -2)
    return (total / (2 * looks)).astype(np.complex64)


def compute_matrix_scores(estimate: np.ndarray, ground_truth: np.ndarray) -> Diagnostics:
    """Compute the PSNR of the channel amplitudes, the mean divergence and the span's bias."""
    powers, true_powers = (c.diagonal(0, -2, -1).real for c in (estimate, ground_truth))
    planes = (torch.from_numpy(to_planes(c)).double() for c in (estimate, ground_truth))
    mean_squared_error = np.mean((np.sqrt(powers) - np.sqrt(true_powers)) ** 2)
    return {
        "psnr_channels": float(-10 * np.log10(mean_squared_error)),
        "divergence": float(compute_divergence(*planes).mean()),
        "bias": float(powers.mean(dtype=float) / true_powers.mean() - 1),
    }

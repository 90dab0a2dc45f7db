"""Generators of small multilook problems, and a solver call that returns its diagnostics."""

import numpy as np
import torch
from scipy import fft, linalg
from skimage.util import view_as_blocks

import speckle_runner as sr
from speckle_runner.solvers.registry import solve
from speckle_runner.tasks.multilook.measurement_file import build_problem

BLOCK_SIDE = 16
BLOCK_PIXELS = BLOCK_SIDE**2


def draw_normal(rng, *shape, is_complex=False):
    real = rng.standard_normal(shape)
    return (real + 1j * rng.standard_normal(shape)) / 2**0.5 if is_complex else real


def draw_orthonormal_matrix(rng, row_count=BLOCK_PIXELS // 2, is_complex=False, n=BLOCK_PIXELS):
    return linalg.qr(draw_normal(rng, n, row_count, is_complex=is_complex), mode="economic")[0].T


def make_lowpass_matrix(rng, frequency_count=BLOCK_SIDE // 2):
    dct_rows = fft.dct(np.eye(BLOCK_SIDE), norm="ortho", axis=0)[:frequency_count]
    return np.kron(dct_rows, dct_rows)


def make_blur_matrix(rng):
    factor = linalg.toeplitz(np.exp(-(np.arange(BLOCK_SIDE) ** 2) / 3))
    return np.kron(factor, factor) / 9


def make_beam_gains(side=BLOCK_SIDE):
    return 0.2 ** (np.add.outer(*2 * [np.linspace(-1, 1, side) ** 2]).ravel() / 2)


def simulate_measurements(image, a, rng, look_count=30, sigma_z=0.0, transform_looks=np.asarray):
    """`transform_looks` is applied to the speckle, whose last axis indexes the looks."""
    side, is_complex = int(a.shape[-1] ** 0.5), np.iscomplexobj(a)
    x = view_as_blocks(image, (side, side)).reshape(-1, side**2, 1)
    field = x * transform_looks(
        draw_normal(rng, len(x), side**2, look_count, is_complex=is_complex)
    )
    y = a @ field if a.ndim == 2 else (a @ field.T).T
    y = y + sigma_z * draw_normal(rng, *y.shape, is_complex=is_complex)
    return {"y": y, "A": a, "image_shape": image.shape}


def solve_problem(arrays, solver=None, operator=None):
    """Return the final estimate and its diagnostics."""
    problem = build_problem(arrays, operator)
    *_, last_step = solve(problem, solver or sr.Auto(), torch.Generator().manual_seed(0))
    return last_step.estimate.numpy(), last_step.notes

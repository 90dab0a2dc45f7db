"""Hermitian p x p matrices as p² real planes, in PolSARpro's order: 11, 12 real, 12 imag, etc."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

MATRIX_SIZES = (2, 3, 4)
SQRT_HALF = math.sqrt(0.5)
PAULI_VECTORS = {
    "C2": [[1, 0], [0, 2], [SQRT_HALF, -2 * SQRT_HALF]],
    "T2": [[0, 1], [SQRT_HALF, SQRT_HALF], [1, 0]],
    "C3": [[SQRT_HALF, 0, -SQRT_HALF], [0, 1, 0], [SQRT_HALF, 0, SQRT_HALF]],
    "T3": [[0, 1, 0], [0, 0, 1], [1, 0, 0]],
    "C4": [
        [SQRT_HALF, 0, 0, -SQRT_HALF],
        [0, SQRT_HALF, SQRT_HALF, 0],
        [SQRT_HALF, 0, 0, SQRT_HALF],
    ],
    "T4": [[0, 1, 0, 0], [0, 0, 1, 0], [1, 0, 0, 0]],
}
"""The projections for red, green and blue: HH - VV, HV and HH + VV. Dual-polarisation data have no
Pauli basis, and are displayed as the first channel, the second channel and their difference."""


class MatrixElement(NamedTuple):
    """The matrix entry that one plane holds. `row` and `column` are zero-based."""

    row: int
    column: int
    part: str = ""
    """`real` or `imag`; empty on the diagonal."""

    def format_name(self, prefix: str) -> str:
        """Return the PolSARpro name, such as `C12_real` for the prefix `C`."""
        return f"{prefix}{self.row + 1}{self.column + 1}_{self.part}".rstrip("_")


@cache
def list_elements(size: int) -> tuple[MatrixElement, ...]:
    """List the elements of the upper triangle in row-major order."""
    return tuple(
        MatrixElement(row, column, part)
        for row in range(size)
        for column in range(row, size)
        for part in (("real", "imag") if column > row else ("",))
    )


def get_diagonal_indices(plane_count: int) -> list[int]:
    """Return the indices of the planes on the diagonal, which hold the channel powers."""
    elements = list_elements(math.isqrt(plane_count))
    return [index for index, element in enumerate(elements) if not element.part]


def to_planes(matrices: np.ndarray) -> np.ndarray:
    """Convert complex matrices of shape (..., p, p) to real planes of shape (p², ...)."""
    return np.stack(
        [
            getattr(matrices[..., row, column], part or "real")
            for row, column, part in list_elements(matrices.shape[-1])
        ]
    )


def to_matrices(planes: np.ndarray) -> np.ndarray:
    """Convert real planes of shape (p², ...) to complex matrices of shape (..., p, p)."""
    size = math.isqrt(len(planes))
    matrices = np.zeros((*planes.shape[1:], size, size), np.result_type(planes, np.complex64))
    for plane, (row, column, part) in zip(planes, list_elements(size), strict=True):
        if part == "imag":
            matrices.imag[..., row, column], matrices.imag[..., column, row] = plane, -plane
        else:
            matrices.real[..., row, column] = matrices.real[..., column, row] = plane
    return matrices


def compute_outer_products(channels: np.ndarray) -> np.ndarray:
    """Compute the planes of k kᴴ, for complex scattering vectors k of shape (p, ...)."""
    return np.stack(
        [
            getattr(channels[row] * channels[column].conj(), part or "real")
            for row, column, part in list_elements(len(channels))
        ]
    )


def compute_quadratic_forms(planes: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Compute the power vᴴ C v for each row v of `vectors`."""
    weights = 2 * compute_outer_products(vectors.T)
    weights[get_diagonal_indices(len(planes))] /= 2
    return np.tensordot(weights.astype(planes.dtype), planes, (0, 0))

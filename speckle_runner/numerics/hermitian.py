"""Linear algebra on images of small Hermitian matrices, stored as in `hermitian_layout`.

Operating on whole planes is many times faster than calling LAPACK on each pixel's matrix.
"""

import math

import numpy as np
import torch
from torch import Tensor

from speckle_runner.numerics.hermitian_layout import (
    get_diagonal_indices,
    list_elements,
    to_matrices,
)


def compute_trace(planes: Tensor) -> Tensor:
    """Compute the trace of each matrix, which polarimetry calls the span."""
    first, *others = (planes[index] for index in get_diagonal_indices(len(planes)))
    return sum(others, first)


def add_diagonal_loading(planes: Tensor, loading: Tensor | float) -> Tensor:
    """Return C + loading · I."""
    result = planes.clone()
    for index in get_diagonal_indices(len(planes)):
        result[index] += loading
    return result


def to_dual(planes: Tensor) -> Tensor:
    """Double the off-diagonal planes, so that `compute_plane_dot(to_dual(A), B)` is tr(A B)."""
    counts = [2 if element.part else 1 for element in list_elements(math.isqrt(len(planes)))]
    return planes * planes.new_tensor(counts)[:, None, None]


def compute_plane_dot(first: Tensor, second: Tensor) -> Tensor:
    """Compute the dot product along the plane axis, for each pixel."""
    total = first[0] * second[0]
    for first_plane, second_plane in zip(first[1:], second[1:], strict=True):
        total.addcmul_(first_plane, second_plane)
    return total


def invert_hermitian(planes: Tensor) -> tuple[Tensor, Tensor]:
    """Return `to_dual` of C⁻¹, and log det C, which is finite only if C is positive definite.

    The method is the sweep operator, which leaves -C⁻¹ in the upper triangle.
    """
    size = math.isqrt(len(planes))
    by_element = dict(zip(list_elements(size), planes, strict=True))
    upper = {
        (row, column): (
            torch.complex(plane, by_element[element._replace(part="imag")]) if part else plane
        )
        for element, plane in by_element.items()
        for row, column, part in [element]
        if part != "imag"
    }
    log_determinant = torch.zeros_like(planes[0])
    for k in range(size):
        log_determinant += upper[k, k].log()
        inverse_pivot = 1 / upper[k, k]
        pivot_column = {
            i: upper[i, k] if i < k else upper[k, i].conj() for i in range(size) if i != k
        }
        for i, entry in pivot_column.items():
            scaled = entry * inverse_pivot
            for j in (j for j in pivot_column if j >= i):
                update = scaled * pivot_column[j].conj()
                upper[i, j] = upper[i, j] - (update.real if i == j else update)
            upper[min(i, k), max(i, k)] = scaled if i < k else scaled.conj().resolve_conj()
        upper[k, k] = -inverse_pivot
    negated = torch.stack([getattr(upper[i, j], part or "real") for i, j, part in by_element])
    return to_dual(negated).neg_(), log_determinant


def apply_congruence(planes: Tensor, source: Tensor, target: Tensor) -> Tensor:
    """Return A C Aᴴ, where A = (I + target source⁻¹) / 2 maps `source` to `target` to first order.

    Unlike C + target - source, the result is positive semidefinite. All shapes are (p², pixels).
    """
    basis = torch.from_numpy(to_matrices(np.eye(len(planes), dtype=np.float32))).to(planes.device)
    matrices, source_matrices, target_matrices = (
        torch.tensordot(values.T.to(basis.dtype), basis, 1) for values in (planes, source, target)
    )
    a = torch.linalg.solve(source_matrices, (source_matrices + target_matrices) / 2, left=False)
    transformed: Tensor = (a @ matrices @ a.mH).flatten(1)
    return (basis.flatten(1).conj() @ transformed.T).real / basis.abs().sum((1, 2))[:, None]

"""The Wishart model: S is the mean of L outer products k kᴴ, where k ~ CN(0, C)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from speckle_runner.models.noise import Noise
from speckle_runner.numerics.hermitian import (
    add_diagonal_loading,
    compute_plane_dot,
    compute_trace,
    invert_hermitian,
    to_dual,
)
from speckle_runner.numerics.hermitian_layout import get_diagonal_indices, to_matrices, to_planes

EIGENVALUE_TOLERANCE = 2e-6
"""The largest negative eigenvalue that float32 rounding explains, in a correlation matrix."""
DIAGONAL_LOADING = 5 * EIGENVALUE_TOLERANCE
"""The fraction of each channel's power that keeps a matrix positive definite when it is stored."""
MIN_CHANNEL_FRACTION = 1e-10
"""The power of an empty channel in a result, as a fraction of the span."""
CROSS_TERM_FACTORS = (0.999, 0.99, 0.97, 0.9, 0.8, 0.5, 0.0)
"""The factors that are applied in turn to the cross terms of a matrix, until it is definite."""


@dataclass(frozen=True)
class WishartProblem:
    """Sample covariance matrices S, from which a solver estimates their expectation C."""

    planes: Tensor
    """S, positive semidefinite and nonzero, with shape (p², height, width). NaN marks nodata."""
    noise: Noise
    """The speckle of a single channel, as scalars."""
    looks_mapper: Callable[[Tensor], Tensor] | None = None
    """Estimates the looks of each pixel from `planes`; None if `noise.looks` holds everywhere."""

    def to(self, device: torch.device) -> Self:
        """Return the problem with its planes on `device`."""
        return replace(self, planes=self.planes.to(device))


def has_negative_eigenvalue(planes: Tensor, tolerance: float) -> Tensor:
    """Return a mask of the matrices with an eigenvalue below -`tolerance` · span, except nodata."""
    span = planes[get_diagonal_indices(len(planes))].abs().sum(0)
    _, log_determinant = invert_hermitian(add_diagonal_loading(planes / span, tolerance))
    return ~log_determinant.isfinite() & ~span.isnan()


def project_semidefinite(planes: Tensor) -> Tensor:
    """Clamp the negative eigenvalues that resampling and noise subtraction produce."""
    is_indefinite = _find_indefinite(planes, EIGENVALUE_TOLERANCE)
    if not is_indefinite.any():
        return planes
    values, vectors = np.linalg.eigh(to_matrices(planes[:, is_indefinite].double().numpy()))
    values = np.maximum(values, MIN_CHANNEL_FRACTION * abs(values).max(-1, keepdims=True))
    projected = to_planes((vectors * values[:, None]) @ vectors.conj().swapaxes(1, 2))
    planes = planes.clone()
    planes[:, is_indefinite] = torch.from_numpy(projected).to(planes.dtype)
    return planes


def add_relative_loading(planes: Tensor, fraction: float) -> Tensor:
    """Increase each channel's power by `fraction` of itself, so that a weak one is not biased."""
    result = add_diagonal_loading(planes, MIN_CHANNEL_FRACTION * compute_trace(planes))
    result[get_diagonal_indices(len(planes))] *= 1 + fraction
    return result


def _find_indefinite(planes: Tensor, tolerance: float) -> Tensor:
    """Return a mask of the matrices that relative loading by `tolerance` leaves indefinite."""
    span = planes[get_diagonal_indices(len(planes))].abs().sum(0)
    _, log_determinant = invert_hermitian(add_relative_loading(planes / span, tolerance))
    return ~log_determinant.isfinite() & ~span.isnan()


def regularize_covariance(planes: Tensor) -> Tensor:
    """Make matrices positive definite without changing their non-negative channel powers.

    Loading suffices for semidefinite matrices, such as those of two identical channels. The cross
    terms of any others are reduced.
    """
    diagonal, planes = get_diagonal_indices(len(planes)), planes.clone()
    powers = planes[diagonal].clamp_min_(0)
    for factor in CROSS_TERM_FACTORS:
        planes[diagonal] = powers
        if not (is_indefinite := _find_indefinite(planes, DIAGONAL_LOADING / 2)).any():
            break
        planes[:, is_indefinite] *= factor
    planes[diagonal] = powers
    return add_relative_loading(planes, DIAGONAL_LOADING)


def compute_purity(planes: Tensor) -> Tensor:
    """Compute tr(C²) / tr(C)²: 1 for one mechanism or one look, and 1/p for white noise."""
    normalized = planes / compute_trace(planes)
    return compute_plane_dot(to_dual(normalized), normalized)


def compute_divergence(first: Tensor, second: Tensor) -> Tensor:
    """Compute the symmetric Kullback-Leibler divergence per look, tr(A⁻¹B + B⁻¹A) / 2 - p."""
    size = len(get_diagonal_indices(len(first)))
    forward = compute_plane_dot(invert_hermitian(first)[0], second)
    backward = compute_plane_dot(invert_hermitian(second)[0], first)
    return (forward + backward) / 2 - size

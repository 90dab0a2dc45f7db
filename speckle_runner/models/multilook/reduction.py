"""Reduction of a multilook problem to orthonormal rows and independent looks."""

import logging
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from speckle_runner.errors import InputError
from speckle_runner.models.multilook.additive_noise import (
    fit_sigma_z,
    is_noise_confirmed,
    probe_sigma_z,
)
from speckle_runner.models.multilook.look_covariance import decorrelate_looks, find_distinct_looks
from speckle_runner.models.multilook.spectrum import (
    estimate_stopband_noise,
    limit_noise_variance,
    validate_passband,
)
from speckle_runner.models.multilook.validation.sign_test import validate_signs
from speckle_runner.numerics.dense import compute_squared_magnitude
from speckle_runner.operators.sensing.base import Decomposition, SensingOperator
from speckle_runner.operators.sensing.fourier import PartialFourier
from speckle_runner.operators.sensing.matrix import MatrixOperator
from speckle_runner.operators.sensing.matrix_free import MatrixFreeOperator
from speckle_runner.operators.sensing.mixing import Mixing, get_even_indices
from speckle_runner.runtime.devices import get_chunk_elements

logger = logging.getLogger(__name__)

# Noise variances in the reduced rows, where the mean of x² is 1. A given σ_z is set to zero below
# the rounding error of float32, and a fitted σ_z below the error of the fit.
MIN_GIVEN_NOISE, MIN_FITTED_NOISE = 1e-7, 2e-3
# Behind an aperture, a stopband or a dark background measures much weaker noise.
MIN_APERTURE_NOISE = 1e-5
# A row with a larger noise variance is uninformative, even with thousands of looks.
MAX_ROW_NOISE = 1e4
# If the rows cannot be orthonormalised, noise is added up to this fraction of the largest signal
# power that they transmit. This bounds the condition number of B, and thus the number of conjugate
# gradient iterations. The added variance never exceeds MAX_DITHER times the mean signal power.
DITHER_FRACTION, MAX_DITHER = 1e-3, 0.03
# Above this condition number of A, noise affects the row energies more than any scene can.
ILL_CONDITIONED_THRESHOLD = 20.0
# If at least this fraction of the spectrum is outside an aperture, σ_z is estimated there alone.
MIN_STOPBAND_FRACTION = 0.1
# This many looks, summed over the blocks, confirm a fitted σ_z to a few per cent.
CONFIRMATION_LOOK_COUNT = 2000


@dataclass(frozen=True)
class ReducedProblem:
    """The model y = rows · diag(gains) X w + z, with the likelihood of the original problem.

    The looks are independent, the tensors are in single precision, and the scale is such that
    the mean of v = x² is about 1.

    Attributes
    ----------
    y : Tensor of shape (blocks, looks, rows)
        The transformed measurements.
    rows : SensingOperator or None
        The reduced A. None if A was inverted: `y` is then the field plus white noise.
    gains : Tensor of shape (n,) or None
        The column gains of A, or None if they are equal.
    noise : Tensor of shape (1 or looks, rows)
        The variance of the additive noise.
    unit : float
        The amplitude, in the unit of the original problem, that corresponds to x = 1.
    sigma_z : float
        The given or estimated standard deviation of the noise in the original measurements.
    noise_profile : Tensor or None
        The derivative of `noise` with respect to σ_z², up to a factor. None if σ_z was given.
    looks : float
        The effective number of independent looks.
    has_full_rank : bool
        Whether A is known to have full column rank.
    is_paired : bool
        Whether complex looks through a real A are stored as adjacent pairs of real looks.
    """

    y: Tensor
    rows: SensingOperator | None
    gains: Tensor | None
    noise: Tensor
    unit: float
    sigma_z: float
    noise_profile: Tensor | None
    looks: float
    has_full_rank: bool
    is_paired: bool

    @property
    def gamma_shape(self) -> float:
        """The shape k of the Gamma distribution of |field|², averaged over the looks."""
        return self.looks / (1 if self.is_paired or self.y.is_complex() else 2)

    @property
    def supports_factorization(self) -> bool:
        """Whether the covariance B can be formed, because A is stored or was inverted."""
        return self.rows is None or self.rows.is_stored

    @cached_property
    def mixing(self) -> Mixing:
        """The mixing type of `rows`, with noisy rows down-weighted."""
        return self.rows.estimate_mixing(1 / (1 + self.noise)) if self.rows else Mixing.LOCAL

    def require_rows(self) -> SensingOperator:
        """Return `rows`, or raise `InputError` if A was inverted."""
        if self.rows is None:
            raise InputError(
                "problem.reduced.rows is None: A was inverted, and problem.reduced.y is the field "
                "itself. ProbedLikelihood computes d and q for every A"
            )
        return self.rows

    def to_dense(self) -> Tensor:
        """Return rows · diag(gains) as a tensor of shape (1 or looks, rows, n)."""
        matrices = self.require_rows().to_dense()
        return matrices if self.gains is None else matrices * self.gains

    def list_chunks(self) -> list[tuple[slice, slice]]:
        """List (blocks, looks) slices whose fields fit the device's chunk size."""
        block_count, look_count, m = self.y.shape
        pair_size = 2 if self.is_paired else 1
        field_count = get_chunk_elements(self.y.device) // (self.rows.n if self.rows else m)
        field_count = max(pair_size, field_count - field_count % pair_size)
        # A chunk never splits looks that have individual matrices, or the pair of a complex look.
        look_step = look_count if len(self.noise) > 1 else min(look_count, field_count)
        block_step = max(1, field_count // look_count)
        return [
            (slice(block, block + block_step), slice(look, look + look_step))
            for block in range(0, block_count, block_step)
            for look in range(0, look_count, look_step)
        ]


class _RotatedLooks(NamedTuple):
    y: Tensor
    """Uᴴy, in single precision."""
    energy: Tensor
    """The mean of |Uᴴy|² over the looks, of shape (blocks, rows)."""
    residual_energy: Tensor
    """The mean energy of a look outside the range of U, of shape (blocks,)."""


def reduce_problem(y: Tensor, operator: SensingOperator, sigma_z: float | None) -> ReducedProblem:
    """Reduce the `MultilookProblem` that has these fields.

    With A = U S Vᴴ, the measurements become S⁻¹ Uᴴ y, the rows Vᴴ and the noise variance σ_z² / S².
    """
    peak = _compute_peak(y)
    scale, is_sigma_given = peak or 1.0, sigma_z is not None
    y, operator, look_fractions = drop_redundant_looks(y, operator)
    svd = operator.compute_decomposition()
    is_resolved = svd.values > max(torch.finfo(operator.dtype).eps, 1e-13) * svd.values.max()
    if not is_resolved.any():
        raise InputError("A is all zeros")
    singular_values, rows = svd.values * is_resolved, svd.rows
    validate_signs(y, singular_values)

    rotated = _rotate_looks(y, svd, scale * look_fractions.sqrt())
    if isinstance(rows, PartialFourier):
        # If each look has its own aperture, only the first look is used.
        looks = torch.unflatten(y[0, :: len(singular_values)], -1, rows.shape)
        response = rows.to_spectrum(singular_values[0])
        stopband_mask = response == 0
        has_stopband = stopband_mask.sum() > MIN_STOPBAND_FRACTION * rows.n
        if has_stopband:
            validate_passband(looks, scale, stopband_mask)
    if sigma_z is None:
        noise_row_count = operator.m - singular_values.shape[1]
        sigma_z = _estimate_sigma_z(rotated, singular_values, rows, noise_row_count)
        if isinstance(rows, PartialFourier):
            if has_stopband:
                sigma_z = estimate_stopband_noise(looks, scale, stopband_mask)
            sigma_z = math.sqrt(limit_noise_variance(sigma_z**2, looks, scale, response))
    else:
        sigma_z /= scale
    # The lower bound keeps the unit positive for measurements that contain only noise.
    energy = float(rotated.energy.mean())
    signal_energy = max(energy - sigma_z**2, 0.01 * energy)
    unit = math.sqrt(signal_energy / float(singular_values.square().mean()))
    nonzero_unit = unit or float(1 / singular_values.max())
    row_scales = torch.where(is_resolved, 1 / (singular_values * nonzero_unit), 0)
    min_noise = MIN_GIVEN_NOISE if is_sigma_given else MIN_FITTED_NOISE
    if isinstance(rows, PartialFourier):
        min_noise = min(min_noise, MIN_APERTURE_NOISE)
    if (sigma_z * row_scales).square().mean() < min_noise:
        sigma_z = 0.0
    y, noise = rotated.y.mul_(row_scales.float()), (sigma_z * row_scales).square().float()
    has_full_rank = rows.is_orthonormal and bool(is_resolved.sum(1).min() == operator.n)
    is_inverted = has_full_rank and _is_constant(noise)
    is_paired = y.is_complex() and not operator.dtype.is_complex

    if isinstance(rows, MatrixOperator):
        max_noise = max(MAX_ROW_NOISE, float(noise[is_resolved].min()))
        is_informative = is_resolved & (noise <= max_noise)
        row_mask, dtype = is_informative.any(0), y.real.dtype if is_paired else y.dtype
        # A row that is informative in only some looks is zero in the others, with maximal noise.
        rows = MatrixOperator((rows.matrix * is_informative[..., None])[:, row_mask].to(dtype))
        noise = torch.where(is_informative, noise, MAX_ROW_NOISE)[:, row_mask]
        row_scales = row_scales[:, row_mask]
        y = y if is_informative.all() else y.mul_(is_informative)[..., row_mask]
    elif isinstance(rows, PartialFourier):  # A frequency may be outside the aperture of a look.
        noise = torch.where(is_resolved, noise, MAX_ROW_NOISE)
    noise_profile = None if is_sigma_given else (row_scales / row_scales.max()).square().float()
    y, noise, effective_looks, residual_noise = decorrelate_looks(
        y, noise, rows, None if sigma_z else noise_profile
    )
    if is_paired:
        y, noise, rows = _to_real_pairs(y, noise, rows)
    if isinstance(rows, MatrixFreeOperator) and not rows.is_orthonormal:
        dither = (min(DITHER_FRACTION * rows.squared_norm, MAX_DITHER) - noise).clamp_min(0)
        y += rows.draw_probes(y.shape[1], rows.m, seed=2) * dither.sqrt()
        noise = noise + dither
    is_inverted = is_inverted and _is_constant(noise)
    reduced = ReducedProblem(
        y=rows.adjoint(y) if is_inverted else y,
        rows=None if is_inverted else rows,
        gains=None if svd.gains is None else svd.gains.float(),
        noise=noise,
        unit=unit * peak,
        sigma_z=(sigma_z or math.sqrt(residual_noise) / float(row_scales.max())) * scale,
        noise_profile=noise_profile,
        looks=effective_looks * float(look_fractions.mean()),
        has_full_rank=has_full_rank,
        is_paired=is_paired,
    )
    logger.debug(
        "Reduced A to %d rows (inverted: %s); sigma_z=%.3g, effective_looks=%.3g",
        rows.m,
        is_inverted,
        reduced.sigma_z,
        reduced.looks,
    )
    return reduced


def drop_redundant_looks(
    y: Tensor, operator: SensingOperator
) -> tuple[Tensor, SensingOperator, Tensor]:
    """Remove all-zero and duplicate looks from y and A.

    Also return, for each block, the fraction of the remaining looks that are nonzero in it.
    """
    norms, scale = torch.empty(y.shape[:2], device=y.device), _compute_peak(y) or 1.0
    for chunk in _list_chunks(y):
        norms[chunk] = torch.linalg.vector_norm(y[chunk] / scale, dim=2)
    look_indices = find_distinct_looks(y, norms)
    if len(look_indices) < y.shape[1]:
        y, operator = y[:, look_indices], operator.select_looks(look_indices)
    look_fractions = (norms[:, look_indices] > 0).double().mean(1)
    has_single_matrix = len(operator.compute_decomposition().values) == 1
    return y, operator, torch.where((look_fractions > 0) & has_single_matrix, look_fractions, 1)


def _is_constant(values: Tensor) -> bool:
    return bool(values.max() - values.min() <= 1e-3 * values.max())


def _to_real_pairs(
    y: Tensor, noise: Tensor, rows: SensingOperator
) -> tuple[Tensor, Tensor, SensingOperator]:
    y = torch.stack([y.real, y.imag], 2).flatten(1, 2).mul_(math.sqrt(2))
    if len(noise) == 1:
        return y, noise, rows
    look_indices = torch.arange(y.shape[1], device=y.device) // 2
    return y, noise[look_indices], rows.select_looks(look_indices)


def _list_chunks(y: Tensor) -> list[tuple[slice, slice]]:
    """List slices over the blocks, or over the looks of a single block, of the chunk size."""
    block_count, look_count, m = y.shape
    step = max(1, get_chunk_elements(y.device) // m)
    if block_count == 1:
        return [(slice(None), slice(look, look + step)) for look in range(0, look_count, step)]
    step = max(1, step // look_count)
    return [(slice(block, block + step), slice(None)) for block in range(0, block_count, step)]


def _compute_peak(y: Tensor) -> float:
    return max(float(y[chunk].abs().amax()) for chunk in _list_chunks(y))


def _rotate_looks(y: Tensor, svd: Decomposition, block_scales: Tensor) -> _RotatedLooks:
    """Compute Uᴴy, with each block divided by its entry of `block_scales`."""
    block_count, look_count, m = y.shape
    (matrix_count, row_count), rotation = svd.values.shape, svd.rotation
    dtype = torch.complex64 if y.is_complex() else torch.float32
    rotated = torch.empty(block_count, look_count, row_count, dtype=dtype, device=y.device)
    energy = torch.zeros(block_count, row_count, device=y.device)
    residual_energy = torch.zeros(block_count, dtype=torch.float64, device=y.device)
    can_split = matrix_count == 1 or block_count > 1
    for blocks, looks in _list_chunks(y) if can_split else [(slice(None), slice(None))]:
        chunk, divisor = y[blocks, looks], block_scales[blocks, None, None].to(y.real.dtype)
        coefficients = rotation.apply(chunk) if rotation else chunk
        rotated[blocks, looks] = coefficients / divisor
        if rotation and row_count < m:
            residual = (chunk - rotation.adjoint(coefficients)) / divisor
            residual_energy[blocks] += compute_squared_magnitude(residual).sum((1, 2))
        energy[blocks] += compute_squared_magnitude(rotated[blocks, looks]).sum(1)
    return _RotatedLooks(rotated, energy / look_count, residual_energy / look_count)


def _estimate_sigma_z(
    rotated: _RotatedLooks, singular_values: Tensor, rows: SensingOperator, noise_row_count: int
) -> float:
    if isinstance(rows, MatrixFreeOperator) and not rotated.residual_energy.any():
        if not rows.is_orthonormal:
            return probe_sigma_z(rotated.y, rows)
        if not rows.has_wide_rows:
            return 0.0
    sigma_z = fit_sigma_z(rotated.energy, rotated.residual_energy, singular_values, noise_row_count)
    is_identifiable = (
        noise_row_count or singular_values.max() > ILL_CONDITIONED_THRESHOLD * singular_values.min()
    )
    if not sigma_z or is_identifiable or not rows.is_stored:
        return sigma_z
    y = rotated.y[:, :: len(singular_values)].flatten(0, 1)
    y = y[get_even_indices(len(y), CONFIRMATION_LOOK_COUNT, y.device)]
    is_confirmed = is_noise_confirmed(sigma_z, y, rows.to_dense()[0], singular_values[0])
    return sigma_z if is_confirmed else 0.0

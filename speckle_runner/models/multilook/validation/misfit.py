"""The goodness of fit of an estimate to the measurements.

At the true v, the whitened looks z_l = B^(-1/2) y_l have identity covariance. The misfit is the
root mean square deviation of the eigenvalues of their covariance from 1. With

    power = mean_l |z_l|² / m        cross = mean_{l≠k} |z_lᴴ z_k|² / m

its square is (power - 1)² + cross - power², minus an allowance for sampling error.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from speckle_runner.models.multilook.aperture_likelihood import ApertureLikelihood
from speckle_runner.models.multilook.covariance import Covariance
from speckle_runner.models.multilook.problem import MultilookProblem
from speckle_runner.models.multilook.reduction import MAX_ROW_NOISE, ReducedProblem
from speckle_runner.models.multilook.spectrum import compute_spectrum_error
from speckle_runner.models.multilook.validation.whitening import (
    SquaredMisfit,
    compute_cross_excess,
    compute_shared_correlation,
    whiten_looks,
)
from speckle_runner.numerics.dense import compute_squared_magnitude
from speckle_runner.operators.sensing.fourier import Aperture, PartialFourier
from speckle_runner.operators.sensing.mixing import get_even_indices
from speckle_runner.runtime.devices import use_full_precision

# The test uses evenly spaced blocks and those of the highest contrast. Six blocks of 32 × 32 pixels
# cost a tenth of a reconstruction.
EVEN_BLOCK_COUNT, HIGH_CONTRAST_BLOCK_COUNT = 3, 3
# Each matrix costs a factorisation. For a matrix-free A, each look costs an iterative solve.
MAX_MATRICES, MAX_SOLVES = 4, 2
# Accurate estimates of natural images stay below 0.1; failures on point scatterers exceed 0.4.
MAX_ACCEPTED_MISFIT = 0.25
# A final estimate with a larger `excess_misfit` has the status `poor_fit`.
POOR_FIT_THRESHOLD = 0.4
# The allowance for sampling error, in standard deviations.
MISFIT_Z_THRESHOLD = 3.0


class GoodnessOfFit(NamedTuple):
    """The fit to the data of an estimate v, of shape (blocks, n), in the reduced problem's unit."""

    problem: MultilookProblem
    v: Tensor
    nonzero_blocks: Tensor
    """The indices of the blocks whose y is not all zero."""
    misfit: float = 0.0
    excess_misfit: float = 0.0
    """The misfit without two terms that an accurate estimate can also have: a power deficit,
    because no estimate is as dark as a noiseless zero, and a correlation of the looks, which is
    undetectable in a scene of few scatterers."""
    cross_excess: SquaredMisfit = SquaredMisfit(0, 0)
    """cross - power²."""
    spectrum_error: float = 0.0

    @property
    def is_acceptable(self) -> bool:
        """Whether the misfit is at most `MAX_ACCEPTED_MISFIT`."""
        return self.misfit <= MAX_ACCEPTED_MISFIT


def compute_goodness_of_fit(problem: MultilookProblem, v: Tensor) -> GoodnessOfFit:
    """Compute the misfit of `v` on a sample of blocks.

    For an aperture, the spectrum error replaces `cross`, which over a whole image would be
    dominated by even a very weak correlation of the looks.
    """
    reduced, operator = problem.reduced, problem.operator
    nonzero_blocks = reduced.y.flatten(1).any(1).nonzero()[:, 0]
    if not len(nonzero_blocks):
        return GoodnessOfFit(problem, v, nonzero_blocks)
    blocks = _select_blocks(v, nonzero_blocks)
    cross_excess, shared_correlation = SquaredMisfit(0, 0), 0.0
    with use_full_precision(v.device):
        if reduced.supports_factorization:
            matrices = get_even_indices(len(reduced.noise), MAX_MATRICES, v.device).tolist()
            z = torch.cat([whiten_looks(reduced, v, blocks, i).looks for i in matrices], 1)
            row_count = max(1, int((reduced.noise[matrices] < MAX_ROW_NOISE).sum()) / len(matrices))
            energy, look_count = compute_squared_magnitude(z).sum((1, 2)), z.shape[1]
            if look_count > 1 and len(matrices) == 1 and not isinstance(operator, Aperture):
                cross_excess = compute_cross_excess(z)
                shared_correlation = compute_shared_correlation(z @ z.mH, z.shape[2])
        else:
            energy, look_count = _compute_whitened_energy(reduced, v, blocks)
            row_count = reduced.y.shape[2]
            if len(reduced.noise) > 1:  # Each look is zero outside its own aperture.
                row_count = max(1, int(reduced.y[blocks[0]].count_nonzero()) / look_count)
    power_errors = energy / (row_count * look_count) - 1
    # Recombined looks have unequal powers, so the variance depends on the effective look count.
    variance = reduced.y.shape[1] / (row_count * look_count * reduced.gamma_shape)
    spectrum_error = 0.0
    if isinstance(operator, Aperture):
        spectrum_error = _compute_aperture_error(reduced, operator)

    def compute_misfit(errors: Tensor, cross: SquaredMisfit) -> float:
        std = variance * math.sqrt(2 / len(errors))
        power = SquaredMisfit(float(errors.square().mean()) - variance, std)
        # With few pairs of looks, `cross` is skewed like a χ²; this is the Cornish-Fisher term.
        cross_threshold = MISFIT_Z_THRESHOLD + (MISFIT_Z_THRESHOLD**2 - 1) * cross.std / 3
        return math.sqrt(
            power.get_lower_bound(MISFIT_Z_THRESHOLD)
            + cross.get_lower_bound(cross_threshold)
            + spectrum_error**2
        )

    uncorrelated_excess = cross_excess._replace(value=cross_excess.value - shared_correlation)
    return GoodnessOfFit(
        problem,
        v,
        nonzero_blocks,
        misfit=compute_misfit(power_errors, cross_excess),
        excess_misfit=compute_misfit(power_errors.clamp_min(0), uncorrelated_excess),
        cross_excess=cross_excess,
        spectrum_error=spectrum_error,
    )


def _select_blocks(v: Tensor, nonzero_blocks: Tensor) -> Tensor:
    contrast = (v.amax(1) * v.reciprocal().mean(1))[nonzero_blocks]
    contrast_indices = contrast.topk(min(HIGH_CONTRAST_BLOCK_COUNT, len(contrast))).indices
    even_indices = get_even_indices(len(nonzero_blocks), EVEN_BLOCK_COUNT, v.device)
    return nonzero_blocks[torch.unique(torch.cat([even_indices, contrast_indices]))]


def _compute_whitened_energy(
    reduced: ReducedProblem, v: Tensor, blocks: Tensor
) -> tuple[Tensor, int]:
    """Return Σ_l y_lᴴ B⁻¹ y_l for each of `blocks`, and the number of looks in the sum."""
    if isinstance(reduced.rows, PartialFourier):
        likelihood = ApertureLikelihood(reduced)
        covariance = likelihood.build_covariance(v, likelihood.compute_local_terms(v))
    else:
        covariance = Covariance(reduced, v)
    y = reduced.y[blocks]
    if len(reduced.noise) > 1:  # Looks with individual apertures are solved together.
        solution = covariance.apply_inverse(y, blocks)
        return torch.linalg.vecdot(y, solution).real.sum(1), y.shape[1]
    sample = y[:, get_even_indices(y.shape[1], MAX_SOLVES, y.device)]
    energy = sum(
        torch.linalg.vecdot(look, covariance.apply_inverse(look, blocks)).real.sum(1)
        for look in torch.split(sample, 1, 1)
    )
    # Recombined looks have unequal powers, so the sample is rescaled to the mean power of all.
    sample_power = compute_squared_magnitude(sample).mean((1, 2))
    power_ratio = sample_power / compute_squared_magnitude(y).mean((1, 2))
    return energy / power_ratio.clamp_min(1e-6), sample.shape[1]


def _compute_aperture_error(reduced: ReducedProblem, aperture: Aperture) -> float:
    y, rows = reduced.y[0], reduced.rows
    if not isinstance(rows, PartialFourier):  # An all-pass aperture was inverted.
        rows = PartialFourier(aperture.shape, torch.arange(aperture.n, device=y.device))
        y = rows.apply(y)
    if len(reduced.noise) == 1:
        return compute_spectrum_error(y, reduced.noise[0], rows, reduced.looks)
    errors = [0.0]
    for look, noise in zip(y, reduced.noise, strict=True):
        if (passband_mask := noise < MAX_ROW_NOISE).any():
            passband = PartialFourier(rows.shape, rows.indices[passband_mask])
            errors.append(
                compute_spectrum_error(look[None, passband_mask], noise[passband_mask], passband, 1)
            )
    return max(errors)

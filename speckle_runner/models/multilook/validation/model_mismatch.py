"""Rejection of multilook measurements that are inconsistent with their model."""

import math
from dataclasses import replace

from torch import Tensor

from speckle_runner.errors import ModelMismatchError
from speckle_runner.models.multilook.reduction import ReducedProblem
from speckle_runner.models.multilook.validation.misfit import MISFIT_Z_THRESHOLD, GoodnessOfFit
from speckle_runner.models.multilook.validation.monte_carlo import compute_power_discrepancy
from speckle_runner.models.multilook.validation.whitening import (
    MAX_TEST_LOOKS,
    compute_cross_excess,
    compute_irreducible_excess,
)
from speckle_runner.numerics.dense import compute_squared_magnitude
from speckle_runner.operators.sensing.fourier import Aperture
from speckle_runner.operators.sensing.matrix_free import MatrixFreeOperator
from speckle_runner.operators.sensing.mixing import get_even_indices
from speckle_runner.runtime.devices import use_full_precision

# A suspected mismatch is tested on enough blocks for this many pairs of looks, which give the
# squared misfit to 0.03. The limits on the pixel count bound the cost.
TEST_PAIR_COUNT, MIN_TEST_PIXELS, MAX_TEST_PIXELS = 2000, 2**13, 2**16
# With fewer looks, a single block has too few pairs of looks for a sensitive test.
MIN_LOOKS_PER_BLOCK = 20
# The allowance for sampling error before data are rejected, in standard deviations.
REJECTION_Z_THRESHOLD = 4.0
# The rejection threshold of the irreducible squared misfit is this fraction of the squared misfit
# of a uniform scene, clamped to this range. An error of 10 % in A leaves a few hundredths.
STRUCTURE_FRACTION, MIN_EXCESS_THRESHOLD, MAX_EXCESS_THRESHOLD = 0.5, 0.03, 0.15
# The limit on the relative error of an aperture's spectrum, and of a matrix-free A's output power.
MAX_SPECTRUM_ERROR = 0.3
# A block with less than this fraction of the noise power is inconsistent with σ_z.
MIN_POWER_TO_NOISE = 0.6
# An estimate with a larger `excess_misfit` is rejected.
MAX_EXCESS_MISFIT = 1.0
LIKELY_CAUSES = (
    "Likely causes: A is not the matrix that generated y, or is conjugated; the rows of y are "
    "permuted, are nonlinear in the field, or contain outliers; sigma_z is incorrect"
)


def validate_model(fit: GoodnessOfFit) -> None:
    """Raise `ModelMismatchError` if y is inconsistent with every scene, or with the estimate."""
    reduced = fit.problem.reduced
    if not len(fit.nonzero_blocks):
        return
    if fit.spectrum_error > MAX_SPECTRUM_ERROR:
        if isinstance(operator := fit.problem.operator, Aperture) and operator.is_estimated:
            raise ModelMismatchError(
                f"the spectrum of y deviates by {fit.spectrum_error:.0%} from that of speckle "
                "behind the estimated aperture. Likely causes: y contains fringes, a zero order or "
                "a specular reflection; the aperture has fine structure, and must be given"
            )
        raise ModelMismatchError(
            f"the spectrum of y deviates by {fit.spectrum_error:.0%} from that of the aperture. "
            "Likely causes: aperture is not in fftshift order, is transposed, or belongs to a "
            "different measurement; sigma_z is incorrect. Omit either array to estimate it"
        )
    if _is_below_noise_power(reduced, fit.nonzero_blocks):
        cause = (
            "sigma_z is too large: it must be a standard deviation, in the unit of y"
            if fit.problem.sigma_z
            else f"That value was fitted, so y is inconsistent with A. {LIKELY_CAUSES}"
        )
        raise ModelMismatchError(
            f"y has blocks with less power than noise of sigma_z={reduced.sigma_z:.3g}. {cause}"
        )
    if misfit := _compute_irreducible_misfit(fit):
        raise ModelMismatchError(
            f"y is inconsistent with A for every scene (misfit={misfit:.2f}). {LIKELY_CAUSES}"
        )
    if fit.excess_misfit > MAX_EXCESS_MISFIT:
        raise ModelMismatchError(
            f"the estimate is inconsistent with y (misfit={fit.misfit:.2f}). If the solver or its "
            f"settings are not the defaults, try the defaults. {LIKELY_CAUSES}"
        )


def _compute_irreducible_misfit(fit: GoodnessOfFit) -> float:
    """Return the misfit that no v can remove, or 0 if it is below the rejection threshold."""
    problem, reduced, v = fit.problem, fit.problem.reduced, fit.v
    if isinstance(problem.operator, MatrixFreeOperator):
        discrepancy = compute_power_discrepancy(problem, problem.operator, v)
        return discrepancy if discrepancy > MAX_SPECTRUM_ERROR else 0.0
    if isinstance(problem.operator, Aperture) or not reduced.supports_factorization:
        return 0.0
    look_count = reduced.y.shape[1] if len(reduced.noise) == 1 else 1
    blocks, n = fit.nonzero_blocks, v.shape[1]
    if look_count < MIN_LOOKS_PER_BLOCK <= len(blocks) * look_count:
        pooled = _pool_blocks_as_looks(reduced, blocks)
        if misfit := _compute_block_misfit(pooled, v[blocks].mean(0)[None], blocks.new_zeros(1)):
            return misfit
    if look_count == 1:
        return 0.0
    block_count = max(MIN_TEST_PIXELS // n, TEST_PAIR_COUNT // math.comb(look_count, 2))
    block_count = max(1, min(block_count, MAX_TEST_PIXELS // n))
    blocks = blocks[get_even_indices(len(blocks), block_count, blocks.device)]
    return _compute_block_misfit(reduced, v, blocks, fit.cross_excess.get_lower_bound(1))


def _is_below_noise_power(reduced: ReducedProblem, nonzero_blocks: Tensor) -> bool:
    """Return whether a block has significantly less power than the noise alone.

    With an incorrect A, nearly all of y is fitted as noise, which exceeds the power of dark blocks.
    Fitted noise below half of the power of y may be the mean of a spatially varying noise, so in
    that case a majority of the blocks is required.
    """
    if not reduced.sigma_z or not reduced.noise.all():
        return False
    energies = reduced.noise.new_zeros(len(reduced.y))
    for blocks, looks in reduced.list_chunks():
        powers = compute_squared_magnitude(reduced.y[blocks, looks])
        energies[blocks] += (powers / reduced.noise).sum((1, 2))
    sample_counts = reduced.y.count_nonzero((1, 2))[nonzero_blocks]
    power_ratios = energies[nonzero_blocks] / sample_counts
    relative_std = (reduced.y.shape[1] / (sample_counts * reduced.gamma_shape)).sqrt()
    is_below = power_ratios < MIN_POWER_TO_NOISE * (-REJECTION_Z_THRESHOLD * relative_std).exp()
    needs_majority = reduced.noise_profile is not None and power_ratios.mean() > 2
    return bool(is_below.float().mean() > (0.5 if needs_majority else 0))


def _pool_blocks_as_looks(reduced: ReducedProblem, blocks: Tensor) -> ReducedProblem:
    """Treat the looks of all `blocks` as looks of one block, which gives many more pairs.

    A mixture of blocks has the covariance of their mean scene. If each look has its own matrix,
    only the first look is used.
    """
    if len(reduced.noise) > 1:
        rows = reduced.require_rows().select_looks(blocks.new_zeros(1))
        reduced = replace(reduced, y=reduced.y[:, :1], rows=rows, noise=reduced.noise[:1])
    y = reduced.y[blocks].flatten(0, 1)
    return replace(reduced, y=y[None, get_even_indices(len(y), MAX_TEST_LOOKS, y.device)])


def _compute_block_misfit(
    reduced: ReducedProblem, v: Tensor, blocks: Tensor, suspected_excess: float = 0.0
) -> float:
    """Return the irreducible misfit of `blocks`, or 0 if it is below the rejection threshold.

    The expensive projection runs only if `suspected_excess`, a squared misfit, is large, or if the
    squared misfit of a uniform scene exceeds what the contrast of `v` accounts for.
    """
    looks = reduced.y[blocks, :MAX_TEST_LOOKS] * (1 + reduced.noise).rsqrt()
    uniform_excess = compute_cross_excess(looks, normalize=True)
    threshold = STRUCTURE_FRACTION * uniform_excess.value
    threshold = min(MAX_EXCESS_THRESHOLD, max(MIN_EXCESS_THRESHOLD, threshold))
    contrast = float((v.var(1) / (v.mean(1) + reduced.noise.min()).square())[blocks].mean())
    if (
        suspected_excess < threshold / 2
        and uniform_excess.get_lower_bound(MISFIT_Z_THRESHOLD) < 2 * contrast + MIN_EXCESS_THRESHOLD
    ):
        return 0.0
    with use_full_precision(v.device):
        excess = compute_irreducible_excess(reduced, v, blocks)
    is_significant = excess.value > threshold and excess.get_lower_bound(REJECTION_Z_THRESHOLD)
    return math.sqrt(excess.value) if is_significant else 0.0

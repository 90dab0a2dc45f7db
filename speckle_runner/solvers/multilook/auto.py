"""The default multilook solver, which selects between `vamp` and `em`."""

import logging
from collections.abc import Iterator

import torch
from torch import Tensor

from speckle_runner.models.multilook.problem import MultilookProblem
from speckle_runner.models.multilook.reduction import ReducedProblem
from speckle_runner.models.problem import Step
from speckle_runner.settings.solvers import Auto
from speckle_runner.solvers.multilook import em, vamp
from speckle_runner.solvers.multilook.plug_and_play import PlugAndPlay

logger = logging.getLogger(__name__)

# Message passing is exact only in the limit of a large A. With fewer rows per block, refinement by
# `em` is cheap and gains 0.8 dB on photographs; with 256 rows or more it gains about 0.1 dB.
MIN_VAMP_ROWS = 200
# With one matrix per look, that refinement may cost as much as one factorisation of this many rows.
MAX_REFINEMENT_ROWS = 512
# mean(v²) / mean(v)², averaged over the blocks by power. Photographs stay below this. Above it, a
# few pixels dominate the interference, which is then not Gaussian.
SPARSITY_THRESHOLD = 4.0
# The variance of the amplitude within blocks, divided by its mean square and multiplied by √k.
# Below this, the estimate varies mainly by the error of `vamp`, which `em` lowers by 3 to 6 dB.
SMOOTHNESS_THRESHOLD = 0.02
# log mean(v) - mean(log v) within blocks. Above this, deep shadows adjoin bright regions, and with
# few looks `em` gains 0.3 to 0.7 dB. Below it, or with many looks, the gain is about 0.1 dB.
SHADOW_THRESHOLD = 0.5


def solve(problem: MultilookProblem, settings: Auto, generator: torch.Generator) -> Iterator[Step]:
    """Run `vamp` if it applies to A, and then `em` unless the `vamp` estimate is reliable."""
    driver, reduced, fit = PlugAndPlay(problem, settings), problem.reduced, None
    if vamp.is_applicable(reduced):
        row_count, matrix_count = reduced.y.shape[-1], len(reduced.noise)
        is_affordable = matrix_count * row_count**2 <= MAX_REFINEMENT_ROWS**2
        is_small = row_count < MIN_VAMP_ROWS and is_affordable
        iterates = vamp.generate_iterates(driver, is_final=not is_small)
        fit = yield from driver.run_iterations("vamp", iterates)
        if fit.is_acceptable and not is_small and _is_typical_scene(fit.v, reduced):
            yield driver.build_final_step("vamp", fit)
            return
        logger.debug("Continuing with em after vamp: misfit=%.2f, %d rows", fit.misfit, row_count)
        yield driver.build_step("vamp", fit.v)
    yield from em.run_em(driver, fit, generator)


def _is_typical_scene(v: Tensor, reduced: ReducedProblem) -> bool:
    """Return whether `v` is not sparse, not nearly uniform, and has no shadows to refine."""
    means, k = v.mean(1), reduced.gamma_shape
    is_sparse = (v.square().mean(1) / means).sum() > SPARSITY_THRESHOLD * means.sum()
    is_smooth = v.sqrt().var(1).sum() * k**0.5 < SMOOTHNESS_THRESHOLD * means.sum()
    has_single_factorization = reduced.supports_factorization and len(reduced.noise) == 1
    has_shadows = (
        k < em.MANY_LOOKS_THRESHOLD and means.log().mean() - v.log().mean() > SHADOW_THRESHOLD
    )
    return not (is_sparse or is_smooth or (has_single_factorization and has_shadows))

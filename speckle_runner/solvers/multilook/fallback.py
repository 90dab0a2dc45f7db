"""Simpler multilook estimates, which replace that of `em` where they fit the data better."""

import logging

import torch

from speckle_runner.models.gamma import MIN_RELATIVE_INTENSITY
from speckle_runner.models.multilook.backprojection import (
    compute_backprojected_intensity,
    estimate_speckle_correlation,
)
from speckle_runner.models.multilook.validation.misfit import (
    MAX_ACCEPTED_MISFIT,
    compute_goodness_of_fit,
)
from speckle_runner.models.noise import Noise
from speckle_runner.operators.sensing.mixing import Mixing
from speckle_runner.priors.base import DenoiserOutput
from speckle_runner.solvers.goodness_of_fit import restore_removed_signal
from speckle_runner.solvers.multilook.plug_and_play import Candidate, PlugAndPlay

logger = logging.getLogger(__name__)


def apply_fallback(driver: PlugAndPlay, initial: Candidate | None, result: Candidate) -> Candidate:
    """Return `result` if it fits the data, and otherwise the estimate with the lowest misfit.

    The alternatives are the `initial` estimate and, if A mixes locally, the despeckled
    back-projection. If A was inverted, the residual is tested locally instead.
    """
    reduced = driver.problem.reduced
    if reduced.rows is None:
        return _restore_signal(driver, result)
    if result.fit.excess_misfit <= MAX_ACCEPTED_MISFIT:
        return result
    logger.debug("Trying simpler estimates: misfit=%.2f", result.fit.misfit)
    candidates = [result, *([initial] if initial else [])]
    if reduced.mixing is Mixing.LOCAL:
        candidates.append(_despeckle_backprojection(driver))
    return min(candidates, key=lambda candidate: candidate.fit.misfit)


def _despeckle_backprojection(driver: PlugAndPlay) -> Candidate:
    problem = driver.problem
    s, noise_floor = compute_backprojected_intensity(problem)
    noise = Noise(problem.reduced.gamma_shape, estimate_speckle_correlation(problem), noise_floor)
    v = driver.despeckle_blocks(s, noise, 1, driver.get_view_count(is_final=True))
    return driver.build_candidate("backprojection", compute_goodness_of_fit(problem, v))


def _restore_signal(driver: PlugAndPlay, result: Candidate) -> Candidate:
    """Move the estimate towards the inverted looks wherever its residual exceeds the speckle."""
    problem, grid = driver.problem, driver.problem.grid
    s, noise_floor = compute_backprojected_intensity(problem)
    v, spread = restore_removed_signal(
        grid.canvas((s - noise_floor).clamp_min(MIN_RELATIVE_INTENSITY)),
        DenoiserOutput(
            grid.canvas(result.fit.v), None if result.spread is None else grid.canvas(result.spread)
        ),
        Noise(problem.reduced.gamma_shape, floor=grid.canvas(noise_floor)),
    )
    if torch.equal(v := grid.split(v), result.fit.v):
        return result
    spread = None if spread is None else grid.split(spread)
    return Candidate(result.method, compute_goodness_of_fit(problem, v), spread)

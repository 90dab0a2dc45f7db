"""Expectation maximisation with MacKay's update, and a despeckler after each iteration."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from speckle_runner.models.multilook.aperture_likelihood import ApertureLikelihood
from speckle_runner.models.multilook.backprojection import (
    compute_backprojected_intensity,
    estimate_speckle_correlation,
)
from speckle_runner.models.multilook.likelihood import Likelihood
from speckle_runner.models.multilook.problem import MultilookProblem
from speckle_runner.models.multilook.validation.misfit import GoodnessOfFit, compute_goodness_of_fit
from speckle_runner.models.noise import Noise
from speckle_runner.models.probed_likelihood import ProbedLikelihood
from speckle_runner.models.problem import Step
from speckle_runner.operators.sensing.fourier import PartialFourier
from speckle_runner.operators.sensing.mixing import MIN_RELATIVE_LEVERAGE
from speckle_runner.priors.self_ensemble import restore_point_targets
from speckle_runner.settings.solvers import Auto
from speckle_runner.solvers.multilook import vamp
from speckle_runner.solvers.multilook.fallback import apply_fallback
from speckle_runner.solvers.multilook.plug_and_play import Iterate, PlugAndPlay

# From a uniform scene, the PSNR converges within DEFAULT_ITERATIONS. From the `vamp` estimate, it
# decreases after REFINEMENT_ITERATIONS.
DEFAULT_ITERATIONS, REFINEMENT_ITERATIONS = 5, 2
# On the validation images at 1 to 32 looks, high-contrast scenes improve up to this iteration, and
# the others do not degrade.
APERTURE_ITERATIONS = 4
# With many looks, the main error of an iteration is blur rather than speckle. These constants
# compensate for it. They were tuned on the validation images, with apertures and noisy blurs.
OVERRELAXATION, LOOKS_EXPONENT, BLUR_CORRELATION = 0.5, 0.7, 0.2
# For an aperture the despeckler receives the exact correlation, and needs less compensation.
APERTURE_LOOKS_EXPONENT = 0.1
# Below this resolved fraction, reducing the looks further would smooth the remaining detail.
# The trained despeckler reaches that point sooner than total variation.
MIN_RESOLVED_FRACTION, MIN_LEARNED_RESOLVED_FRACTION = 0.14, 0.25
# The compensation applies fully from this Gamma shape k. At one look it would make the mean
# intensity drift by up to 10 dB.
MANY_LOOKS_THRESHOLD = 6.0
# With few looks, the initial and the refined estimate have different errors, and their weighted
# geometric mean is more accurate than either.
INITIAL_ESTIMATE_WEIGHT = 0.5
# The despeckler predicts only the error due to speckle. On the validation images, detail that A
# does not resolve adds up to this fraction of it.
UNRESOLVED_ERROR = 0.65
# The corresponding factors for an aperture, where averaging the iterates lowers the error.
APERTURE_ERROR, APERTURE_BLUR_ERROR = 0.94, 0.13


def solve(problem: MultilookProblem, settings: Auto, generator: torch.Generator) -> Iterator[Step]:
    """Iterate v ← despeckle(v q/d) for any A, and validate the result.

    The initial v is the `vamp` estimate if that applies and fits the data, and otherwise uniform.
    """
    driver, initial_fit = PlugAndPlay(problem, settings), None
    if vamp.is_applicable(problem.reduced):
        *_, last_iterate = vamp.generate_iterates(driver, is_final=False)
        initial_fit = compute_goodness_of_fit(problem, last_iterate.v)
    yield from run_em(driver, initial_fit, generator)


def run_em(
    driver: PlugAndPlay, initial_fit: GoodnessOfFit | None, generator: torch.Generator
) -> Iterator[Step]:
    """Run the variant of `em` for this A, from the estimate in `initial_fit` if it is accepted."""
    reduced = driver.problem.reduced
    initial = None if initial_fit is None else driver.build_candidate("vamp", initial_fit)
    if reduced.rows is None:
        iterates = _solve_invertible(driver)
    elif isinstance(reduced.rows, PartialFourier):
        iterates = _solve_aperture(driver, generator)
    else:
        initial_v = initial_fit.v if initial_fit and initial_fit.is_acceptable else None
        iterates = _solve_general(driver, initial_v, generator)
    fit = yield from driver.run_iterations("em", iterates)
    yield driver.build_final_step("em", fit, partial(apply_fallback, driver, initial))


def _solve_invertible(driver: PlugAndPlay) -> Iterator[Iterate]:
    """Despeckle once: after A is inverted, the problem is pure denoising."""
    s, noise_floor = compute_backprojected_intensity(driver.problem)
    noise = Noise(driver.problem.reduced.gamma_shape, floor=noise_floor)
    v = driver.despeckle_blocks(s, noise, 1, driver.get_view_count(is_final=True))
    yield Iterate(v, is_last=True)


def _solve_general(
    driver: PlugAndPlay, initial_v: Tensor | None, generator: torch.Generator
) -> Iterator[Iterate]:
    """Iterate for a general A. At the true v, q/d is Gamma(k) speckle, correlated through A.

    Let h = mean(v d) be the fraction of a block's pixels that the data resolve. With many looks,

        v ← despeckle(v (q/d)^ω, k h^0.7 looks),    ω = 1 + (1 - h)/2

    An iteration corrects less of the error as h decreases, hence the over-relaxation ω. Pixels that
    A does not observe are passed to the despeckler as missing.
    """
    problem = driver.problem
    reduced, k = problem.reduced, problem.reduced.gamma_shape
    default_count = DEFAULT_ITERATIONS if initial_v is None else REFINEMENT_ITERATIONS
    iteration_count = driver.settings.T or default_count
    compute_terms = (
        Likelihood(reduced, approximate_low_snr_rows=True).terms
        if reduced.supports_factorization
        else ProbedLikelihood(problem, generator).estimate_terms
    )
    compensation = min(1.0, k / MANY_LOOKS_THRESHOLD)
    row_correlation, column_correlation = (
        estimate_speckle_correlation(problem) if compensation < 1 else (0.0, 0.0)
    )
    uniform_v = reduced.noise.new_ones(problem.operator.n).expand(problem.grid.count, -1)
    is_learned = driver.settings.prior == "learned"
    min_fraction = MIN_LEARNED_RESOLVED_FRACTION if is_learned else MIN_RESOLVED_FRACTION
    v = uniform_v if initial_v is None else initial_v
    for t in range(1, iteration_count + 1):
        is_last = t == iteration_count
        d, q = compute_terms(v)[:2]
        if t == 1:
            is_observed = d > MIN_RELATIVE_LEVERAGE * d.amax(1, keepdim=True)
        resolved_count = (v * d * is_observed).sum(1, keepdim=True)
        h = (resolved_count / is_observed.sum(1, keepdim=True)).clamp(0, 1)
        omega = 1 + compensation * OVERRELAXATION * (1 - h)
        # The moment of order ω of a Gamma(k, k) variable.
        moment = ((k + omega).lgamma() - math.lgamma(k) - omega * math.log(k)).exp()
        s = torch.where(is_observed & (d > 0), v * (q / d) ** omega / moment, torch.nan)
        # An A to which `vamp` applies causes little blur, unless h is close to zero.
        blur_exponent = 1 if initial_v is None else 3
        blur = compensation * BLUR_CORRELATION * float(1 - h.mean()) ** blur_exponent
        correlation = (
            (1 - compensation) * row_correlation + blur,
            (1 - compensation) * column_correlation + blur,
        )
        looks = k * h.clamp_min(min_fraction) ** (compensation * LOOKS_EXPONENT)
        v = driver.despeckle_blocks(s, Noise(looks, correlation), t, driver.get_view_count(is_last))
        v = restore_point_targets(v, s, k)
        driver.scale_error(1 + UNRESOLVED_ERROR * compensation * (1 - h))
        weight = INITIAL_ESTIMATE_WEIGHT * (1 - compensation)
        yield Iterate(v if initial_v is None else v ** (1 - weight) * initial_v**weight, is_last)


def _solve_aperture(driver: PlugAndPlay, generator: torch.Generator) -> Iterator[Iterate]:
    """Iterate v ← despeckle((v + noise_floor) q/d, noise_floor), with q by conjugate gradients.

    Early iterates are blurred and late iterates overfit the speckle, so their geometric mean is
    more accurate than any of them. It also averages the self-ensemble, whose transforms are
    distributed over the iterations.
    """
    reduced = driver.problem.reduced
    likelihood, k = ApertureLikelihood(reduced), reduced.gamma_shape
    iteration_count = driver.settings.T or APERTURE_ITERATIONS
    view_count = math.ceil(driver.get_view_count(is_final=True) / iteration_count)
    v = reduced.noise.new_ones(1, driver.problem.operator.n)
    log_mean, passband_fraction = torch.zeros_like(v), reduced.y.shape[-1] / v.shape[1]
    compensation = min(1.0, k / MANY_LOOKS_THRESHOLD)
    looks = k * passband_fraction ** (compensation * APERTURE_LOOKS_EXPONENT)
    for t in range(1, iteration_count + 1):
        s, noise_floor = likelihood.compute_noisy_intensity(v, generator if t > 1 else None)
        noise = Noise(looks, likelihood.correlation, noise_floor)
        v = driver.despeckle_blocks(s, noise, t * view_count, view_count)
        driver.scale_error(APERTURE_ERROR + compensation * APERTURE_BLUR_ERROR)
        log_mean.lerp_(v.log(), 1 / t)
        yield Iterate(log_mean.exp(), t == iteration_count)

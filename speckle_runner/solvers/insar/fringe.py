"""The default solver for interferometry, and the test of its phases against the data."""

from collections.abc import Iterator

import torch
from torch import Tensor

from speckle_runner.models.interferometry import InsarProblem
from speckle_runner.models.problem import FitTest, Step
from speckle_runner.numerics.phase import apply_gaussian_filter
from speckle_runner.priors.base import DenoiserInput, DenoiserOutput
from speckle_runner.priors.self_ensemble import apply_prior
from speckle_runner.settings.insar import Fringe
from speckle_runner.solvers.insar.pair import estimate_pair
from speckle_runner.solvers.insar.stack import estimate_stack
from speckle_runner.solvers.prior_factory import build_prior

# The despeckler needs positive values. This fraction of the mean is -100 dB.
MIN_RELATIVE_INTENSITY = 1e-10
# The width of the window in which residual phases are averaged.
RESIDUAL_SIGMA = 2.0
# The statistic is 2 for random phases without coherence, and under 1 for correct ones with it.
MAX_PHASE_MISFIT = 4.0


def solve(problem: InsarProblem, settings: Fringe, generator: torch.Generator) -> Iterator[Step]:
    """Estimate the complex coherence of a pair, or the linked phases of a stack."""
    prior = build_prior(settings.prior, settings.weights, problem.fields.device)

    def despeckle_intensity(intensity: Tensor, looks_factor: float, view: int) -> DenoiserOutput:
        scale = intensity.nanmean(dtype=torch.float64).float().nan_to_num(1).clamp_min(1e-30)
        noise = problem.noise._replace(looks=problem.noise.looks * looks_factor)
        inputs = DenoiserInput(
            (intensity / scale).clamp_min(MIN_RELATIVE_INTENSITY)[None, None], noise
        )
        estimate, spread = apply_prior(prior, inputs, settings.views or 1, view)
        return DenoiserOutput(estimate[0, 0] * scale, None if spread is None else spread[0, 0])

    estimate = (estimate_pair if problem.is_pair else estimate_stack)(problem, despeckle_intensity)
    yield Step(1, estimate, fit_test=compute_phase_fit_test(problem, estimate))


def compute_phase_fit_test(problem: InsarProblem, estimate: Tensor) -> FitTest:
    """Test whether the local means of the residual phasors have zero phase, within their noise."""
    coherences = torch.complex(*estimate[:-1].chunk(2))
    residuals = (problem.compute_interferograms() * coherences.conj())[
        0 if problem.is_pair else 1 :
    ]
    means = apply_gaussian_filter(residuals.nan_to_num().sgn(), RESIDUAL_SIGMA)
    looks = 4 * torch.pi * RESIDUAL_SIGMA**2 / problem.noise.compute_redundancy()
    misfit = looks * float((means - means.abs()).abs().square().mean())
    limit = MAX_PHASE_MISFIT * (1 + (looks / means.numel()) ** 0.5 * 5)
    return FitTest("the residual phase relative to its noise", misfit, limit)

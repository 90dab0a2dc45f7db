"""The goodness-of-fit test of a Gamma solver's last step, and its fallback."""

import torch
from torch import Tensor

from speckle_runner.models.noise import Noise
from speckle_runner.models.problem import Step
from speckle_runner.operators.base import Operator
from speckle_runner.priors.base import DenoiserOutput
from speckle_runner.solvers.goodness_of_fit import ResidualTest

# Richardson-Lucy iterations stop at the first test that finds less than this relative improvement,
# after which they mostly amplify noise.
MAX_ITERATIONS, TEST_INTERVAL, MIN_IMPROVEMENT = 200, 10, 0.02
# A pixel with less than this fraction of the largest column sum of A is unobserved.
MIN_RELATIVE_COVERAGE = 1e-6


def check_step(
    step: Step, f: Tensor, noise: Noise, operator: Operator | None, allow_fallback: bool = True
) -> Step:
    """Return `step` with its `fit_test`, and with the signal restored that the solver removed.

    With an operator, the fallback amplifies noise. It then applies only to an estimate that fails
    the test, and only if its result passes.
    """
    test = ResidualTest(f, noise)
    if operator is None and allow_fallback:
        u, spread = test.restore_removed_signal(DenoiserOutput(step.estimate, step.spread))
        step = step._replace(estimate=u, spread=spread)
    fit_test = test.compute_fit_test(_predict_intensity(step.estimate, operator))
    step = step._replace(fit_test=fit_test)
    if operator is None or not allow_fallback or not fit_test.is_failed:
        return step
    return _run_richardson_lucy(step, test, operator) or step


def _run_richardson_lucy(step: Step, test: ResidualTest, operator: Operator) -> Step | None:
    """Iterate u ← u Aᵀ(g / Au) / Aᵀ1, where g is Au with its removed signal restored."""
    u, coverage = step.estimate, operator.adjoint(torch.ones_like(test.f))
    is_observed = coverage > MIN_RELATIVE_COVERAGE * coverage.max()
    predicted = DenoiserOutput(_predict_intensity(u, operator))
    fit_test = test.compute_fit_test(predicted.estimate)
    for iteration in range(1, MAX_ITERATIONS + 1):
        restored = test.restore_removed_signal(predicted)
        factor = operator.adjoint(restored.estimate / predicted.estimate) / coverage
        u = torch.where(is_observed & (factor > 0), u * factor, u)
        predicted = DenoiserOutput(_predict_intensity(u, operator))
        if iteration % TEST_INTERVAL == 0:
            previous, fit_test = fit_test, test.compute_fit_test(predicted.estimate)
            if fit_test.value > (1 - MIN_IMPROVEMENT) * previous.value:
                break
    if fit_test.is_failed:
        return None
    spread = step.spread
    if spread is not None:
        spread = spread.hypot((u / step.estimate).log().to(spread.dtype))
    return step._replace(estimate=u, spread=spread, fit_test=fit_test)


def _predict_intensity(u: Tensor, operator: Operator | None) -> Tensor:
    """Return Au, limited to its rounding error from below."""
    if operator is None:
        return u
    predicted = operator.apply(u)
    return predicted.maximum(torch.finfo(u.dtype).eps * predicted.max())

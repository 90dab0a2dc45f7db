"""The plug-and-play driver of `vamp` and `em`: despeckling, step reporting and validation."""

import math
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

from torch import Tensor

from speckle_runner.models.gamma import MIN_RELATIVE_INTENSITY
from speckle_runner.models.multilook.problem import MultilookProblem
from speckle_runner.models.multilook.validation.misfit import (
    POOR_FIT_THRESHOLD,
    GoodnessOfFit,
    compute_goodness_of_fit,
)
from speckle_runner.models.multilook.validation.model_mismatch import validate_model
from speckle_runner.models.noise import Noise
from speckle_runner.models.problem import Diagnostics, FitTest, Step
from speckle_runner.networks.despeckler import Despeckler
from speckle_runner.operators.sensing.fourier import Aperture
from speckle_runner.priors.base import DenoiserInput
from speckle_runner.priors.self_ensemble import apply_prior
from speckle_runner.runtime.devices import use_mixed_precision
from speckle_runner.settings.solvers import Auto
from speckle_runner.solvers.multilook.hologram_intervals import compute_hologram_interval
from speckle_runner.solvers.prior_factory import build_prior

# From this image size, the network passes of one solve add up to `MIXED_PRECISION_MIN_PIXELS`.
MIXED_PRECISION_SOLVE_PIXELS = 200**2


class Iterate(NamedTuple):
    """The intensity v = x² after an iteration, of shape (blocks, n), in the reduced unit."""

    v: Tensor
    is_last: bool


class Candidate(NamedTuple):
    """A final estimate, which competes with others by its fit to the data."""

    method: str
    fit: GoodnessOfFit
    spread: Tensor | None
    """The expected error of log v, of shape (blocks, n), if the prior predicts it."""


class PlugAndPlay:
    """Applies the prior to the whole image, which avoids block seams, and builds the steps."""

    def __init__(self, problem: MultilookProblem, settings: Auto) -> None:
        self.problem, self.settings = problem, settings
        self.prior = build_prior(settings.prior, settings.weights, problem.y.device)
        is_large = math.prod(problem.grid.shape) >= MIXED_PRECISION_SOLVE_PIXELS
        # An inverted A needs only one pass, which does not justify mixed precision.
        self.uses_mixed_precision = is_large and problem.reduced.rows is not None
        self._step_count = 0
        # The expected error of log v in the latest estimate, if the prior predicts it.
        self._log_error_scale: Tensor | None = None

    def despeckle_blocks(self, s: Tensor, noise: Noise, first_view: int, view_count: int) -> Tensor:
        """Estimate v from s = (v + noise.floor) · η, of shape (blocks, n), where NaN is missing.

        The maps in `noise` broadcast to the shape of `s`. Callers advance `first_view` at each
        iteration, so that the prior does not reinforce its own errors.
        """
        grid = self.problem.grid
        noise = noise.map(lambda values: grid.canvas(values.expand_as(s)))
        image = grid.canvas(s.clamp_min(MIN_RELATIVE_INTENSITY))[None, None]
        denoiser_input = DenoiserInput(image, noise)
        is_autocast = self.uses_mixed_precision and isinstance(self.prior, Despeckler)
        with use_mixed_precision(s.device, is_autocast):
            v, spread = apply_prior(self.prior, denoiser_input, view_count, first_view=first_view)
        self._log_error_scale = None if spread is None else grid.split(spread[0, 0])
        return grid.split(v[0, 0]).clamp_min(MIN_RELATIVE_INTENSITY)

    def scale_error(self, factor: Tensor | float) -> None:
        """Multiply the latest predicted error by `factor`, for effects that the prior ignores."""
        if self._log_error_scale is not None:
            self._log_error_scale = self._log_error_scale * factor

    def get_view_count(self, is_final: bool) -> int:
        """Return the self-ensemble size: `solver.views` for the final estimate, and otherwise 1."""
        return self.settings.views if is_final else 1

    def run_iterations(
        self, method: str, iterates: Iterator[Iterate]
    ) -> Generator[Step, None, GoodnessOfFit]:
        """Yield a step for each iterate except the last, and return the fit of the last."""
        for v, is_last in iterates:
            if not is_last:
                yield self.build_step(method, v)
        return compute_goodness_of_fit(self.problem, v)

    def build_candidate(self, method: str, fit: GoodnessOfFit) -> Candidate:
        """Combine `fit` with the predicted error of the latest call of the prior."""
        return Candidate(method, fit, self._log_error_scale)

    def build_final_step(
        self,
        method: str,
        fit: GoodnessOfFit,
        apply_fallback: Callable[[Candidate], Candidate] | None = None,
    ) -> Step:
        """Validate the model, and build the step that includes the misfit and the intervals.

        Validation precedes `apply_fallback`, because a less regularised estimate can fit the data
        of an incorrect model.
        """
        validate_model(fit)
        problem, candidate = self.problem, self.build_candidate(method, fit)
        method, fit, spread = apply_fallback(candidate) if apply_fallback else candidate
        step = self.build_step(method, fit.v)
        step = step._replace(
            notes={**step.notes, "misfit": fit.misfit},
            fit_test=FitTest("the misfit", fit.excess_misfit, POOR_FIT_THRESHOLD),
        )
        if spread is None:
            return step
        if isinstance(problem.operator, Aperture):
            lower_bound, spread = compute_hologram_interval(problem, fit.v, spread)
            lower_amplitude = problem.grid.picture(lower_bound.sqrt() * problem.reduced.unit)
            step = step._replace(lower_bound=lower_amplitude)
        # The estimate is the amplitude √v, whose logarithm has half the error.
        return step._replace(spread=problem.grid.picture(spread / 2))

    def build_step(self, method: str, v: Tensor) -> Step:
        """Build the next step, whose estimate is the amplitude image for `v`."""
        reduced = self.problem.reduced
        self._step_count += 1
        diagnostics: Diagnostics = {
            "method": method,
            "sigma_z": reduced.sigma_z,
            "effective_looks": reduced.looks,
        }
        amplitude = self.problem.grid.picture(v.sqrt() * reduced.unit)
        return Step(self._step_count, amplitude, notes=diagnostics)

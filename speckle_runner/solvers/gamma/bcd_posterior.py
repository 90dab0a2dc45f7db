"""Sampling of the posterior whose mode `bcd` and `bcd_log` find."""

import logging
import math
from collections.abc import Callable

import torch
from torch import Tensor

from speckle_runner.models.gamma import GammaProblem, GammaTerm, LogGammaTerm
from speckle_runner.models.intervals import INTERVAL_FACTOR
from speckle_runner.models.problem import Layer, Step
from speckle_runner.numerics.chain_statistics import ChainStatistics, RunningMoments
from speckle_runner.numerics.hamiltonian import HamiltonianSampler
from speckle_runner.numerics.krylov import LinearMap
from speckle_runner.operators.base import Identity
from speckle_runner.operators.convolution import Convolution
from speckle_runner.operators.gradient import Gradient, StackedGradient
from speckle_runner.priors.hyperprior import Hyperprior
from speckle_runner.priors.marginal_penalty import MarginalPenalty
from speckle_runner.runtime.memory import require_memory
from speckle_runner.solvers.gamma.bcd_model import HierarchicalModel

logger = logging.getLogger(__name__)

CHAIN_COUNT = 4
TAIL_PROBABILITY = 0.05
# The warm-up has this many windows, which together take as many iterations as are then sampled.
WINDOW_COUNT = 8
# The chains have converged if this quantile of the pixels' split R-hat is at most the limit.
R_HAT_QUANTILE, MAX_R_HAT = 0.99, 1.1
# The update of a fitted ϑ is stable for exponents below 2.
VARTHETA_UPDATE_EXPONENT = 1.8
# The working arrays of a chain, each of the size of the image.
ARRAYS_PER_CHAIN = 60


class LogPosterior:
    """The potential of x = log u, with θ integrated out, for a batch of chains."""

    def __init__(self, model: HierarchicalModel, hyperprior: Hyperprior, looks: float) -> None:
        self.model, self.is_log = model, model.is_log
        self.data_term = (LogGammaTerm if self.is_log else GammaTerm)(model.f, looks)
        self.penalty = MarginalPenalty(model.rescale_hyperprior(hyperprior), model.f)
        a, r = model.operator, model.sparsifier
        self._apply_a, self._adjoint_a = _map_over_chains(a.apply), _map_over_chains(a.adjoint)
        if type(a) in (Identity, Convolution):  # These accept a leading axis.
            self._apply_a, self._adjoint_a = a.apply, a.adjoint
        self._apply_r, self._adjoint_r = _map_over_chains(r.apply), _map_over_chains(r.adjoint)
        self._split_coefficients: Callable[[Tensor], list[Tensor]] = lambda z: [z]
        if type(r) is Gradient:
            stacked = StackedGradient((CHAIN_COUNT, *r.shape))
            self._apply_r, self._adjoint_r = stacked.apply, stacked.adjoint
            self._split_coefficients = stacked.split_differences
        self._rank = math.prod(r.shape) - len(r.compute_null_space(model.f))

    def compute_value(self, x: Tensor) -> Tensor:
        """Return the negative log-density of each chain, up to a constant."""
        variable = self._to_variable(x)
        penalties = self.penalty.compute_value(self._apply_r(variable))
        terms = [
            self.data_term.value(self._apply_a(variable)),
            *self._split_coefficients(penalties),
        ]
        if not self.is_log:
            terms.append(-x)  # The Jacobian of u = exp(x).
        sums = [term.flatten(1).sum(1, dtype=torch.float64) for term in terms]
        return torch.stack(sums).sum(0)

    def compute_gradient(self, x: Tensor) -> Tensor:
        """Return the gradient of `compute_value`."""
        variable = self._to_variable(x)
        z = self._apply_r(variable)
        gradient = self._adjoint_a(self.data_term.derivatives(self._apply_a(variable))[0])
        gradient += self._adjoint_r(self.penalty.compute_weights(z).mul_(z))
        return gradient if self.is_log else gradient.mul_(variable).sub_(1)

    def estimate_mass(self, x: Tensor) -> Tensor:
        """Approximate the Hessian's diagonal at the single point `x`."""
        a, r, variable = self.model.operator, self.model.sparsifier, self._to_variable(x)
        curvature = self.data_term.looks
        if not self.is_log:
            curvature = self.data_term.derivatives(a.apply(variable))[1]
        # A draw is rougher than the mode, where many coefficients are zero.
        typical_z = r.apply(variable).abs() + math.sqrt(self.penalty.typical_square)
        weights = self.penalty.compute_weights(typical_z)
        diagonal = a.compute_gram_diagonal(curvature) + r.compute_gram_diagonal(weights)
        return diagonal.clamp_min(1e-3) if self.is_log else diagonal * variable.square() + 1

    def update_vartheta(self, x: Tensor) -> None:
        """Move ϑ towards the maximum of the marginal likelihood, by stochastic EM.

        The prior's normalising constant is proportional to ϑ^(rank R / 2), so at that maximum the
        posterior mean of Σ z φ′(z) equals the rank of R.
        """
        z = self._apply_r(self._to_variable(x))
        total = float((self.penalty.compute_weights(z) * z.square()).sum(dtype=torch.float64))
        ratio = total / (CHAIN_COUNT * self._rank) if self._rank else 1.0
        self.penalty.vartheta *= min(max(ratio, 0.5), 2.0) ** VARTHETA_UPDATE_EXPONENT

    def _to_variable(self, x: Tensor) -> Tensor:
        return x if self.is_log else x.exp()


def _map_over_chains(function: LinearMap) -> LinearMap:
    return lambda values: torch.stack([function(item) for item in values])


def add_posterior(
    step: Step,
    problem: GammaProblem,
    model: HierarchicalModel,
    hyperprior: Hyperprior,
    fit_vartheta: bool,
    generator: torch.Generator,
) -> Step:
    """Return the last `step` with the posterior's interval, moments and diagnostics.

    With `fit_vartheta`, the warm-up replaces the ϑ of `hyperprior`, which suits the mode, by the
    one under which the data are most probable.
    """
    iteration_count = model.settings.samples
    assert iteration_count is not None
    array_count = CHAIN_COUNT * (ARRAYS_PER_CHAIN + 4 * TAIL_PROBABILITY * iteration_count)
    image_bytes = math.prod(problem.shape) * model.f.element_size()
    require_memory(array_count * image_bytes, f"solver.samples={iteration_count}")
    posterior = LogPosterior(model, hyperprior, _compute_effective_looks(problem))
    sampler = _warm_up(posterior, step.estimate, iteration_count, fit_vartheta, generator)
    statistics = ChainStatistics(sampler.x, iteration_count, TAIL_PROBABILITY)
    moments, acceptance = RunningMoments(sampler.x[0]), 0.0
    for _ in range(iteration_count):
        acceptance += float(sampler.advance().mean()) / iteration_count
        statistics.add(sampler.x)
        for draw in sampler.x.exp():
            moments.add(draw)

    r_hats = statistics.compute_split_r_hat()[problem.core or ...].flatten()
    r_hat = float(r_hats.kthvalue(math.ceil(R_HAT_QUANTILE * len(r_hats))).values)
    if r_hat > MAX_R_HAT:
        message = (
            "the chains have not converged: r_hat=%.3g exceeds %g; set solver.samples above %d"
        )
        logger.warning(message, r_hat, MAX_R_HAT, iteration_count)
    lower, upper = (model.scale * bound.exp() for bound in statistics.compute_quantiles())
    diagnostics = {"r_hat": r_hat, "acceptance": acceptance}
    if fit_vartheta:
        unit = 1 if model.is_log else model.scale**2
        diagnostics["posterior_vartheta"] = posterior.penalty.vartheta * unit
    return step._replace(
        converged=step.converged and r_hat <= MAX_R_HAT,
        notes={**step.notes, **diagnostics},
        layers={
            "posterior_mean": Layer(model.scale * moments.mean, is_like_estimate=True),
            "posterior_relative_std": Layer(moments.variance.sqrt() / moments.mean),
        },
        spread=(upper / step.estimate).log().clamp_min(0) / INTERVAL_FACTOR,
        lower_bound=lower,
    )


def _compute_effective_looks(problem: GammaProblem) -> float:
    """Divide L by the speckle's correlation area, since the likelihood assumes independence."""
    # The correlation at lag d is ρ ** (d²).
    lengths = (
        sum(max(rho, 0) ** (lag * lag) for lag in range(-16, 17))
        for rho in problem.correlation[-problem.f.ndim :]
    )
    return problem.looks / math.prod(lengths)


def _warm_up(
    posterior: LogPosterior,
    estimate: Tensor,
    iteration_count: int,
    fit_vartheta: bool,
    generator: torch.Generator,
) -> HamiltonianSampler:
    """Start half of the chains at `estimate` and half at the smoothed data, and adapt them."""
    model = posterior.model
    smoothed = model.compute_estimate(model.compute_initial_point(), keep_mean=False)
    # The mode of the general model can be zero, where the density of log u vanishes.
    starts = torch.stack([estimate.maximum(smoothed / 100), smoothed] * (CHAIN_COUNT // 2))
    x = (starts / model.scale).log().to(model.f.dtype)
    sampler = HamiltonianSampler(posterior, x, posterior.estimate_mass(x[0]), generator)
    for window in range(WINDOW_COUNT):
        is_last = window == WINDOW_COUNT - 1
        for _ in range(math.ceil(iteration_count / WINDOW_COUNT)):
            # Away from the typical set, the errors of all pixels have one sign and add up.
            sampler.warm_up(error_scale=1.0 if window else x[0].numel() ** -0.5)
            if fit_vartheta and not is_last:
                posterior.update_vartheta(sampler.x)
        if not is_last:
            sampler.adapt_metric()
    return sampler

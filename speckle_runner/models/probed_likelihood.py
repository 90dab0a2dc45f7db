"""The multilook likelihood's gradient for any A, estimated by random probes where necessary."""

from functools import cached_property

import torch
from torch import Tensor

from speckle_runner.models.gamma import MIN_RELATIVE_INTENSITY
from speckle_runner.models.multilook.aperture_likelihood import ApertureLikelihood
from speckle_runner.models.multilook.covariance import Covariance
from speckle_runner.models.multilook.likelihood import Likelihood
from speckle_runner.models.multilook.problem import MultilookProblem
from speckle_runner.operators.sensing.fourier import PartialFourier
from speckle_runner.operators.sensing.mixing import MIN_RELATIVE_LEVERAGE, Mixing

# Under a local A, pixels this far apart barely interfere, so they can share a probe.
PROBE_SPACING = 6
# Enough probes to estimate a trace over a block to about one per cent.
TRACE_PROBE_COUNT = 4
# The initial bracket spans twelve decades.
BISECTION_ITERATIONS = 16
# The value of both d and q at a pixel that A does not observe: q / d = 1 and the gradient is zero.
UNOBSERVED_TERM = 1e-30


class ProbedLikelihood:
    """The two terms of the gradient of the multilook likelihood, for any multilook problem.

    With the intensity v = x², the columns a_j of A and the looks y_l of a block::

        B = A diag(v) Aᴴ + σ_z² I        f = log det B + mean_l y_lᴴ B⁻¹ y_l
        d_j = a_jᴴ B⁻¹ a_j               q_j = mean_l |a_jᴴ B⁻¹ y_l|²

    The gradient of the negative log-likelihood is ∂f/∂v_j = d_j - q_j, and v ← v q / d is MacKay's
    fixed-point update. In general, q is computed by conjugate gradients and d is estimated by
    random probes. Both are exact if A is invertible, or is stored and unsuitable for probes.

    Parameters
    ----------
    problem : MultilookProblem
        The problem. The terms refer to `problem.reduced`, in which the mean of v is about 1.
    generator : torch.Generator
        A CPU generator for the probes.
    """

    def __init__(self, problem: MultilookProblem, generator: torch.Generator) -> None:
        self.reduced, self.grid, self.generator = problem.reduced, problem.grid, generator

    def terms(self, v: Tensor) -> tuple[Tensor, Tensor]:
        """Compute d and q.

        Parameters
        ----------
        v : Tensor, shape (blocks, n)
            The non-negative intensity of each block's n pixels, in units of
            `problem.reduced.unit` squared, in float32 on the problem's device.

        Returns
        -------
        d : Tensor, shape (blocks, n)
            The diagonal of Aᴴ B⁻¹ A, which is positive. Where probes are used, it is random.
        q : Tensor, shape (blocks, n)
            The mean backprojected power. It equals d at pixels that A does not observe.
        """
        v = v.clamp_min(MIN_RELATIVE_INTENSITY)
        if self._exact_likelihood is not None:
            d, q, _ = self._exact_likelihood.terms(v)
        elif isinstance(self.reduced.rows, PartialFourier):
            d, q = ApertureLikelihood(self.reduced).compute_terms(v, self.generator)
        else:
            d, q = self.estimate_terms(v)
        is_unobserved = d <= 0
        return (
            d.masked_fill(is_unobserved, UNOBSERVED_TERM),
            q.masked_fill(is_unobserved, UNOBSERVED_TERM),
        )

    @cached_property
    def _exact_likelihood(self) -> Likelihood | None:
        """The factorised likelihood, if A is inverted, or is stored and unsuitable for probes."""
        reduced = self.reduced
        # Probes are accurate for one evenly mixing matrix with equal column gains.
        supports_probes = (
            reduced.mixing is Mixing.EVEN and len(reduced.noise) == 1 and reduced.gains is None
        )
        is_exact = reduced.supports_factorization and not supports_probes
        return Likelihood(reduced) if is_exact else None

    def estimate_terms(self, v: Tensor) -> tuple[Tensor, Tensor]:
        """Estimate d by probes and q by conjugate gradients, for an A that is not invertible.

        Unlike `terms`, this requires a positive v, and d is zero where the probes detect nothing.
        """
        covariance = Covariance(self.reduced, v)
        if self.reduced.mixing is Mixing.EVEN:
            d = self._estimate_even_diagonal(covariance)
        else:
            d = self._estimate_local_diagonal(covariance)
        return d, covariance.compute_backprojected_power()

    def _apply_probes(self, covariance: Covariance, masks: Tensor) -> Tensor:
        """Sum ξ ⊙ Aᴴ B⁻¹ A ξ over the probes ξ: `masks` with random signs.

        The signs make the off-diagonal contributions cancel in expectation.
        """
        signs = torch.randint(2, masks.shape, generator=self.generator, device="cpu") * 2 - 1
        probes = (signs.to(masks.device) * masks).to(self.reduced.y.dtype)
        # Scaled by √v, the matrix is close to a projection, whose off-diagonal entries are bounded.
        a, x = covariance.rows, covariance.v.sqrt()[:, None]
        responses = a.adjoint(covariance.apply_inverse(a.apply(probes * x)))
        return (responses * probes / x).real.sum(1)

    def _estimate_local_diagonal(self, covariance: Covariance) -> Tensor:
        """Estimate d with one probe per colour of a periodic colouring of the pixels."""
        v = covariance.v
        row_phases, column_phases = (
            torch.arange(side, device=v.device) % PROBE_SPACING for side in self.grid.block_shape
        )
        colours = (row_phases[:, None] * PROBE_SPACING + column_phases).flatten()
        d = torch.zeros_like(v)
        for batch in torch.unique(colours).split(PROBE_SPACING):
            d += self._apply_probes(covariance, (colours == batch[:, None])[None])
        return d.clamp_min(0)

    def _estimate_even_diagonal(self, covariance: Covariance) -> Tensor:
        """Estimate d = 1 / (v + τ / c), where c is a column's power.

        Each block's τ is found by bisection, so that Σ v d matches the degrees of freedom.
        """
        a, v, noise = covariance.rows, covariance.v, self.reduced.noise
        if a.is_orthonormal and not noise.any():
            trace = v.new_full((len(v), 1), a.m)
        else:
            masks = torch.ones(1, TRACE_PROBE_COUNT, v.shape[1], device=v.device)
            trace_sum = (v * self._apply_probes(covariance, masks)).sum(1, keepdim=True)
            trace = trace_sum / TRACE_PROBE_COUNT
        powers = a.compute_leverages(torch.ones_like(noise)[None])[0]
        is_observed = powers > MIN_RELATIVE_LEVERAGE * powers.max()
        powers = torch.where(is_observed, powers / powers.mean(), 0)
        log_tau, half_width = v.mean(1, keepdim=True).log(), 14.0
        for _ in range(BISECTION_ITERATIONS):
            d, half_width = powers / (v * powers + log_tau.exp()), half_width / 2
            log_tau += half_width * ((v * d).sum(1, keepdim=True) - trace).sign()
        return d

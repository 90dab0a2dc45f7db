"""The matrix-free likelihood for one aperture over the whole image.

For a uniform scene v = t, the Fourier transform diagonalises B. With ν the noise variance of each
frequency in the passband,

    d = Σ 1 / (t + ν) / n        t + noise_floor = Σ (t + ν)⁻¹ / Σ (t + ν)⁻²

For any other scene, t is the local mean of v, weighted by the aperture's |psf|². This d is
inaccurate near strong edges, and is corrected with simulated looks.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from speckle_runner.errors import InputError
from speckle_runner.models.multilook.covariance import Covariance
from speckle_runner.models.multilook.reduction import MAX_ROW_NOISE, ReducedProblem
from speckle_runner.numerics.dense import compute_squared_magnitude
from speckle_runner.operators.sensing.fourier import PartialFourier

# The frequencies of a tapered aperture are grouped into this many bins by noise variance.
NOISE_BIN_COUNT = 24
# The error of a float32 Fourier transform, relative to the maximum value.
ROUNDING_TOLERANCE = 1e-6
# This many simulated pixels give the correction of d to 1 or 2 %, subject to a limit on the looks.
SIMULATED_PIXEL_COUNT, MAX_SIMULATED_LOOKS = 2**17, 32
# The correction is piecewise linear in log((v + noise_floor) / (t + noise_floor)), on these knots.
KNOT_SPACING, FIRST_KNOT, KNOT_COUNT = 0.25, -6.0, 38
# The correction at each knot is regularised towards 1 with the weight of this many samples.
PRIOR_SAMPLE_COUNT = 10


class LocalTerms(NamedTuple):
    """The quantities that depend on v but not on y. Each has shape (1, n)."""

    d: Tensor
    noise_floor: Tensor
    """If v changes over a large region, q/d is inversely proportional to v + noise_floor."""
    local_mean: Tensor
    """t."""


class ApertureLikelihood:
    """The likelihood of a reduced problem whose rows are frequencies of the whole image."""

    def __init__(self, reduced: ReducedProblem) -> None:
        if not isinstance(reduced.rows, PartialFourier):
            raise InputError(
                "ApertureLikelihood requires problem.reduced.rows of type PartialFourier, not "
                f"{type(reduced.rows).__name__}. ProbedLikelihood computes d and q for every A"
            )
        self.reduced, self.rows, noise = reduced, reduced.rows, reduced.noise
        # The frequency response of B⁻¹ at the scene's mean intensity of 1.
        self._filter = (1 + noise.min()) / (1 + noise)
        psf = compute_squared_magnitude(torch.fft.ifft2(self.rows.to_spectrum(self._filter))).sum(0)
        psf /= psf.sum()
        self._smoothing_response = torch.fft.rfft2(psf)
        # With one aperture per look, the sums for d are averaged over the looks.
        self._is_informative = (noise < MAX_ROW_NOISE) | (noise == noise.min())
        frequency_count, noise = len(noise) * self.rows.n, noise[self._is_informative]
        is_white = noise.max() <= 1.01 * noise.min()
        bins = [noise] if is_white else noise.sort().values.tensor_split(NOISE_BIN_COUNT)
        # Low-noise frequencies dominate the sums for d, so each bin uses its harmonic mean.
        self._noise_bins = [
            (len(variances) / frequency_count, float(1 / (1 / (1 + variances)).mean() - 1))
            for variances in bins
            if len(variances)
        ]

    @cached_property
    def correlation(self) -> tuple[float, float]:
        """The correlation of the speckle in q between adjacent rows and adjacent columns."""
        height, width = self._smoothing_response.shape[0], self.rows.shape[1]
        field = torch.fft.ifft2(self.rows.to_spectrum(self._filter.square()))
        lags = compute_squared_magnitude(field[:, [0, 1 % height, 0], [0, 0, 1 % width]]).sum(0)
        row_correlation, column_correlation = (lags[1:] / lags[0]).tolist()
        return row_correlation, column_correlation

    def compute_terms(self, v: Tensor, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        """Compute d and q at `v`, of shape (1, n). d is corrected if `generator` is given."""
        return self._compute_gradient_terms(v, self.compute_local_terms(v), generator)

    def compute_noisy_intensity(
        self, v: Tensor, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        """Compute (v + noise_floor) q/d and noise_floor, with the d and q of `compute_terms`."""
        terms = self.compute_local_terms(v)
        d, q = self._compute_gradient_terms(v, terms, generator)
        return q.mul_(v + terms.noise_floor).div_(d), terms.noise_floor

    def compute_local_terms(self, v: Tensor) -> LocalTerms:
        """Compute the locally uniform approximation at `v`, of shape (1, n)."""
        spectrum = torch.fft.rfft2(v.view(self.rows.shape)).mul_(self._smoothing_response)
        local_mean = torch.fft.irfft2(spectrum, self.rows.shape).view_as(v)
        local_mean.clamp_min_(ROUNDING_TOLERANCE * float(local_mean.max()))
        d, curvature = torch.zeros_like(v), torch.zeros_like(v)
        for fraction, noise in self._noise_bins:
            precision = (local_mean + noise).reciprocal_()
            d.add_(precision, alpha=fraction)
            curvature.addcmul_(precision, precision, value=fraction)
        return LocalTerms(d, (d / curvature - local_mean).clamp_min_(0), local_mean)

    def build_covariance(self, v: Tensor, terms: LocalTerms) -> Covariance:
        """Build B with the preconditioner R A diag(1 / (t + noise_floor)) Aᴴ R.

        R² is the frequency response of B⁻¹ at the mean intensity.
        """
        weights, r = 1 / (terms.local_mean + terms.noise_floor), self._filter.sqrt()

        def apply_preconditioner(residual: Tensor) -> Tensor:
            return self.rows.apply(self.rows.adjoint(residual * r).mul_(weights)).mul_(r)

        return Covariance(self.reduced, v, apply_preconditioner)

    def _compute_gradient_terms(
        self, v: Tensor, terms: LocalTerms, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        covariance = self.build_covariance(v, terms)
        d = terms.d if generator is None else self._correct_diagonal(covariance, terms, generator)
        return d, covariance.compute_backprojected_power()

    def _correct_diagonal(
        self, covariance: Covariance, terms: LocalTerms, generator: torch.Generator
    ) -> Tensor:
        """Correct the approximate d by Monte Carlo: d is the mean of q over looks drawn from v.

        The ratio of the exact to the approximate d depends mainly on a pixel's local contrast, so
        one or two simulated looks suffice to fit it as a function of that contrast.
        """
        a, v = self.rows, covariance.v
        look_count = min(MAX_SIMULATED_LOOKS, max(1, SIMULATED_PIXEL_COUNT // a.n))
        if len(self.reduced.noise) > 1:
            look_count = len(self.reduced.noise)

        def draw_normal(variances: Tensor) -> Tensor:
            shape = (1, look_count, variances.shape[-1])
            samples = torch.randn(shape, generator=generator, dtype=a.dtype, device="cpu")
            return samples.to(v.device).mul_(variances.sqrt())

        y = a.apply(draw_normal(v)).add_(draw_normal(self.reduced.noise * self._is_informative))
        q = compute_squared_magnitude(a.adjoint(covariance.apply_inverse(y))).mean(1)
        ratios = (q / terms.d)[0]
        contrast = ((v + terms.noise_floor) / (terms.local_mean + terms.noise_floor)).log()[0]
        position = ((contrast - FIRST_KNOT) / KNOT_SPACING).clamp_(0, KNOT_COUNT - 2)
        knot_index, fraction = position.long(), position.frac()

        def sum_at_knots(values: Tensor) -> Tensor:
            prior_weight = PRIOR_SAMPLE_COUNT / look_count
            sums = values.new_full((KNOT_COUNT,), prior_weight, dtype=torch.float64)
            sums.index_add_(0, knot_index, (values * (1 - fraction)).double())
            return sums.index_add_(0, knot_index + 1, (values * fraction).double())

        correction = (sum_at_knots(ratios) / sum_at_knots(torch.ones_like(ratios))).float()
        return terms.d * correction[knot_index].lerp_(correction[knot_index + 1], fraction)

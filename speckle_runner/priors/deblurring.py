"""The data steps of plug-and-play deblurring, shared by the solver and by training."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.models.noise import Noise
from speckle_runner.numerics.filters import compute_multiscale_means, fill_missing
from speckle_runner.numerics.krylov import solve_conjugate_gradient
from speckle_runner.operators.convolution import Convolution
from speckle_runner.priors.base import DenoiserInput

# Tuned on the validation images. The despeckler is trained with these values.
DEBLURRING_ITERATIONS, PROXIMAL_WEIGHT, CG_ITERATIONS, MIN_UPDATE_FACTOR = 4, 1.25, 6, 0.1
# A pixel is missing if less than this fraction of its flux reaches the measurements.
MIN_COVERAGE = 0.1
# A misfit is an outlier beyond this ratio plus this many standard deviations of smoothed speckle.
OUTLIER_RATIO, OUTLIER_Z_THRESHOLD = 1.3, 3.0
# The effective number of samples that the 3 x 3 binomial filter averages.
BINOMIAL_SAMPLE_COUNT = 7
MAX_SHARPENING_ITERATIONS, FLUX_ITERATIONS = 30, 3
# A pixel belongs to a point target if it exceeds the local mean by this factor.
POINT_TARGET_CONTRAST = 4.0


def compute_initial_estimate(measured: Tensor, looks: Tensor, blur: Convolution) -> Tensor:
    """Compute a smooth initial estimate u for which f / Au has no outliers.

    `apply_data_fidelity_step` linearises the misfit, which is inaccurate near a point target. The
    multiplicative updates u ← u exp(Aᵀ r / Aᵀ 1) first remove such misfits, where r is the part of
    log(f / Au) beyond the outlier threshold. `measured` is f, and must have no missing pixels.
    """
    full_mask = torch.ones_like(measured, dtype=torch.bool)
    fine_mean, coarse_mean = compute_multiscale_means(measured, full_mask, 2)
    coverage = blur.adjoint(torch.ones_like(measured))
    backprojection = _clamp_rounding_error(blur.adjoint(coarse_mean))
    u = fill_missing(
        backprojection / coverage.clamp_min(MIN_COVERAGE), coverage > MIN_COVERAGE, axes=2
    )
    # Pixels masked by a point target's blur are unidentifiable; bound them by their neighbourhood.
    lower_bound = _apply_minimum_filter(coarse_mean, max(blur.kernel.shape[-2:])).minimum(u)
    limit = math.log(OUTLIER_RATIO) + OUTLIER_Z_THRESHOLD / (BINOMIAL_SAMPLE_COUNT * looks).sqrt()
    for _ in range(MAX_SHARPENING_ITERATIONS):
        predicted = compute_multiscale_means(_clamp_rounding_error(blur.apply(u)), full_mask, 1)[0]
        misfit = (fine_mean / predicted).log()
        excess = misfit - misfit.clamp(-limit, limit)
        if excess.abs().max() < math.log(OUTLIER_RATIO):
            break
        u = (u * (2 * blur.adjoint(excess) / coverage.clamp_min(1)).exp()).maximum(lower_bound)
    return u


def match_measured_flux(estimate: Tensor, measured: Tensor, blur: Convolution) -> Tensor:
    """Rescale point targets to their measured flux, leaving other pixels unchanged.

    The despeckler operates on logarithms, where sharpening a point also increases its flux. The
    Richardson-Lucy update u Aᵀ(f / Au) distributes the measured flux over the pixels and conserves
    it, and its sum over a point target has little noise. `measured` must have no missing pixels.
    """
    full_mask = torch.ones_like(measured, dtype=torch.bool)
    coverage = blur.adjoint(torch.ones_like(measured))
    for _ in range(FLUX_ITERATIONS):
        flux = estimate * blur.adjoint(measured / _clamp_rounding_error(blur.apply(estimate)))
        fluxes = torch.cat([flux.clamp_min(0), estimate * coverage], 1)
        means = compute_multiscale_means(fluxes, full_mask.expand_as(fluxes), 3)[-1]
        measured_flux, estimated_flux = means.chunk(2, 1)
        background = compute_multiscale_means(estimate, full_mask, 4)[-1]
        weight = (coverage > MIN_COVERAGE) / (
            1 + (POINT_TARGET_CONTRAST * background / estimate) ** 4
        )
        correction = (measured_flux / estimated_flux - 1).nan_to_num(0, 0, 0)
        estimate = estimate * (1 + weight * correction)
    return estimate


def _apply_minimum_filter(x: Tensor, side: int) -> Tensor:
    radius = side // 2
    rows = functional.max_pool2d(-x, (2 * radius + 1, 1), 1, (radius, 0))
    return -functional.max_pool2d(rows, (1, 2 * radius + 1), 1, (0, radius))


def apply_data_fidelity_step(
    estimate: Tensor, measured: Tensor, looks: Tensor, blur: Convolution
) -> DenoiserInput:
    """Compute the despeckler's next input u (1 + δ), for images of shape (batch, 1, height, width).

    δ minimises Σ L (A(uδ)/Au - (f/Au - 1))² + μ‖δ‖²: the Fisher-weighted misfit, plus a proximal
    term of weight μ = 1.25 √L around the previous estimate u.
    """
    blurred = _clamp_rounding_error(blur.apply(estimate))
    weight = torch.where(measured.isnan(), 0, looks.sqrt() / PROXIMAL_WEIGHT / blurred)

    def apply_normal_matrix(delta: Tensor) -> Tensor:
        return delta + estimate * blur.adjoint(weight * (blur.apply(estimate * delta) / blurred))

    delta = solve_conjugate_gradient(
        apply_normal_matrix,
        estimate * blur.adjoint(weight * (measured.nan_to_num() / blurred - 1)),
        rtol=0,
        max_iterations=CG_ITERATIONS,
        inner=lambda a, b: (a * b).sum((-2, -1), keepdim=True),
    ).x
    factor = (1 + delta).clamp_min(MIN_UPDATE_FACTOR)
    is_unobserved = blur.adjoint(torch.ones_like(estimate)) <= MIN_COVERAGE
    intensity = (estimate * factor).masked_fill(is_unobserved, torch.nan)
    noise = Noise(looks, _compute_lag1_autocorrelation(blur.kernel))
    return DenoiserInput(intensity, noise, factor.log())


def _clamp_rounding_error(x: Tensor) -> Tensor:
    """Clamp values that the FFT's rounding error may have made zero or negative."""
    return x.maximum(8 * torch.finfo(x.dtype).eps * x.amax((-2, -1), keepdim=True))


def _compute_lag1_autocorrelation(kernel: Tensor) -> tuple[Tensor, Tensor]:
    row_product, column_product, energy = (
        product.sum((-2, -1), keepdim=True)
        for product in (
            kernel[..., 1:, :] * kernel[..., :-1, :],
            kernel[..., 1:] * kernel[..., :-1],
            kernel.square(),
        )
    )
    return row_product / energy, column_product / energy

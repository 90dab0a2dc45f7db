"""The learned solver for Gamma data: one denoising pass, or plug-and-play deblurring."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.errors import ParameterError
from speckle_runner.models.gamma import GammaProblem
from speckle_runner.models.intervals import widen_peak_spread
from speckle_runner.models.noise import Noise
from speckle_runner.models.problem import Step
from speckle_runner.networks.despeckler import MAX_TRAINED_LOOKS, Despeckler
from speckle_runner.networks.noise_maps import NoiseMapper
from speckle_runner.numerics.filters import (
    compute_multiscale_means,
    fill_missing,
    inpaint_multiscale,
)
from speckle_runner.numerics.tiling import pad_slice
from speckle_runner.operators.convolution import Convolution
from speckle_runner.priors import deblurring
from speckle_runner.priors.base import DenoiserInput, DenoiserOutput, Prior
from speckle_runner.priors.self_ensemble import apply_prior, restore_point_targets
from speckle_runner.settings.solvers import Learned
from speckle_runner.solvers.gamma.fallback import check_step
from speckle_runner.solvers.gamma.rough_texture import restore_rough_texture
from speckle_runner.solvers.gamma.saturation import detect_saturation_level, impute_saturated_pixels
from speckle_runner.solvers.goodness_of_fit import RESIDUAL_HALO
from speckle_runner.solvers.prior_factory import build_prior

# The network inpaints missing pixels up to 2**3 - 1 pixels from valid data.
INPAINTING_SCALE_COUNT = 3
# The despeckler learns one error scale for all deblurring iterations. On the validation images, the
# error of the last iteration is this fraction of it.
FINAL_ERROR_SCALE_FACTOR = 0.8


def solve(problem: GammaProblem, settings: Learned, generator: torch.Generator) -> Iterator[Step]:
    """Compute u = D(f, noise) or, with a blur, alternate data-fidelity steps with u ← D(u)."""
    prior = build_prior(settings.prior, settings.weights, problem.f.device)
    ensemble_size = settings.views or problem.default_views
    if problem.operator is None:
        return _solve_denoising(problem, prior, ensemble_size)
    if not isinstance(problem.operator, Convolution):
        raise ParameterError(
            "solver",
            "learned",
            "supports only missing pixels and convolutions; for another operator, use solver=bcd",
        )
    return _solve_deblurring(problem, problem.operator, prior, ensemble_size)


def _solve_denoising(problem: GammaProblem, prior: Prior, ensemble_size: int) -> Iterator[Step]:
    scale = problem.f.nanmean(dtype=torch.float64).to(problem.f.dtype)
    f = (problem.f / scale).float()[None, None]
    noise, test_noise = _build_noise_models(problem, f, scale)
    intensity, saturation_level = f + noise.floor, detect_saturation_level(f)
    if saturation_level is not None:
        intensity = impute_saturated_pixels(intensity, f == saturation_level, noise)
    u, error_scale = _denoise_core(
        problem.core, prior, DenoiserInput(intensity, noise), ensemble_size
    )
    if saturation_level is not None:  # The data do not determine values above this level.
        u = u.minimum(saturation_level)
    # Data with more looks than the network was trained on receive a proportionally smaller update.
    weight = torch.as_tensor(MAX_TRAINED_LOOKS / noise.looks, device=f.device).clamp_max(1)
    if weight.min() < 1:
        u = torch.where(f.isnan(), u, f * (1 - weight) + u * weight)
        if error_scale is not None:
            error_scale = torch.where(f.isnan(), error_scale, error_scale * weight.sqrt())
    u, error_scale = _inpaint_large_gaps(DenoiserOutput(u, error_scale), f)
    if error_scale is not None and isinstance(prior, Despeckler):
        error_scale = widen_peak_spread(u, error_scale, noise.looks)
    if isinstance(prior, Despeckler):
        u, error_scale = restore_rough_texture(f, DenoiserOutput(u, error_scale), noise.looks)
    step = Step(1, u[0, 0], spread=None if error_scale is None else error_scale[0, 0])
    tested_f = _mask_untested_pixels(f[0, 0], problem.core, saturation_level)
    # A user's prior is tested, but its result is not altered.
    step = check_step(step, tested_f, test_noise, None, isinstance(prior, Despeckler))
    yield step._replace(estimate=step.estimate * scale)


def _build_noise_models(problem: GammaProblem, f: Tensor, scale: Tensor) -> tuple[Noise, Noise]:
    """Return the noise for the prior, and that for the residual test, whose maps are 2-D.

    `f` is `problem.f / scale`, as a float32 batch of one image.
    """
    if isinstance(problem.noise_mapper, NoiseMapper):
        noise, test_noise = problem.noise_mapper.estimate_models(f)
    elif problem.noise_mapper:
        noise = test_noise = problem.noise_mapper(f)
    else:
        floor = problem.noise.floor / scale
        noise = test_noise = problem.noise._replace(floor=floor).map(Tensor.float)
    return noise, test_noise.map(lambda values: values.expand_as(f)[0, 0])


def _mask_untested_pixels(
    f: Tensor, core: tuple[slice, slice] | None, saturation_level: Tensor | None
) -> Tensor:
    """Set NaN at saturated pixels, and where the residual cannot affect the result in `core`."""
    if saturation_level is not None:
        f = f.masked_fill(f == saturation_level, torch.nan)
    if core is None:
        return f
    window = tuple(pad_slice(span, RESIDUAL_HALO) for span in core)
    masked = torch.full_like(f, torch.nan)
    masked[window] = f[window]
    return masked


def _denoise_core(
    core: tuple[slice, slice] | None, prior: Prior, noisy: DenoiserInput, ensemble_size: int
) -> DenoiserOutput:
    """Apply `prior` to `core` and its own halo only, since the noise maps need a wider halo."""
    if core is None:
        return apply_prior(prior, noisy, ensemble_size)
    height, width = noisy.intensity.shape[-2:]
    rows, columns = (pad_slice(span, prior.halo) for span in core)
    output = apply_prior(prior, noisy.map(lambda tensor: tensor[..., rows, columns]), ensemble_size)
    padding = (columns.start, max(0, width - columns.stop), rows.start, max(0, height - rows.stop))
    tensors = (tensor for tensor in output if tensor is not None)
    return DenoiserOutput(
        *(functional.pad(tensor, padding, mode="replicate") for tensor in tensors)
    )


def _solve_deblurring(
    problem: GammaProblem, blur: Convolution, prior: Prior, ensemble_size: int
) -> Iterator[Step]:
    gain, scale = blur.kernel.sum(), problem.f.nanmean()
    # Double precision, because an FFT spreads a bright target's rounding error over all pixels.
    f = (problem.f / scale).double()[None, None]
    filled_f = fill_missing(f, ~f.isnan(), axes=2)
    blur = Convolution((blur.kernel / gain).double(), blur.shape)
    # Correlated speckle carries less information at the low frequencies that a blur passes.
    noise = problem.noise._replace(looks=min(problem.looks, MAX_TRAINED_LOOKS))
    looks = f.new_tensor(noise.compute_independent_looks())
    u = deblurring.compute_initial_estimate(filled_f, looks, blur)
    for iteration in range(1, deblurring.DEBLURRING_ITERATIONS + 1):
        noisy = deblurring.apply_data_fidelity_step(u, f, looks, blur).map(Tensor.float)
        is_last = iteration == deblurring.DEBLURRING_ITERATIONS
        output = apply_prior(prior, noisy, ensemble_size if is_last else 1, first_view=iteration)
        u, error_scale = _inpaint_large_gaps(output, noisy.intensity)
        u = restore_point_targets(u, noisy.intensity).double()
        if is_last:
            u = deblurring.match_measured_flux(u, filled_f, blur)
        if error_scale is not None:
            error_scale = FINAL_ERROR_SCALE_FACTOR * error_scale[0, 0]
        step = Step(iteration, u[0, 0], spread=error_scale)
        if is_last:
            _, test_noise = _build_noise_models(problem, f.float(), scale)
            step = check_step(step, f[0, 0], test_noise, blur, isinstance(prior, Despeckler))
        yield step._replace(estimate=step.estimate * (scale / gain))


def _inpaint_large_gaps(output: DenoiserOutput, f: Tensor) -> DenoiserOutput:
    """Interpolate the pixels that are too far from valid data for the network.

    Their error scale is at least the mean absolute deviation of log u over the rest of the image.
    """
    valid_mask, (u, error_scale) = ~f.isnan(), output
    if valid_mask.all():
        return output
    density = compute_multiscale_means(valid_mask.to(u.dtype), valid_mask, INPAINTING_SCALE_COUNT)
    covered_mask = density[-1] > 0
    if covered_mask.all():
        return output
    u = torch.where(covered_mask, u, inpaint_multiscale(u.log(), covered_mask).exp())
    if error_scale is not None:
        log_u = u[covered_mask].log()
        deviation = (log_u - log_u.mean()).abs().mean()
        extrapolated = fill_missing(error_scale, covered_mask, axes=2).clamp_min(deviation)
        error_scale = torch.where(covered_mask, error_scale, extrapolated)
    return DenoiserOutput(u, error_scale)

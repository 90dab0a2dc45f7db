"""Deblurring examples: the despeckler's inputs in iterations that it runs itself."""

from collections.abc import Callable

import torch
from torch import Tensor

from speckle_runner.models.speckle import draw_gamma_noise
from speckle_runner.operators.convolution import Convolution
from speckle_runner.priors.base import DenoiserInput
from speckle_runner.priors.deblurring import (
    DEBLURRING_ITERATIONS,
    apply_data_fidelity_step,
    compute_initial_estimate,
)
from speckle_runner.training.data.corpus import Corpus
from speckle_runner.training.data.degradations import Examples
from speckle_runner.training.data.mixture import concatenate_examples
from speckle_runner.training.data.random_fields import (
    draw_bernoulli,
    draw_log_uniform,
    draw_rotated_grid,
    draw_uniform,
)
from speckle_runner.training.data.scenes import RADAR_EXPONENT, add_scatterers, draw_photographs
from speckle_runner.training.data.speckle import draw_looks

PSF_SIZE = 25
# In a float32 FFT, the rounding error of a brighter point exceeds its surroundings.
MAX_POINT_GAIN = 3e4


def draw_deblurring_examples(
    corpus: Corpus, despeckle: Callable[[DenoiserInput], Tensor], count: int, size: int
) -> Examples:
    """Draw about `count` examples: every iteration on a few images, some with point sources."""
    count = max(1, count // DEBLURRING_ITERATIONS)
    scenes = draw_photographs(corpus, count, size, amplitude_probability=0)
    points = add_scatterers(scenes, 0.12, MAX_POINT_GAIN).scatterers
    clean = scenes.clutter + points
    exponent = torch.where(points.any((2, 3), keepdim=True), RADAR_EXPONENT, scenes.exponent)
    blur, looks = Convolution(_draw_psfs(count), clean.shape[-2:]), draw_looks(count, (5, 200))
    measured = blur.apply(clean).maximum(clean.amin((2, 3), keepdim=True))
    measured = measured * draw_gamma_noise(looks, clean)
    estimate = compute_initial_estimate(measured, looks, blur)
    inputs = [apply_data_fidelity_step(estimate, measured, looks, blur)]
    while len(inputs) < DEBLURRING_ITERATIONS:
        inputs.append(apply_data_fidelity_step(despeckle(inputs[-1]), measured, looks, blur))
    return concatenate_examples(
        [Examples.from_noise(s, clean, noise, exponent, update) for s, noise, update in inputs]
    )


def _draw_psfs(count: int) -> Tensor:
    """Draw rotated Gaussians, discs and camera-shake trajectories, some of them off centre."""
    axis = torch.arange(PSF_SIZE) - PSF_SIZE // 2
    sigma = draw_log_uniform(count, 0.6, 4)
    aspect = torch.where(draw_bernoulli(count, 0.5), 1, draw_uniform(count, 0.3, 1))
    x, y = draw_rotated_grid(count, axis)
    squared_radius = ((x.square() + (y / aspect).square()) / sigma**2).clamp_max(50)
    gaussian, disc = torch.exp(-squared_radius / 2), (squared_radius < 3).float()
    defocus = torch.where(draw_bernoulli(count, 0.8), gaussian, disc)

    curvature = torch.randn(count, 32) * draw_uniform(count, 0, 0.7)[:, 0, 0]
    heading = curvature.cumsum(1) + 2 * torch.pi * torch.rand(count, 1)
    path = torch.stack([heading.cos(), heading.sin()]).cumsum(-1)
    path = (path - path.mean(-1, keepdim=True)) * draw_uniform(count, 0.08, 0.6)[:, 0, 0]
    path = path + 2 * torch.rand(2, count, 1) - 1
    rows, columns = (1 - (path[..., None] - axis).abs()).clamp_min(0)
    dwell_time = (torch.linspace(-1, 1, 32) * torch.randn(count, 1)).exp()
    shake = ((rows * dwell_time[..., None]).mT @ columns)[:, None]
    psfs = torch.where(draw_bernoulli(count, 0.55), defocus, shake)
    shift = torch.randint(-4, 5, (2,)).tolist()
    psfs = torch.where(draw_bernoulli(count, 0.12), psfs.roll(shift, (2, 3)), psfs)
    return psfs / psfs.sum((2, 3), keepdim=True)

"""The types of speckle that multiply the training scenes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from speckle_runner.models.noise import Noise
from speckle_runner.models.speckle import draw_gamma_noise
from speckle_runner.networks.despeckler import MAX_TRAINED_LOOKS, MIN_TRAINED_LOOKS
from speckle_runner.training.data.corpus import sample_acquisitions
from speckle_runner.training.data.crop_sampler import RandomCropSampler
from speckle_runner.training.data.random_fields import (
    compute_spatial_mean,
    draw_bernoulli,
    draw_log_uniform,
    draw_uniform,
)

MAX_COHERENT_LOOKS = 6


class Speckle(NamedTuple):
    """One realisation of speckle, with the same system's response to the point targets."""

    factor: Tensor
    """η, of mean 1."""
    noise: Noise
    point_intensity: Tensor
    """The scatterers' intensity after the point spread function."""
    phase_cosine: Tensor
    """The cosine of the phase difference between the scatterers and the clutter."""


SpeckleSampler = Callable[[Tensor], Speckle]
"""Draws speckle in the shape of the given map of scatterer powers."""


def draw_looks(count: int, looks_range: tuple[float, float]) -> Tensor:
    """Draw three values in four from `looks_range`, and the rest from the whole trained range."""
    unrestricted = draw_log_uniform(count, MIN_TRAINED_LOOKS, MAX_TRAINED_LOOKS)
    is_typical = draw_bernoulli(count, 0.75)
    return torch.where(is_typical, draw_log_uniform(count, *looks_range), unrestricted)


def measure_noise(factor: Tensor) -> Noise:
    """Compute the sample looks and lag-1 correlations of a speckle realisation."""
    centered = factor / compute_spatial_mean(factor) - 1
    variance = compute_spatial_mean(centered.square())
    rows = compute_spatial_mean(centered[..., 1:, :] * centered[..., :-1, :]) / variance
    columns = compute_spatial_mean(centered[..., 1:] * centered[..., :-1]) / variance
    return Noise(1 / variance, (rows.clamp(0, 0.98), columns.clamp(0, 0.98)))


def draw_white_speckle(scatterers: Tensor, looks_range: tuple[float, float] = (0.8, 40)) -> Speckle:
    """Draw spatially independent speckle. Looks near 1 are rounded to 1."""
    looks = draw_looks(len(scatterers), looks_range)
    looks = torch.where(looks < 1.25, torch.where(looks > 0.8, 1, looks), looks)
    return _add_point_response(draw_gamma_noise(looks, scatterers), Noise(looks), scatterers)


def draw_pixelwise_speckle(
    scatterers: Tensor, looks_range: tuple[float, float] = (0.8, 3)
) -> Speckle:
    """Draw white speckle, and keep each point target within one pixel."""
    speckle = draw_white_speckle(torch.zeros_like(scatterers), looks_range)
    return speckle._replace(point_intensity=scatterers)


def draw_coherent_speckle(scatterers: Tensor) -> Speckle:
    """Draw band-limited speckle under a spectral window, as in a focused radar image."""
    count, size = len(scatterers), scatterers.shape[-1]
    typical = draw_uniform(count, 0.4, 1.0)
    bandwidth = torch.where(
        draw_bernoulli(count, 0.72), typical, draw_log_uniform(count, 0.13, 0.4)
    )
    bandwidth = (bandwidth * draw_uniform(count, 0.8, 1.25, channels=2)).clamp_max(1)
    frequency = torch.fft.fftfreq(size)
    pedestal = draw_uniform(count, 0.55, 1, channels=2)
    window = pedestal + (1 - pedestal) * torch.cos(2 * torch.pi * frequency / bandwidth)
    window = window * (frequency.abs() <= bandwidth / 2)
    # The phase ramp shifts the scatterers by a fraction of a pixel.
    window = window * torch.exp(2j * torch.pi * frequency * draw_uniform(count, 0, 1, channels=2))
    transfer = window[:, :1].mT * window[:, 1:]
    multiple_looks = draw_uniform(count, 2, MAX_COHERENT_LOOKS + 1).floor()
    looks = torch.where(draw_bernoulli(count, 0.5), 1, multiple_looks)
    factor, first_field = simulate_looks(transfer, looks)
    noise = measure_noise(factor)._replace(looks=looks)
    if not scatterers.any():
        return Speckle(factor, noise, scatterers, scatterers)
    echoes = torch.polar(scatterers.sqrt(), 2 * torch.pi * torch.rand_like(scatterers))
    echoes = torch.fft.ifft2(
        torch.fft.fft2(echoes) * transfer / compute_spatial_mean(transfer.abs())
    )
    return Speckle(
        factor, noise, echoes.abs().square(), (echoes.angle() - first_field.angle()).cos()
    )


def simulate_looks(
    transfer: Tensor, looks: Tensor, amplitude: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the mean intensity of integer `looks` filtered by `transfer`, and the first field.

    An `amplitude` multiplies each field before the filter.
    """
    transfer = transfer / compute_spatial_mean(transfer.abs().square()).sqrt()
    total = torch.zeros(transfer.shape)
    for look in range(int(looks.max())):
        is_active = looks.flatten() > look
        spectrum = torch.randn_like(total[is_active], dtype=torch.complex64)
        if amplitude is not None:
            spectrum = torch.fft.fft2(spectrum * amplitude[is_active], norm="ortho")
        field = torch.fft.ifft2(spectrum * transfer[is_active], norm="ortho")
        total[is_active] += field.real.square() + field.imag.square()
        if look == 0:
            first_field = field
    return (total / looks).clamp_min(1e-7), first_field


def draw_resampled_speckle(
    scatterers: Tensor, looks_range: tuple[float, float] = (3, 20)
) -> Speckle:
    """Draw speckle that is smoothed after detection, as by multilooking and geocoding."""
    count = len(scatterers)
    sigma = torch.where(
        draw_bernoulli(count, 0.65), draw_uniform(count, 0.28, 0.5), draw_uniform(count, 0.5, 1.5)
    )
    sigma = sigma * draw_uniform(count, 0.8, 1.25, channels=2)
    filters = make_gaussian_filters(sigma, scatterers.shape[-1])
    looks_gain = 1 / compute_variance_gain(filters)
    looks = (draw_looks(count, looks_range) / looks_gain).clamp_min(MIN_TRAINED_LOOKS)
    factor = apply_filters(draw_gamma_noise(looks, scatterers), filters)
    noise = measure_noise(factor)._replace(looks=looks * looks_gain)
    return _add_point_response(factor, noise, scatterers)


def draw_real_speckle(scatterers: Tensor, acquisitions: RandomCropSampler) -> Speckle:
    """Draw the ratio of a real acquisition to its reference."""
    measured, reference = sample_acquisitions(acquisitions, len(scatterers), scatterers.shape[-1])
    ratio = (measured / reference).clamp_max(6)  # Larger ratios are changes of the scene.
    return _add_point_response(
        ratio / compute_spatial_mean(ratio), measure_noise(ratio), scatterers
    )


def make_gaussian_filters(sigma: Tensor, size: int) -> Tensor:
    """Build circulant smoothing matrices for both axes, of shape (count, 2, size, size)."""
    offsets = torch.arange(size) - torch.arange(size)[:, None]
    distance = (offsets + size // 2) % size - size // 2
    weights = torch.exp((-0.5 * distance.square() / sigma**2).clamp_min(-20))
    weights = weights.masked_fill(weights < 1e-6, 0)
    return weights / weights.sum(-1, keepdim=True)


def apply_filters(images: Tensor, filters: Tensor) -> Tensor:
    """Smooth both axes with the matrices of `make_gaussian_filters`."""
    return filters[:, :1] @ images @ filters[:, 1:]


def compute_variance_gain(filters: Tensor) -> Tensor:
    """Compute the factor by which `apply_filters` scales the variance of white noise."""
    return filters[:, :, :1].square().sum(-1, keepdim=True).prod(1, keepdim=True)


def _add_point_response(factor: Tensor, noise: Noise, scatterers: Tensor) -> Speckle:
    """Spread each scatterer incoherently over its neighbouring pixels, with a random phase."""
    if not scatterers.any():
        return Speckle(factor, noise, scatterers, scatterers)
    count, points = len(factor), scatterers
    for dim in (-2, -1):
        weight = draw_uniform(count, 0, 0.7) * draw_bernoulli(count, 0.7)
        points = points + weight * (points.roll(1, dim) + torch.rand(()) * points.roll(-1, dim))
    return Speckle(factor, noise, points, torch.cos(2 * torch.pi * torch.rand_like(factor)))

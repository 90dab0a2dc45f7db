"""Random parameters and fields, drawn from PyTorch's global generator, which the trainer seeds.

Parameters have shape (count, 1, 1, 1), and fields (count, 1, size, size). The ranges that callers
draw from are not tuned: each is chosen to cover real data with a margin.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional


def draw_uniform(count: int, low: float, high: float, channels: int = 1) -> Tensor:
    """Draw one value in [low, high) for each example and channel."""
    return low + (high - low) * torch.rand(count, channels, 1, 1)


def draw_log_uniform(count: int, low: float, high: float) -> Tensor:
    """Draw one value in [low, high) for each example, with a uniform logarithm."""
    return draw_uniform(count, math.log(low), math.log(high)).exp()


def draw_bernoulli(count: int, probability: float) -> Tensor:
    """Draw one boolean for each example."""
    return draw_uniform(count, 0, 1) < probability


def compute_spatial_mean(fields: Tensor) -> Tensor:
    """Average over the last two axes, which are kept."""
    return fields.mean((-2, -1), keepdim=True)


def standardize_fields(fields: Tensor) -> Tensor:
    """Scale each field to zero mean and unit variance."""
    centered = fields - compute_spatial_mean(fields)
    return centered / compute_spatial_mean(centered.square()).sqrt().clamp_min(1e-6)


def draw_rotated_grid(count: int, axis: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (x, y) coordinates of the square grid on `axis`, rotated by a random angle."""
    angle = draw_uniform(count, 0, 2 * torch.pi)
    cos, sin = angle.cos(), angle.sin()
    return cos * axis + sin * axis[:, None], cos * axis[:, None] - sin * axis


def draw_smooth_field(count: int, size: int, knot_count: int) -> Tensor:
    """Interpolate a grid of `knot_count`² standard normal values."""
    knots = torch.randn(count, 1, knot_count, knot_count)
    return functional.interpolate(knots, (size, size), mode="bicubic")


def draw_power_law_field(count: int, size: int, exponent: Tensor) -> Tensor:
    """Draw standardized, anisotropic noise whose amplitude spectrum is frequency ** -exponent."""
    x, y = draw_rotated_grid(count, torch.fft.fftfreq(size))
    frequency = torch.hypot(x, y * draw_log_uniform(count, 1, 2.5))
    return _filter_white_noise((frequency + 2 / size) ** -exponent)


def draw_gaussian_field(count: int, size: int, sigma: Tensor) -> Tensor:
    """Draw standardized noise under a Gaussian filter of `sigma` pixels, sometimes anisotropic."""
    x, y = draw_rotated_grid(count, torch.fft.fftfreq(size))
    aspect = torch.where(draw_bernoulli(count, 0.6), 1, draw_log_uniform(count, 1, 2.5))
    squared_frequency = x.square() + (y * aspect).square()
    transfer = torch.exp(-2 * (torch.pi * sigma).square() * squared_frequency)
    return _filter_white_noise(transfer * (squared_frequency > 0))


def draw_half_plane_mask(count: int, size: int) -> Tensor:
    """Draw masks with one straight border; half of the borders are parallel to an axis."""
    axis = torch.linspace(-1, 1, size)
    aligned = torch.where(draw_bernoulli(count, 0.5), axis, axis[:, None])
    aligned = aligned * draw_uniform(count, -1, 1).sign()
    distance = torch.where(draw_bernoulli(count, 0.5), aligned, draw_rotated_grid(count, axis)[0])
    return distance > draw_uniform(count, -0.3, 0.8)


def draw_region_mask(count: int, size: int) -> Tensor:
    """Draw masks with straight or curved borders."""
    field = draw_smooth_field(count, size, int(torch.randint(3, 12, ())))
    curved = field > draw_uniform(count, 0, 1)
    return torch.where(draw_bernoulli(count, 0.5), draw_half_plane_mask(count, size), curved)


def draw_parcels(count: int, size: int) -> tuple[Tensor, Tensor]:
    """Draw polygonal parcels; return their standard normal levels and the distance to a border."""
    x, y = draw_rotated_grid(count, torch.arange(size) - size / 2)
    # Parcels lie in rows, and each row is divided at different offsets.
    row, row_distance = _split_irregularly(x / draw_log_uniform(count, 8, 60))
    shear = draw_uniform(count, -0.5, 0.5) * draw_bernoulli(count, 0.5)
    width = draw_log_uniform(count, 6, 60)
    column, column_distance = _split_irregularly((y + shear * x) / width + 7.3 * row)
    levels = torch.randn(count, 251)
    index = (37 * row + column).long().remainder(levels.shape[1])
    level = levels.gather(1, index.flatten(1)).view_as(x)
    return level, torch.minimum(row_distance, column_distance) * width


def _filter_white_noise(transfer: Tensor) -> Tensor:
    spectrum = torch.fft.fft2(torch.randn_like(transfer))
    return standardize_fields(torch.fft.ifft2(spectrum * transfer).real)


def _split_irregularly(position: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index of an interval of irregular length, and the distance to its nearer end."""
    position = position + 0.35 * torch.sin(2.1 * position + draw_uniform(len(position), 0, 7))
    return position.floor(), (position - position.round()).abs()

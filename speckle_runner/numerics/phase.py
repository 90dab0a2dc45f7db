"""Local frequencies of a wrapped phase, their integration, and the count of residues."""

import torch
from torch import Tensor
from torch.nn import functional


def apply_gaussian_filter(values: Tensor, sigma: float) -> Tensor:
    """Filter the last two axes of finite real or complex values, with zero padding."""
    if values.is_complex():
        return torch.complex(*apply_gaussian_filter(torch.stack([values.real, values.imag]), sigma))
    radius = round(3 * sigma)
    kernel = (torch.arange(-radius, radius + 1, device=values.device) / sigma).square().div(-2)
    kernel = kernel.softmax(0).to(values.dtype)
    planes = values.reshape(1, -1, *values.shape[-2:])
    count = planes.shape[1]
    for shape, padding in (((-1, 1), (radius, 0)), ((1, -1), (0, radius))):
        weight = kernel.view(shape).repeat(count, 1, 1, 1)
        planes = functional.conv2d(planes, weight, padding=padding, groups=count)
    return planes.reshape(values.shape)


def compute_lag_products(image: Tensor) -> tuple[Tensor, Tensor]:
    """Multiply each pixel's conjugate by the next row's pixel, and by the next column's.

    The angles are the local frequencies. Both results have the shape of `image`, and are zero
    where there is no such neighbour.
    """
    return (
        functional.pad(image[..., 1:, :] * image[..., :-1, :].conj(), (0, 0, 0, 1)),
        functional.pad(image[..., 1:] * image[..., :-1].conj(), (0, 1)),
    )


def integrate_frequencies(row_frequency: Tensor, column_frequency: Tensor) -> Tensor:
    """Return exp(iφ) for the phase φ whose differences fit the frequencies by least squares.

    The frequencies are 2-D, in radians per pixel, and laid out as by `compute_lag_products`. The
    Poisson equation with Neumann boundaries is solved by the FFT of a mirrored extension.
    """
    height, width = row_frequency.shape
    divergence = functional.pad(row_frequency[:-1], (0, 0, 1, 1)).diff(dim=0)
    divergence += functional.pad(column_frequency[:, :-1], (1, 1)).diff(dim=1)
    for dim in (0, 1):
        divergence = torch.cat([divergence, divergence.flip(dim)], dim)
    rows, columns = (
        (torch.arange(count, device=divergence.device) * (torch.pi / 2 / size)).sin().square()
        for count, size in ((2 * height, height), (width + 1, width))
    )
    eigenvalues = -4 * (rows[:, None] + columns)
    eigenvalues[0, 0] = torch.inf
    phase = torch.fft.irfft2(torch.fft.rfft2(divergence) / eigenvalues)[:height, :width]
    return torch.polar(torch.ones_like(phase), phase)


def find_residues(image: Tensor) -> Tensor:
    """Mark the 2 x 2 loops whose wrapped phase differences do not sum to zero.

    A loop is marked at its top-left pixel, and is unmarked if it contains NaN.
    """
    down, right = (products.angle() for products in compute_lag_products(image))
    curl = down[..., :-1, :].diff(dim=-1) - right[..., :-1].diff(dim=-2)
    return functional.pad(curl.abs() > torch.pi, (0, 1, 0, 1))

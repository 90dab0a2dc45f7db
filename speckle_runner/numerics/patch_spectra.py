"""Filtering of a complex image in the Fourier domain of overlapping patches."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional


def filter_patch_spectra(
    image: Tensor, compute_gain: Callable[[Tensor], Tensor], size: int, overlap: int = 2
) -> Tensor:
    """Multiply the spectrum of each patch by a gain, and add the patches.

    A sine window is applied before and after the transform, so a unit gain reproduces `image`.

    Parameters
    ----------
    image : Tensor of shape (height, width)
        Finite complex values. They are padded with zeros.
    compute_gain : callable
        Maps power spectra of shape (..., size, size), in FFT order, to gains of the same shape.
        White noise of unit variance has a mean power of 1.
    size : int
        The side of a patch, a multiple of `overlap`.
    overlap : int, default 2
        The number of patches that cover a pixel along each axis, at least 2.
    """
    (height, width), stride = image.shape, size // overlap
    margin = size - stride
    padded = functional.pad(
        image, (margin, margin + -width % stride, margin, margin + -height % stride)
    )
    taper = torch.sin((torch.arange(size, device=image.device) + 0.5) * torch.pi / size)
    window, total = taper[:, None] * taper, torch.zeros_like(padded)
    # The patches at one offset do not overlap, so they are a view of the image.
    for row in range(0, size, stride):
        for column in range(0, size, stride):
            patches, target = (
                values[row:, column:].unfold(0, size, size).unfold(1, size, size)
                for values in (padded, total)
            )
            spectra = torch.fft.fft2(patches * window)
            power = spectra.real.square().addcmul_(spectra.imag, spectra.imag) * (2 / size) ** 2
            target += torch.fft.ifft2(spectra * compute_gain(power)) * window
    return total[margin : margin + height, margin : margin + width] * (2 / overlap) ** 2


def smooth_spectra(spectra: Tensor) -> Tensor:
    """Filter the last two axes by [1, 2, 1] / 4, circularly."""
    for dim in (-2, -1):
        spectra = spectra.roll(1, dim).add_(spectra.roll(-1, dim)).add_(spectra, alpha=2).div_(4)
    return spectra

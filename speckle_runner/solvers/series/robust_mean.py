"""A gradient-domain robust mean of an image stack, without the edges that few images have.

After Weiss, "Deriving intrinsic images from image sequences" (2001): a robust mean of the images'
gradients is integrated. An arithmetic mean would retain a fraction of every edge, and a median of
the values would require all images to have the same level.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.numerics.filters import compute_local_mean
from speckle_runner.solvers.series.distinct import LOCAL_SCALE_COUNT

# A gradient is an outlier if it deviates by more than MIN_OUTLIER_THRESHOLD plus OUTLIER_STD_FACTOR
# times the typical standard deviation of the gradients within 7 pixels.
MIN_OUTLIER_THRESHOLD, OUTLIER_STD_FACTOR = 0.15, 5.0
# The reweighting starts from a zero gradient, so that of two images the smoother one is preferred.
REWEIGHTING_ITERATIONS = 2
# In pixels. At larger scales the result equals the arithmetic mean, so that tiles agree.
SCREENING_LENGTH = 32.0


def compute_robust_mean(iterate_images: Callable[[], Iterator[Tensor]], like: Tensor) -> Tensor:
    """Compute the robust mean of log images with the shape of `like` and NaN for missing pixels.

    `iterate_images` is called once per pass over the stack.
    """
    total, count = like.new_zeros(2, *like.shape).unbind()
    sums, squares, counts = like.new_zeros(3, 2, *like.shape)
    for image in iterate_images():
        total += image.nan_to_num()
        count += ~image.isnan()
        gradient = _compute_gradient(image)
        counts += ~gradient.isnan()
        sums += gradient.nan_to_num_()
        squares.addcmul_(gradient, gradient)
    std = ((squares - sums.square() / counts) / (counts - 1).clamp_min(1)).clamp_min(0).sqrt()
    # The mean is geometric, so that the edge under test has little influence.
    std = compute_local_mean((std + 0.01).log(), LOCAL_SCALE_COUNT).exp()
    threshold = MIN_OUTLIER_THRESHOLD + OUTLIER_STD_FACTOR * std

    robust_gradient = torch.zeros_like(sums)
    for _ in range(REWEIGHTING_ITERATIONS):
        sums, weights = like.new_zeros(2, 2, *like.shape)
        for image in iterate_images():
            gradient = _compute_gradient(image)
            weight = (gradient - robust_gradient).div_(threshold)
            weight.square_().square_().add_(1).reciprocal_()
            sums.addcmul_(weight.nan_to_num_(), gradient.nan_to_num_())
            weights += weight
        robust_gradient = sums / weights
    mean = total / count
    return mean + _integrate_gradient((robust_gradient - _compute_gradient(mean)).nan_to_num_())


def _compute_gradient(image: Tensor) -> Tensor:
    """Compute forward differences between rows and between columns, with NaN at the boundary."""
    padded = functional.pad(image, (0, 1, 0, 1), value=torch.nan)
    return torch.stack([padded[1:, :-1] - image, padded[:-1, 1:] - image])


def _integrate_gradient(gradient: Tensor) -> Tensor:
    """Solve the screened Poisson problem min |∇x - gradient|² + |x / SCREENING_LENGTH|².

    The forward differences of the last row and the last column must be zero.
    """
    dy, dx = gradient
    height, width = dy.shape
    sources = dy.roll(1, 0) - dy + dx.roll(1, 1) - dx
    for axis in (0, 1):  # Mirroring replaces the FFT's periodic boundary with a Neumann boundary.
        sources = torch.cat([sources, sources.flip(axis)], axis)
    rows = torch.fft.fftfreq(2 * height, device=gradient.device)[:, None]
    columns = torch.fft.rfftfreq(2 * width, device=gradient.device)
    laplacian = 4 * ((torch.pi * rows).sin().square() + (torch.pi * columns).sin().square())
    spectrum = torch.fft.rfft2(sources).div_(laplacian + SCREENING_LENGTH**-2)
    solution: Tensor = torch.fft.irfft2(spectrum, sources.shape)
    return solution[:height, :width]

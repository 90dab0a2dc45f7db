"""Adapters that turn a custom function or a Gaussian denoiser into a prior."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from speckle_runner.errors import InputError
from speckle_runner.models.noise import Noise
from speckle_runner.numerics.filters import compute_multiscale_means, fill_missing
from speckle_runner.numerics.tiling import NETWORK_HALO
from speckle_runner.priors.base import DenoiserInput, DenoiserOutput

# An estimate is at least this fraction of the image's mean, because solvers divide by it.
MIN_FRACTION_OF_MEAN = 1e-7
# After the noise floor is subtracted, an estimate is at least this fraction of the total intensity.
MIN_SIGNAL_FRACTION = 0.003
# A blockwise constant noise floor is smoothed over 2**5 pixels, so that the denoiser receives no
# edges at block boundaries.
FLOOR_SCALE_COUNT = 5
# The start, stop and count of the quadrature nodes for log η, in units of 1 / √looks.
QUADRATURE_GRID = (-12.0, 5.0, 200)


@dataclass(frozen=True)
class FunctionPrior:
    """A prior that calls `function(s, noise)` on each 2-D image s = (v + noise.floor) · η.

    Missing pixels of s are filled first. The function returns v.
    """

    function: Callable[[Tensor, Noise], Tensor | np.ndarray]
    halo: int = NETWORK_HALO

    def __call__(self, inputs: DenoiserInput) -> DenoiserOutput:
        """Despeckle a batch, one image at a time."""
        return inputs.denoise_each(self._despeckle_image)

    def _despeckle_image(self, s: Tensor, noise: Noise) -> Tensor:
        s = fill_missing(s, ~s.isnan())
        estimate = _to_image_tensor(self.function(s.clone(), noise), s)
        return estimate.clamp_min(MIN_FRACTION_OF_MEAN * s.mean())


@dataclass(frozen=True)
class GaussianPrior:
    """A prior built from a denoiser for additive white Gaussian noise.

    The denoiser operates on the logarithm of the intensity, where speckle has constant variance.

    Parameters
    ----------
    denoise : callable
        `denoise(image, sigma)` receives an image with values in [0, 1] and the standard deviation
        of its noise, as a float in the same unit. It returns an array or a tensor of shape
        (height, width) or (1, 1, height, width).
    tensors : bool, optional
        If True, `image` is a tensor of shape (1, 1, height, width) on the solver's device. If
        False, it is a NumPy array of shape (height, width). The default is True only for a
        `torch.nn.Module`.
    strength : float
        A factor applied to `sigma`.
    halo : int
        The radius of the denoiser's receptive field, in pixels. Each tile of a large image has this
        margin on every side.

    Notes
    -----
    For intensities s with L looks, local mean s̄ and c = 1 / (1 + L²)::

        z = log(s + c s̄)
        v = exp(denoise(z, σ) - μ) - floor

    where μ and σ are the mean and the standard deviation of log(η + c). The term c s̄ shortens the
    heavy lower tail of log-speckle. z and σ are rescaled so that z lies in [0, 1] during the call.
    L is the image's median number of looks, and spatial correlation is ignored.

    Examples
    --------
    >>> from skimage.restoration import denoise_wavelet
    >>> prior = GaussianPrior(lambda image, sigma: denoise_wavelet(image, sigma))
    """

    denoise: Callable[[Any, float], Tensor | np.ndarray]
    tensors: bool | None = None
    strength: float = 1.0
    halo: int = NETWORK_HALO

    def __call__(self, inputs: DenoiserInput) -> DenoiserOutput:
        """Despeckle a batch, one image at a time. See `Prior`."""
        return inputs.denoise_each(self._despeckle_image)

    def _despeckle_image(self, s: Tensor, noise: Noise) -> Tensor:
        valid_mask, floor = ~s.isnan(), torch.zeros_like(s) + noise.floor
        full_mask = torch.ones_like(valid_mask)
        smooth_floor = compute_multiscale_means(floor, full_mask, FLOOR_SCALE_COUNT)[-1]
        s = fill_missing((s - floor + smooth_floor).maximum(0.1 * s), valid_mask)
        looks = float(noise.to_scalars().looks)
        # Gaussian denoisers do not model the heavy lower tail of log-speckle with few looks.
        offset = 1 / (1 + looks**2)
        z = (s + offset * compute_multiscale_means(s, full_mask, 2)[-1]).log()
        bias, sigma = _compute_log_moments(looks, offset)
        z_min, z_range = z.min(), float((z.max() - z.min()).clamp_min(sigma))
        denoised = self._call_denoiser((z - z_min) / z_range, self.strength * sigma / z_range)
        total = (denoised * z_range + z_min - bias).exp()
        return (total - smooth_floor).maximum(MIN_SIGNAL_FRACTION * total)

    def _call_denoiser(self, image: Tensor, sigma: float) -> Tensor:
        uses_tensors = isinstance(self.denoise, nn.Module) if self.tensors is None else self.tensors
        with torch.no_grad():
            argument = image[None, None] if uses_tensors else image.cpu().numpy()
            return _to_image_tensor(self.denoise(argument, sigma), image)


def _compute_log_moments(looks: float, offset: float) -> tuple[float, float]:
    """Compute the mean and the standard deviation of log(η + offset)."""
    log_eta = torch.linspace(*QUADRATURE_GRID, dtype=torch.float64, device="cpu") / looks**0.5
    weights = (looks * (log_eta - log_eta.exp())).softmax(0)
    values = (log_eta.exp() + offset).log()
    mean = weights @ values
    return float(mean), float(weights @ (values - mean).square()) ** 0.5


def _to_image_tensor(result: Tensor | np.ndarray, like: Tensor) -> Tensor:
    """Validate a custom prior's result, and convert it to the shape, dtype and device of `like`."""
    shape = getattr(result, "shape", None)
    if shape is None or tuple(shape) not in (like.shape, (1, 1, *like.shape)):
        actual = type(result).__name__ if shape is None else f"shape {tuple(shape)}"
        raise InputError(
            f"solver.prior must return an image of shape {tuple(like.shape)}, not {actual}"
        )
    image = result if isinstance(result, Tensor) else torch.from_numpy(result.copy())
    return image.detach().to(like).reshape(like.shape)

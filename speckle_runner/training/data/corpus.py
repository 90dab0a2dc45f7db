"""The in-memory training data of the despeckler and the noise estimator."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from speckle_runner.io.arrays.images import LUMA_WEIGHTS
from speckle_runner.io.files import wrap_read_errors
from speckle_runner.numerics.filters import compute_multiscale_means
from speckle_runner.training.data.crop_sampler import RandomCropSampler

# Large photographs are smooth at full resolution; resized to these shorter sides they have detail.
PYRAMID_SIZES = (192, 272, 384, 576, 768)
MIN_GREY_LEVEL = 1 / 255


class Corpus(NamedTuple):
    """Crop samplers of the three types of training data."""

    photographs: RandomCropSampler
    """Grey levels in [0, 1]."""
    aerial: RandomCropSampler
    """Grey levels in [0, 1]."""
    acquisitions: RandomCropSampler | None
    """Real SAR acquisitions and their references, as `read_site` returns them."""


def build_pyramid(image: Tensor) -> list[Tensor]:
    """Downscale a grey image to each of `PYRAMID_SIZES`; keep the original unless it is larger."""
    shorter_side = min(image.shape)
    levels = [image] if shorter_side <= PYRAMID_SIZES[-1] else []
    levels += [
        _downscale_image(image, size / shorter_side)
        for size in PYRAMID_SIZES
        if size < shorter_side
    ]
    return [level.half() for level in levels]


def read_photograph(path: Path) -> list[Tensor]:
    """Return the pyramids of the luma, red and blue channels."""
    channels = _read_channels(path)
    images = (_compute_luma(channels), channels[0], channels[2])
    return [level for image in images for level in build_pyramid(image)]


def read_aerial_tile(path: Path) -> list[Tensor]:
    """Return the luma, the near infrared, and the luma at half size, where roads are thin lines."""
    channels = _read_channels(path)
    luma = _compute_luma(channels)
    return [image.half() for image in (luma, channels[-1], _downscale_image(luma, 0.5))]


def read_site(paths: list[Path]) -> list[Tensor]:
    """Read the co-registered acquisitions of one site, each stacked with its reference.

    The reference is the mean of the other acquisitions, scaled to the same local level. It serves
    as a ground truth with independent noise.
    """
    stack = torch.stack([torch.from_numpy(_read_pixels(path)) for path in paths])
    stack = stack[stack.isfinite().all((1, 2))]
    stack = (stack / stack.mean()).clamp_min(1e-4)
    leave_one_out = (stack.sum(0) - stack) / (len(stack) - 1)
    # The level follows rain and seasons; the clamp keeps a transient target from changing it.
    ratios = (stack / leave_one_out).clamp_max(20)
    level = compute_multiscale_means(ratios, torch.ones_like(ratios, dtype=torch.bool), 4)[-1]
    return list(torch.stack([stack, leave_one_out * level], 1))


def sample_positive_crops(sampler: RandomCropSampler, count: int, size: int) -> Tensor:
    """Return crops of shape (count, 1, size, size), clamped to at least one grey level."""
    return sampler.sample_crops(count, size).clamp_min(MIN_GREY_LEVEL)


def sample_acquisitions(sampler: RandomCropSampler, count: int, size: int) -> tuple[Tensor, Tensor]:
    """Return crops of acquisitions and of their references, each (count, 1, size, size)."""
    crops = sampler.sample_crops(count, size)
    return crops[:, :1], crops[:, 1:]


def _read_pixels(path: Path) -> np.ndarray:
    with wrap_read_errors(path, "an image"), Image.open(path) as image:
        return np.array(image)


def _read_channels(path: Path) -> Tensor:
    pixels = torch.from_numpy(np.atleast_3d(_read_pixels(path))).movedim(-1, 0) / 255
    return pixels.expand(max(3, len(pixels)), -1, -1)


def _compute_luma(channels: Tensor) -> Tensor:
    luma: Tensor = torch.tensordot(channels.new_tensor(LUMA_WEIGHTS), channels[:3], 1)
    return luma


def _downscale_image(image: Tensor, factor: float) -> Tensor:
    resized = functional.interpolate(image[None, None], None, factor, "bicubic", antialias=True)
    return resized[0, 0].clamp(0, 1)

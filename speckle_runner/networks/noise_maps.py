"""Estimation of the noise parameters of images from their pixels alone."""

import hashlib
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.models.noise import Noise
from speckle_runner.networks.loading import load_noise_estimator
from speckle_runner.networks.noise_estimator import CELL_SIZE
from speckle_runner.numerics.filters import upsample_bilinear
from speckle_runner.numerics.tiling import NETWORK_HALO, apply_tiled
from speckle_runner.runtime.devices import MIXED_PRECISION_MIN_PIXELS, use_mixed_precision

# Given looks up to the first multiple of the estimate can be nominal: real VH data have a third of
# the looks of VV. Beyond the second, the estimator has taken texture for noise.
MAX_NOMINAL_RATIO, MIN_TEXTURE_RATIO = 4.0, 8.0

CellCache = dict[bytes, Tensor]
"""The estimator's output for each cell of an image, keyed by the digest of that image."""


@dataclass(frozen=True)
class NoiseMapper:
    """The `noise_mapper` of a problem, with the looks if the user gave them."""

    given_looks: float | None = None
    cache: CellCache = field(default_factory=dict, compare=False, repr=False)
    """Filled by `estimate_cell_noise`, so that a small scene is estimated only once."""

    def __call__(self, intensity: Tensor) -> Noise:
        """Return the noise model for a prior."""
        return self.estimate_models(intensity)[0]

    def estimate_models(self, intensity: Tensor) -> tuple[Noise, Noise]:
        """Return the noise model for a prior, and the one for testing its residual.

        The test uses the estimated looks where they are plausibly below the given ones, so that it
        restores no speckle. Where they are implausible, so is the estimated noise floor, which
        would erase dark detail and is discarded.
        """
        maps = apply_tiled(self._predict_maps, [intensity], NETWORK_HALO)
        looks, row_correlation, column_correlation, noise_floor = maps.chunk(4, 1)
        estimated = Noise(looks, (row_correlation, column_correlation), noise_floor)
        if not self.given_looks:
            return estimated, estimated
        ratio = (self.given_looks / looks).clamp_min(1)
        weight = ((MIN_TEXTURE_RATIO - ratio) / (MIN_TEXTURE_RATIO - MAX_NOMINAL_RATIO)).clamp(0, 1)
        noise = estimated._replace(looks=self.given_looks, floor=weight * noise_floor)
        return noise, noise._replace(looks=self.given_looks / ratio**weight)

    def _predict_maps(self, intensity: Tensor) -> Tensor:
        is_cacheable = self.cache and intensity.is_cpu and not intensity.requires_grad
        cells = self.cache.get(_compute_digest(intensity)) if is_cacheable else None
        return _upsample_cells(_predict_cells(intensity) if cells is None else cells, intensity)


def estimate_noise_maps(intensity: Tensor, looks: float | None = None) -> Noise:
    """Estimate the noise of positive intensities of shape (batch, 1, height, width).

    NaN marks a missing pixel. A given `looks` replaces the estimated map.
    """
    return NoiseMapper(looks)(intensity)


def estimate_cell_noise(intensity: Tensor, cache: CellCache | None = None) -> Tensor:
    """Return the level, looks, two correlations and noise floor (rows) of each valid cell.

    `cache`, if given, receives the estimate of the image at unit mean, as a solver normalises it.
    """

    def predict_maps(tile: Tensor) -> Tensor:
        cells = _predict_cells(tile)
        if cache is not None:
            cache[_compute_digest(tile)] = cells
        return _upsample_cells(cells, tile)

    scale = float(intensity.nanmean(dtype=torch.float64).to(intensity.dtype))
    f = (intensity / scale).float()[None, None]
    maps = torch.cat([f, apply_tiled(predict_maps, [f], NETWORK_HALO)], 1).masked_fill(f.isnan(), 0)
    coverage = functional.avg_pool2d((~f.isnan()).float(), CELL_SIZE, ceil_mode=True).flatten()
    sums = functional.avg_pool2d(maps, CELL_SIZE, ceil_mode=True)[0].flatten(1)
    units = sums.new_tensor([scale, 1, 1, 1, scale], dtype=torch.float64)[:, None]
    return (sums / coverage)[:, coverage > 0] * units


def _predict_cells(intensity: Tensor) -> Tensor:
    with use_mixed_precision(intensity.device, intensity.numel() >= MIXED_PRECISION_MIN_PIXELS):
        cells: Tensor = load_noise_estimator(intensity.device)(intensity).to_channels()
    return cells


def _upsample_cells(cells: Tensor, like: Tensor) -> Tensor:
    return upsample_bilinear(cells, CELL_SIZE)[..., : like.shape[-2], : like.shape[-1]]


def _compute_digest(intensity: Tensor) -> bytes:
    digest = hashlib.blake2b(repr(intensity.shape).encode())
    digest.update(intensity.contiguous().numpy().data)
    return digest.digest()

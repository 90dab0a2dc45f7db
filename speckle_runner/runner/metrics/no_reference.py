"""Metrics and previews of a despeckled band that need no ground truth, computed tile by tile."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.models.noise import MAX_LOOKS
from speckle_runner.numerics.objective import sum_to_host
from speckle_runner.preprocessing.noise_estimation import BandNoise
from speckle_runner.runner.overview import DETAIL_SIZE, Overview

# Large enough to measure an ENL of 1,000.
ENL_CELL_SIZE = 32
HOMOGENEOUS_CELL_FRACTION = 0.1
MIN_VALID_FRACTION = 0.5
# About the width of a road, in pixels.
STRUCTURE_BLOCK_SIZE = 4


class NoReferenceMetrics:
    """Statistics of the ratio image f / u, ideally pure speckle with mean 1 and variance 1/L."""

    def __init__(
        self, shape: tuple[int, int], noise: BandNoise | None, has_preview: bool = True
    ) -> None:
        self._noise = noise
        self._block_size = STRUCTURE_BLOCK_SIZE * (noise.oversampling.factor if noise else 1)
        self._overview = Overview(shape, 2) if has_preview else None
        self._sums = np.zeros(5)
        self._cell_variances: list[Tensor] = []
        self._block_sums = np.zeros(2)

    def add_tile(self, f: Tensor, u: Tensor, row_offset: int, column_offset: int) -> None:
        """Add a tile's measured intensity `f` and estimate `u`, both with NaN at nodata."""
        ratio = f / u
        terms = (~f.isnan(), ratio, ratio.square(), f, u)
        self._sums += [sum_to_host(term.nansum(1)) for term in terms]
        pair = torch.stack([f, u])
        self._cell_variances.append(_compute_relative_variances(pair))
        self._block_sums += _sum_block_deviances(ratio, self._block_size)
        if self._overview:
            self._overview.write_tile(pair.numpy(), row_offset, column_offset)
            self._overview.update_detail(*_extract_detail(pair))

    def compute_columns(self) -> dict[str, float]:
        """Return the table columns.

        Both ENLs are pooled over the same cells: the most homogeneous 10 % of the input.
        `ratio_structure` is the deviance of the ratio's block means, relative to that of pure
        speckle. It is 0 if nothing was removed, and above 1 if scene structure was removed too.
        """
        pixel_count, ratio_sum, ratio_square_sum, input_sum, estimate_sum = self._sums
        columns = {}
        variances = torch.cat(self._cell_variances, 1)
        if variances.numel():
            cell_count = math.ceil(HOMOGENEOUS_CELL_FRACTION * variances.shape[1])
            homogeneous_cells = variances[0].argsort()[:cell_count]
            enl = 1 / variances[:, homogeneous_cells].mean(1).clamp_min(1 / MAX_LOOKS)
            columns["enl_before"], columns["enl_after"] = enl.tolist()
        columns["ratio_mean"] = ratio_mean = ratio_sum / pixel_count
        columns["ratio_variance"] = ratio_square_sum / pixel_count - ratio_mean**2
        deviance_sum, block_count = self._block_sums
        if self._noise and block_count:
            expected_deviance = self._noise.compute_block_mean_variance(STRUCTURE_BLOCK_SIZE)
            columns["ratio_structure"] = deviance_sum / block_count / expected_deviance
        return columns | {"mean_change": estimate_sum / input_sum - 1 if input_sum else 0.0}

    def render_previews(self) -> dict[str, np.ndarray]:
        """Return the input, the estimate and their ratio in dB, with a common contrast stretch."""
        if not self._overview:
            return {}
        views = {prefix: to_decibels(view) for prefix, view in self._overview.get_views().items()}
        estimates = np.concatenate([view[1].ravel() for view in views.values()])
        display_range = compute_display_range(estimates)
        return {
            prefix + label: preview
            for prefix, pair in views.items()
            for label, preview in zip(
                ("input", "estimate", "ratio"), stretch_pair(pair, *display_range), strict=True
            )
        }


def to_decibels(intensity: np.ndarray) -> np.ndarray:
    """Convert an intensity to dB, clipping it so that zero stays finite in float32."""
    decibels: np.ndarray = 10 * np.log10(intensity.clip(1e-37, None))
    return decibels


def compute_display_range(decibels: np.ndarray) -> tuple[float, float]:
    """Return the level of mid grey and the range from black to white, both in dB."""
    low, high = np.nanpercentile(decibels, [1, 99.5]) if not np.isnan(decibels).all() else (0, 0)
    return (low + high) / 2, max(high - low + 3, 12)


def stretch_pair(pair_db: np.ndarray, centre_db: float, range_db: float) -> list[np.ndarray]:
    """Map an input, its estimate and their ratio to grey levels; a ratio of 0 dB is mid grey."""
    before, after = pair_db
    offsets = (before - centre_db, after - centre_db, before - after)
    return [0.5 + offset / range_db for offset in offsets]


def _extract_detail(pair: Tensor) -> tuple[np.ndarray, float]:
    """Return the centre of a tile, and the contrast of its log estimate as a score."""
    row, column = (max(0, (length - DETAIL_SIZE) // 2) for length in pair.shape[1:])
    detail = pair[:, row : row + DETAIL_SIZE, column : column + DETAIL_SIZE]
    log_estimate = detail[1, ::4, ::4].log()
    return detail.numpy(), float((log_estimate - log_estimate.nanmean()).abs().nansum())


def _compute_relative_variances(pair: Tensor) -> Tensor:
    """Return var / mean² of f and u, (2, cells), where f is mostly valid and not constant."""
    row_count, column_count = (length // ENL_CELL_SIZE for length in pair.shape[1:])
    cells = pair[:, : row_count * ENL_CELL_SIZE, : column_count * ENL_CELL_SIZE]
    cells = cells.reshape(2, row_count, ENL_CELL_SIZE, column_count, ENL_CELL_SIZE).transpose(2, 3)
    cells = cells.reshape(2, row_count * column_count, ENL_CELL_SIZE**2)
    pixel_count = ENL_CELL_SIZE**2 - cells[0].isnan().sum(-1)
    means = cells.nansum(-1) / pixel_count
    variances = (cells / means[..., None]).sub_(1).square_().nansum(-1) / pixel_count
    is_mostly_valid = pixel_count >= MIN_VALID_FRACTION * ENL_CELL_SIZE**2
    return variances[:, is_mostly_valid & (variances[0] > 0)]


def _sum_block_deviances(ratio: Tensor, block_size: int) -> tuple[float, int]:
    """Return the summed Gamma deviance from 1 of the valid blocks' means, and the block count."""
    if min(ratio.shape) < block_size:
        return 0.0, 0
    means = functional.avg_pool2d(ratio[None], block_size)
    means = means[means > 0]
    return 2 * sum_to_host(means - 1 - means.log()), len(means)

"""The network that separates speckle from texture, and maps its looks, correlation and floor.

Log speckle has a negative skewness and texture does not, so convolutions extract features of the
noise distribution in each cell. Attention then pools the features of similar cells: over a large
area within one product, but not across the seam of a mosaic.
"""

import math
from typing import NamedTuple, override

import torch
from torch import Tensor, nn
from torch.nn import functional

from speckle_runner.models.noise import MAX_LOOKS
from speckle_runner.networks.pixel_shuffle import unshuffle_planes
from speckle_runner.networks.unet import Conv, ResidualBlock
from speckle_runner.numerics.filters import (
    apply_binomial_filter,
    compute_multiscale_means,
    upsample_bilinear,
)

CELL_SIZE = 8
WIDTH, KEY_SIZE, HEAD_COUNT = 64, 6, 2
# In cells. Their sum is 56 pixels, which is within a tile's halo.
POOLING_DILATIONS = (1, 2, 4)
# Below this mean absolute deviation of the log intensity, a cell has only rounding error.
MIN_LOG_DEVIATION = 1e-3


class CellNoise(NamedTuple):
    """The noise parameters of each cell, in the parametrisation that is trained."""

    log_looks: Tensor
    decorrelation: Tensor
    """-log(1 - ρ), in two channels: between adjacent rows, and between adjacent columns."""
    noise_floor: Tensor

    def to_channels(self) -> Tensor:
        """Stack the looks, the two correlations and the noise floor as channels."""
        correlation = -torch.expm1(-self.decorrelation.clamp_min(0))
        return torch.cat(
            [self.log_looks.exp().clamp_max(MAX_LOOKS), correlation, self.noise_floor], 1
        )


class NoiseEstimator(nn.Module):
    """Takes positive intensities of shape (batch, 1, height, width), with NaN at missing pixels.

    It receives only differences of logs, so scaling the input scales the noise floor alone.
    """

    def __init__(self) -> None:
        super().__init__()
        self.head = Conv(16, 64, 3)
        self.to_quarter = Conv(32, 48, 2, 2)
        self.quarter = ResidualBlock(48)
        self.to_cells = Conv(48, WIDTH, 2, 2)
        self.context = Conv(8, WIDTH, 3)
        self.cells = ResidualBlock(WIDTH)
        self.pooling = nn.ModuleList(AttentionPooling(dilation) for dilation in POOLING_DILATIONS)
        self.tail = Conv(WIDTH, 5, 1, gain=0.1)

    @override
    def forward(self, intensity: Tensor) -> CellNoise:
        height, width = intensity.shape[-2:]
        padding = (0, -width % CELL_SIZE, 0, -height % CELL_SIZE)
        pixels, context, level, coverage, is_constant = _build_features(
            functional.pad(intensity, padding, value=torch.nan)
        )
        # Filter outputs are multiplied, since variance, correlation and skewness are products.
        first, second = self.head(unshuffle_planes(pixels)).chunk(2, 1)
        x = self.quarter(self.to_quarter(second.clamp(-1, 3).mul_(first)))
        x = self.cells(self.to_cells(x) + self.context(_to_channels_last(context)))
        for pooling in self.pooling:
            x = pooling(x, level, coverage)
        # bfloat16 would quantise the looks in steps of 1 to 2 %.
        with torch.autocast(x.device.type, enabled=False):
            log_looks, rows, columns, floor_logit, log_weight = self.tail(x.float()).split(1, 1)
        noise_floor = _pool_noise_floor(level, floor_logit, log_weight, coverage)
        log_looks = 2 + 3 * log_looks
        if not self.training:  # No training example has a constant cell.
            log_looks = log_looks.masked_fill(is_constant, math.log(MAX_LOOKS))
        return CellNoise(log_looks, torch.cat([rows, columns], 1), noise_floor)


class AttentionPooling(nn.Module):
    """Each cell attends to its dilated 3 × 3 neighbourhood, by confidence and key similarity."""

    def __init__(self, dilation: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.keys = Conv(WIDTH, HEAD_COUNT * (1 + KEY_SIZE), 1, gain=0.2)
        self.hidden = Conv(2 * WIDTH + WIDTH // 4, 2 * WIDTH, 1, gain=1.4)
        self.out = Conv(2 * WIDTH, WIDTH, 1, gain=0.3)

    @override
    def forward(self, x: Tensor, level: Tensor, coverage: Tensor) -> Tensor:
        keys = torch.unflatten(_to_channels_first(self.keys(x).float()), 1, (HEAD_COUNT, -1))
        confidence, keys = keys[:, :, 0], keys[:, :, 1:]
        coverages = torch.stack(self._list_neighbors(coverage))
        distances = torch.stack(
            [(other - keys).square_().sum(2) for other in self._list_neighbors(keys)]
        )
        scores = (
            torch.stack(self._list_neighbors(confidence)) - distances + (coverages + 1e-6).log()
        )
        weights = scores.softmax(0)
        # A noise floor shows as a dependence of the features on the level.
        level_steps = (torch.stack(self._list_neighbors(level)) - level).clamp(-3, 3) * (
            coverages > 0
        )
        features = _to_channels_first(x.float())
        neighbors = self._list_neighbors(features)
        by_head = [torch.unflatten(other, 1, (HEAD_COUNT, -1)) for other in neighbors]
        pooled = _sum_products(by_head, weights[:, :, :, None]).flatten(1, 2)
        trend = _sum_products(
            [other[:, : WIDTH // 4] for other in neighbors], weights[:, :, :1] * level_steps
        )
        stacked = _to_channels_last(torch.cat([features, pooled, trend], 1))
        residual: Tensor = self.out(self.hidden(stacked).relu_())
        return stacked[:, WIDTH : 2 * WIDTH] + residual

    def _list_neighbors(self, cells: Tensor) -> list[Tensor]:
        """List the nine shifted copies of `cells`, zero-padded."""
        height, width = cells.shape[-2:]
        padded = functional.pad(cells, 4 * [self.dilation])
        offsets = (0, self.dilation, 2 * self.dilation)
        return [padded[..., r : r + height, c : c + width] for r in offsets for c in offsets]


def _sum_products(neighbors: list[Tensor], weights: Tensor) -> Tensor:
    total = neighbors[0] * weights[0]
    for neighbor, weight in zip(neighbors[1:], weights[1:], strict=True):
        total.addcmul_(neighbor, weight)
    return total


class _Features(NamedTuple):
    pixels: list[Tensor]
    """For each pixel: its normalised residuals, its darkness, and whether it is missing."""
    context: Tensor
    """For each cell, like the remaining fields: the residuals' size and skewness, and contrast."""
    level: Tensor
    """The mean log intensity."""
    coverage: Tensor
    """The fraction of valid pixels."""
    is_constant: Tensor


def _build_features(intensity: Tensor) -> _Features:
    valid_mask = ~intensity.isnan()
    validity = valid_mask.to(intensity.dtype)
    coverage = functional.avg_pool2d(validity, CELL_SIZE)
    cell_weights = (coverage + apply_binomial_filter(coverage) / 2).clamp_min(1e-6)

    def average_cells(values: Tensor) -> Tensor:
        sums = functional.avg_pool2d(values, CELL_SIZE)
        return (sums + apply_binomial_filter(sums) / 2) / cell_weights

    # The offset keeps zeros and clipped values from dominating the logs.
    local_mean = compute_multiscale_means(intensity.sqrt(), valid_mask, 2)[-1].square()
    logs = intensity.add(local_mean, alpha=0.02).log()
    means = compute_multiscale_means(logs, valid_mask, 3)
    residuals = (logs - torch.cat([means[0], means[2]], 1)).nan_to_num_(0)
    deviations = average_cells(residuals.abs()) + MIN_LOG_DEVIATION
    normalized = (residuals / upsample_bilinear(deviations, CELL_SIZE)).clamp_(-6, 6)
    darkness = (local_mean / local_mean.add(intensity, alpha=10)).nan_to_num_(0)
    pixels = [0.7 * normalized, 3 * darkness, 1 - validity]

    level = average_cells(logs.nan_to_num(0))
    coarse_levels = compute_multiscale_means(level, coverage > 0, 2)
    contrast = torch.cat([level - mean for mean in coarse_levels], 1).tanh()
    skewness = average_cells(normalized.pow(3)).asinh()
    context = torch.cat(
        [deviations.log() / 2 + 1, contrast, skewness, coverage, 3 * average_cells(darkness)], 1
    )
    is_constant = (deviations[:, 1:] < 1.5 * MIN_LOG_DEVIATION) & (coverage > 0.5)
    return _Features(pixels, context * (coverage > 0), level, coverage, is_constant)


def _pool_noise_floor(
    level: Tensor, floor_logit: Tensor, log_weight: Tensor, coverage: Tensor
) -> Tensor:
    """Average the cells' noise floors locally, favouring dark cells, which determine it best."""
    level = level.double()
    relative_floor = 3 * functional.softplus(2 * floor_logit - 3)
    weight = coverage * (log_weight.clamp(-8, 8) - level).exp()
    sums = torch.cat([weight * relative_floor * level.exp(), weight], 1)
    total, weight = apply_binomial_filter(apply_binomial_filter(sums), 2).chunk(2, 1)
    return (total / weight.clamp_min(1e-300)).float()


def _to_channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _to_channels_first(x: Tensor) -> Tensor:
    """Make a channels-last tensor contiguous, in two steps whose reads stay in the cache."""
    return x.transpose(1, 2).contiguous().transpose(1, 2).contiguous()

"""A mixture of local Gaussian models of a stack, one for each square cell of pixels.

A model is fitted to a window of cells. A pixel's likelihood under each nearby model weights that
model in the pixel's estimate, and the pixel in the model's next fit. The windows therefore stop at
edges of the phase, the level or the coherence.

Per-pixel values for each model have one of two layouts. By model, they are (rows, columns, window
height, window width). By cell, they are (rows, columns, models of the window, pixels of the cell).
"""

from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.numerics.filters import apply_binomial_filter
from speckle_runner.solvers.insar import linking

CELL_SIZE, WINDOW_CELLS = 4, 5
WINDOW_SIZE, MARGIN_CELLS = CELL_SIZE * WINDOW_CELLS, WINDOW_CELLS // 2
# The widths in pixels of the Gaussian weights of pixels in a fit, and of models in an estimate.
FIT_SIGMA, BLEND_SIGMA = 5.5, 4.5
# The factors of the negative log-likelihood in these two weights. An excess below the tolerance is
# sampling error.
FIT_SHARPNESS, BLEND_SHARPNESS, FIT_TOLERANCE = 1.0, 1.0, 1.0
# The cost per unit of difference between the log levels of a pixel and a model.
CONTRAST_WEIGHT = 0.5
# The likelihood is tempered for more images than this, because their models overfit.
MAX_UNTEMPERED_IMAGES = 12
# Smaller weights are negligible, and their products would be denormal, which is slow.
MIN_LOG_WEIGHT = -20.0
# The window samples that are processed together, which should fit in the processor's cache.
BATCH_ELEMENTS = 2**20


class Models(NamedTuple):
    """The fitted models. The first two axes are the rows and the columns of the cells."""

    phasors: Tensor
    """exp(i(θ - θ₀)), for each image."""
    precisions: Tensor
    """The inverse covariance matrix of the images, after the removal of their phases."""
    information: Tensor
    """Half the Fisher information of one look about each image's phase, given the others."""
    qualities: Tensor
    """The coherence of each image with the first, followed by the temporal coherence."""
    costs: Tensor
    """The negative log-likelihood of each pixel, by model."""


def split_cells(planes: Tensor) -> Tensor:
    """Convert (planes, height, width) to (rows, columns, planes, pixels of the cell)."""
    cells = planes.unfold(1, CELL_SIZE, CELL_SIZE).unfold(2, CELL_SIZE, CELL_SIZE)
    return cells.movedim(0, 2).flatten(-2)


def join_cells(cells: Tensor) -> Tensor:
    """Invert `split_cells`."""
    pixels = torch.unflatten(cells, -1, (CELL_SIZE, CELL_SIZE)).permute(2, 0, 3, 1, 4)
    return pixels.flatten(3).flatten(1, 2)


def _view_windows(planes: Tensor) -> Tensor:
    """View (planes, height, width) as (rows, columns, planes, window height, window width)."""
    padded = functional.pad(planes, 4 * [MARGIN_CELLS * CELL_SIZE])
    return padded.unfold(1, WINDOW_SIZE, CELL_SIZE).unfold(2, WINDOW_SIZE, CELL_SIZE).movedim(0, 2)


def _to_cell_layout(values: Tensor, fill: float) -> Tensor:
    """Rearrange values by model as values by cell, with `fill` for models outside the image."""
    rows, columns = values.shape[:2]
    blocks = values.reshape(rows, columns, WINDOW_CELLS, CELL_SIZE, WINDOW_CELLS, CELL_SIZE)
    padded = functional.pad(blocks, 8 * [0] + 4 * [MARGIN_CELLS], value=fill)
    shifted = [
        padded[i : i + rows, j : j + columns, -1 - i, :, -1 - j]
        for i, j in product(range(WINDOW_CELLS), repeat=2)
    ]
    return torch.stack(shifted, 2).flatten(-2)


def _compute_distance_cost(sigma: float, device: torch.device) -> Tensor:
    squares = (torch.arange(WINDOW_SIZE, device=device) - (WINDOW_SIZE - 1) / 2).square()
    return (squares[:, None] + squares) / (2 * sigma**2)


class Mixture:
    """The weights of pixels and models in one tile, whose sides are multiples of `CELL_SIZE`."""

    def __init__(self, log_level: Tensor, valid_mask: Tensor, redundancy: float) -> None:
        self.redundancy = redundancy
        self.valid, levels = _view_windows(torch.stack([valid_mask.float(), log_level])).unbind(2)
        centres = split_cells(log_level[None])[:, :, 0].median(-1).values
        self.contrast = (levels - centres[..., None, None]).abs_().mul_(CONTRAST_WEIGHT)
        self.fit_costs = self.contrast
        self.responsibilities = torch.empty(0, device=log_level.device)

    def fit(self, fields: Tensor) -> Models:
        """Fit the models to finite complex `fields` of shape (N, height, width), and reweight."""
        windows = _view_windows(torch.cat([fields.real, fields.imag]))
        costs = (self.contrast + self.fit_costs) + _compute_distance_cost(FIT_SIGMA, fields.device)
        weights = costs.neg_().clamp_min_(MIN_LOG_WEIGHT).exp_().mul_(self.valid)
        weights /= weights.sum((-2, -1), keepdim=True).clamp_min(1e-20)
        row_count = max(1, BATCH_ELEMENTS // windows[0].numel())
        batches = zip(
            *(torch.split(x, row_count) for x in (windows, weights, self.valid)), strict=True
        )
        models = Models(*map(torch.cat, zip(*(self._fit_rows(*b) for b in batches), strict=True)))
        temperature = max(1, len(fields) / MAX_UNTEMPERED_IMAGES) * self.redundancy**0.5
        costs = models.costs.div_(temperature).add_(self.contrast)
        distance = _compute_distance_cost(BLEND_SIGMA, fields.device)
        logits = _to_cell_layout(distance.add(costs, alpha=BLEND_SHARPNESS).neg_(), -torch.inf)
        self.responsibilities = (
            logits.sub_(logits.amax(2, True)).clamp_min_(MIN_LOG_WEIGHT).softmax(2)
        )
        expected = (self.responsibilities * _to_cell_layout(costs, 0)).sum(2, keepdim=True)
        excess = costs - _view_windows(join_cells(expected))[:, :, 0]
        self.fit_costs = excess.sub_(FIT_TOLERANCE).clamp_min_(0).mul_(FIT_SHARPNESS)
        return models

    def _fit_rows(self, windows: Tensor, weights: Tensor, valid: Tensor) -> Models:
        """Fit some rows of models. Real arithmetic on stacked parts is faster than complex."""
        samples, weights, size = windows.flatten(-2), weights.flatten(-2), windows.shape[2] // 2
        looks = 1 / (self.redundancy * weights.square().sum(-1).clamp_min(WINDOW_SIZE**-2))
        upper, lower = torch.split((samples * weights[..., None, :]) @ samples.mT, size, -2)
        correlations, amplitudes = linking.normalize_covariances(
            torch.complex(
                upper[..., :size] + lower[..., size:], lower[..., :size] - upper[..., size:]
            )
        )
        coherences = linking.estimate_coherences(correlations, looks)
        inverse, log_determinant = linking.invert_coherences(coherences, looks)
        phasors = linking.link_phases(correlations, coherences, inverse)
        precisions = inverse / (amplitudes[..., None] * amplitudes[..., None, :])
        form = precisions * (phasors[..., None] * phasors.conj()[..., None, :])
        real_form = torch.cat(
            [torch.cat([form.real, -form.imag], -1), torch.cat([form.imag, form.real], -1)], -2
        )
        costs = (real_form @ samples).mul_(samples).sum(-2)
        costs += (log_determinant + 2 * amplitudes.log().sum(-1))[..., None]
        total, count = apply_binomial_filter(torch.stack([costs.view_as(valid) * valid, valid]))
        products = inverse * coherences
        temporal_coherence = linking.compute_temporal_coherence(correlations, phasors)
        return Models(
            phasors,
            precisions,
            (products.diagonal(0, -2, -1) - products.sum(-1)).clamp_min(0),
            torch.cat([coherences[..., 0, :], temporal_coherence[..., None]], -1),
            total / count.clamp_min(1e-6),
        )

    def blend_pixels(self, values: Tensor) -> Tensor:
        """Average real per-model vectors for each pixel, giving (values, height, width)."""
        return join_cells(self._blend(values, self.responsibilities))

    def blend_cells(self, matrices: Tensor) -> Tensor:
        """Average per-model matrices for each cell, with the mean weights of its pixels."""
        weights = self.responsibilities.mean(-1, keepdim=True)
        return self._blend(matrices.flatten(2), weights).view_as(matrices)

    def _blend(self, values: Tensor, weights: Tensor) -> Tensor:
        padded = functional.pad(values, 2 * [0] + 4 * [MARGIN_CELLS])
        neighbours = padded.unfold(0, WINDOW_CELLS, 1).unfold(1, WINDOW_CELLS, 1)
        return torch.stack([v.flatten(-2) @ w for v, w in zip(neighbours, weights, strict=True)])

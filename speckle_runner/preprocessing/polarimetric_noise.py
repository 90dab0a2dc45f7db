"""Estimation of the looks and the speckle correlation from the shapes of covariance matrices.

Texture scales a matrix and speckle also changes its shape, so these estimates ignore texture. With
the local signature Σ of rank p, W = Σ⁻¹S / tr(Σ⁻¹S) has E tr(W²) = (L + p) / (L p + 1).
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.models.noise import MAX_LOOKS, Noise, threshold_correlation
from speckle_runner.models.wishart import add_relative_loading
from speckle_runner.numerics.filters import compute_multiscale_means
from speckle_runner.numerics.hermitian import compute_trace
from speckle_runner.numerics.hermitian_layout import list_elements

# A combination of channels this far below their powers, -40 dB, does not count towards the rank.
WHITENING_LOADING = 1e-4
# The statistics are means over cells. Their median over a window of cells rejects the edges of the
# signature, and keeps the seams of a mosaic.
CELL_SIZE, MEDIAN_CELL_COUNT = 4, 7
MIN_RANK = 1.5
# An estimate of 1 / L above this is that of rank-one matrices, within its error.
SINGLE_LOOK_LIMIT = 0.9


def estimate_looks_map(planes: Tensor, default: float) -> Tensor:
    """Estimate the looks of each pixel, from planes of shape (p², height, width).

    The result is `default` where the matrices have a single channel or no cross terms.
    """
    medians = _compute_inverse_looks(*_compute_shape_residuals(planes)).nan_to_num(1 / default)
    upsampled = functional.interpolate(medians[None, None], scale_factor=CELL_SIZE, mode="bilinear")
    return 1 / upsampled[0, 0, : planes.shape[1], : planes.shape[2]]


def estimate_shape_noise(samples: list[Tensor]) -> tuple[Noise, Tensor] | None:
    """Return the median noise of windows of planes, and the looks of their cells.

    Returns None if most matrices have a single channel or no cross terms.
    """
    inverse_looks, correlations, cell_count = [], [], 0
    for planes in samples:
        residuals, rank = _compute_shape_residuals(planes)
        inverse_looks.append(_compute_inverse_looks(residuals, rank).flatten())
        correlations.append(torch.stack([_correlate_neighbours(residuals, dim) for dim in (1, 2)]))
        cell_count += int(_average_cells(planes[0]).isfinite().sum())
    looks = 1 / torch.cat(inverse_looks)
    looks = looks[looks.isfinite()]
    if 2 * len(looks) <= cell_count:
        return None
    rows, columns = torch.cat(correlations, 1).nanmedian(1).values.nan_to_num().tolist()
    correlation = threshold_correlation(rows), threshold_correlation(columns)
    return Noise(float(looks.median()), correlation), looks


def _compute_shape_residuals(planes: Tensor) -> tuple[Tensor, Tensor]:
    """Return real planes whose squares sum to tr(W²) - 1 / p, and the rank p of the signature."""
    size, span = math.isqrt(len(planes)), compute_trace(planes)
    valid_mask = ~span.isnan()
    # The cap keeps a bright target from dominating the signature of its neighbourhood.
    level = compute_multiscale_means(span.log(), valid_mask, 2)[-1].exp()
    weighted = planes / torch.maximum(level, span / 4)
    signature = compute_multiscale_means(weighted, valid_mask.expand_as(planes), 3)[-1]
    loaded = _to_rows(add_relative_loading(signature, WHITENING_LOADING))
    sample, expected = _to_rows(planes / span), _to_rows(signature)
    # Gaussian elimination of the loaded signature is a congruence that whitens it.
    for k in range(size):
        for i in range(k + 1, size):
            factor = loaded[i][k] / loaded[k][k].real
            for rows in (loaded, sample, expected):
                rows[i] = [rows[i][j] - factor * rows[k][j] for j in range(size)]
                for row in rows:
                    row[i] = row[i] - factor.conj() * row[k]
    gains = [loaded[k][k].real.rsqrt() for k in range(size)]
    elements = list_elements(size)
    sample_planes, expected_planes = (
        torch.stack(
            [
                getattr(rows[i][j], part or "real")
                * (gains[i] * gains[j] * (2**0.5 if part else 1))
                for i, j, part in elements
            ]
        )
        for rows in (sample, expected)
    )
    rank = compute_trace(expected_planes)
    residuals = sample_planes / compute_trace(sample_planes) - expected_planes / rank
    cross_terms = planes[[index for index, element in enumerate(elements) if element.part]]
    is_informative = (rank > MIN_RANK) & (cross_terms != 0).any(0)
    return residuals.masked_fill_(~is_informative, torch.nan), rank


def _to_rows(planes: Tensor) -> list[list[Tensor]]:
    """Return the matrix as nested lists of planes, which are complex off the diagonal."""
    size = math.isqrt(len(planes))
    by_element = dict(zip(map(tuple, list_elements(size)), planes, strict=True))

    def get_entry(row: int, column: int) -> Tensor:
        if row == column:
            entry: Tensor = by_element[row, row, ""]
            return entry
        if row > column:
            return get_entry(column, row).conj()
        return torch.complex(by_element[row, column, "real"], by_element[row, column, "imag"])

    return [[get_entry(row, column) for column in range(size)] for row in range(size)]


def _compute_inverse_looks(residuals: Tensor, rank: Tensor) -> Tensor:
    """Solve the expectation of tr(W²) for 1 / L in each cell, and take the local median."""
    excess, rank = _average_cells(residuals.square().sum(0)), _average_cells(rank)
    inverse_looks = rank * excess / (rank - 1 / rank - excess)
    cells = functional.pad(inverse_looks, 4 * [MEDIAN_CELL_COUNT // 2], value=torch.nan)
    windows = cells.unfold(0, MEDIAN_CELL_COUNT, 1).unfold(1, MEDIAN_CELL_COUNT, 1)
    medians = windows.flatten(2).nanmedian(2).values.masked_fill(excess.isnan(), torch.nan)
    return medians.clamp_min(1 / MAX_LOOKS).masked_fill(medians > SINGLE_LOOK_LIMIT, 1)


def _correlate_neighbours(residuals: Tensor, dim: int) -> Tensor:
    """Return the lag-1 correlation of the residuals along `dim`, for each cell."""
    neighbours = residuals.roll(1, dim)
    neighbours.select(dim, 0).fill_(torch.nan)
    products = _average_cells((residuals * neighbours).sum(0))
    return (2 * products / _average_cells((residuals**2 + neighbours**2).sum(0))).flatten()


def _average_cells(values: Tensor) -> Tensor:
    """Average the valid pixels of each cell. A cell without any is NaN."""
    height, width = values.shape
    padded = functional.pad(
        values, (0, -width % CELL_SIZE, 0, -height % CELL_SIZE), value=torch.nan
    )
    return padded.reshape(len(padded) // CELL_SIZE, CELL_SIZE, -1, CELL_SIZE).nanmean((1, 3))

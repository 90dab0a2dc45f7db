"""Detection and decimation of scenes whose grid is finer than their resolution or sample spacing.

A line is a row or a column, depending on `dim`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from speckle_runner.numerics.filters import apply_box_filter, compute_multiscale_means

# Nearest-neighbour upsampling by a factor of 1.1 repeats this fraction of the lines.
MIN_REPEAT_FRACTION = 0.09
# If fewer values than this differ between adjacent lines, lines can be equal by chance.
MIN_CHANGE_COUNT = 8
# From lag 1 to lag 2, the mean absolute difference doubles in a perfectly smooth image and is
# constant in white speckle. Above this ratio, decimation by 2 loses no information.
SMOOTH_LAG_RATIO = 1.87
# Nearest-neighbour upsampling followed by warping leaves rotated blocks. For a block size of 3.5
# pixels, this fraction of adjacent pixels is equal. The same holds for fill and coarse
# quantisation, but only blocks have this many times as many unequal pairs at twice the lag.
BLOCK_EQUAL_FRACTION, BLOCK_LAG_RATIO = 0.65, 1.5
# The networks are trained down to 3 valid neighbours in a 7 x 7 window, and perform well with 8.
NEIGHBOURHOOD_SIZE, MIN_NEIGHBOUR_COUNT, TARGET_NEIGHBOUR_COUNT = 7, 3, 8
MAX_STRIDE, MAX_FACTOR, MIN_DECIMATED_LENGTH = 8, 16, 32

Upsampler = Callable[[np.ndarray], np.ndarray]
"""Interpolates an estimate from the decimated grid to the original grid."""


@dataclass(frozen=True)
class Oversampling:
    """The redundancy of a scene's grid. Each pair is ordered (rows, columns)."""

    repeats: tuple[float, float] = (1.0, 1.0)
    """The mean length of a run of identical lines."""
    strides: tuple[int, int] = (1, 1)
    """The decimation factor that applies once repeated lines are merged."""

    @classmethod
    def from_samples(cls, samples: Sequence[Tensor], is_clean: bool = False) -> Self:
        """Detect oversampling in intensity windows, with NaN for nodata.

        `is_clean` marks a scene with almost no speckle, whose smoothness is not oversampling.
        """
        repeats = _estimate_repeats(samples, 0), _estimate_repeats(samples, 1)
        merged = [cls(repeats).decimate(sample)[0] for sample in samples]
        min_stride = _find_sparse_stride(merged)
        if is_clean:
            return cls(repeats, (min_stride, min_stride))
        normalized = [_normalize_by_local_mean(sample) for sample in merged]
        row_stride, column_stride = (
            max(min_stride, _find_smooth_stride(merged, normalized, dim)) for dim in (0, 1)
        )
        return cls(repeats, (row_stride, column_stride))

    @property
    def factor(self) -> int:
        """The size of a decimated pixel in original pixels, along the more oversampled axis."""
        factors = (
            repeats * stride for repeats, stride in zip(self.repeats, self.strides, strict=True)
        )
        return min(round(max(factors)), MAX_FACTOR)

    def decimate(self, image: Tensor, reference: Tensor | None = None) -> tuple[Tensor, Upsampler]:
        """Return `image` without its redundant lines, and the upsampler back to its grid.

        If several images must keep the same lines, pass them stacked along the last axis of
        `reference`.
        """
        axis_coordinates = []
        for dim, (repeats, stride) in enumerate(zip(self.repeats, self.strides, strict=True)):
            if repeats == 1 and stride == 1:
                continue
            is_run_start = image.new_ones(image.shape[dim], dtype=torch.bool)
            if repeats > 1:
                change_counts = _count_changes(image if reference is None else reference, dim)
                is_run_start[1:] = change_counts != 0
                image = _merge_repeated_lines(image, is_run_start, dim)
            source_lines = _find_source_lines(image, stride, dim)
            image = _subsample_lines(image, stride, dim)
            run_indices = is_run_start.cumsum(0).numpy() - 1
            coordinates = np.interp(run_indices, source_lines, np.arange(len(source_lines)))
            axis_coordinates.append((dim, coordinates))

        def upsample_estimate(estimate: np.ndarray) -> np.ndarray:
            for dim, coordinates in axis_coordinates:
                estimate = _interpolate_axis(estimate, coordinates, dim)
            return estimate

        return image, upsample_estimate


def _count_changes(image: Tensor, dim: int) -> Tensor:
    """Count the values that differ between each pair of adjacent lines.

    Nodata is often masked after upsampling, so only pixels that are valid in both lines are
    compared. The count is -1 if there are none.
    """
    lines = image.movedim(dim, 0).flatten(1)
    valid_mask = ~(lines[1:].isnan() | lines[:-1].isnan())
    return torch.where(valid_mask.any(1), (valid_mask & (lines[1:] != lines[:-1])).sum(1), -1)


def _merge_repeated_lines(image: Tensor, is_run_start: Tensor, dim: int) -> Tensor:
    """Keep the first line of each run, and fill its missing pixels from the rest of the run."""
    starts = is_run_start.nonzero()[:, 0]
    ends = torch.cat([starts[1:], starts.new_tensor([len(is_run_start)])]) - 1
    offsets = range(int((ends - starts).max()) + 1)
    return _select_first_valid(
        image.index_select(dim, ends.minimum(starts + offset)) for offset in offsets
    )


def _subsample_lines(image: Tensor, stride: int, dim: int) -> Tensor:
    """Keep every `stride`th line, and fill its missing pixels from the nearest dropped lines."""
    length, radius = image.shape[dim], (stride - 1) // 2
    indices = torch.arange(0, length + radius, stride, device=image.device)
    offsets = sorted(range(-radius, stride - radius), key=abs)
    return _select_first_valid(
        image.index_select(dim, (indices + offset).clamp(0, length - 1)) for offset in offsets
    )


def _find_source_lines(image: Tensor, stride: int, dim: int) -> np.ndarray:
    """Return the median source index of each line that `_subsample_lines` returns.

    It differs from a multiple of `stride` if the valid pixels lie on an offset lattice.
    """
    indices = torch.arange(image.shape[dim], dtype=image.dtype, device=image.device)[:, None]
    source_lines = _subsample_lines(indices, stride, 0)[:, 0]
    if stride > 1 and (missing_mask := image.movedim(dim, 0).isnan()).any():
        valid_indices = torch.where(missing_mask, torch.nan, indices)
        medians = _subsample_lines(valid_indices, stride, 0).nanmedian(1).values
        source_lines = torch.where(medians.isnan(), source_lines, medians)
    return source_lines.numpy()


def _select_first_valid(candidates: Iterator[Tensor]) -> Tensor:
    """Return, for each element, the value of the first candidate that is not NaN."""
    result = next(candidates)
    while (missing := result.isnan()).any() and (candidate := next(candidates, None)) is not None:
        result = torch.where(missing, candidate, result)
    return result


def _find_sparse_stride(samples: Sequence[Tensor]) -> int:
    """Return the stride at which sparse valid pixels have enough valid neighbours."""

    def count_neighbours(stride: int) -> Tensor:
        densities = []
        for sample in samples:
            valid_mask = ~_subsample_lines(_subsample_lines(sample, stride, 0), stride, 1).isnan()
            density = apply_box_filter(valid_mask[None].float(), NEIGHBOURHOOD_SIZE)[0]
            densities.append(density[valid_mask])
        return torch.cat(densities).mean() * NEIGHBOURHOOD_SIZE**2 - 1

    is_dense = any(sample.isnan().float().mean() < 0.5 for sample in samples)
    if is_dense or count_neighbours(1) >= MIN_NEIGHBOUR_COUNT:
        return 1
    min_length, stride = min(min(sample.shape) for sample in samples), 1
    while (
        stride < MAX_STRIDE
        and min_length >= 2 * stride * NEIGHBOURHOOD_SIZE
        and count_neighbours(stride) < TARGET_NEIGHBOUR_COUNT
    ):
        stride *= 2
    return stride


def _estimate_repeats(samples: Sequence[Tensor], dim: int) -> float:
    """Return the mean length of the runs of identical lines, or 1 if repeats are rare.

    A run counts only if many values change at both ends, which excludes fill and noiseless scenes.
    """
    sample_run_lengths = []
    for sample in samples:
        change_counts = _count_changes(sample, dim)
        starts = change_counts.nonzero()[:, 0]
        is_significant = change_counts[starts] >= MIN_CHANGE_COUNT
        sample_run_lengths.append(starts.diff()[is_significant[1:] & is_significant[:-1]])
    run_lengths = torch.cat(sample_run_lengths).float()
    run_lengths = run_lengths[run_lengths <= MAX_FACTOR]
    if len(run_lengths) < MIN_CHANGE_COUNT or 1 - 1 / run_lengths.mean() < MIN_REPEAT_FRACTION:
        return 1.0
    return float(run_lengths.mean())


def _normalize_by_local_mean(image: Tensor) -> Tensor:
    return image / compute_multiscale_means(image.clamp_min(0), ~image.isnan(), 4)[-1]


def _find_smooth_stride(samples: Sequence[Tensor], normalized: Sequence[Tensor], dim: int) -> int:
    """Return the largest power-of-two stride that interpolated or blocky samples allow."""

    def compute_differences(images: Sequence[Tensor], lag: int) -> Tensor:
        transposed = (image.movedim(dim, 0) for image in images)
        return torch.cat([(lines[lag:] - lines[:-lag]).abs().flatten() for lines in transposed])

    def compute_unequal_fraction(lag: int) -> float:
        differences = compute_differences(samples, lag)
        return float((differences > 0).count_nonzero() / (differences >= 0).count_nonzero())

    def is_oversampled(lag: int) -> bool:
        near, far = (compute_differences(normalized, n).nanmean() for n in (lag, 2 * lag))
        if far > SMOOTH_LAG_RATIO * near:
            return True
        unequal_fraction = compute_unequal_fraction(lag)
        return (
            unequal_fraction < 1 - BLOCK_EQUAL_FRACTION
            and compute_unequal_fraction(2 * lag) > BLOCK_LAG_RATIO * unequal_fraction
        )

    max_length, stride = max(sample.shape[dim] for sample in normalized), 1
    while (
        stride < MAX_STRIDE
        and max_length >= 2 * stride * MIN_DECIMATED_LENGTH
        and is_oversampled(stride)
    ):
        stride *= 2
    return stride


def _interpolate_axis(values: np.ndarray, coordinates: np.ndarray, axis: int) -> np.ndarray:
    """Interpolate a 2-D array linearly at fractional indices along `axis`."""
    lower = coordinates.astype(int)
    upper = np.minimum(lower + 1, values.shape[axis] - 1)
    weight = np.expand_dims(coordinates - lower, 1 - axis).astype(values.dtype)
    result: np.ndarray = values.take(lower, axis) * (1 - weight) + values.take(upper, axis) * weight
    return result

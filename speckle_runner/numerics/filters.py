"""Low-pass filters and inpainting by normalised convolution, which skips missing samples."""

from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional


def apply_binomial_filter(values: Tensor, spacing: int = 1, axes: int = 2) -> Tensor:
    """Filter the last `axes` axes by [1, 2, 1] / 4, dilated by `spacing`, with zero padding."""
    for dim in range(-axes, 0):
        overlap = values.shape[dim] - spacing
        smoothed = values * 0.5
        if overlap > 0:
            smoothed.narrow(dim, spacing, overlap).add_(values.narrow(dim, 0, overlap), alpha=0.25)
            smoothed.narrow(dim, 0, overlap).add_(values.narrow(dim, spacing, overlap), alpha=0.25)
        values = smoothed
    return values


def apply_box_filter(planes: Tensor, side: int) -> Tensor:
    """Average over a square window with an odd `side`, with zero padding."""
    for size in ((side, 1), (1, side)):
        planes = functional.avg_pool2d(planes, size, 1, (size[0] // 2, size[1] // 2))
    return planes


def upsample_bilinear(cells: Tensor, factor: int) -> Tensor:
    """Enlarge (batch, channels, height, width) by an even `factor`, as `interpolate` does.

    Whole rows are blended at once, which is several times faster on a CPU.
    """
    padded = functional.pad(cells, (0, 0, 1, 1), mode="replicate")
    rows = functional.interpolate(padded.flatten(1, 2), scale_factor=factor, mode="linear")
    rows = torch.unflatten(rows, 1, (cells.shape[1], -1, 1))
    weights = torch.linspace(0.5, factor - 0.5, factor, dtype=rows.dtype, device=rows.device)
    blend = rows[:, :, :-1].addcmul(rows.diff(dim=2), weights[:, None], value=1 / factor)
    return blend.flatten(2, 3)[:, :, factor // 2 : -factor // 2]


def compute_multiscale_means(
    values: Tensor, valid_mask: Tensor, scale_count: int, axes: int = 2
) -> list[Tensor]:
    """Compute the means of the valid samples within radii 1, 3, 7, ..., 2**scale_count - 1.

    A window without valid samples takes the mean at the next scale, or zero at the last scale.
    """
    if values.is_cpu and valid_mask.all():  # On a GPU, this test would force a synchronisation.
        return _compute_unmasked_means(values, scale_count, axes)
    sums = [torch.stack([torch.where(valid_mask, values, 0), valid_mask.to(values.dtype)])]
    for scale in range(scale_count):
        sums.append(apply_binomial_filter(sums[-1], 2**scale, axes))
    means = [torch.zeros_like(values)]
    for total, weight in reversed(sums[1:]):
        # Without the lower bound, 0 / 0 would make the gradient NaN.
        mean = total / weight.clamp_min(torch.finfo(weight.dtype).tiny)
        means.append(torch.where(weight > 0, mean, means[-1]))
    return means[:0:-1]


def compute_local_mean(values: Tensor, scale_count: int) -> Tensor:
    """Compute the mean within 2**scale_count - 1 pixels, ignoring NaN."""
    return compute_multiscale_means(values, ~values.isnan(), scale_count)[-1]


def _compute_unmasked_means(values: Tensor, scale_count: int, axes: int) -> list[Tensor]:
    """Compute the means when no sample is missing, in which case the weights are separable."""
    axis_weights = {dim: values.new_ones(values.shape[dim]) for dim in range(-axes, 0)}
    means = []
    for scale in range(scale_count):
        values = apply_binomial_filter(values, 2**scale, axes)
        axis_weights = {
            dim: apply_binomial_filter(weights, 2**scale, 1)
            for dim, weights in axis_weights.items()
        }
        first, *others = (
            weights.reciprocal().view(-1, *[1] * (-1 - dim))
            for dim, weights in axis_weights.items()
        )
        means.append(reduce(Tensor.mul_, others, values * first))
    return means


def inpaint_multiscale(values: Tensor, valid_mask: Tensor) -> Tensor:
    """Fill missing pixels from a blend of all scales.

    Unlike `fill_missing`, this leaves no block artefacts in large gaps.
    """
    sums = torch.stack([torch.where(valid_mask, values, 0), valid_mask.to(values.dtype)])
    blend = torch.zeros_like(sums)
    for scale in range(max(values.shape).bit_length()):
        sums = apply_binomial_filter(sums, 2**scale)
        blend.add_(sums, alpha=8.0**-scale)
    return torch.where(valid_mask, values, blend[0] / blend[1])


def fill_missing(values: Tensor, valid_mask: Tensor, axes: int | None = None) -> Tensor:
    """Replace each missing sample with the mean of the nearest valid ones, at any distance."""
    if valid_mask.all():
        return values
    scale_count = max(values.shape).bit_length()
    means = compute_multiscale_means(values, valid_mask, scale_count, axes or values.ndim)[0]
    return torch.where(valid_mask, values, means)

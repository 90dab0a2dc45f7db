"""Conversions between image planes and channels-last tensors at half their resolution.

They equal `pixel_unshuffle` and `pixel_shuffle` followed by a change of the memory format, and are
several times faster on a CPU: each transposition stays within one row, which fits in the cache, and
moves two adjacent pixels as one complex number.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def unshuffle_planes(planes: Sequence[Tensor]) -> Tensor:
    """Convert tensors of shape (batch, c, 2h, 2w) to one channels-last (batch, 4 Σc, h, w)."""
    rows = torch.cat([torch.unflatten(x, 2, (-1, 2)).transpose(1, 2) for x in planes], 2)
    pairs = _view_pixel_pairs(torch.unflatten(rows.flatten(2, 3), 3, (-1, 2)))
    return torch.view_as_real(pairs.transpose(2, 3).contiguous()).flatten(3).permute(0, 3, 1, 2)


def shuffle_channels(x: Tensor) -> Tensor:
    """Convert a channels-last (batch, 4c, h, w) to a contiguous (batch, c, 2h, 2w)."""
    batch, _, height, width = x.shape
    pairs = _view_pixel_pairs(torch.unflatten(x.permute(0, 2, 3, 1), 3, (-1, 2)))
    rows = torch.view_as_real(pairs.transpose(2, 3).contiguous()).view(batch, height, -1, 4 * width)
    return rows.transpose(1, 2).reshape(batch, -1, 2 * height, 2 * width)


def _view_pixel_pairs(x: Tensor) -> Tensor:
    """View the last axis, of length 2, as a complex number, which bfloat16 does not have."""
    return torch.view_as_complex(x.to(torch.promote_types(x.dtype, torch.float32)).contiguous())

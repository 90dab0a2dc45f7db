"""One slice of a volume, with access to its neighbours."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from speckle_runner.models.gamma import GammaProblem
from speckle_runner.models.noise import Noise


class SolvedSlice(NamedTuple):
    """A slice that was despeckled alone. All tensors have the shape (height, width)."""

    f: Tensor
    noise: Noise
    pilot: Tensor
    """The estimate from this slice alone."""


@dataclass(frozen=True)
class SliceProblem:
    """One tile of one slice. The slices of a tile are solved in order, and share `cache`."""

    center: GammaProblem
    index: int
    read_slice: Callable[[int], GammaProblem | None]
    """Return the same tile of a slice, or None if it is outside the volume or is all nodata."""
    cache: dict[int, SolvedSlice | None]

    def to(self, device: torch.device) -> Self:
        """Return the problem with `center` on `device`. The solver moves the other slices."""
        return replace(self, center=self.center.to(device))

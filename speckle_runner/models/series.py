"""The time series model f_t = u_t ⊙ η_t, for co-registered acquisitions with similar u_t."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import cast

import torch

from speckle_runner.models.gamma import GammaProblem


class AcquisitionStack:
    """The acquisitions of one tile, read lazily so that memory is independent of their number."""

    def __init__(self, read_acquisitions: Callable[[], Iterator["AcquisitionProblem"]]) -> None:
        self._read_acquisitions = read_acquisitions
        self._cache: dict[str, object] = {}

    def iter_acquisitions(self, device: torch.device) -> Iterator["AcquisitionProblem"]:
        """Yield on `device` each distinct acquisition that has valid data in the tile."""
        return (acquisition.to(device) for acquisition in self._read_acquisitions())

    def get_or_compute[T](self, name: str, compute: Callable[[], T]) -> T:
        """Return a result that all acquisitions share, calling `compute` on the first request."""
        if name not in self._cache:
            self._cache[name] = compute()
        return cast(T, self._cache[name])


@dataclass(frozen=True)
class AcquisitionProblem(GammaProblem):
    """One acquisition, with the stack that contains it."""

    stack: AcquisitionStack
    key: Hashable
    """An identifier that is equal for duplicates of one acquisition."""

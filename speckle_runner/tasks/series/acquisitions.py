"""The acquisitions of a series on their common grid, read one tile at a time."""

import hashlib
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from speckle_runner.io.series.grid import intersect_windows
from speckle_runner.io.source import Patch, Window
from speckle_runner.models.gamma import GammaProblem
from speckle_runner.models.series import AcquisitionProblem, AcquisitionStack
from speckle_runner.preprocessing.oversampling import Oversampling, Upsampler
from speckle_runner.tasks.case import Case
from speckle_runner.tasks.scene import BandGroup

# The size of the cache of one tile's acquisitions between a solver's passes: 19 acquisitions of a
# full CPU tile. Further acquisitions are read again in each pass.
MAX_CACHE_BYTES = 2**26


@dataclass(frozen=True, eq=False)
class Acquisition:
    """One band of one file of a series."""

    name: str
    group: BandGroup
    """The band as a single scene, whose windows are relative to `extent`."""
    extent: Window

    def read(self, window: Window) -> Patch:
        """Read a window of the common grid, with nodata outside `extent`."""
        overlap = intersect_windows(window, self.extent)
        if overlap == window:
            return self.group.read(window.relative_to(self.extent))
        if overlap is None:
            return Patch(np.full(window.shape, np.nan, np.float32))
        values, zero_fill_mask, static_values = self.group.read(overlap.relative_to(self.extent))
        padding = [
            (inner.start - outer.start, outer.stop - inner.stop)
            for inner, outer in zip(overlap, window, strict=True)
        ]
        if static_values is not None:
            static_values = np.pad(static_values, padding, constant_values=np.nan)
        return Patch(
            np.pad(values, padding, constant_values=np.nan),
            None if zero_fill_mask is None else np.pad(zero_fill_mask, padding),
            static_values,
        )

    def read_problem(self, window: Window) -> GammaProblem | None:
        """Read `window` as a problem, or return None if it has no valid pixel."""
        values = self.read(window).values
        if np.isnan(values).all():
            return None
        problem = self.group.build_case(values).problem
        assert isinstance(problem, GammaProblem)
        return problem


class SeriesTile:
    """One window of all acquisitions of a series, read lazily."""

    def __init__(
        self, acquisitions: Sequence[Acquisition], window: Window, oversampling: Oversampling
    ) -> None:
        self._acquisitions, self._window, self._oversampling = acquisitions, window, oversampling
        self._cache: dict[Acquisition, GammaProblem] = {}
        self._digests: dict[Acquisition, bytes | None] = {}
        # A strong reference would form a cycle, which keeps each finished tile in memory until
        # the next garbage collection.
        self.stack = AcquisitionStack(partial(SeriesTile._iterate_problems, weakref.proxy(self)))

    def attach_stack(self, acquisition: Acquisition, case: Case) -> Case:
        """Return the `case` of `acquisition` with access to the other acquisitions."""
        assert isinstance(case.problem, GammaProblem)
        digest = self._get_digest(acquisition, case.problem)
        problem, upsample = self._link_problem(case.problem, digest)
        return replace(case, problem=problem, enlarge=upsample)

    def _iterate_problems(self) -> Iterator[AcquisitionProblem]:
        return (self._link_problem(problem, key)[0] for key, problem in self._iterate_distinct())

    def _iterate_distinct(self) -> Iterator[tuple[bytes | None, GammaProblem]]:
        """Yield the digest and the problem of each acquisition, except empty and duplicate ones."""
        seen: set[bytes | None] = {None}
        for acquisition in self._acquisitions:
            if acquisition in self._digests and self._digests[acquisition] in seen:
                continue
            problem = self._cache.get(acquisition) or acquisition.read_problem(self._window)
            if (digest := self._get_digest(acquisition, problem)) not in seen and problem:
                seen.add(digest)
                if (len(self._cache) + 1) * problem.f.nbytes <= MAX_CACHE_BYTES:
                    self._cache[acquisition] = problem
                yield digest, problem

    def _get_digest(self, acquisition: Acquisition, problem: GammaProblem | None) -> bytes | None:
        """Return the SHA-256 of the acquisition's values, or None if it is empty in this tile."""
        if acquisition not in self._digests:
            values = None if problem is None else problem.f.numpy().tobytes()
            self._digests[acquisition] = values and hashlib.sha256(values).digest()
        return self._digests[acquisition]

    def _link_problem(
        self, problem: GammaProblem, digest: bytes | None
    ) -> tuple[AcquisitionProblem, Upsampler]:
        f, upsample = self._oversampling.decimate(problem.f, self._decimation_reference)
        linked = AcquisitionProblem(
            f, problem.noise, None, problem.noise_mapper, self.stack, digest
        )
        return linked, upsample

    @cached_property
    def _decimation_reference(self) -> Tensor | None:
        """All acquisitions, so that each drops the same repeated lines regardless of its nodata."""
        if self._oversampling.repeats == (1, 1):
            return None
        return torch.stack([problem.f for _, problem in self._iterate_distinct()], -1)


class TileCache:
    """A cache of the most recent `SeriesTile`. The acquisitions of a tile are solved in a row."""

    def __init__(self) -> None:
        self._key: object = None

    def attach_stack(
        self,
        acquisitions: Sequence[Acquisition],
        oversampling: Oversampling,
        acquisition: Acquisition,
        case: Case,
        window: Window,
    ) -> Case:
        """Implement `BandGroup.attach_stack`, given the first three arguments."""
        if self._key != (key := (acquisitions[0], window)):
            self._key, self._tile = key, SeriesTile(acquisitions, window, oversampling)
        return self._tile.attach_stack(acquisition, case)

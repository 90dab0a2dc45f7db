"""Linking of the bands of a scene as the slices of a volume, for `task.volume=true`."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from speckle_runner.io.arrays.source import MAX_BANDS, ArraySource
from speckle_runner.io.series.discovery import get_series_keys
from speckle_runner.io.source import Source, Window
from speckle_runner.models.gamma import GammaProblem
from speckle_runner.models.volume import SliceProblem, SolvedSlice
from speckle_runner.preprocessing.band_analysis import BandProperties
from speckle_runner.settings.tasks import Sar
from speckle_runner.tasks.case import Case
from speckle_runner.tasks.scene import BandGroup


def resolve_slice_axis(settings: Sar, shape: tuple[int, ...]) -> int | None:
    """Return the `band_axis` of an array. A volume's is the first, or a short last one."""
    if settings.band_axis is not None or not settings.volume or len(shape) < 3:
        return settings.band_axis
    return None if shape[-1] <= MAX_BANDS < min(shape[-3:-1]) else 0


def unify_oversampling(properties: dict[int, BandProperties]) -> dict[int, BandProperties]:
    """Give every slice the median oversampling, so that their problems share one grid."""
    ordered = sorted(properties.values(), key=lambda band: band.noise.oversampling.factor)
    return {
        index: replace(
            band,
            noise=replace(band.noise, oversampling=ordered[len(ordered) // 2].noise.oversampling),
        )
        for index, band in properties.items()
    }


def link_slices(
    groups: Sequence[BandGroup], source: Source, bands: Sequence[int]
) -> list[BandGroup]:
    """Give each group its neighbours, and order the groups by volume.

    `bands` are the source's indices of the result's bands. Colour channels, polarisations and the
    leading axes of an array each form a volume of their own.
    """
    keys: Sequence[Hashable] = get_series_keys(source, bands, is_single_acquisition=False)
    if isinstance(source, ArraySource) and source.layout.band_axis is None:
        keys = [band // (1, *source.layout.band_shape)[-1] for band in bands]
    volumes: dict[Hashable, list[BandGroup]] = {}
    for group in groups:
        volumes.setdefault(keys[group.bands[0]], []).append(group)
    cache = _SliceCache()
    return [
        replace(group, attach_stack=partial(cache.attach_slices, volume, index))
        if len(volume) > 1
        else group
        for volume in volumes.values()
        for index, group in enumerate(volume)
    ]


class _SliceCache:
    """Holds the solved slices of the most recent tile and volume."""

    def __init__(self) -> None:
        self._key: object = None
        self._slices: dict[int, SolvedSlice | None] = {}

    def attach_slices(
        self, volume: Sequence[BandGroup], index: int, case: Case, window: Window
    ) -> Case:
        if self._key != (key := (id(volume), window)):
            self._key, self._slices = key, {}
        assert isinstance(case.problem, GammaProblem)
        read_slice = partial(_read_slice, volume, window)
        return replace(case, problem=SliceProblem(case.problem, index, read_slice, self._slices))


def _read_slice(volume: Sequence[BandGroup], window: Window, index: int) -> GammaProblem | None:
    if not 0 <= index < len(volume) or np.isnan(values := volume[index].read(window).values).all():
        return None
    problem = volume[index].build_case(values).problem
    assert isinstance(problem, GammaProblem)
    return problem

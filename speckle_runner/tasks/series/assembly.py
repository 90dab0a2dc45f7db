"""Assembly of analysed files into one scene, which has one band group per acquisition."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from speckle_runner.io.series.discovery import DEFAULT_SERIES_NAME, SeriesKey, get_series_keys
from speckle_runner.io.series.grid import intersect_windows
from speckle_runner.io.series.maps import open_map_sink
from speckle_runner.io.series.times import (
    TimeCandidates,
    assign_date_indices,
    list_time_candidates,
    select_times,
)
from speckle_runner.io.source import Window
from speckle_runner.models.problem import Diagnostics
from speckle_runner.preprocessing.band_analysis import (
    BandAnalysis,
)
from speckle_runner.preprocessing.classification.roles import format_band_label
from speckle_runner.preprocessing.oversampling import Oversampling
from speckle_runner.tasks import sar
from speckle_runner.tasks.scene import BandGroup, DerivedBand, Scene
from speckle_runner.tasks.series.acquisitions import Acquisition, TileCache
from speckle_runner.tasks.series.analysis import SeriesFile
from speckle_runner.tasks.series.registration import find_misregistered
from speckle_runner.tasks.series.sinks import (
    list_output_paths,
    open_interval_sinks,
    open_series_sink,
)

logger = logging.getLogger(__name__)

MAX_LISTED_NAMES = 4


class SeriesMember(NamedTuple):
    """An acquisition, with its band group on the common grid."""

    acquisition: Acquisition
    group: BandGroup
    time_candidates: TimeCandidates

    def update_group(self, columns: Diagnostics, **fields: Any) -> "SeriesMember":
        """Return a copy whose group has additional table columns and other values of `fields`."""
        diagnostics = {**self.group.diagnostics, **columns}
        return self._replace(group=replace(self.group, diagnostics=diagnostics, **fields))


def assemble_scene(
    files: Sequence[SeriesFile],
    shape: tuple[int, int],
    verify_registration: bool,
    has_file_per_acquisition: bool = False,
    misregistered_bands: Collection[int] = (),
) -> Scene:
    """Merge the `sar` scenes of `files` on the common grid, and link each series' acquisitions.

    `misregistered_bands` holds the result of an earlier registration check, as band indices.
    """
    scenes = [
        sar.build_analyzed_scene(file.reader, _disable_decimation(file.analysis)) for file in files
    ]
    band_offsets = [0, *accumulate(len(file.reader.selection.bands) for file in files)]
    series: dict[SeriesKey, list[SeriesMember]] = {}
    derived_bands = []
    for file, scene, band_offset in zip(files, scenes, band_offsets, strict=False):
        reader = file.reader
        bands = [reader.selection.bands[group.bands[0]] for group in scene.groups]
        keys = get_series_keys(reader.source, bands, has_file_per_acquisition)
        for band, key, group in zip(bands, keys, scene.groups, strict=True):
            label = format_band_label(reader, band) if reader.source.band_count > 1 else ""
            acquisition = Acquisition(f"{file.name} {label}".strip(), group, file.extent)
            columns = {"image": file.name, "band": label, **group.diagnostics, **scene.diagnostics}
            aligned_group = BandGroup(
                [band_offset + group.bands[0]],
                acquisition.read,
                group.build_case,
                diagnostics={name: value for name, value in columns.items() if value != ""},
                noise=file.analysis.bands[band].noise,
                is_registered=band_offset + group.bands[0] not in misregistered_bands,
            )
            times = list_time_candidates(reader.source, band, file.name)
            series.setdefault(key, []).append(SeriesMember(acquisition, aligned_group, times))
        derived_bands += [
            _translate_derived_band(derived, file.extent, band_offset)
            for derived in scene.derived_bands
        ]
    tile_cache = TileCache()
    groups: list[BandGroup] = []
    for label, members in zip(_make_labels(list(series)), series.values(), strict=True):
        members = _order_members(members)
        if verify_registration:
            members = list(_mark_misregistered(members))
        groups += _link_acquisitions(members, label, tile_cache)
    copied_files = [
        f"{file.name}, {scene.diagnostics['passed_through']}"
        for file, scene in zip(files, scenes, strict=True)
        if not scene.groups
    ]
    # The common grid, in the pixels of the first file.
    grid = Window.from_shape(shape).relative_to(files[0].extent)
    grid = grid.to_absolute(files[0].reader.selection.window)
    return Scene(
        shape,
        groups,
        partial(open_series_sink, files, scenes),
        scenes[0].suffix,
        derived_bands=derived_bands,
        is_tiled=True,
        diagnostics={"copied": format_names(copied_files)} if copied_files else {},
        open_interval_sinks=partial(open_interval_sinks, files, scenes),
        list_output_paths=partial(list_output_paths, files, scenes),
        recorder_type="series",
        open_map_sink=partial(open_map_sink, files[0].reader.source, grid),
        map_domain=files[0].reader.settings.output_domain,
    )


def _disable_decimation(analysis: BandAnalysis) -> BandAnalysis:
    """Clear the per-band oversampling, because `SeriesTile` decimates all acquisitions alike."""
    bands = {
        index: replace(band, noise=replace(band.noise, oversampling=Oversampling()))
        for index, band in analysis.bands.items()
    }
    return analysis._replace(bands=bands)


def _make_labels(keys: list[SeriesKey]) -> list[str]:
    """Label each series by its name, and append numbers if the names are not unique."""
    names = [key.name for key in keys]
    if len(keys) == 1 or (all(names) and len(set(names)) == len(names)):
        return names
    return [f"{name or DEFAULT_SERIES_NAME}-{number}" for number, name in enumerate(names, 1)]


def _order_members(members: list[SeriesMember]) -> list[SeriesMember]:
    """Sort the acquisitions of one series by time, if it is known, and number their dates."""
    if not (times := select_times([member.time_candidates for member in members])):
        return [member.update_group({}, date_index=index) for index, member in enumerate(members)]
    order = sorted(range(len(members)), key=times.__getitem__)
    date_indices = assign_date_indices([times[index] for index in order])
    return [
        members[index].update_group({"time": times[index].isoformat()}, date_index=date_index)
        for index, date_index in zip(order, date_indices, strict=True)
    ]


def _mark_misregistered(members: list[SeriesMember]) -> Iterator[SeriesMember]:
    shifts = find_misregistered([member.acquisition for member in members])
    for member in members:
        if shift := shifts.get(member.acquisition):
            note = f"{shift}; despeckled separately"
            logger.warning("%s: %s", member.acquisition.name, note)
            member = member.update_group({"registration": note}, is_registered=False)
        yield member


def _link_acquisitions(
    members: list[SeriesMember], label: str, tile_cache: TileCache
) -> Iterator[BandGroup]:
    """Give each band group of one series its stack and the series' median oversampling."""
    registered = [member.acquisition for member in members if member.group.is_registered]
    noises = [member.group.noise for member in members if member.group.noise]
    by_factor = sorted(noises, key=lambda noise: noise.oversampling.factor)
    oversampling = by_factor[(len(by_factor) - 1) // 2].oversampling
    separate_cache = TileCache()
    for (acquisition, group, _), noise in zip(members, noises, strict=True):
        # A separate cache, so that a misregistered acquisition does not evict the shared tile.
        cache, stack = (
            (tile_cache, registered) if group.is_registered else (separate_cache, [acquisition])
        )
        attach_stack = partial(cache.attach_stack, stack, oversampling, acquisition)
        noise = replace(noise, oversampling=oversampling)
        yield replace(group, label=label, attach_stack=attach_stack, noise=noise)


def _translate_derived_band(band: DerivedBand, extent: Window, band_offset: int) -> DerivedBand:
    """Convert a file's derived band to the pixel and band indices of the whole series."""

    def compute_band(window: Window, *inputs: np.ndarray) -> np.ndarray:
        if (overlap := intersect_windows(window, extent)) is None:
            return np.full(window.shape, np.nan, np.float32)
        inner = overlap.relative_to(window)
        values = band.compute(overlap.relative_to(extent), *(array[inner] for array in inputs))
        padded = np.full(window.shape, np.nan, values.dtype)
        padded[inner] = values
        return padded

    input_bands = [band_offset + index for index in band.input_bands]
    return DerivedBand(band_offset + band.band, compute_band, input_bands)


def format_names(names: Sequence[str]) -> str:
    """Join the first `MAX_LISTED_NAMES` names, and count the others."""
    suffix = f" and {len(names) - MAX_LISTED_NAMES} more" if len(names) > MAX_LISTED_NAMES else ""
    return "; ".join(names[:MAX_LISTED_NAMES]) + suffix

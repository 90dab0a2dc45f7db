"""The form of a radar scene's result: the keys `task.output_*`, and its footprint."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from speckle_runner.errors import ParameterError
from speckle_runner.io.interval_sinks import IntervalSinks, open_interval_sinks
from speckle_runner.io.source import BandSelection, Patch, Sink, Source, Window
from speckle_runner.preprocessing.band_analysis import BandProperties
from speckle_runner.preprocessing.band_reader import BandReader, get_selected_window
from speckle_runner.preprocessing.radiometry.domains import Domain, from_intensity, to_intensity
from speckle_runner.settings.tasks import Sar
from speckle_runner.tasks.scene import Scene


class _ConvertingSink(NamedTuple):
    """A sink that converts some bands from their domain and scale in the source."""

    sink: Sink
    source_domains: Mapping[int, Domain]
    """By index in the result."""
    scale: float
    output_domain: str

    def write(self, index: int, window: Window, patch: Patch) -> None:
        if (domain := self.source_domains.get(index)) is not None:
            values = patch.values * self.scale
            if domain != self.output_domain:
                with np.errstate(invalid="ignore"):
                    values = from_intensity(to_intensity(values, domain), self.output_domain)
            # Zero fill stays NaN, because it would read as 0 dB. A copied zero has no dB value.
            patch = Patch(np.where(np.isinf(values), np.nan, values))
        self.sink.write(index, window, patch)


def apply_output_format(
    scene: Scene,
    reader: BandReader,
    selection: BandSelection,
    properties: Mapping[int, BandProperties],
) -> Scene:
    """Return `scene` with sinks that write `task.output_domain` and each band's looks.

    The settings that apply after solving, to the finished file, are validated here, before it.
    """
    source, settings = reader.source, reader.settings
    _check_export_settings(reader, selection)
    looks = {band: float(properties[band].noise.summary.looks) for band in properties}
    selection = selection._replace(looks=looks)
    wrap: Callable[[Sink], Sink] | None = None
    if output_domain := settings.output_domain:
        domains = {
            index: properties[band].domain
            for index, band in enumerate(selection.bands)
            if band in properties
        }
        if any(str(domain) == "log" for domain in domains.values()):
            reason = "cannot convert log-compressed values, whose scale is unknown"
            raise ParameterError("task.output_domain", output_domain, reason)
        signed = set(selection.signed) - set(properties)
        selection = selection._replace(
            signed=signed | set(properties if output_domain == "db" else ()),
            domains=dict.fromkeys(properties, output_domain),
        )
        wrap = partial(
            _ConvertingSink,
            source_domains=domains,
            scale=settings.scale,
            output_domain=output_domain,
        )

    @contextmanager
    def open_sink(path: Path) -> Iterator[Sink]:
        with source.open_sink(path, selection) as sink:
            yield wrap(sink) if wrap else sink

    @contextmanager
    def open_bound_sinks(stem: Path) -> Iterator[IntervalSinks]:
        with open_interval_sinks(stem, source, selection) as sinks:
            yield (
                sinks._replace(lower=wrap(sinks.lower), upper=wrap(sinks.upper)) if wrap else sinks
            )

    return replace(scene, open_sink=open_sink, open_interval_sinks=open_bound_sinks)


def add_footprint(scene: Scene, source: Source, settings: Sar) -> Scene:
    """Add the column `footprint` if `source` is georeferenced, and `window` for `task.bbox`."""
    if not (source.get_geotransform() or source.get_control_points()):
        return scene
    from speckle_runner.io.gdal.map_coordinates import format_footprint

    rows, columns = window = get_selected_window(settings, source.shape, source)
    diagnostics = dict(scene.diagnostics)
    if footprint := format_footprint(source, window):
        diagnostics["footprint"] = footprint
    if settings.bbox:
        diagnostics["window"] = (
            f"[{columns.start},{rows.start},{window.shape[1]},{window.shape[0]}]"
        )
    return replace(scene, diagnostics=diagnostics)


def _check_export_settings(reader: BandReader, selection: BandSelection) -> None:
    source, settings = reader.source, reader.settings
    keys = {*settings.export_keys} & {*settings.get_non_default_keys()}
    if keys and (source.suffix != ".tif" or hasattr(source, "layout")):
        reason = "requires a GeoTIFF result, but this input keeps its own format"
        raise ParameterError(f"task.{min(keys)}", getattr(settings, min(keys)), reason)
    if settings.output_dtype == "int16" and selection.copied:
        reason = "stores dB, but some bands are not backscatter; exclude them with task.bands"
        raise ParameterError("task.output_dtype", "int16", reason)
    if settings.output_crs or settings.output_pixel_size:
        from speckle_runner.io.gdal.export import compute_target_grid
        from speckle_runner.io.gdal.map_coordinates import PixelGrid

        grid = PixelGrid.from_source(source)
        compute_target_grid(grid, selection.window, settings.output_crs, settings.output_pixel_size)

"""Sinks that replace the input bands of a raster or a container with matrix elements."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np

from speckle_runner.io.polsar.bands import SNAP_UNITS, OutputBand
from speckle_runner.io.source import BandSelection, Patch, Sink, Source, Window

CHANNEL_ATTRIBUTES = ("description", "long_name", "standard_name")
"""Attributes that describe a channel, and do not apply to the elements that replace it."""


class PlaneSink:
    """An adapter from real planes, which must be written in order, to output bands."""

    def __init__(self, sink: Sink, outputs: Sequence[OutputBand]) -> None:
        self._sink, self._outputs, self._real_part = sink, outputs, np.empty(0)
        self._targets = [
            (band, part)
            for band, output in enumerate(outputs)
            if not output.is_mirror
            for part in (("real", "imag") if output.is_complex else ("",))
        ]

    def write(self, index: int, window: Window, patch: Patch) -> None:
        """Write plane `index` and any lower-triangle copy. A complex band takes two planes."""
        band, part = self._targets[index]
        if part == "real":
            self._real_part = patch.values
            return
        values = self._real_part + 1j * patch.values if part else patch.values
        if band + 1 < len(self._outputs) and (mirror := self._outputs[band + 1]).is_mirror:
            conjugate = -values if mirror.unit == SNAP_UNITS["imag"] else np.conjugate(values)
            self._sink.write(band + 1, window, patch._replace(values=conjugate))
        self._sink.write(band, window, patch._replace(values=values))


@dataclass
class _RasterSink:
    """Writes each element to its band, and copies the other bands along with the first element."""

    sink: Sink
    source: Source
    crop: Window
    element_bands: Sequence[int]
    copied_bands: dict[int, int]
    """Maps an output band to the source band that it copies."""

    def write(self, index: int, window: Window, patch: Patch) -> None:
        self.sink.write(self.element_bands[index], window, patch)
        if index == 0:
            for output_band, source_band in self.copied_bands.items():
                values = self.source.read(source_band, window.to_absolute(self.crop))
                self.sink.write(output_band, window, Patch(values))


@contextmanager
def open_raster_sink(
    path: Path,
    source: Source,
    outputs: Sequence[OutputBand],
    input_bands: Collection[int],
    crop: Window,
) -> Iterator[Sink]:
    """Open a GeoTIFF sink for a `GdalSource`. Real bands other than `input_bands` are copied."""
    from speckle_runner.io.gdal.source import GdalBand, GdalSource

    gdal_source = cast(GdalSource, source)
    bands: list[GdalBand] = []
    element_bands, copied_bands = [0] * len(outputs), {}
    for band_index, band in enumerate(gdal_source.bands):
        if band_index not in input_bands and band.dtype.kind != "c":
            copied_bands[len(bands)] = band_index
            bands.append(band)
        for index, (source_band, name, unit, *_) in enumerate(outputs):
            if source_band == band_index:
                element_bands[index] = len(bands)
                bands.append(replace(band, info=band.info._replace(name=name, unit=unit)))
    selection = BandSelection(
        range(len(bands)),
        crop,
        copied_bands,
        signed=element_bands,
        complex_valued=_select_complex_bands(element_bands, outputs),
    )
    template = GdalSource(bands, gdal_source.georeferencing, gdal_source.tags)
    with template.open_sink(path, selection) as sink:
        yield _RasterSink(sink, source, crop, element_bands, copied_bands)


def _select_complex_bands(bands: Sequence[int], outputs: Sequence[OutputBand]) -> list[int]:
    return [band for band, output in zip(bands, outputs, strict=True) if output.is_complex]


def open_container_sink(
    path: Path,
    source: Source,
    outputs: Sequence[OutputBand],
    input_bands: Collection[int],
    crop: Window,
) -> AbstractContextManager[Sink]:
    """Open a sink for a `ContainerSource`. Each element has the dimensions of its source band."""
    from speckle_runner.io.containers.source import ContainerSource

    store = cast(ContainerSource, source).store
    variables, elements = store.variables, {}
    for source_band, name, unit, *_ in outputs:
        variable = variables[source.get_band_info(source_band).name]
        if name != variable.path:
            attrs = {k: v for k, v in variable.attrs.items() if k not in CHANNEL_ATTRIBUTES}
            variable = replace(variable, path=name, attrs=attrs | {"units": unit})
        elements[name] = variable
    removed_names = {source.get_band_info(band).name for band in input_bands} - elements.keys()
    retained = {name: variable for name, variable in variables.items() if name not in removed_names}
    template = ContainerSource(store._replace(variables=retained | elements), list(elements), None)
    indices = {template.get_band_info(band)[:2]: band for band in range(template.band_count)}
    bands = [
        indices[output.name, source.get_band_info(output.source_band).frame] for output in outputs
    ]
    complex_bands = _select_complex_bands(bands, outputs)
    return template.open_sink(
        path, BandSelection(bands, crop, signed=bands, complex_valued=complex_bands)
    )

"""Sinks for the bounds of uncertainty intervals: one file, with the lower bounds first."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from speckle_runner.io.arrays.source import ArrayLayout, ArraySink, create_npy
from speckle_runner.io.source import BandSelection, Patch, Sink, Source, Window


class IntervalSinks(NamedTuple):
    """The sinks of both bounds, which index their bands as the sink of the estimate does."""

    lower: Sink
    upper: Sink
    paths: list[Path]


def open_interval_sinks(
    stem: Path, source: Source, selection: BandSelection
) -> AbstractContextManager[IntervalSinks]:
    """Open `STEM.tif` if the estimate is a GeoTIFF, and otherwise `STEM.npy`."""
    if layout := getattr(source, "layout", None):
        return open_npy_interval_sinks(stem, layout.apply_selection(selection))
    if source.suffix == ".tif":
        return _open_geotiff_interval_sinks(Path(f"{stem}.tif"), source, selection)
    return _open_container_interval_sinks(stem, selection)


@contextmanager
def open_npy_interval_sinks(stem: Path, layout: ArrayLayout) -> Iterator[IntervalSinks]:
    """Open `STEM.npy`, which stacks two arrays of `layout` along a new first axis."""
    path = Path(f"{stem}.npy")
    with create_npy(path, np.dtype(np.float32), (2, *layout.shape)) as map_array:
        lower = ArraySink(layout, lambda: map_array()[0])
        upper = ArraySink(layout, lambda: map_array()[1])
        yield IntervalSinks(lower, upper, [path])


class _ContainerOrderSink(NamedTuple):
    """A sink that matches a container result: bands in source order, and NaN for zero fill."""

    sink: Sink
    selection: BandSelection

    def write(self, index: int, window: Window, patch: Patch) -> None:
        bands, signed = self.selection.bands, self.selection.signed
        sorted_index = sorted(range(len(bands)), key=bands.__getitem__).index(index)
        patch = patch if bands[index] in signed else Patch(patch.values)
        self.sink.write(sorted_index, window, patch)


@contextmanager
def _open_container_interval_sinks(stem: Path, selection: BandSelection) -> Iterator[IntervalSinks]:
    band_shape = [len(selection.bands)] * (len(selection.bands) > 1)
    layout = ArrayLayout((*band_shape, *selection.window.shape))
    with open_npy_interval_sinks(stem, layout) as (lower, upper, paths):
        yield IntervalSinks(
            _ContainerOrderSink(lower, selection), _ContainerOrderSink(upper, selection), paths
        )


class _BandOffsetSink(NamedTuple):
    """A sink that adds `offset` to each band index."""

    sink: Sink
    offset: int

    def write(self, index: int, window: Window, patch: Patch) -> None:
        self.sink.write(self.offset + index, window, patch)


@contextmanager
def _open_geotiff_interval_sinks(
    path: Path, source: Source, selection: BandSelection
) -> Iterator[IntervalSinks]:
    from speckle_runner.io.gdal.geotiff_sink import GeoTiffSink

    band_count = len(selection.bands)
    with source.open_sink(path, selection._replace(bands=2 * list(selection.bands))) as sink:
        assert isinstance(sink, GeoTiffSink)
        names = [
            name or f"band {number}"
            for number, name in enumerate(sink.dataset.descriptions[:band_count], 1)
        ]
        sink.dataset.descriptions = [
            f"{name} {bound}" for bound in ("lower", "upper") for name in names
        ]
        yield IntervalSinks(sink, _BandOffsetSink(sink, band_count), [path])

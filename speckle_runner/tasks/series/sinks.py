"""The sinks of a series, which write one result for each of its files."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path

from speckle_runner.io.interval_sinks import IntervalSinks
from speckle_runner.io.series.grid import intersect_windows
from speckle_runner.io.source import Patch, Sink, Window
from speckle_runner.tasks.scene import Scene
from speckle_runner.tasks.series.analysis import SeriesFile


class _SeriesSink:
    """Routes each band to the sink of its file, cropped to the file's extent."""

    def __init__(self, files: Sequence[SeriesFile], sinks: Sequence[Sink]) -> None:
        self._targets = [
            (sink, local_index, file.extent)
            for file, sink in zip(files, sinks, strict=True)
            for local_index in range(len(file.reader.selection.bands))
        ]

    def write(self, index: int, window: Window, patch: Patch) -> None:
        sink, local_index, extent = self._targets[index]
        if overlap := intersect_windows(window, extent):
            inner = overlap.relative_to(window)
            mask = None if patch.zero_fill_mask is None else patch.zero_fill_mask[inner]
            sink.write(local_index, overlap.relative_to(extent), Patch(patch.values[inner], mask))


def list_output_paths(
    files: Sequence[SeriesFile], scenes: Sequence[Scene], path: Path
) -> list[Path]:
    """List one path per file: in the directory of `path`, or `path` itself if it is unnamed."""
    return [
        path.parent / f"{file.name}{scene.suffix}" if file.name else path
        for file, scene in zip(files, scenes, strict=True)
    ]


@contextmanager
def open_series_sink(
    files: Sequence[SeriesFile], scenes: Sequence[Scene], path: Path
) -> Iterator[Sink]:
    """Open the result of each file, as one sink on the common grid."""
    with ExitStack() as stack:
        paths = list_output_paths(files, scenes, path)
        sinks = [
            stack.enter_context(scene.open_sink(output_path))
            for scene, output_path in zip(scenes, paths, strict=True)
        ]
        yield _SeriesSink(files, sinks)


@contextmanager
def open_interval_sinks(
    files: Sequence[SeriesFile], scenes: Sequence[Scene], stem: Path
) -> Iterator[IntervalSinks]:
    """Open the intervals of each file, as sinks on the common grid."""
    with ExitStack() as stack:
        stems = [stem.parent / file.name if file.name else stem for file in files]
        sinks = [
            stack.enter_context(scene.open_interval_sinks(file_stem))
            for scene, file_stem in zip(scenes, stems, strict=True)
        ]
        lower, upper, paths = zip(*sinks, strict=True)
        yield IntervalSinks(_SeriesSink(files, lower), _SeriesSink(files, upper), [*chain(*paths)])

"""Images of polarimetric matrices, read from arrays or from the bands of any raster format."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from speckle_runner.errors import InputError, ParameterError
from speckle_runner.io.arrays.files import read_npy
from speckle_runner.io.arrays.source import ArraySource
from speckle_runner.io.open import open_raster
from speckle_runner.io.polsar.arrays import (
    MatrixLayout,
    compute_channel_planes,
    open_matrix_npy_sink,
)
from speckle_runner.io.polsar.bands import CovarianceBands, find_matrices
from speckle_runner.io.polsar.polsarpro import DirectorySource, list_element_files, open_directory
from speckle_runner.io.polsar.sinks import PlaneSink, open_container_sink, open_raster_sink
from speckle_runner.io.source import Sink, Source, Window, is_fill_value

WindowSelector = Callable[[tuple[int, int], Source | None], Window]
"""Maps the shape of a scene, and its source unless it is an array, to the window to process."""


class MatrixSource(NamedTuple):
    """One matrix image per acquisition, all of the same kind and on the same grid."""

    kind: str
    """The basis and the matrix size, such as C3 or T3."""
    shape: tuple[int, int]
    readers: Sequence[Callable[[Window], np.ndarray]]
    """One per image. Each returns the planes of a window, with NaN for nodata."""
    open_sink: Callable[[Path], AbstractContextManager[Sink]]
    """The sink's bands are the planes of the first image, then those of the second, and so on."""
    suffix: str

    def list_output_paths(self, path: Path) -> list[Path]:
        """List the files and directories that `open_sink(path)` writes."""
        return [path, path.with_suffix(".data")] if self.suffix == ".dim" else [path]


@contextmanager
def open_matrices(
    path: Path,
    variables: Sequence[str] = (),
    nodata: float | None = None,
    select_window: WindowSelector = lambda shape, _: Window.from_shape(shape),
) -> Iterator[MatrixSource]:
    """Open a file or a directory of matrix elements or complex channels.

    The sink has the layout of `path`, with the elements of C in place of any complex channels.
    """
    if path.suffix.lower() == ".npy":
        if variables:
            raise ParameterError(
                "task.variables", list(variables), "the bands of a .npy array have no names"
            )
        yield wrap_matrix_array(lambda: read_npy(path), nodata, select_window)
        return
    is_directory = bool(list_element_files(path))
    with open_directory(path) if is_directory else open_raster(path, variables) as source:
        if isinstance(source, ArraySource):
            raise InputError("not a covariance, but a plain image. For intensities use task=sar")
        matrices, crop = find_matrices(source, variables), select_window(source.shape, source)
        # A cropped SNAP product would contradict the times and ranges in its orbit metadata.
        writes_dimap = path.suffix.lower() == ".dim" and crop.shape == source.shape
        yield MatrixSource(
            matrices[0].kind,
            crop.shape,
            [partial(_read_bands, source, matrix, nodata, crop) for matrix in matrices],
            partial(_open_sink, source, matrices, crop, path if writes_dimap else None),
            ".dim" if writes_dimap else source.suffix,
        )


@contextmanager
def _open_sink(
    source: Source,
    matrices: Sequence[CovarianceBands],
    crop: Window,
    dimap_path: Path | None,
    path: Path,
) -> Iterator[Sink]:
    outputs = [output for matrix in matrices for output in matrix.outputs]
    input_bands = {band for matrix in matrices for band in matrix.bands}
    context: AbstractContextManager[Sink]
    if isinstance(source, DirectorySource):
        context = source.open_element_sink(path, outputs, crop, input_bands)
    elif dimap_path:
        from speckle_runner.io.polsar.dimap_sink import open_dimap_sink

        context = open_dimap_sink(path, dimap_path, source, outputs, input_bands)
    elif source.suffix == ".tif":
        context = open_raster_sink(path, source, outputs, input_bands, crop)
    else:
        context = open_container_sink(path, source, outputs, input_bands, crop)
    with context as sink:
        yield PlaneSink(sink, outputs)


def _read_bands(
    source: Source, matrix: CovarianceBands, nodata: float | None, crop: Window, window: Window
) -> np.ndarray:
    """Read the planes of `window`, which is relative to `crop`."""
    window = window.to_absolute(crop)
    bands = {band: _mask_nodata(source.read(band, window), nodata) for band in matrix.bands}
    # SNAP tags zero as nodata in every band, but one element of a valid pixel is often zero.
    is_empty = np.logical_and.reduce([np.isnan(values) for values in bands.values()])
    for band, values in bands.items():
        if 0 in source.get_band_info(band).encoding.fill_values:
            values[np.isnan(values) & ~is_empty] = 0
    if matrix.channels:
        fields = [
            gain * (bands[first] + 1j * bands[rest[0]] if rest else bands[first])
            for (first, *rest), gain in zip(matrix.channels, matrix.gains, strict=True)
        ]
        return compute_channel_planes(np.stack(fields))
    planes = []
    for output in matrix.outputs:
        if not output.is_mirror:
            values = bands[output.source_band]
            planes += [values.real, values.imag] if output.is_complex else [values.real]
    return np.stack(planes)


def _mask_nodata(values: np.ndarray, nodata: float | None) -> np.ndarray:
    """Replace a nonzero `nodata` with NaN.

    Zero is not replaced: an all-zero matrix is always nodata, and a single zero element is valid.
    """
    return np.where(is_fill_value(values, nodata), np.nan, values) if nodata else values


def wrap_matrix_array(
    get_array: Callable[[], np.ndarray],
    nodata: float | None = None,
    select_window: WindowSelector = lambda shape, _: Window.from_shape(shape),
) -> MatrixSource:
    """Wrap an array in any `MatrixLayout`. `get_array` is called once per window."""
    layout = MatrixLayout.from_array(get_array())
    crop = select_window(layout.shape, None)

    def read_planes(window: Window) -> np.ndarray:
        values = layout.slice_window(get_array(), window.to_absolute(crop))
        return layout.to_planes(_mask_nodata(values, nodata))

    open_sink = partial(open_matrix_npy_sink, layout=layout._replace(shape=crop.shape))
    return MatrixSource(f"C{layout.size}", crop.shape, [read_planes], open_sink, ".npy")

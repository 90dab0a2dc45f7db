"""The source and the sink for arrays, in memory or in a `.npy` file."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple, override

import numpy as np

from speckle_runner.errors import InputError, ParameterError
from speckle_runner.io.files import atomic_write, check_disk_space
from speckle_runner.io.source import BandInfo, BandSelection, Patch, Sink, Source, Window

MAX_BANDS = 32
"""A first or last axis up to this length may be the band axis; a longer one may be spatial."""
# Next to a small square patch, only an axis of up to four polarisations or channels is unambiguous.
MAX_PATCH_BANDS = 4
MIN_PATCH_SIDE = 16


class ArrayLayout(NamedTuple):
    """The band axes and spatial axes of an array.

    A 1-D signal is one row. All leading axes are band axes.
    """

    shape: tuple[int, ...]
    band_axis: int | None = None
    """A band axis among the last two axes, such as the channel axis of a colour image."""

    @property
    def plane_axes(self) -> tuple[int, ...]:
        """The spatial axes."""
        return tuple(axis for axis in range(len(self.shape)) if axis != self.band_axis)[-2:]

    @property
    def band_shape(self) -> tuple[int, ...]:
        """The lengths of the band axes."""
        return tuple(size for axis, size in enumerate(self.shape) if axis not in self.plane_axes)

    def get_plane(self, array: np.ndarray, band: int) -> np.ndarray:
        """Return a 2-D view of one band of `array`."""
        if self.band_axis is not None:
            array = np.moveaxis(array, self.band_axis, -3)
        index = np.unravel_index(band, self.band_shape) if array.ndim > 2 else ()
        plane: np.ndarray = np.atleast_2d(array)[index]
        return plane

    def get_index_without_axis(self, axis: int, band: int) -> tuple[int, ...] | None:
        """Return the index of `band` along the band axes other than `axis`, if there are any."""
        if len(self.band_shape) < 2:
            return None
        indices = np.unravel_index(band, self.band_shape)
        return tuple(int(index) for other_axis, index in enumerate(indices) if other_axis != axis)

    def apply_selection(self, selection: BandSelection) -> "ArrayLayout":
        """Return the layout of a result. Band axes are flattened unless all bands are selected."""
        plane_shape, band_count = selection.window.shape, len(selection.bands)
        if len(self.shape) < 3:
            return ArrayLayout(plane_shape[-len(self.shape) :])
        has_all_bands = list(selection.bands) == list(range(math.prod(self.band_shape)))
        *leading_shape, last_size = self.band_shape if has_all_bands else (band_count,)
        if self.band_axis is None or (len(self.shape) > 3 and not has_all_bands):
            return ArrayLayout((*leading_shape, last_size, *plane_shape))
        shape = [*leading_shape, *plane_shape]
        shape.insert(self.band_axis, last_size)
        return ArrayLayout(tuple(shape), self.band_axis)


def infer_layout(shape: tuple[int, ...], band_axis: int | None = None) -> ArrayLayout:
    """Determine the band axes of a user's array, and raise if `shape` is ambiguous."""
    ndim = len(shape)
    if band_axis is not None:
        if ndim < 3 or not -ndim <= band_axis < ndim:
            raise ParameterError(
                "task.band_axis", band_axis, f"is not a band axis of an array of shape {shape}"
            )
        return ArrayLayout(shape, band_axis % ndim if band_axis % ndim >= ndim - 2 else None)
    if not ndim:
        raise InputError("the array is a scalar, not an image")
    if ndim < 3:
        return ArrayLayout(shape)
    first, last = shape[-3], shape[-1]
    shorter, longer = sorted((first, last))
    is_patch = shorter <= MAX_PATCH_BANDS and MIN_PATCH_SIDE <= longer == shape[-2]
    if not (shorter <= MAX_BANDS < longer or shorter == 1 < longer or is_patch):
        raise InputError(
            f"an array of shape {shape} may have its bands first or last: "
            f"set task.band_axis={ndim - 3} or task.band_axis={ndim - 1}"
        )
    return ArrayLayout(shape, ndim - 1 if last < first else None)


class ArraySource(Source):
    """The bands of an array.

    Parameters
    ----------
    get_array : callable
        Returns the array. It is called for each window, so that the pages of a memory-mapped file
        are released between reads.
    dtype : numpy.dtype, optional
        The dtype of the values in their file, if they have been converted since.
    band_axis : int, optional
        The band axis. By default it is inferred from the shape.
    band_infos : sequence of BandInfo, optional
        The metadata of each band.
    """

    suffix = ".npy"

    def __init__(
        self,
        get_array: Callable[[], np.ndarray],
        dtype: np.dtype | None = None,
        band_axis: int | None = None,
        band_infos: Sequence[BandInfo] = (),
    ) -> None:
        array = get_array()
        self._get_array, self._band_infos = get_array, band_infos
        self._dtype = array.dtype if dtype is None else dtype
        self.layout = infer_layout(array.shape, band_axis)
        self.band_count = math.prod(self.layout.band_shape)
        height, width = self.layout.get_plane(array, 0).shape
        self.shape = (height, width)

    @override
    def get_dtype(self, band: int) -> np.dtype:
        return self._dtype

    @override
    def get_band_info(self, band: int) -> BandInfo:
        return self._band_infos[band] if self._band_infos else BandInfo()

    @override
    def get_series_key(self, band: int, is_single_acquisition: bool) -> tuple[int, ...] | None:
        return self.layout.get_index_without_axis(0, band)

    @override
    def read(self, band: int, window: Window) -> np.ndarray:
        values = self.layout.get_plane(self._get_array(), band)[window]
        return np.array(values, np.promote_types(values.dtype, np.float32), order="C")

    @override
    def open_sink(self, path: Path, selection: BandSelection) -> AbstractContextManager[Sink]:
        return open_npy_sink(path, self.layout.apply_selection(selection))


class ArraySink(Sink):
    """A sink that writes into the array that `get_array` returns, calling it for each window."""

    def __init__(self, layout: ArrayLayout, get_array: Callable[[], np.ndarray]) -> None:
        self._layout, self._get_array = layout, get_array

    @override
    def write(self, index: int, window: Window, patch: Patch) -> None:
        if patch.zero_fill_mask is not None:
            patch.values[patch.zero_fill_mask] = 0
        self._layout.get_plane(self._get_array(), index)[window] = patch.values


@contextmanager
def open_npy_sink(path: Path, layout: ArrayLayout) -> Iterator[Sink]:
    """Open a sink that writes a float32 `.npy` file."""
    with create_npy(path, np.dtype(np.float32), layout.shape) as map_array:
        yield ArraySink(layout, map_array)


@contextmanager
def create_npy(
    path: Path, dtype: np.dtype, shape: Sequence[int]
) -> Iterator[Callable[[], np.ndarray]]:
    """Create a `.npy` file atomically, and yield a function that memory-maps it.

    Mapping the file again for each window keeps the resident memory constant.
    """
    check_disk_space(path, dtype.itemsize * math.prod(shape))
    with atomic_write(path) as temporary_path:
        np.lib.format.open_memmap(temporary_path, "w+", dtype, tuple(map(int, shape)))
        preallocate_file(temporary_path)
        yield lambda: np.lib.format.open_memmap(temporary_path, "r+")


def preallocate_file(path: Path) -> None:
    """Allocate a file's blocks, because a mapped write to a full disk would kill the process."""
    if hasattr(os, "posix_fallocate"):
        with path.open("rb+") as file:
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)

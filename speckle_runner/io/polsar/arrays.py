"""Arrays of polarimetric matrices or complex channels, in memory or in a `.npy` file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from speckle_runner.errors import InputError
from speckle_runner.io.arrays.source import create_npy
from speckle_runner.io.source import Patch, Sink, Window
from speckle_runner.numerics.hermitian_layout import (
    MATRIX_SIZES,
    compute_outer_products,
    list_elements,
    to_planes,
)

# Relative to the span. The rounding error of half precision is smaller.
MAX_ASYMMETRY = 2e-3
# Among this many pixels, even an integer-valued field has one that is not real and positive.
MIN_PHASE_TEST_PIXELS = 64


class MatrixLayout(NamedTuple):
    """Axis order of matrices, (H, W, p, p) or (p, p, H, W), or channels, (H, W, p) or (p, H, W)."""

    shape: tuple[int, int]
    size: int
    has_leading_axes: bool
    """Whether the axes of length p precede the spatial axes."""
    has_channels: bool

    @staticmethod
    def from_array(array: np.ndarray) -> "MatrixLayout":
        """Infer the layout of `array`. If both axis orders match, the axes of length p are last."""
        shape, has_channels = array.shape, array.ndim == 3 and array.dtype.kind == "c"
        candidates = ((shape[:2], shape[2:], False), (shape[-2:], shape[:-2], True))
        if has_channels or array.ndim == 4:
            for (height, width), matrix_shape, is_leading in candidates:
                if matrix_shape[0] == matrix_shape[-1] and matrix_shape[0] in MATRIX_SIZES:
                    return MatrixLayout((height, width), matrix_shape[0], is_leading, has_channels)
        raise InputError(
            f"not a covariance: an array of {array.dtype} {shape} is neither (H, W, p, p) nor "
            "complex channels (H, W, p), with p from 2 to 4. For intensities use task=sar"
        )

    @property
    def output_layout(self) -> "MatrixLayout":
        """The layout of the result: (H, W, p, p) for channels, and otherwise this layout."""
        return MatrixLayout(self.shape, self.size, False, False) if self.has_channels else self

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of the result."""
        if self.output_layout.has_leading_axes:
            return (self.size, self.size, *self.shape)
        return (*self.shape, self.size, self.size)

    def slice_window(self, array: np.ndarray, window: Window) -> np.ndarray:
        """Return a view of `window` with the spatial axes first."""
        return (np.moveaxis(array, (-2, -1), (0, 1)) if self.has_leading_axes else array)[window]

    def to_planes(self, values: np.ndarray) -> np.ndarray:
        """Convert the output of `slice_window` to planes, and reject non-Hermitian matrices."""
        values = np.asarray(values, np.result_type(values, np.complex64))
        if self.has_channels:
            return compute_channel_planes(np.moveaxis(values, -1, 0))
        planes, span = to_planes(values), abs(values.diagonal(0, 2, 3)).sum(-1)
        # A fill value in both parts of every element is not Hermitian either. It is exempt here,
        # because the task reports it with a more specific message.
        span[(values == values[..., :1, :1]).all((2, 3)) & (planes[0] < 0)] = np.inf
        for row, column in zip(*np.triu_indices(self.size), strict=True):
            error = abs(values[..., row, column] - values[..., column, row].conj())
            planes[0][np.isnan(error)] = np.nan
            if (error > MAX_ASYMMETRY * span).any():
                raise InputError(
                    f"not a covariance: not Hermitian, since element {row + 1}{column + 1} "
                    f"is not the conjugate of {column + 1}{row + 1}. Pass scattering matrices as "
                    "channels, of shape (H, W, 4)"
                )
        return planes


def compute_channel_planes(channels: np.ndarray) -> np.ndarray:
    """Compute the covariance planes of complex channels of shape (p, H, W).

    Matrix elements or intensities that are stored in a complex dtype are rejected.
    """
    for number, channel in enumerate(channels, 1):
        values = channel[np.isfinite(channel) & (channel != 0)]
        is_power = abs(values.imag) < MAX_ASYMMETRY * values.real
        if len(values) >= MIN_PHASE_TEST_PIXELS and is_power.all():
            raise InputError(
                f"not a covariance: channel {number} has no phase, so it contains powers. Name the "
                "bands of matrix elements C11, C12, …, or give an array the shape (H, W, p, p)"
            )
    return compute_outer_products(channels)


class MatrixArraySink:
    """A sink that writes planes into an array of matrices. `get_array` is called once per write."""

    def __init__(self, layout: MatrixLayout, get_array: Callable[[], np.ndarray]) -> None:
        self._layout, self._get_array = layout.output_layout, get_array

    def write(self, index: int, window: Window, patch: Patch) -> None:
        """Write plane `index` to both the upper and the lower triangle."""
        matrices = self._layout.slice_window(self._get_array(), window)
        row, column, part = list_elements(self._layout.size)[index]
        values, zero_fill_mask, _ = patch
        if zero_fill_mask is not None:
            values = np.where(zero_fill_mask, 0, values)
        if part == "imag":
            matrices.imag[..., row, column], matrices.imag[..., column, row] = values, -values
        elif part == "real":
            matrices.real[..., row, column] = matrices.real[..., column, row] = values
        else:
            matrices[..., row, row] = values


@contextmanager
def open_matrix_npy_sink(path: Path, layout: MatrixLayout) -> Iterator[Sink]:
    """Open a complex64 `.npy` file of matrices for writing."""
    with create_npy(path, np.dtype(np.complex64), layout.output_shape) as open_memmap:
        yield MatrixArraySink(layout, open_memmap)

"""An image or a stack in a MATLAB file, whose first two axes are the rows and the columns."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import override

import numpy as np

from speckle_runner.errors import InputError, ParameterError
from speckle_runner.io.arrays.files import import_matio, read_mat
from speckle_runner.io.arrays.source import ArraySink, ArraySource
from speckle_runner.io.files import atomic_write, check_disk_space, wrap_read_errors
from speckle_runner.io.source import BandInfo, BandSelection, Sink
from speckle_runner.runtime.memory import require_memory

NUMERIC_CLASSES = (
    *("double", "single"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)
# A narrower variable is a parameter or a coordinate vector, unless `task.variables` selects it.
MIN_IMAGE_SIDE = 8
# A double-precision input, and the result with its copy in column-major order.
BYTES_PER_VALUE = 16


class MatlabSource(ArraySource):
    """One numeric variable. Its result is saved with the file's scalars and vectors."""

    suffix = ".mat"

    def __init__(self, path: Path, variables: Sequence[str], band_axis: int | None) -> None:
        with wrap_read_errors(path, "a MATLAB file"):
            shapes = {
                name: shape
                for name, (shape, matlab_class) in import_matio().whosmat(path).items()
                if matlab_class.removeprefix("complex ") in NUMERIC_CLASSES
            }
            self._name = _select_variable(shapes, variables)
            require_memory(BYTES_PER_VALUE * math.prod(shapes[self._name]), "the MATLAB variable")
            names = [name for name, shape in shapes.items() if not _is_image(shape)]
            self._variables = read_mat(path, {self._name, *names})
            with path.open("rb") as file:
                self._version = "v7.3" if file.read(10) == b"MATLAB 7.3" else "v7"
        array = self._variables.pop(self._name)
        self._axes = (*range(array.ndim - 1, 1, -1), 0, 1)
        if band_axis is None:
            array, band_axis = array.transpose(self._axes), 0 if array.ndim > 2 else None
        else:
            self._axes = tuple(range(array.ndim))
        super().__init__(lambda: array, band_axis=band_axis)
        # Names such as `I` and `Q` are conventional for any image, so they declare no content.
        self._band_info = BandInfo(self._name if variables else "")

    @override
    def get_band_info(self, band: int) -> BandInfo:
        return self._band_info

    @override
    @contextmanager
    def open_sink(self, path: Path, selection: BandSelection) -> Iterator[Sink]:
        layout = self.layout.apply_selection(selection)
        result = np.empty(layout.shape, np.float32)
        check_disk_space(path, result.nbytes)
        yield ArraySink(layout, result.view)
        # A selection of bands merges the band axes.
        axes = np.argsort(self._axes) if result.ndim == len(self._axes) else (1, 2, 0)
        variables = self._variables | {self._name: result.transpose(axes)}
        with atomic_write(path) as temporary_path:
            import_matio().save_to_mat(temporary_path, variables, self._version)


def _is_image(shape: Sequence[int]) -> bool:
    return sum(length >= MIN_IMAGE_SIDE for length in shape) >= 2


def _select_variable(shapes: dict[str, Sequence[int]], variables: Sequence[str]) -> str:
    images = [name for name, shape in shapes.items() if _is_image(shape)]
    listing = ", ".join(f"{name} {tuple(shapes[name])}" for name in images)
    if variables and (len(variables) > 1 or variables[0] not in shapes):
        reason = f"must name one numeric variable of a MATLAB file; its images: {listing or 'none'}"
        raise ParameterError("task.variables", list(variables), reason)
    if variables or len(images) == 1:
        return (variables or images)[0]
    if not images:
        raise InputError("has no numeric image variable; structs and cell arrays are not searched")
    raise InputError(f"has several images: {listing}. Select one: task.variables=[{images[0]}]")

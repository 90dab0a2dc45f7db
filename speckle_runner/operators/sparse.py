"""A real matrix, in sparse storage, as an operator on flattened images."""

import copy
import math
from typing import Any, Self, override

import torch
from torch import Tensor

from speckle_runner.errors import InputError
from speckle_runner.operators.base import Operator


class SparseMatrix(Operator):
    """A SciPy sparse array or a dense array, with a column for each pixel in row-major order."""

    def __init__(self, matrix: Any, shape: tuple[int, ...]) -> None:
        from scipy import sparse  # Slow to import.

        entries, self.shape = sparse.coo_array(matrix), shape
        if entries.shape[1:] != (math.prod(shape),) or entries.dtype.kind == "c":
            raise InputError(
                f"the matrix has shape {entries.shape} and dtype {entries.dtype}; expected a real "
                f"one with {math.prod(shape)} columns for the shape {shape}"
            )
        entries.sum_duplicates()
        self._row_count = entries.shape[0]
        self._rows, self._columns = (torch.from_numpy(index).long() for index in entries.coords)
        self._values = torch.from_numpy(entries.data.astype(float))

    @override
    def apply(self, x: Tensor) -> Tensor:
        products = self._values * x.take(self._columns)
        return x.new_zeros(self._row_count).index_add_(0, self._rows, products)

    @override
    def adjoint(self, y: Tensor) -> Tensor:
        return self._sum_columns(self._values * y.take(self._rows))

    @override
    def compute_gram_diagonal(self, weights: Tensor) -> Tensor:
        return self._sum_columns(self._values.square() * weights.take(self._rows))

    @override
    def to(self, like: Tensor) -> Self:
        converted = copy.copy(self)
        converted._values = self._values.to(like)
        converted._rows, converted._columns = (
            index.to(like.device) for index in (self._rows, self._columns)
        )
        return converted

    def _sum_columns(self, entries: Tensor) -> Tensor:
        sums = entries.new_zeros(math.prod(self.shape)).index_add_(0, self._columns, entries)
        return sums.view(self.shape)

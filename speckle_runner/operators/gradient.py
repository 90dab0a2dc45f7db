"""The discrete gradient."""

import math
from collections.abc import Iterator
from typing import override

import numpy as np
import torch
from torch import Tensor

from speckle_runner.numerics.krylov import LinearMap
from speckle_runner.operators.base import Operator


class Gradient(Operator):
    """Forward differences along every axis, with unit sample spacing.

    For each axis k with unit vector e_k::

        (D_k x)[i] = x[i + e_k] - x[i]

    No difference crosses a border. `apply` returns D_0 x, D_1 x, ... flattened and concatenated:
    (height - 1) · width + height · (width - 1) values for an image, and n - 1 for a signal. The
    null space holds the constants.

    Parameters
    ----------
    shape : tuple of int
        The shape of x, with any number of axes.

    Examples
    --------
    >>> Gradient((3,)).apply(torch.tensor([1.0, 4.0, 9.0]))
    tensor([3., 5.])
    """

    _first_axis = 0

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self._axes = range(self._first_axis, len(shape))
        self._shapes = [(*shape[:axis], shape[axis] - 1, *shape[axis + 1 :]) for axis in self._axes]
        self._sizes = [math.prod(difference_shape) for difference_shape in self._shapes]

    @override
    def apply(self, x: Tensor) -> Tensor:
        y = x.new_empty(sum(self._sizes))
        for current, following, difference in self._iter_views(x, y):
            torch.sub(following, current, out=difference)
        return y

    @override
    def adjoint(self, y: Tensor) -> Tensor:
        return self._scatter_differences(y, sign=-1)

    @override
    def compute_gram_diagonal(self, weights: Tensor) -> Tensor:
        return self._scatter_differences(weights, sign=1)

    @override
    def build_gram_solver(self, weights: Tensor) -> LinearMap:
        """Factorise the weighted Laplacian on the CPU, because PyTorch has no sparse LU."""
        from scipy import sparse
        from scipy.sparse.linalg import splu

        index = np.arange(math.prod(self.shape)).reshape(self.shape)
        current, following = (
            np.concatenate([np.delete(index, end, axis).ravel() for axis in range(index.ndim)])
            for end in (-1, 0)
        )
        identity = sparse.identity(index.size, format="csr")
        r = identity[following] - identity[current]
        # Anchoring one sample at zero removes the null space without changing any difference.
        anchor = float(weights.mean().nan_to_num(1)) * identity[[0]].T @ identity[[0]]
        laplacian = (r.T @ sparse.diags(weights.double().cpu().numpy()) @ r + anchor).tocsc()
        # Weights whose range exceeds the floating-point precision would yield a zero pivot.
        laplacian.setdiag(laplacian.diagonal() * (1 + 1e-14))
        factor = splu(laplacian, "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})

        def solve_gram(b: Tensor) -> Tensor:
            return torch.from_numpy(factor.solve(b.double().cpu().numpy().ravel())).to(b).view_as(b)

        return solve_gram

    def _scatter_differences(self, y: Tensor, sign: int) -> Tensor:
        x = y.new_zeros(self.shape)
        for current, following, difference in self._iter_views(x, y):
            current.add_(difference, alpha=sign)
            following.add_(difference)
        return x

    def _iter_views(self, x: Tensor, y: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield views of x[i], x[i + e_k] and their differences in y, for each axis k."""
        parts = y.split_with_sizes(self._sizes)
        for axis, shape, part in zip(self._axes, self._shapes, parts, strict=True):
            yield x.narrow(axis, 0, shape[axis]), x.narrow(axis, 1, shape[axis]), part.view(shape)


class StackedGradient(Gradient):
    """The `Gradient` of each image or signal along the first axis."""

    _first_axis = 1

    def split_differences(self, y: Tensor) -> list[Tensor]:
        """Split the output of `apply` by axis. The first axis of each part indexes the images."""
        return list(map(Tensor.view, y.split_with_sizes(self._sizes), self._shapes))

    @override
    def compute_null_space(self, like: Tensor) -> Tensor:
        """Return one basis vector per image, which is constant on that image."""
        identity = torch.eye(self.shape[0], dtype=like.dtype, device=like.device)
        return identity.view(-1, self.shape[0], *(1 for _ in self._axes)).expand(-1, *self.shape)

    @override
    def build_gram_solver(self, weights: Tensor) -> LinearMap:
        return Operator.build_gram_solver(self, weights)

"""The multilook model y_l = A X w_l + z_l."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from speckle_runner.errors import ParameterError
from speckle_runner.models.multilook.reduction import ReducedProblem, reduce_problem
from speckle_runner.operators.base import Operator
from speckle_runner.operators.sensing.base import SensingOperator
from speckle_runner.operators.sensing.blocks import BlockGrid
from speckle_runner.operators.sensing.matrix_free import to_sensing_operator


@dataclass(frozen=True)
class MultilookProblem:
    """Multilook measurements of an image, with their measurement model.

    Each block of n pixels is measured in L looks,

        y_l = A X w_l + z_l,    l = 1, ..., L,

    where X = diag(x) is the unknown amplitude, w_l is Gaussian speckle of unit variance and z_l is
    white Gaussian noise.

    Parameters
    ----------
    y : Tensor of shape (blocks, L, m)
        The measurements. A complex dtype implies circular complex speckle and noise.
    operator : SensingOperator
        The m × n matrix A.
    grid : BlockGrid
        The partition of the image into blocks.
    sigma_z : float or None, default 0.0
        The standard deviation of z, in the unit of `y`. If None, it is estimated where the noise
        is distinguishable from the scene, and is zero otherwise.
    """

    y: Tensor
    operator: SensingOperator
    grid: BlockGrid
    sigma_z: float | None = 0.0

    @classmethod
    def of(cls, y: Tensor, operator: Operator, sigma_z: float | None = None) -> Self:
        """Build a single-block problem from an operator that acts on the whole image.

        Parameters
        ----------
        y : Tensor of shape (L, ...)
            The output of `operator` for each look.
        operator : Operator
            A linear map of one real or complex field of shape (height, width), with its adjoint.
        sigma_z : float, optional
            The standard deviation of the additive noise, in the unit of `y`. Estimated by default.

        Returns
        -------
        MultilookProblem
            A small operator is stored as a matrix, and a large one remains matrix-free.

        Raises
        ------
        InputError
            If the operator is not two-dimensional, does not match the shape of `y`, or fails the
            adjoint test.
        """
        if len(operator.shape) != 2:
            raise ParameterError("operator.shape", operator.shape, "must be (height, width)")
        a = to_sensing_operator(operator, y)
        return cls(y.reshape(1, len(y), -1), a, BlockGrid.from_shape(operator.shape), sigma_z)

    def to(self, device: torch.device) -> Self:
        """Return the problem with `y` and `operator` on `device`."""
        y = self.y.to(device)
        return self if y is self.y else replace(self, y=y, operator=self.operator.to(y.device))

    @cached_property
    def reduced(self) -> ReducedProblem:
        """The equivalent problem with orthonormal rows and independent looks, used by solvers."""
        return reduce_problem(self.y, self.operator, self.sigma_z)

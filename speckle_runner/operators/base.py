"""The base class of linear operators on images and signals."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self, override

import torch
from torch import Tensor

from speckle_runner.numerics.krylov import LinearMap, solve_conjugate_gradient


class Operator(ABC):
    """A linear operator A on PyTorch tensors.

    A subclass sets `shape` and implements `apply` and `adjoint`, which must satisfy
    ⟨Ax, y⟩ = ⟨x, Aᴴy⟩. It overrides `to` if it holds tensors. The other methods have generic
    implementations that call only `apply` and `adjoint`.

    The operator of a `GammaProblem` must be real with non-negative entries. That of a
    `MultilookProblem` acts on the field of one look, and may be complex.

    Attributes
    ----------
    shape : tuple of int
        The shape of the input x: (height, width) for an image, or (samples,) for a signal.
    """

    shape: tuple[int, ...]

    @abstractmethod
    def apply(self, x: Tensor) -> Tensor:
        """Apply the operator.

        Parameters
        ----------
        x : Tensor, shape `self.shape`
            The input.

        Returns
        -------
        Tensor
            Ax, of any fixed shape, on the device of `x`.
        """

    @abstractmethod
    def adjoint(self, y: Tensor) -> Tensor:
        """Apply the adjoint.

        Parameters
        ----------
        y : Tensor
            A tensor with the shape that `apply` returns.

        Returns
        -------
        Tensor, shape `self.shape`
            Aᴴy, which is Aᵀy for a real operator.
        """

    def to(self, like: Tensor) -> Self:
        """Convert the operator's tensors to another device and dtype.

        Parameters
        ----------
        like : Tensor
            A tensor with the device and dtype of the future inputs.

        Returns
        -------
        Operator
            An equivalent operator for such inputs. The default is `self`.
        """
        return self

    def compute_gram_diagonal(self, weights: Tensor) -> Tensor:
        """Approximate the diagonal of Aᵀ diag(weights) A, for preconditioning.

        Parameters
        ----------
        weights : Tensor
            Non-negative weights with the shape of Ax.

        Returns
        -------
        Tensor, shape `self.shape`
            By default the absolute row sums, which bound the diagonal if A is non-negative.
        """
        return self.adjoint(weights * self.apply(weights.new_ones(self.shape))).abs()

    def compute_null_space(self, like: Tensor) -> Tensor:
        """Compute a basis of the null space.

        The default tests only the constant vector. Override it if the null space is larger.

        Parameters
        ----------
        like : Tensor
            A tensor with the device and dtype of the result.

        Returns
        -------
        Tensor, shape (count, *self.shape)
            The basis vectors. `count` may be 0.
        """
        constant = like.new_ones(1, *self.shape)
        ramp = torch.arange(constant.numel(), dtype=like.dtype, device=like.device)
        reference_norm = self.apply(ramp.sin().view(self.shape)).norm()
        return constant if self.apply(constant[0]).norm() <= 1e-5 * reference_norm else constant[:0]

    def build_gram_solver(self, weights: Tensor) -> LinearMap:
        """Build a solver for Aᵀ diag(weights) A x = b. The default uses conjugate gradients.

        Parameters
        ----------
        weights : Tensor
            Positive weights with the shape of Ax.

        Returns
        -------
        callable
            Maps b, which is orthogonal to the null space, to a solution x. Both have the shape
            `self.shape`.
        """

        def apply_gram(x: Tensor) -> Tensor:
            return self.adjoint(weights * self.apply(x))

        def solve_gram(b: Tensor) -> Tensor:
            rtol = torch.finfo(weights.dtype).eps ** 0.5
            limit = 10 * b.numel()
            return solve_conjugate_gradient(apply_gram, b, rtol=rtol, max_iterations=limit).x

        return solve_gram


class Identity(Operator):
    """The identity operator, Ax = x.

    Parameters
    ----------
    shape : tuple of int
        The shape of x.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape

    @override
    def apply(self, x: Tensor) -> Tensor:
        return x

    @override
    def adjoint(self, y: Tensor) -> Tensor:
        return y

    @override
    def compute_gram_diagonal(self, weights: Tensor) -> Tensor:
        return weights


class FunctionOperator(Operator):
    """An operator defined by two functions on tensors.

    The functions receive tensors on the problem's device. `to` does not convert the tensors that
    they capture, so the functions must do that themselves.

    Parameters
    ----------
    apply : callable
        Maps x, of shape `shape`, to Ax.
    adjoint : callable
        Maps y, with the shape of Ax, to Aᴴy, of shape `shape`.
    shape : tuple of int
        The shape of x.

    Examples
    --------
    The sums of adjacent pairs of samples:

    >>> a = FunctionOperator(lambda x: x.view(-1, 2).sum(1), lambda y: y.repeat_interleave(2), (4,))
    >>> a.apply(torch.arange(4.0))
    tensor([1., 5.])
    """

    def __init__(
        self,
        apply: Callable[[Tensor], Tensor],
        adjoint: Callable[[Tensor], Tensor],
        shape: tuple[int, ...],
    ) -> None:
        self._apply, self._adjoint, self.shape = apply, adjoint, tuple(shape)

    @override
    def apply(self, x: Tensor) -> Tensor:
        return self._apply(x)

    @override
    def adjoint(self, y: Tensor) -> Tensor:
        return self._adjoint(y)

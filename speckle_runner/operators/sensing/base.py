"""The interface of the multilook model's sensing operator A."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Self

import torch
from torch import Tensor

from speckle_runner.operators.sensing.mixing import Mixing
from speckle_runner.runtime.memory import estimate_factorization_bytes, require_memory


class RowSelection(NamedTuple):
    """The rows `indices` of the n x n identity matrix."""

    indices: Tensor
    n: int

    def apply(self, x: Tensor) -> Tensor:
        """Gather the selected entries along the last axis."""
        return x.gather(-1, self.indices.expand(*x.shape[:-1], -1))

    def adjoint(self, y: Tensor) -> Tensor:
        """Scatter `y` to the selected entries, with zeros elsewhere."""
        return y.new_zeros(*y.shape[:-1], self.n).scatter_(-1, self.indices.expand_as(y), y)


class Decomposition(NamedTuple):
    """The factors of A = rotationᴴ · diag(values) · rows · diag(gains)."""

    rotation: "SensingOperator | RowSelection | None"
    """Uᴴ of the singular value decomposition, or None for the identity."""
    values: Tensor
    """The singular values, of shape (1 or looks, rows)."""
    rows: "SensingOperator"
    """Vᴴ. Its rows are orthonormal unless `rows.is_orthonormal` is False."""
    gains: Tensor | None = None
    """The column gains, if they differ and the rest mixes evenly. Zero for an unobserved pixel."""


class SensingOperator(ABC):
    """A map from fields of shape (blocks, looks, n) to measurements of shape (blocks, looks, m)."""

    m: int
    n: int
    dtype: torch.dtype
    device: torch.device
    matrix_count = 1
    """1 if all looks share A, and otherwise the number of looks."""
    is_stored = False
    """Whether the dense matrix is in memory, so that covariances can be factorised."""
    is_orthonormal = True
    """For the `rows` of a decomposition: False if they could be scaled but not orthogonalised."""

    @abstractmethod
    def apply(self, x: Tensor) -> Tensor:
        """Return Ax along the last axis."""

    @abstractmethod
    def adjoint(self, y: Tensor) -> Tensor:
        """Return Aᴴy along the last axis."""

    @abstractmethod
    def compute_decomposition(self) -> Decomposition:
        """Compute the singular value decomposition, with the singular values in float64."""

    @abstractmethod
    def estimate_mixing(self, weights: Tensor) -> Mixing:
        """Classify how Aᴴ diag(weights) A mixes pixels, for weights of shape (1 or looks, m)."""

    @abstractmethod
    def to(self, device: torch.device) -> Self:
        """Return the operator on `device`."""

    def compute_leverages(self, weights: Tensor) -> Tensor:
        """Compute Σ_i weights_i |A_ij|², for weights of shape (blocks, 1 or looks, m).

        The default assumes rows of unit norm that weight all pixels equally.
        """
        return weights.sum(-1, keepdim=True) / self.n

    def to_dense(self) -> Tensor:
        """Return A as a tensor of shape (1 or looks, m, n)."""
        required_bytes = estimate_factorization_bytes(self.m, self.n)
        require_memory(required_bytes, f"storing A of shape {self.m} x {self.n}")
        identity = torch.eye(self.m, dtype=self.dtype, device=self.device)
        return self.adjoint(identity[None]).conj().resolve_conj()

    def select_looks(self, indices: Tensor) -> Self:
        """Return the operator of the looks at `indices`."""
        return self

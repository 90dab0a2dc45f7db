"""Construction of the sparsifying transform R from `solver.R`."""

from typing import override

import torch
from torch import Tensor

from speckle_runner.errors import InputError, ParameterError
from speckle_runner.operators.adjoint import validate_real_operator
from speckle_runner.operators.base import Operator
from speckle_runner.operators.gradient import Gradient
from speckle_runner.operators.sparse import SparseMatrix
from speckle_runner.settings.priors import import_object
from speckle_runner.settings.solvers import Bcd

# This many probes give the diagonal to about a third, which suffices for preconditioning.
PROBE_COUNT = 16


class _ProbedOperator(Operator):
    """A custom R. The default `compute_gram_diagonal` is zero for one that takes differences."""

    def __init__(self, operator: Operator, like: Tensor) -> None:
        self._operator, self.shape = operator, operator.shape
        shape = (PROBE_COUNT, *operator.apply(like.new_zeros(self.shape)).shape)
        bits = torch.randint(2, shape, generator=torch.Generator().manual_seed(0), device="cpu")
        self._signs = (2 * bits - 1).to(like.device, torch.int8)

    @override
    def apply(self, x: Tensor) -> Tensor:
        return self._operator.apply(x).clone()  # It may be a view of `x`.

    @override
    def adjoint(self, y: Tensor) -> Tensor:
        return self._operator.adjoint(y)

    @override
    def compute_gram_diagonal(self, weights: Tensor) -> Tensor:
        roots = weights.sqrt()
        return torch.stack([self.adjoint(roots * signs) for signs in self._signs]).square().mean(0)

    @override
    def compute_null_space(self, like: Tensor) -> Tensor:
        return self._operator.compute_null_space(like)


def build_sparsifier(shape: tuple[int, ...], settings: Bcd, like: Tensor) -> Operator:
    """Return R for estimates of `shape`, with the dtype and the device of `like`."""
    if settings.R == "gradient":
        return Gradient(shape)
    if settings.R == "wavelet":
        from speckle_runner.operators.wavelets import WaveletDetails  # PyWavelets imports slowly.

        return WaveletDetails(shape, settings.wavelet, settings.levels, like)
    operator = _build_custom_operator(shape, settings, like.device).to(like)
    # With an incomplete null space, that step would never change the missing components.
    if settings.u_step == "priorconditioned" and not _overrides(operator, "compute_null_space"):
        reason = "requires that a custom solver.R overrides compute_null_space; use newton"
        raise ParameterError("solver.u_step", settings.u_step, reason)
    has_diagonal = _overrides(operator, "compute_gram_diagonal")
    return operator if has_diagonal else _ProbedOperator(operator, like)


def _overrides(operator: Operator, method_name: str) -> bool:
    return getattr(type(operator), method_name) is not getattr(Operator, method_name)


def _build_custom_operator(shape: tuple[int, ...], settings: Bcd, device: torch.device) -> Operator:
    factory = import_object("solver.R", settings.R) if isinstance(settings.R, str) else settings.R
    name = settings.R if isinstance(settings.R, str) else getattr(factory, "__name__", "custom")
    operator = factory(shape)
    try:
        if not isinstance(operator, Operator):
            if getattr(operator, "ndim", None) != 2:
                raise InputError(f"returned {type(operator).__name__}, not an Operator or a matrix")
            operator = SparseMatrix(operator, shape)
        if tuple(operator.shape) != shape:
            raise InputError(f"returned an operator of shape {operator.shape} for shape {shape}")
        validate_real_operator(operator, device)
    except InputError as error:
        raise ParameterError("solver.R", name, str(error)) from error
    return operator

"""Conversion and validation of the arguments of the differentiable functions."""

import torch
from torch import Tensor

from speckle_runner.errors import InputError, ParameterError
from speckle_runner.models.noise import ScalarOrMap
from speckle_runner.operators.sensing import SensingOperator


def to_real_tensor(name: str, values: Tensor) -> Tensor:
    """Promote the 16-bit output of a layer under autocast to float32, and reject other types."""
    if not isinstance(values, Tensor) or values.is_complex():
        actual = values.dtype if isinstance(values, Tensor) else type(values).__name__
        raise InputError(f"{name} must be a real tensor, not {actual}")
    return values.to(torch.promote_types(values.dtype, torch.float32))


def to_looks_tensor(looks: ScalarOrMap, like: Tensor) -> Tensor:
    """Convert positive `looks` to the dtype and the device of `like`, keeping their gradient."""
    tensor = torch.as_tensor(looks, dtype=like.dtype, device=like.device)
    if not (tensor > 0).all():
        raise ParameterError("looks", float(tensor.detach().min()), "must be positive")
    return tensor


def validate_operator(operator: SensingOperator, x: Tensor, look_count: int) -> None:
    """Raise `InputError` unless `operator` applies to `look_count` looks of the amplitudes `x`."""
    if not isinstance(operator, SensingOperator):
        reason = "must be a sensing operator, such as MatrixOperator(A)"
        raise ParameterError("operator", type(operator).__name__, reason)
    if x.shape[-1:] != (operator.n,):
        raise InputError(
            f"x must have shape (..., {operator.n}), but has shape {tuple(x.shape)}; flatten the "
            "axes of an image with x.flatten(-2)"
        )
    if operator.matrix_count not in (1, look_count):
        raise InputError(
            f"the operator has one A for each of {operator.matrix_count} looks, but the look count "
            f"is {look_count}"
        )

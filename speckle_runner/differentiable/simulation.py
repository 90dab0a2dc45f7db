"""Reparameterised simulation of speckle. It draws from PyTorch's global random generator."""

import torch
from torch import Tensor

from speckle_runner.differentiable.arguments import (
    to_looks_tensor,
    to_real_tensor,
    validate_operator,
)
from speckle_runner.errors import ParameterError
from speckle_runner.models.noise import ScalarOrMap
from speckle_runner.models.speckle import correlate_looks_, draw_gamma_noise
from speckle_runner.operators.sensing import SensingOperator


def simulate_looks(
    x: Tensor,
    operator: SensingOperator,
    looks: int,
    *,
    sigma_w: Tensor | float = 1.0,
    sigma_z: Tensor | float = 0.0,
    alpha: float = 0.0,
    is_complex: bool = False,
) -> Tensor:
    """Draw y_l = A diag(x) w_l + z_l, where w_l and z_l are white and Gaussian.

    The result is differentiable in `x`, `sigma_w`, `sigma_z` and the operator's tensors.

    Parameters
    ----------
    x : Tensor, shape (..., n)
        The amplitudes of the flattened images or blocks.
    operator : MatrixOperator, Aperture or RandomFourier
        A, of shape m × n. All images share it.
    looks : int
        The number of looks L.
    sigma_w, sigma_z : float or scalar Tensor, default 1 and 0
        The standard deviations of the speckle w and of the additive noise z.
    alpha : float, default 0
        The correlation of the speckle between consecutive looks, from 0 to 1.
    is_complex : bool, default False
        Whether w and z are circular complex. They always are if A is complex.

    Returns
    -------
    Tensor, shape (..., L, m)
        The looks y.

    Examples
    --------
    >>> from speckle_runner.differentiable import RandomFourier
    >>> simulate_looks(torch.ones(5, 64), RandomFourier.from_seed(32, 64), looks=10).shape
    torch.Size([5, 10, 32])
    """
    if not isinstance(looks, int) or looks < 1:
        raise ParameterError("looks", looks, "must be a positive integer")
    if not 0 <= alpha <= 1:
        raise ParameterError("alpha", alpha, "must be from 0 to 1")
    x = to_real_tensor("x", x)
    validate_operator(operator, x, looks)
    dtype = x.dtype.to_complex() if is_complex or operator.dtype.is_complex else x.dtype
    amplitudes = sigma_w * x.reshape(-1, 1, operator.n)
    speckle = torch.randn(len(amplitudes), looks, operator.n, dtype=dtype, device=x.device)
    y = operator.apply(amplitudes * correlate_looks_(speckle, alpha))
    noise = torch.randn(y.shape, dtype=y.dtype, device=y.device)
    return (y + sigma_z * noise).reshape(*x.shape[:-1], looks, operator.m)


def simulate_intensity(u: Tensor, looks: ScalarOrMap) -> Tensor:
    """Draw f = u η, where η ~ Gamma(L, rate=L) is white speckle.

    The result is differentiable in `u` and in `looks`. The gradient in `looks` is that of implicit
    reparameterisation: it is unbiased, but is not the finite difference at a fixed seed.

    Parameters
    ----------
    u : Tensor
        The expected intensities, of any shape.
    looks : float or Tensor
        The number of looks L. A tensor broadcasts against `u`.

    Returns
    -------
    Tensor
        The speckled intensities f.

    Examples
    --------
    >>> round(simulate_intensity(torch.full((100_000,), 3.0), looks=4).mean().item(), 1)
    3.0
    """
    u = to_real_tensor("u", u)
    looks = to_looks_tensor(looks, u)
    shape = torch.broadcast_shapes(u.shape, looks.shape)  # type: ignore[no-untyped-call]
    return u * draw_gamma_noise(looks, u.expand(shape))

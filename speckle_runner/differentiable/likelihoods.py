"""The negative log-likelihoods of the multilook model and of the Gamma model."""

import torch
from torch import Tensor

from speckle_runner.differentiable.arguments import (
    to_looks_tensor,
    to_real_tensor,
    validate_operator,
)
from speckle_runner.errors import InputError
from speckle_runner.models.gamma import GammaTerm
from speckle_runner.models.multilook.likelihood import compute_cost, compute_whitening_matrix
from speckle_runner.models.noise import ScalarOrMap
from speckle_runner.numerics.dense import compute_squared_magnitude
from speckle_runner.operators.sensing import SensingOperator
from speckle_runner.runtime.memory import estimate_factorization_bytes, require_memory

# A Cholesky pivot below this fraction of its diagonal entry of B is float64 rounding error.
MIN_RELATIVE_PIVOT = 1e-13


def compute_multilook_nll(
    x: Tensor,
    y: Tensor,
    operator: SensingOperator,
    *,
    sigma_w: Tensor | float = 1.0,
    sigma_z: Tensor | float = 0.0,
) -> Tensor:
    """Compute the negative log-likelihood of the amplitudes x, for y_l = A diag(x) w_l + z_l.

    This is the paper's cost function, whose gradient is its equation 3::

        f = log det B + mean_l y_lᴴ B⁻¹ y_l,    B = σ_w² A diag(x²) Aᴴ + σ_z² I

    Up to a constant, the negative log-density of all looks is L f for complex `y`, and L f / 2 for
    real `y`. B is factorised in float64, in O(m² n) operations for each image. The result is twice
    differentiable in `x`, `y`, `sigma_w`, `sigma_z` and the operator's tensors.

    Parameters
    ----------
    x : Tensor, shape (..., n)
        The amplitudes of the flattened images or blocks.
    y : Tensor, shape (..., L, m)
        Independent looks. Their leading axes broadcast against those of `x`.
    operator : MatrixOperator, Aperture or RandomFourier
        A, of shape m × n. All images share it.
    sigma_w, sigma_z : float or scalar Tensor, default 1 and 0
        The standard deviations of the speckle w and of the additive noise z.

    Returns
    -------
    Tensor, shape (...)
        f for each image: in float64 if `x` or `y` has double precision, and otherwise in float32.

    Raises
    ------
    InputError
        If the shapes do not match, or B is singular.
    ResourceLimitError
        If the matrices B exceed the available memory.

    Examples
    --------
    >>> x, y = torch.ones(1, requires_grad=True), torch.tensor([[2.0]])
    >>> from speckle_runner.differentiable import MatrixOperator
    >>> compute_multilook_nll(x, y, MatrixOperator(torch.eye(1))).backward()
    >>> x.grad
    tensor([-6.])
    """
    x = to_real_tensor("x", x)
    validate_operator(operator, x, y.shape[-2] if y.ndim > 1 else 1)
    if y.ndim < 2 or y.shape[-1] != operator.m:
        raise InputError(f"y must have shape (..., L, {operator.m}), not {tuple(y.shape)}")
    if operator.dtype.is_complex and not y.is_complex():
        raise InputError("A is complex but y is real; y must include its phase")
    result_dtype = torch.promote_types(x.dtype, y.real.dtype)
    batch_shape = torch.broadcast_shapes(x.shape[:-1], y.shape[:-2])  # type: ignore[no-untyped-call]
    v = (sigma_w * x.double()).square().expand(*batch_shape, -1).reshape(-1, operator.n)
    y = y.expand(*batch_shape, -1, -1).reshape(-1, *y.shape[-2:])
    y = y.to(torch.promote_types(y.dtype, torch.float64))
    noise = torch.as_tensor(sigma_z, dtype=v.dtype, device=v.device).square()
    matrix_count = operator.matrix_count
    require_memory(
        len(v) * matrix_count * estimate_factorization_bytes(operator.m, operator.n),
        f"the likelihood of {len(v)} images with A of shape {operator.m} x {operator.n}",
    )
    costs = []
    for a, looks in zip(_build_matrices(operator, y), y.chunk(matrix_count, 1), strict=True):
        c = compute_whitening_matrix(a, v, noise, bandwidth=operator.n)
        _reject_singular_covariance(c, v @ compute_squared_magnitude(a).T + noise)
        costs.append(compute_cost(c, looks)[0])
    return torch.stack(costs).mean(0).reshape(batch_shape).to(result_dtype)


def _build_matrices(operator: SensingOperator, like: Tensor) -> Tensor:
    """Return A, of shape (1 or looks, m, n), in the dtype of `like`."""
    if operator.is_stored:
        return operator.to_dense().to(like.dtype)
    # `to_dense` has single precision, whose rounding errors would hide a singular B.
    identity = torch.eye(operator.n, dtype=like.dtype, device=like.device)
    return operator.apply(identity[:, None].expand(-1, operator.matrix_count, -1)).permute(1, 2, 0)


def _reject_singular_covariance(c: Tensor, diagonal: Tensor) -> None:
    """Test the whitening matrices `c` of the covariances whose diagonals are `diagonal`."""
    pivots = c.diagonal(dim1=1, dim2=2).real ** -2
    if not (pivots > MIN_RELATIVE_PIVOT * diagonal).all():
        raise InputError(
            "the covariance A diag(x²) Aᴴ is singular or not finite. If A has dependent rows, as "
            "an aperture does, or x has fewer than m non-zero values, set sigma_z above 0"
        )


def compute_gamma_nll(u: Tensor, f: Tensor, looks: ScalarOrMap) -> Tensor:
    """Compute the negative log-density of f = u η at each pixel, where η ~ Gamma(L, rate=L).

    The result is the data term of `bcd` plus its normalisation, so L can be fitted too::

        L (log u + f / u) + log Γ(L) - L log L - (L - 1) log f

    It is twice differentiable in all arguments, whose shapes broadcast.

    Parameters
    ----------
    u : Tensor
        The positive expected intensities, such as `Convolution(kernel, shape).apply(scene)`.
    f : Tensor
        The positive measured intensities. NaN marks a missing pixel.
    looks : float or Tensor
        The number of looks L.

    Returns
    -------
    Tensor
        One value for each pixel, which is 0 at a missing pixel.

    Examples
    --------
    >>> compute_gamma_nll(torch.ones(2), torch.tensor([3.0, torch.nan]), looks=1)
    tensor([3., 0.])
    """
    u, f = to_real_tensor("u", u), to_real_tensor("f", f)
    u = u.to(torch.promote_types(u.dtype, f.dtype))
    looks = to_looks_tensor(looks, u)
    term = GammaTerm(f, looks)
    normalization = looks.lgamma() - looks * looks.log() - torch.xlogy(looks - 1, term.f)
    return term.value(u) + torch.where(f.isnan(), 0, normalization)

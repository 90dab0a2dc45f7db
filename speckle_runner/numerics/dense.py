"""Dense factorisations and products, arranged so that matrix products do nearly all the work."""

from typing import Any, cast, override

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.runtime.devices import has_fast_mkl

# At or below this size, the recursion's overhead exceeds the cost of its products.
LEAF_SIZE = 32
# From this size, a product amortises a separate call and oneDNN's reordering of one factor.
MIN_ONEDNN_SIZE = 192


def multiply_transposed(batch: Tensor, matrix: Tensor) -> Tensor:
    """Compute `batch @ matrix.T` for shapes (count, rows, k) and (n, k)."""
    if not _prefers_onednn(batch):
        # A contiguous batch is multiplied as one tall matrix.
        return batch.contiguous() @ matrix.T
    # Written as a convolution, the product is dispatched to oneDNN, which is twice as fast as MKL
    # on AMD processors. The dilation has no numerical effect, but keeps that dispatch on 1 thread.
    pixels = batch[:, None].permute(0, 3, 1, 2)
    return functional.conv2d(pixels, matrix[:, :, None, None], dilation=2)[:, :, 0].mT


def _prefers_onednn(x: Tensor) -> bool:
    return x.device.type == "cpu" and x.dtype == torch.float32 and not has_fast_mkl()


def _multiply_batched(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left @ right` for two batches of matrices."""
    if not _prefers_onednn(left) or min(left.shape[1:]) < MIN_ONEDNN_SIZE:
        return left @ right
    return torch.cat([multiply_transposed(a[None], b.T) for a, b in zip(left, right, strict=True)])


def compute_inverse_cholesky_(matrices: Tensor) -> Tensor:
    """Overwrite Hermitian matrices B with the lower triangular C for which C B Cᴴ = I.

    Only the lower triangle is read. A matrix that is not positive definite yields NaN. This block
    recursion is several times faster than LAPACK.
    """
    size = matrices.shape[-1]
    if size <= LEAF_SIZE:
        factor, info = torch.linalg.cholesky_ex(matrices)
        identity = torch.eye(size, dtype=matrices.dtype, device=matrices.device)
        inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
        return matrices.copy_(inverse.masked_fill_((info > 0)[:, None, None], torch.nan))
    half = size // 2
    top_left = compute_inverse_cholesky_(matrices[:, :half, :half])
    panel = _multiply_batched(matrices[:, half:, :half], top_left.mH)
    bottom_right = compute_inverse_cholesky_(
        matrices[:, half:, half:].sub_(_multiply_batched(panel, panel.mH))
    )
    torch.neg(
        _multiply_batched(bottom_right, _multiply_batched(panel, top_left)),
        out=matrices[:, half:, :half],
    )
    matrices[:, :half, half:] = 0
    return matrices


class _InverseCholesky(torch.autograd.Function):
    """`compute_inverse_cholesky_` on a copy. Its backward pass is itself differentiable."""

    @staticmethod
    @override
    def forward(ctx: Any, matrices: Tensor) -> Tensor:
        c = compute_inverse_cholesky_(matrices.clone())
        ctx.save_for_backward(c)
        return c

    @staticmethod
    @override
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        """Apply the adjoint of dC = -Φ(C dB Cᴴ) C, where Φ is `_halve_triangle`."""
        (c,), (c_gradient,) = ctx.saved_tensors, gradients
        gradient = -c.mH @ _halve_triangle(c_gradient @ c.mH) @ c
        return _halve_triangle(gradient + gradient.mH)


def _halve_triangle(matrices: Tensor) -> Tensor:
    """Return the lower triangle, with its diagonal halved."""
    return (matrices.tril() + matrices.tril(-1)) / 2


def compute_inverse_cholesky(matrices: Tensor) -> Tensor:
    """Call `compute_inverse_cholesky_`, which overwrites `matrices` unless they need a gradient."""
    if not matrices.requires_grad:
        return compute_inverse_cholesky_(matrices)
    return cast(Tensor, _InverseCholesky.apply(matrices))


def compute_batched_eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues and eigenvectors of many small Hermitian matrices, on their device.

    LAPACK computes them on the host. cuSOLVER's workspace overflows on large batches, and its
    complex eigenvectors can be wrong from 17 rows:
    https://github.com/pytorch/pytorch/issues/192483
    """
    values, vectors = torch.linalg.eigh(matrices.cpu())
    return values.to(matrices.device), vectors.to(matrices.device)


def compute_squared_magnitude(x: Tensor) -> Tensor:
    """Compute |x|², avoiding the square root of a complex `abs`."""
    return x.real.square().addcmul_(x.imag, x.imag) if x.is_complex() else x.square()

"""Convolution with a point spread function."""

from typing import Self, override

import torch
from torch import Tensor

from speckle_runner.operators.base import Operator


def make_gaussian_kernel(sigma: float) -> Tensor:
    """Make a normalised 2-D Gaussian, truncated at 4 `sigma` as in `scipy.ndimage`."""
    radius = int(4 * sigma + 0.5)
    offsets = torch.arange(-radius, radius + 1, dtype=torch.float64, device="cpu")
    taps = torch.exp(-0.5 * (offsets / sigma) ** 2)
    return torch.outer(taps, taps) / taps.sum() ** 2


def get_padding_indices(length: int, before: int, after: int, device: torch.device) -> Tensor:
    """Return the indices that pad an axis symmetrically: b a | a b c | c b."""
    return reflect_indices(torch.arange(-before, length + after, device=device), length)


def reflect_indices(indices: Tensor, length: Tensor | int) -> Tensor:
    """Map arbitrary indices into [0, `length`) by symmetric reflection."""
    wrapped = indices % (2 * length)
    return torch.minimum(wrapped, 2 * length - 1 - wrapped)


class Convolution(Operator):
    """`scipy.ndimage.convolve(x, kernel, mode="reflect")` on the last two axes, by FFT.

    Parameters
    ----------
    kernel : Tensor, shape (..., kernel height, kernel width)
        The point spread function. Its leading axes broadcast against those of the image. Its
        spectrum is computed on construction, so a changed kernel needs a new operator.
    shape : (int, int)
        The height and the width of the image.
    """

    def __init__(self, kernel: Tensor, shape: tuple[int, ...]) -> None:
        self.kernel = kernel
        self.shape = shape
        self._rows, self._columns = (
            get_padding_indices(side, (tap_count - 1) // 2, tap_count // 2, kernel.device)
            for side, tap_count in zip(shape, kernel.shape[-2:], strict=True)
        )
        from scipy.fft import next_fast_len  # Slow to import, and needed only here.

        self._fft_shape = [next_fast_len(len(i), real=True) for i in (self._rows, self._columns)]
        # The roll moves the valid part of the circular convolution to the origin.
        height, width = kernel.shape[-2:]
        padding = (0, self._fft_shape[1] - width, 0, self._fft_shape[0] - height)
        shifted = torch.nn.functional.pad(kernel, padding).roll((1 - height, 1 - width), (-2, -1))
        self._response = torch.fft.rfft2(shifted)
        self._adjoint_response = self._response.conj().resolve_conj()

    @override
    def apply(self, x: Tensor) -> Tensor:
        padded = x.index_select(-2, self._rows).index_select(-1, self._columns)
        return self._apply_response(padded, self._response)[..., : self.shape[0], : self.shape[1]]

    @override
    def adjoint(self, y: Tensor) -> Tensor:
        padded = self._apply_response(y, self._adjoint_response)
        padded = padded[..., : len(self._rows), : len(self._columns)]
        rows = padded.new_zeros(*padded.shape[:-2], self.shape[0], padded.shape[-1])
        rows.index_add_(-2, self._rows, padded)
        return rows.new_zeros(*rows.shape[:-1], self.shape[1]).index_add_(-1, self._columns, rows)

    @override
    def to(self, like: Tensor) -> Self:
        return type(self)(self.kernel.to(like), self.shape)

    def _apply_response(self, x: Tensor, response: Tensor) -> Tensor:
        shape = self._fft_shape
        filtered: Tensor = torch.fft.irfft2(torch.fft.rfft2(x, s=shape) * response, s=shape)
        return filtered

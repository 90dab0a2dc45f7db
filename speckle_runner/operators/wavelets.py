"""Wavelet detail coefficients."""

from typing import override

import numpy as np
import pywt
import torch
from torch import Tensor

from speckle_runner.operators.base import Operator
from speckle_runner.operators.convolution import Convolution


class WaveletDetails(Operator):
    """The detail bands of the undecimated wavelet transform, with symmetric padding.

    Unlike the decimated transform, it supports any shape and is shift-invariant.
    """

    def __init__(self, shape: tuple[int, ...], wavelet: str, levels: int, like: Tensor) -> None:
        self.shape = shape
        side = 2**levels * pywt.Wavelet(wavelet).dec_len
        impulse = np.zeros((side,) * len(shape))
        impulse[(side // 2,) * len(shape)] = 1
        _, *details = pywt.swtn(impulse, wavelet, levels, trim_approx=True, norm=True)
        # Coarser bands have lower weights, as in a Besov norm for piecewise smooth functions.
        filters = [
            np.atleast_2d(band) * 2.0 ** (index + 2 - levels)
            for index, bands in enumerate(details)
            for band in bands.values()
        ]
        kernels = torch.from_numpy(np.stack(filters)).to(like)
        self._image_shape = (1, *shape)[-2:]
        self._filter_bank = Convolution(kernels, self._image_shape)
        self._squared_filter_bank = Convolution(kernels.square(), self._image_shape)

    @override
    def apply(self, x: Tensor) -> Tensor:
        return self._filter_bank.apply(x.view(self._image_shape))

    @override
    def adjoint(self, y: Tensor) -> Tensor:
        return self._filter_bank.adjoint(y).sum(0).view(self.shape)

    @override
    def compute_gram_diagonal(self, weights: Tensor) -> Tensor:
        return self._squared_filter_bank.adjoint(weights).sum(0).view(self.shape)

"""Matrix-free sensing operators that are applied by FFT."""

import math
from typing import Self, override

import numpy as np
import torch
from torch import Tensor

from speckle_runner.errors import InputError, ParameterError
from speckle_runner.operators.sensing.base import Decomposition, RowSelection, SensingOperator
from speckle_runner.operators.sensing.mixing import Mixing

# Below this fraction of an aperture's peak transmission, float32 keeps fewer than three digits.
MIN_TRANSMISSION = 1e-4


class RandomFourier(SensingOperator):
    """Real orthonormal rows: random signs, followed by a subsampled real Fourier transform.

    Row 2k is the cosine of frequency k, and row 2k + 1 is its sine.
    """

    def __init__(self, signs: Tensor, rows: Tensor) -> None:
        self.signs, self.rows = signs, rows
        self.m, self.n, self.dtype, self.device = len(rows), len(signs), signs.dtype, signs.device
        is_unpaired = (rows == 0) | (rows == self.n)
        self._norms = torch.where(is_unpaired, 1, math.sqrt(2)).to(signs)

    @classmethod
    def from_seed(cls, m: int, n: int, seed: int = 0) -> Self:
        """Draw the m × n operator that a simulation with `task.operator=fast` and `seed` uses."""
        if not 0 < m <= n:
            raise ParameterError("m", m, f"must be from 1 to n={n}")
        rng = np.random.default_rng(seed)
        signs = torch.from_numpy(rng.choice(np.array([-1, 1], np.float32), n))
        frequencies = torch.from_numpy(1 + rng.permutation((n - 1) // 2))
        return cls(signs, cls.list_rows(n, frequencies)[:m].sort().values)

    @staticmethod
    def list_rows(n: int, frequencies: Tensor) -> Tensor:
        """List all n row indices, for a permutation of the frequencies 1 to (n - 1) // 2.

        Each cosine is followed by its sine, so that a prefix gives every pixel the same leverage.
        """
        pairs = torch.stack([2 * frequencies, 2 * frequencies + 1], 1).flatten()
        return torch.cat([pairs, pairs.new_tensor([0, n])])[:n]

    @override
    def apply(self, x: Tensor) -> Tensor:
        if x.is_complex():
            return torch.complex(self.apply(x.real), self.apply(x.imag))
        spectrum = torch.view_as_real(torch.fft.rfft(x * self.signs, norm="ortho"))
        return spectrum.flatten(-2).index_select(-1, self.rows).mul_(self._norms)

    @override
    def adjoint(self, y: Tensor) -> Tensor:
        if y.is_complex():
            return torch.complex(self.adjoint(y.real), self.adjoint(y.imag))
        y = y / self._norms
        spectrum = y.new_zeros(*y.shape[:-1], self.n // 2 + 1, 2)
        spectrum.flatten(-2).index_copy_(-1, self.rows, y)
        field: Tensor = torch.fft.irfft(torch.view_as_complex(spectrum), self.n, norm="ortho")
        return field.mul_(self.signs)

    @override
    def estimate_mixing(self, weights: Tensor) -> Mixing:
        return Mixing.EVEN

    @override
    def compute_decomposition(self) -> Decomposition:
        return Decomposition(None, torch.ones_like(self._norms, dtype=torch.float64)[None], self)

    @override
    def to(self, device: torch.device) -> Self:
        return type(self)(self.signs.to(device), self.rows.to(device))


class PartialFourier(SensingOperator):
    """The rows `indices` of the unitary 2-D Fourier transform, optionally times `phases`."""

    dtype = torch.complex64

    def __init__(
        self, shape: tuple[int, ...], indices: Tensor, phases: Tensor | None = None
    ) -> None:
        self.shape, self.indices, self.phases = shape, indices, phases
        self.m, self.n, self.device = len(indices), math.prod(shape), indices.device

    @override
    def apply(self, x: Tensor) -> Tensor:
        spectrum = torch.fft.fft2(torch.unflatten(x, -1, self.shape), norm="ortho")
        y = RowSelection(self.indices, self.n).apply(spectrum.flatten(-2))
        return y if self.phases is None else y.mul_(self.phases)

    @override
    def adjoint(self, y: Tensor) -> Tensor:
        spectrum = self.to_spectrum(y if self.phases is None else y * self.phases.conj())
        field: Tensor = torch.fft.ifft2(spectrum, norm="ortho")
        return field.flatten(-2)

    def to_spectrum(self, y: Tensor) -> Tensor:
        """Scatter one value per row into the layout of `fft2`, with zeros elsewhere."""
        return torch.unflatten(RowSelection(self.indices, self.n).adjoint(y), -1, self.shape)

    @override
    def estimate_mixing(self, weights: Tensor) -> Mixing:
        return Mixing.LOCAL

    @override
    def compute_decomposition(self) -> Decomposition:
        ones = torch.ones(1, self.m, dtype=torch.float64, device=self.device)
        return Decomposition(None, ones, self)

    @override
    def to(self, device: torch.device) -> Self:
        phases = None if self.phases is None else self.phases.to(device)
        return type(self)(self.shape, self.indices.to(device), phases)


class Aperture(SensingOperator):
    """A = F⁻¹ M F on a whole image, whose fields are flattened in row-major order.

    Parameters
    ----------
    mask : Tensor, shape (height, width) or (looks, height, width)
        M, real or complex, in the layout of `fft2`; or one M for each look.
    is_estimated : bool, default False
        Whether M was estimated from the measurements, in which case a run stores it.
    """

    dtype = torch.complex64

    def __init__(self, mask: Tensor, is_estimated: bool = False) -> None:
        self.is_estimated = is_estimated
        self.mask, self.shape, self.device = mask, tuple(mask.shape[-2:]), mask.device
        self.m = self.n = math.prod(self.shape)
        self.matrix_count = mask.numel() // self.n

    @classmethod
    def from_annulus(cls, shape: tuple[int, ...], outer: float, inner: float = 0.0) -> Self:
        """Create an annular aperture. The diameters are fractions of the spectrum's width."""
        row_frequencies, column_frequencies = (
            torch.fft.fftfreq(side, dtype=torch.float64, device="cpu") for side in shape
        )
        diameter = 2 * torch.hypot(row_frequencies[:, None], column_frequencies)
        return cls(((diameter <= outer) & (diameter >= inner)).float())

    @override
    def apply(self, x: Tensor) -> Tensor:
        return self._apply_mask(x, self.mask)

    @override
    def adjoint(self, y: Tensor) -> Tensor:
        return self._apply_mask(y, self.mask.conj())

    def _apply_mask(self, x: Tensor, mask: Tensor) -> Tensor:
        field: Tensor = torch.fft.ifft2(
            torch.fft.fft2(torch.unflatten(x, -1, self.shape)).mul_(mask)
        )
        return field.flatten(-2)

    @override
    def estimate_mixing(self, weights: Tensor) -> Mixing:
        return Mixing.LOCAL

    @override
    def compute_decomposition(self) -> Decomposition:
        mask = self.mask.reshape(-1, self.n)
        is_passed = mask.abs() > MIN_TRANSMISSION * mask.abs().max()
        passband = is_passed.any(0).nonzero()[:, 0]
        if not len(passband):
            raise InputError(f"the aperture passes no frequency of an image of shape {self.shape}")
        transmission = (mask * is_passed)[:, passband]
        is_positive = not transmission.is_complex() and transmission.min() >= 0
        phases = None if is_positive else transmission.sgn().conj().to(self.dtype)
        rotation = PartialFourier(self.shape, passband, phases)
        rows = PartialFourier(self.shape, passband)
        return Decomposition(rotation, transmission.abs().double(), rows)

    @override
    def select_looks(self, indices: Tensor) -> Self:
        return self if self.mask.ndim == 2 else type(self)(self.mask[indices])

    @override
    def to(self, device: torch.device) -> Self:
        return type(self)(self.mask.to(device), self.is_estimated)

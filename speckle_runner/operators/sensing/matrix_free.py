"""A custom sensing operator that is known only through `apply` and `adjoint`."""

import math
from collections.abc import Callable
from copy import copy
from functools import cached_property
from typing import Self, override

import torch
from torch import Tensor

from speckle_runner.errors import InputError
from speckle_runner.numerics.dense import compute_squared_magnitude
from speckle_runner.operators.adjoint import check_adjoint_identity
from speckle_runner.operators.base import Operator
from speckle_runner.operators.sensing.base import Decomposition, RowSelection, SensingOperator
from speckle_runner.operators.sensing.matrix import MatrixOperator
from speckle_runner.operators.sensing.mixing import Mixing, classify_mixing, get_even_indices

# Up to this many entries, storing A takes about a second and enables the exact methods.
MAX_STORED_ENTRIES = 2**22
# The relative error to which exact identities hold in float32.
ROUNDING_TOLERANCE = 1e-3
# A row below this fraction of the strongest row contains only rounding error.
MIN_RELATIVE_ROW_NORM = 1e-6
# Enough to estimate each column's power to a few per cent.
COLUMN_POWER_PROBE_COUNT = 1024
MIXING_SAMPLE_COUNT = 7
# Enough to estimate the spectral norm to a few per cent.
POWER_ITERATIONS = 16


def to_sensing_operator(operator: Operator, y: Tensor) -> SensingOperator:
    """Wrap the operator that produced the looks `y`, of shape (L, ...), and store it if small."""
    if not y.ndim:
        raise InputError("y must have shape (L, ...), with the look axis first, but is a scalar")
    a = MatrixFreeOperator(operator, y)
    return MatrixOperator(a.to_dense()) if a.m * a.n <= MAX_STORED_ENTRIES else a


class MatrixFreeOperator(SensingOperator):
    """An `Operator` that is called on one field at a time, and characterised by random probes."""

    def __init__(self, operator: Operator, y: Tensor) -> None:
        self.operator, self.device, self.output_shape = operator, y.device, y.shape[1:]
        self.m, self.n = y[0].numel(), math.prod(operator.shape)
        self._row_scale: Tensor | float = 1.0
        self._selection: RowSelection | None = None
        self._select_dtype(y.dtype)

    def _select_dtype(self, y_dtype: torch.dtype) -> None:
        """Select the first dtype, starting with `y_dtype`, that passes the adjoint test."""
        real_dtypes = (torch.float32, torch.float64)
        complex_dtypes = (torch.complex64, torch.complex128) if y_dtype.is_complex else ()
        errors, operator = [], self.operator
        for self.dtype in (y_dtype, *complex_dtypes, *real_dtypes):
            self.operator = operator.to(torch.zeros((), dtype=self.dtype, device=self.device))
            try:
                return self._validate_adjoint()
            except (RuntimeError, TypeError, InputError) as error:
                errors.append(error)
        raise InputError(f"the operator cannot be used: {errors[0]}") from errors[0]

    def _validate_adjoint(self) -> None:
        x = self.draw_probes(1, self.n)
        ax = torch.as_tensor(self.operator.apply(x.view(self.operator.shape).clone()))
        if ax.shape != self.output_shape:
            expected, actual = (", ".join(map(str, s)) for s in (ax.shape, self.output_shape))
            raise InputError(
                f"y must have shape (L, {expected}), with the look axis first, "
                f"but has shape (L, {actual})"
            )
        if ax.is_complex() and not self.dtype.is_complex:
            raise InputError("A is complex but y is real; y must include its phase")
        ax = self.apply(x)
        y = ax + ax.norm() / self.m**0.5 * self.draw_probes(1, self.m, seed=1)
        check_adjoint_identity(x, ax, y, self.adjoint(y))

    def draw_probes(self, count: int, length: int, seed: int = 0) -> Tensor:
        """Draw standard normal vectors of shape (1, count, length), identical on every device."""
        generator = torch.Generator("cpu").manual_seed(seed)
        probes = torch.randn(1, count, length, generator=generator, dtype=self.dtype, device="cpu")
        return probes.to(self.device)

    @override
    def apply(self, x: Tensor) -> Tensor:
        y = self._map_fields(self.operator.apply, x, self.operator.shape)
        return (y if self._selection is None else self._selection.apply(y)).mul_(self._row_scale)

    @override
    def adjoint(self, y: Tensor) -> Tensor:
        y = y.clone().mul_(self._row_scale)
        y = y if self._selection is None else self._selection.adjoint(y)
        return self._map_fields(self.operator.adjoint, y, self.output_shape)

    def _map_fields(
        self, function: Callable[[Tensor], Tensor], x: Tensor, shape: tuple[int, ...]
    ) -> Tensor:
        """Call `function` on each vector along the last axis of `x`, reshaped to `shape`."""
        if x.is_complex() and not self.dtype.is_complex:
            return torch.complex(
                self._map_fields(function, x.real, shape), self._map_fields(function, x.imag, shape)
            )
        # A copy, because a custom function may modify its argument.
        fields = x.to(self.dtype, copy=True).reshape(-1, *shape)
        results = torch.stack([torch.as_tensor(function(field)).flatten() for field in fields])
        return results.to(x).view(*x.shape[:-1], -1)

    @cached_property
    def squared_norm(self) -> float:
        """The largest eigenvalue of AAᴴ, estimated by power iteration."""
        direction = self.draw_probes(1, self.m)
        for _ in range(POWER_ITERATIONS):
            direction = self.apply(self.adjoint(direction / direction.norm()))
        return float(direction.norm())

    @override
    def compute_leverages(self, weights: Tensor) -> Tensor:
        return weights.mean(-1, keepdim=True) * self._column_powers

    @cached_property
    def _column_powers(self) -> Tensor:
        batch_size = 16
        backprojections = (
            self.adjoint(self.draw_probes(batch_size, self.m, seed))
            for seed in range(COLUMN_POWER_PROBE_COUNT // batch_size)
        )
        total = sum(compute_squared_magnitude(fields).sum(1)[0] for fields in backprojections)
        powers = torch.as_tensor(total / COLUMN_POWER_PROBE_COUNT).float()
        # Powers that vary within the Monte Carlo error are replaced by their mean.
        is_uniform = powers.var() < 2 * (2 / COLUMN_POWER_PROBE_COUNT) * powers.mean().square()
        return powers.mean()[None] if is_uniform else powers

    @override
    def estimate_mixing(self, weights: Tensor) -> Mixing:
        powers = compute_squared_magnitude(self.adjoint(self.draw_probes(16, self.m))).mean(1)[0]
        observed = powers.nonzero()[:, 0]
        samples = get_even_indices(len(observed), MIXING_SAMPLE_COUNT, self.device)
        pixels = observed[samples][None, :, None]
        impulses = powers.new_zeros(1, len(samples), self.n, dtype=self.dtype)
        responses = self.adjoint(self.apply(impulses.scatter_(2, pixels, 1)) * weights)
        interference = compute_squared_magnitude(responses).scatter_(2, pixels, 0)
        return classify_mixing(interference[..., observed] * (powers.mean() / powers[observed]))

    @override
    def compute_decomposition(self) -> Decomposition:
        """Drop the zero rows and normalise the others, because no SVD is available.

        Orthogonal rows are normalised individually: AAᴴ is then diagonal, and one sign probe yields
        it. Other rows share one scale factor.
        """
        rows = copy(self)
        row_peaks = self.apply(self.draw_probes(4, self.n))[0].abs().amax(0)
        nonzero_rows = (row_peaks > MIN_RELATIVE_ROW_NORM * row_peaks.max()).nonzero()[:, 0]
        rotation = None
        if len(nonzero_rows) < self.m:
            rows._selection = rotation = RowSelection(nonzero_rows, self.m)
            rows.m = len(nonzero_rows)
        signs, y = rows.draw_probes(1, rows.m, seed=1).sgn(), rows.draw_probes(8, rows.m)
        norms = rows.apply(rows.adjoint(signs))[0].abs().sqrt()
        rms_norm = rows.adjoint(y).norm() / y.norm()
        if norms.max() < (1 + ROUNDING_TOLERANCE) * norms.min():
            norms = rms_norm.expand_as(norms)
        rows._row_scale = 1 / norms
        residual = rows.apply(rows.adjoint(y)) - y
        rows.is_orthonormal = bool(residual.norm() < ROUNDING_TOLERANCE * y.norm())
        if not rows.is_orthonormal:
            norms = rms_norm.expand_as(norms)
            rows._row_scale = 1 / norms
        return Decomposition(rotation, norms.double(), rows)

    @cached_property
    def has_wide_rows(self) -> bool:
        """Whether each row covers much of the image, so that no scene shapes the rows' energies."""
        rows = get_even_indices(self.m, MIXING_SAMPLE_COUNT, self.device)[None, :, None]
        impulses = torch.zeros(1, rows.shape[1], self.m, dtype=self.dtype, device=self.device)
        powers = compute_squared_magnitude(self.adjoint(impulses.scatter_(2, rows, 1)))
        return classify_mixing(powers) is Mixing.EVEN

    @override
    def to(self, device: torch.device) -> Self:
        result = copy(self)
        result.device = device
        result.operator = self.operator.to(torch.zeros((), dtype=self.dtype, device=device))
        return result

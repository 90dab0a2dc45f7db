"""The dot-product test of a custom operator's adjoint."""

import torch
from torch import Tensor

from speckle_runner.errors import InputError
from speckle_runner.operators.base import Operator

# The relative error to which the identity holds in float32.
ADJOINT_TOLERANCE = 1e-3


def check_adjoint_identity(x: Tensor, ax: Tensor, y: Tensor, adjoint_y: Tensor) -> None:
    """Raise `InputError` unless ⟨Ax, y⟩ = ⟨x, Aᴴy⟩. `y` must correlate with `ax`."""
    forward, backward = (ax * y.conj()).sum(), (x * adjoint_y.conj()).sum()
    if not (forward - backward).abs() < ADJOINT_TOLERANCE * forward.abs():
        raise InputError(
            f"adjoint is not the adjoint of apply: ⟨Ax, y⟩ is {forward.item():.4g}, "
            f"but ⟨x, Aᴴy⟩ is {backward.item():.4g}"
        )


def validate_real_operator(operator: Operator, device: torch.device) -> None:
    """Test the shape and the adjoint of a real operator, with float64 probes on `device`."""
    generator = torch.Generator("cpu").manual_seed(0)

    def draw_probe(shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu").to(device)

    x = draw_probe(operator.shape)
    operator = operator.to(x)
    ax = operator.apply(x.clone()).clone()
    y = ax + ax.square().mean().sqrt() * draw_probe(ax.shape)
    if (adjoint_y := operator.adjoint(y.clone())).shape != x.shape:
        raise InputError(
            f"adjoint must return the shape {tuple(x.shape)}, not {tuple(adjoint_y.shape)}"
        )
    check_adjoint_identity(x, ax, y, adjoint_y)

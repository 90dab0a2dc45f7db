"""The Muon optimizer (Jordan et al., 2024), in a selectable precision."""

from collections.abc import Iterable
from typing import Any, override

import torch
from torch import Tensor

# The published constants; the quintic drives singular values near 1 in few iterations.
QUINTIC_COEFFICIENTS, NEWTON_SCHULZ_ITERATIONS, MOMENTUM = (3.4445, -4.7750, 2.0315), 5, 0.95
# The root mean square of a typical AdamW update, so that both take the same learning rates.
UPDATE_RMS = 0.2
MIN_NORM = 1e-7


class Muon(torch.optim.Optimizer):
    """Equivalent to `torch.optim.Muon` with `match_rms_adamw`, which supports only bfloat16."""

    def __init__(
        self, matrices: Iterable[Tensor], lr: float, weight_decay: float, dtype: torch.dtype
    ) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})
        self.dtype = dtype

    @override
    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight.grad is None:
                continue
            state = self.state[weight]
            if not state:
                state["momentum_buffer"] = torch.zeros_like(weight)
            momentum = state["momentum_buffer"].lerp_(weight.grad, 1 - MOMENTUM)
            update = _orthogonalize_matrix(weight.grad.lerp(momentum, MOMENTUM).to(self.dtype))
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(update, alpha=group["lr"] * UPDATE_RMS * max(weight.shape) ** 0.5)


def _orthogonalize_matrix(x: Tensor) -> Tensor:
    """Run the Newton-Schulz iteration X ← a X + b (XXᵀ) X + c (XXᵀ)² X on the shorter side."""
    if len(x) > x.shape[1]:
        return _orthogonalize_matrix(x.T).T
    a, b, c = QUINTIC_COEFFICIENTS
    x = x / torch.linalg.vector_norm(x).clamp_min(MIN_NORM)
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x

"""A fused Adam optimiser whose whole state is on the device."""

import torch
from torch import Tensor

# PyTorch's defaults.
BETAS = (0.9, 0.999)
EPS = 1e-8


class Adam:
    """The kernel of `torch.optim.Adam(fused=True)`, without its overhead and its slow import.

    `gradients` are buffers that the caller fills before each step. All tensors must be contiguous.
    """

    def __init__(
        self,
        parameters: list[Tensor],
        gradients: list[Tensor],
        learning_rate: float,
        weight_decay: float,
    ) -> None:
        self.parameters, self.gradients = parameters, gradients
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self._first_moments = [torch.zeros_like(parameter) for parameter in parameters]
        self._second_moments = [torch.zeros_like(parameter) for parameter in parameters]
        # A tensor, because a CUDA graph would capture a Python number as a constant.
        self._step_count = parameters[0].new_zeros((), dtype=torch.float32)

    def list_state(self) -> list[Tensor]:
        """Return every tensor that a step updates."""
        return [*self.parameters, *self._first_moments, *self._second_moments, self._step_count]

    def step(self) -> None:
        """Update the parameters in place from the current gradients."""
        self._step_count.add_(1)
        torch._fused_adam_(
            self.parameters,
            self.gradients,
            self._first_moments,
            self._second_moments,
            [],
            [self._step_count] * len(self.parameters),
            lr=self.learning_rate,
            beta1=BETAS[0],
            beta2=BETAS[1],
            weight_decay=self.weight_decay,
            eps=EPS,
            amsgrad=False,
            maximize=False,
        )

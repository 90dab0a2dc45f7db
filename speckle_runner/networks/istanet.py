"""ISTA-Net (Zhang and Ghanem, 2018), unrolled with the gradient of the multilook likelihood."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from speckle_runner.networks.unet import Conv
from speckle_runner.numerics.tiling import apply_tiled

STAGE_COUNT, WIDTH, STAGE_HALO = 9, 32, 4
# Scalars are stored as their logarithm divided by this, so that they train as fast as the filters.
SCALAR_GAIN = 8.0


class Stage(nn.Module):
    """One ISTA iteration: a step size, a transform F, a soft threshold and F's left inverse F̃.

    It is initialised near the identity.
    """

    def __init__(self, step_size: float) -> None:
        super().__init__()
        self.log_scalars = nn.Parameter(torch.tensor([step_size, 0.01]).log() / SCALAR_GAIN)
        self.first = Conv(1, WIDTH, 3, bias=False)
        self.second = Conv(WIDTH, WIDTH, 3, bias=False)
        self.third = Conv(WIDTH, WIDTH, 3, bias=False)
        self.tail = Conv(WIDTH, 1, 3, gain=0.02, bias=False)
        with torch.no_grad():
            for layer in (self.first, self.second, self.third, self.tail):
                layer.weight[0] *= layer is self.tail
                layer.weight[0].view(3, 3, -1)[1, 1, 0] = 1

    @property
    def step_size(self) -> Tensor:
        """The learned step size ρ."""
        return (SCALAR_GAIN * self.log_scalars[0]).exp()

    def apply_transform(self, x: Tensor) -> Tensor:
        """Return the coefficients F(x)."""
        coefficients: Tensor = self.second(self.first(x).relu_())
        return coefficients

    def invert_transform(self, coefficients: Tensor) -> Tensor:
        """Return the image F̃(coefficients), in float32."""
        image: Tensor = self.tail(self.third(coefficients).relu_())
        return image.float()

    def forward(self, x: Tensor) -> Tensor:
        """Return F̃(soft(F(x)))."""
        coefficients = self.apply_transform(x)
        threshold = (SCALAR_GAIN * self.log_scalars[1]).exp()
        return self.invert_transform(coefficients.sign() * (coefficients.abs() - threshold).relu())


class IstaNet(nn.Module):
    """The nine stages of ISTANet-M² and ISTANet-M²+."""

    def __init__(self) -> None:
        super().__init__()
        step_sizes = (0.1 * math.sqrt(1 + 2 * index) for index in range(STAGE_COUNT))
        self.stages = nn.ModuleList(map(Stage, step_sizes))
        # ISTANet-M²+ learns these α_t. ISTANet-M² leaves them at 1.
        self.alphas = nn.Parameter(torch.ones(STAGE_COUNT))

    def iter_stages(
        self, x: Tensor, gradient: Callable[[Tensor], Tensor]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield r = x - ρ ∇f(x) and x = F̃(soft(F(r))) for each stage."""
        for stage in self.stages:
            assert isinstance(stage, Stage)
            r = x - stage.step_size * gradient(x)
            x = apply_tiled(stage, [r], STAGE_HALO)
            yield r, x

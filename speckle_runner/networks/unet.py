"""A small residual U-Net without normalisation layers, whose output is invariant to tiling."""

from itertools import pairwise
from typing import cast, override

import torch
from torch import Tensor, nn
from torch.nn import functional


class Conv(nn.Module):
    """A channels-last convolution whose weight is stored as a matrix, as Muon requires."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        gain: float = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        fan_in = kernel_size * kernel_size * in_channels
        self.weight = nn.Parameter(
            torch.empty(out_channels, fan_in).normal_(std=gain / fan_in**0.5)
        )
        self.bias = nn.Parameter(torch.zeros(out_channels)) if bias else None
        self.kernel_size, self.stride = kernel_size, stride

    @override
    def forward(self, x: Tensor) -> Tensor:
        size = self.kernel_size
        kernel = torch.unflatten(self.weight, 1, (size, size, -1)).permute(0, 3, 1, 2)
        stride, padding = (self.stride,) * 2, ((size - 1) // 2,) * 2
        if self.training or not x.is_cuda or torch.is_autocast_enabled("cuda"):
            return functional.conv2d(x, kernel, self.bias, stride, padding)
        # By default cuDNN rounds float32 to TF32's 10 bits. Its switch is global, and so affects
        # other threads, whereas this form of `conv2d` takes it as an argument.
        cudnn = torch.backends.cudnn
        return torch._convolution(
            *(x, kernel, self.bias, stride, padding),
            dilation=(1, 1),
            transposed=False,
            output_padding=(0, 0),
            groups=1,
            benchmark=cudnn.benchmark,
            deterministic=cudnn.deterministic,
            cudnn_enabled=cudnn.enabled,
            allow_tf32=False,
        )


class ResidualBlock(nn.Module):
    """Two 3 × 3 convolutions around a ReLU, added to the input."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = Conv(channels, channels, 3, gain=1.4)
        self.second = Conv(channels, channels, 3, gain=0.3)

    @override
    def forward(self, x: Tensor) -> Tensor:
        residual: Tensor = self.second(self.first(x).relu_())
        return residual.add_(x)


def add_upsampled(skip: Tensor, x: Tensor) -> Tensor:
    """Add four groups of channels of `x` to 2 × 2 pixels of `skip`, both channels-last."""
    batch, channels, height, width = x.shape
    cells = x.permute(0, 2, 3, 1).reshape(batch, height, width, 2, channels // 2).transpose(2, 3)
    total = skip.permute(0, 2, 3, 1).reshape(cells.shape) + cells
    return total.reshape(batch, 2 * height, 2 * width, channels // 4).permute(0, 3, 1, 2)


class UNet(nn.Module):
    """A U-Net whose input sides must be multiples of 2 ** (len(widths) - 1)."""

    def __init__(
        self, in_channels: int, out_channels: int, widths: tuple[int, ...], middle_blocks: int
    ) -> None:
        super().__init__()
        self.head = Conv(in_channels, widths[0], 3)
        self.encoders = nn.ModuleList(ResidualBlock(width) for width in widths[:-1])
        self.downs = nn.ModuleList(Conv(fine, coarse, 2, 2) for fine, coarse in pairwise(widths))
        self.middle = nn.Sequential(*(ResidualBlock(widths[-1]) for _ in range(middle_blocks)))
        self.ups = nn.ModuleList(
            Conv(coarse, 4 * fine, 1, gain=0.5) for fine, coarse in pairwise(widths)
        )
        self.decoders = nn.ModuleList(ResidualBlock(width) for width in widths[:-1])
        self.tail = Conv(widths[0], out_channels, 3, gain=0.05)

    @override
    def forward(self, x: Tensor) -> Tensor:
        x = self._apply_head(x.contiguous(memory_format=torch.channels_last))
        skips = []
        for encoder, down in zip(self.encoders, self.downs, strict=True):
            skips.append(encoder(x))
            x = down(skips[-1])
        x = self.middle(x)
        for up, decoder in zip(reversed(self.ups), reversed(self.decoders), strict=True):
            x = decoder(add_upsampled(skips.pop(), up(x)))
        output: Tensor = self.tail(x)
        return output

    def _apply_head(self, x: Tensor) -> Tensor:
        """Use float32 at inference, since a rounded input causes large errors at bright points."""
        device_type = x.device.type
        if self.training or not torch.is_autocast_enabled(device_type):
            return cast(Tensor, self.head(x))
        with torch.autocast(device_type, enabled=False):
            return cast(Tensor, self.head(x)).to(torch.get_autocast_dtype(device_type))

"""DnCNN (Zhang et al., 2017) with the paper's nine blocks."""

from torch import Tensor, nn

from speckle_runner.networks.unet import Conv

BLOCK_COUNT, WIDTH = 9, 64


class DnCnn(nn.Module):
    """A residual denoiser for images of shape (batch, 1, height, width)."""

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(Conv(1, WIDTH, 3, gain=1.4), nn.ReLU(inplace=True))
        for _ in range(BLOCK_COUNT - 2):
            convolution = Conv(WIDTH, WIDTH, 3, bias=False)
            self.body.extend([convolution, nn.BatchNorm2d(WIDTH), nn.ReLU(inplace=True)])
        self.tail = Conv(WIDTH, 1, 3, gain=0.1)

    def forward(self, image: Tensor) -> Tensor:
        """Subtract the predicted residual from `image`."""
        residual: Tensor = self.tail(self.body(image))
        return image - residual

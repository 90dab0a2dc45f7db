"""The partition of an image into blocks."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor


@dataclass(frozen=True)
class BlockGrid:
    """Blocks that cover an image in row-major order, each flattened in row-major order.

    The last row and column of blocks may extend beyond the image. The covered area, of shape
    (rows · block height, columns · block width), is called the canvas.

    Parameters
    ----------
    shape : (int, int)
        The height and width of the image, in pixels.
    side : int
        The height of a block, in pixels.
    width : int, optional
        The width of a block. The default is `side`.
    """

    shape: tuple[int, int]
    side: int
    width: int | None = None

    @classmethod
    def from_shape(cls, shape: tuple[int, ...]) -> Self:
        """Create a grid whose only block is the whole image."""
        height, width = shape
        return cls((height, width), height, None if width == height else width)

    @property
    def block_shape(self) -> tuple[int, int]:
        """The height and width of a block."""
        return self.side, self.width or self.side

    @property
    def rows(self) -> int:
        """The number of rows of blocks."""
        return -(-self.shape[0] // self.block_shape[0])

    @property
    def columns(self) -> int:
        """The number of columns of blocks."""
        return -(-self.shape[1] // self.block_shape[1])

    @property
    def count(self) -> int:
        """The number of blocks."""
        return self.rows * self.columns

    def split(self, canvas: Tensor) -> Tensor:
        """Split the canvas into blocks of shape (count, pixels per block)."""
        grid = canvas.reshape(self.rows, self.side, self.columns, -1)
        return grid.transpose(1, 2).reshape(self.count, -1)

    def canvas(self, blocks: Tensor) -> Tensor:
        """Merge blocks of shape (count, pixels per block) into the canvas, inverting `split`."""
        grid = blocks.reshape(self.rows, self.columns, *self.block_shape)
        return grid.transpose(1, 2).reshape(self.rows * self.side, -1)

    def picture(self, blocks: Tensor) -> Tensor:
        """Merge blocks of shape (count, pixels per block), and crop the result to `shape`."""
        return self.canvas(blocks)[: self.shape[0], : self.shape[1]]

"""Random crops of many images, gathered in one indexing operation so that a GPU does not stall."""

import torch
from torch import Tensor

from speckle_runner.operators.convolution import reflect_indices


class RandomCropSampler:
    """Holds images of shape (channels, height, width), of any sizes, in one flat tensor."""

    def __init__(self, images: list[Tensor]) -> None:
        self.device = images[0].device
        self._pixels = torch.cat([image.flatten(1) for image in images], 1)
        self._shapes = torch.tensor([image.shape[1:] for image in images], device=self.device)
        areas = self._shapes.prod(1)
        self._offsets = areas.cumsum(0) - areas

    def sample_crops(self, count: int, size: int) -> Tensor:
        """Return flipped and transposed crops of shape (count, channels, size, size).

        An image smaller than `size` is extended by reflection.
        """
        image_indices = torch.randint(len(self._offsets), (count,))
        shapes = self._shapes[image_indices][..., None]
        origins = torch.randint(2**31, (count, 2, 1)) % (shapes - size + 1).clamp_min(1)
        steps = torch.arange(size)
        steps = torch.where(torch.rand(count, 2, 1) < 0.5, steps, steps.flip(0))
        rows, columns = reflect_indices(origins + steps, shapes).unbind(1)
        row_offsets = self._offsets[image_indices, None] + rows * shapes[:, 1]
        indices = row_offsets[:, :, None] + columns[:, None]
        indices = torch.where(torch.rand(count, 1, 1) < 0.5, indices, indices.mT)
        return self._pixels[:, indices].transpose(0, 1).float()

"""Training the despeckler without a ground truth, on targets with independent speckle."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.networks.despeckler import Despeckler
from speckle_runner.networks.loading import load_despeckler
from speckle_runner.training.checkpoints import VALIDATION_LOSS
from speckle_runner.training.data.measured import MeasuredData, count_valid_pixels
from speckle_runner.training.data.pairs import MIN_INTENSITY, Pair

# Speckle of half a look exceeds this multiple of its mean once in 20 million pixels. Above it, the
# loss is linear in the log ratio, so that one point target or change cannot dominate a batch.
MAX_SPECKLE_RATIO = 30.0
# The intervals' term applies to one crop in `SPREAD_STRIDE`, since it needs a second network.
SPREAD_WEIGHT, SPREAD_STRIDE = 0.05, 4


class SelfSupervisedRecipe:
    """Predicts one image of a `Pair` from the other.

    Crops are neither flipped nor transposed: a sensor's spectrum and shadows have a direction.
    """

    def __init__(self, network: Despeckler, data: MeasuredData, batch_size: int, crop: int) -> None:
        device = next(network.parameters()).device
        self.network, self.batch_size, self.crop = network, batch_size, crop
        self._is_complex = data.is_complex
        self._images = [_pad_planes(image, crop).to(device) for image in data.training]
        self._validation = [image[None].to(device) for image in data.validation]
        counts = [count_valid_pixels(image) for image in data.training]
        self._weights = torch.tensor(counts, dtype=torch.float32, device="cpu")

    def iter_batches(self) -> Iterator[Pair]:
        """Yield batches indefinitely."""
        while True:
            planes = torch.stack([self._sample_crop() for _ in range(self.batch_size)])
            yield self._to_intensities(planes, 2 * torch.pi * torch.rand(len(planes), 1, 1, 1))

    def compute_loss(self, batch: Pair) -> Tensor:
        """Compute the targets' mean Gamma deviance, which is minimal at the posterior mean.

        No ground truth calibrates the intervals, and they would drift with the hidden layers. A
        second term therefore keeps their width at that of the bundled despeckler.
        """
        estimate, spread = self.network(batch.to_denoiser_input())
        loss = _compute_deviances(estimate, batch).mean()
        if spread is None:
            return loss
        subset = Pair(*(values[::SPREAD_STRIDE] for values in batch))
        reference = load_despeckler(None, spread.device)(subset.to_denoiser_input()).spread
        log_ratio: Tensor = (spread[::SPREAD_STRIDE] / reference).log()
        return loss + SPREAD_WEIGHT * log_ratio.square().mean()

    def compute_validation_scores(self) -> dict[str, float]:
        """Compute the loss on the held-out images, with each part of a complex one as the input."""
        angles = (0, torch.pi / 2) if self._is_complex else (0,)
        pairs = (
            self._to_intensities(image, image.new_tensor(angle))
            for image in self._validation
            for angle in angles
        )
        deviances = [
            _compute_deviances(self.network(pair.to_denoiser_input()).estimate, pair)
            for pair in pairs
        ]
        return {VALIDATION_LOSS: float(torch.cat(deviances).mean(dtype=torch.float64))}

    def _sample_crop(self) -> Tensor:
        """Draw a crop with at least one valid pixel."""
        image = self._images[int(torch.multinomial(self._weights, 1))]
        while True:
            top, left = (
                int(torch.randint(side - self.crop + 1, (), device="cpu"))
                for side in image.shape[1:]
            )
            crop = image[:, top : top + self.crop, left : left + self.crop]
            if count_valid_pixels(crop):
                return crop

    def _to_intensities(self, planes: Tensor, angles: Tensor) -> Pair:
        """Square the parts of complex images, after a phase rotation that gives a new split."""
        pair = Pair(*torch.split(planes, 1, 1))
        if not self._is_complex:
            return pair
        field = torch.complex(pair.first, pair.second) * torch.exp(1j * angles)
        first, second = (
            part.square().clamp_min(MIN_INTENSITY) for part in (field.real, field.imag)
        )
        return pair._replace(first=first, second=second)


def _compute_deviances(estimate: Tensor, batch: Pair) -> Tensor:
    """Compute r - log r - 1 for each valid pixel, where r is the target over the estimate."""
    valid_mask = ~(batch.first + batch.second).isnan()
    log_target, log_estimate = (
        (values + batch.noise_floor)[valid_mask].clamp_min(MIN_INTENSITY).log()
        for values in (batch.second, estimate)
    )
    log_ratio = log_target - log_estimate
    clamped = log_ratio.clamp_max(math.log(MAX_SPECKLE_RATIO))
    deviances: Tensor = clamped.exp() * (1 + log_ratio - clamped) - log_ratio - 1
    return deviances


def _pad_planes(planes: Tensor, size: int) -> Tensor:
    """Pad a `Pair`'s planes with nodata, to at least `size` along both axes."""
    padding = (0, max(0, size - planes.shape[2]), 0, max(0, size - planes.shape[1]))
    if not any(padding):
        return planes
    images = functional.pad(planes[:2], padding, value=torch.nan)
    return torch.cat([images, functional.pad(planes[2:], padding, mode="replicate")])

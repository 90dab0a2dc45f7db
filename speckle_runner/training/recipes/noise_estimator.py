"""The noise estimator's training examples, loss and validation."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.models.noise import Noise
from speckle_runner.models.speckle import draw_gamma_noise
from speckle_runner.networks.noise_estimator import CELL_SIZE, CellNoise, NoiseEstimator
from speckle_runner.training.data.corpus import MIN_GREY_LEVEL, Corpus
from speckle_runner.training.data.degradations import (
    Examples,
    add_nodata_regions,
    apply_speckle,
    build_mosaic,
)
from speckle_runner.training.data.mixture import (
    BATCHES_PER_POOL,
    MixtureComponent,
    draw_pool,
    iter_shuffled_batches,
    list_sensor_components,
)
from speckle_runner.training.data.random_fields import (
    draw_bernoulli,
    draw_log_uniform,
    draw_power_law_field,
    draw_uniform,
)
from speckle_runner.training.data.scenes import draw_photographs, draw_textured_scenes
from speckle_runner.training.data.speckle import draw_white_speckle


class EstimatorRecipe:
    """Trains on the sensor examples, and on images whose own detail resembles speckle."""

    def __init__(
        self, corpus: Corpus, validation: list[Tensor], batch_size: int, crop: int
    ) -> None:
        self.network = NoiseEstimator()
        self.corpus, self.validation = corpus, validation
        self.batch_size, self.crop = batch_size, crop

    def iter_batches(self) -> Iterator[Examples]:
        """Yield batches indefinitely."""
        components = [
            *list_sensor_components(self.corpus, self.crop),
            MixtureComponent(0.05, self._draw_nearly_clean_examples),
            MixtureComponent(0.08, self._draw_fine_texture_examples),
            MixtureComponent(0.12, self._draw_aliased_examples),
            MixtureComponent(0.15, self._draw_mosaic_examples),
            MixtureComponent(0.05, self._draw_high_contrast_examples),
        ]
        while True:
            pool = add_nodata_regions(draw_pool(components, BATCHES_PER_POOL * self.batch_size))
            yield from iter_shuffled_batches(pool, self.batch_size)

    def compute_loss(self, batch: Examples) -> Tensor:
        """Sum robust errors in the log variance, the looks, the noise floor and the correlation."""
        predicted: CellNoise = self.network(batch.measured)
        cells = Examples(*(functional.avg_pool2d(field, CELL_SIZE) for field in batch))
        level = functional.avg_pool2d(batch.ground_truth.log(), CELL_SIZE).exp()
        log_looks = functional.avg_pool2d(batch.looks.log(), CELL_SIZE)
        # Errors in the looks and the floor can cancel, so their joint effect has the most weight.
        floor_error = ((level + predicted.noise_floor) / (level + cells.noise_floor)).log()
        looks_error = predicted.log_looks - log_looks
        correlation = torch.cat([cells.row_correlation, cells.column_correlation], 1)
        correlation_error = predicted.decorrelation + torch.log1p(-correlation)
        separate_loss = _compute_charbonnier(looks_error) + _compute_charbonnier(2 * floor_error)
        loss: Tensor = (
            _compute_charbonnier(looks_error - 2 * floor_error)
            + (1 - cells.is_real) * 0.3 * separate_loss
            + _compute_charbonnier(2 * correlation_error).mean(1, keepdim=True)
        )
        has_data = functional.avg_pool2d((~batch.measured.isnan()).float(), CELL_SIZE) > 0
        return (loss * has_data).mean()

    def compute_validation_scores(self) -> dict[str, float]:
        """Compute the median absolute error of the log looks on the validation images."""
        scores = {}
        for looks in (1.0, 10.0, 100.0):
            errors = []
            for image in self.validation:
                clean = image[None, None].clamp_min(MIN_GREY_LEVEL).square()
                predicted = self.network(clean * draw_gamma_noise(torch.tensor(looks), clean))
                errors.append((predicted.log_looks - math.log(looks)).abs().flatten())
            scores[f"looks_error_at_{looks:.0f}"] = float(torch.cat(errors).median())
        return scores

    def _draw_nearly_clean_examples(self, count: int) -> Examples:
        """Draw up to 10⁵ looks, so that an image without speckle is left unchanged."""
        scenes = draw_photographs(self.corpus, count, self.crop)
        looks = draw_log_uniform(count, 50, 1e5)
        measured = scenes.clutter * draw_gamma_noise(looks, scenes.clutter)
        return Examples.from_noise(measured, scenes.clutter, Noise(looks), scenes.exponent)

    def _draw_fine_texture_examples(self, count: int) -> Examples:
        """Draw fine texture whose variance exceeds that of the speckle."""
        scenes = draw_photographs(self.corpus, count, self.crop)
        texture = draw_power_law_field(count, self.crop, draw_uniform(count, 0.3, 1.2))
        texture = (texture * draw_log_uniform(count, 0.05, 0.7) * draw_bernoulli(count, 0.5)).exp()
        scenes = scenes._replace(clutter=scenes.clutter * texture)
        return apply_speckle(scenes, partial(draw_white_speckle, looks_range=(25, 400)))

    def _draw_aliased_examples(self, count: int) -> Examples:
        """Decimate scenes without a low-pass filter, so that they vary from pixel to pixel."""
        stride = int(torch.randint(2, 5, ()))
        scenes = draw_photographs(self.corpus, count, stride * self.crop)
        clutter, scatterers = (field[..., ::stride, ::stride] for field in scenes[:2])
        scenes = scenes._replace(clutter=clutter, scatterers=scatterers)
        return apply_speckle(scenes, partial(draw_white_speckle, looks_range=(1, 20)))

    def _draw_mosaic_examples(self, count: int) -> Examples:
        """Join three products whose speckle differs only in the looks."""
        scenes = draw_photographs(self.corpus, count, self.crop)
        first, second, third = (apply_speckle(scenes, draw_white_speckle) for _ in range(3))
        return build_mosaic(first, build_mosaic(second, third))

    def _draw_high_contrast_examples(self, count: int) -> Examples:
        """Draw texture of up to 19 dB, whose dark pixels must not imply a noise floor."""
        scenes = draw_textured_scenes(self.corpus, count, self.crop)
        scenes = scenes._replace(clutter=(scenes.clutter**1.6).clamp_min(1e-12))
        return apply_speckle(scenes, partial(draw_white_speckle, looks_range=(1, 200)))


def _compute_charbonnier(error: Tensor) -> Tensor:
    """Penalise quadratically below 0.05, which does not affect despeckling, and linearly above."""
    return (error.square() + 0.05**2).sqrt()

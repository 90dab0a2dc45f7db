"""Training examples from clean scenes: the effects of sensors, processors and solvers."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.models.gamma import ZERO_FILL_FRACTION
from speckle_runner.models.noise import Noise
from speckle_runner.models.speckle import draw_gamma_noise
from speckle_runner.numerics.filters import apply_binomial_filter, compute_multiscale_means
from speckle_runner.training.data.corpus import sample_acquisitions
from speckle_runner.training.data.crop_sampler import RandomCropSampler
from speckle_runner.training.data.random_fields import (
    compute_spatial_mean,
    draw_bernoulli,
    draw_half_plane_mask,
    draw_log_uniform,
    draw_region_mask,
    draw_rotated_grid,
    draw_smooth_field,
    draw_uniform,
)
from speckle_runner.training.data.scenes import RADAR_EXPONENT, Scenes
from speckle_runner.training.data.speckle import (
    SpeckleSampler,
    apply_filters,
    compute_variance_gain,
    draw_looks,
    draw_white_speckle,
    make_gaussian_filters,
    measure_noise,
    simulate_looks,
)


class Examples(NamedTuple):
    """Training examples. Each field is (count, 1, size, size), so that batches concatenate."""

    measured: Tensor
    """The intensity minus the noise floor; NaN marks a missing pixel."""
    ground_truth: Tensor
    looks: Tensor
    row_correlation: Tensor
    column_correlation: Tensor
    noise_floor: Tensor
    update: Tensor
    exponent: Tensor
    is_real: Tensor
    """1 for a real acquisition, whose ground truth is noisy and whose noise floor is unknown."""

    @classmethod
    def from_noise(
        cls,
        measured: Tensor,
        ground_truth: Tensor,
        noise: Noise,
        exponent: Tensor,
        update: Tensor | None = None,
    ) -> Self:
        """Build simulated examples, broadcasting every argument to the shape of `ground_truth`."""
        looks, correlation, noise_floor = noise
        log_update = 0.0 if update is None else update
        fields = (
            measured,
            ground_truth,
            looks,
            *correlation,
            noise_floor,
            log_update,
            exponent,
            0.0,
        )
        return cls(*(torch.as_tensor(field).expand_as(ground_truth) for field in fields))

    @property
    def noise(self) -> Noise:
        """The noise maps that the despeckler receives."""
        return Noise(self.looks, (self.row_correlation, self.column_correlation), self.noise_floor)


def apply_speckle(scenes: Scenes, draw_speckle: SpeckleSampler) -> Examples:
    """Multiply by speckle. Point targets are speckled too, or are constant and interfere."""
    factor, noise, points, phase_cosine = draw_speckle(scenes.scatterers)
    is_constant = draw_bernoulli(len(factor), 0.5)
    clutter, constant = (scenes.clutter + points * ~is_constant) * factor, points * is_constant
    interference = 2 * phase_cosine * (clutter * constant / (1 + noise.looks) * 2).sqrt()
    measured = (clutter + constant + interference).maximum(1e-3 * clutter)
    return Examples.from_noise(measured, scenes.clutter + points, noise, scenes.exponent)


def simulate_noise_subtraction(scenes: Scenes, draw_speckle: SpeckleSampler) -> Examples:
    """Add speckled thermal noise, subtract its mean, and clip the negative values."""
    noise_floor = _compute_robust_level(scenes.clutter)
    noise_floor *= draw_log_uniform(len(noise_floor), 0.03, 3)
    noisy = apply_speckle(scenes._replace(clutter=scenes.clutter + noise_floor), draw_speckle)
    measured = _subtract_and_clip(noisy.measured, noise_floor, zero_probability=0.5)
    ground_truth = (noisy.ground_truth - noise_floor).maximum(scenes.clutter)
    return noisy._replace(
        measured=_replace_zeros(measured, noise_floor),
        ground_truth=ground_truth,
        noise_floor=noise_floor.expand_as(ground_truth),
    )


def simulate_resampled_subtraction(scenes: Scenes, draw_speckle: SpeckleSampler) -> Examples:
    """Subtract thermal noise near the darkest level, clip, and then shift by under a pixel."""
    count = len(scenes.clutter)
    noise_floor = scenes.clutter.amin((2, 3), keepdim=True) * draw_log_uniform(count, 0.3, 5)
    factor = draw_speckle(scenes.scatterers).factor
    noisy = (scenes.clutter + noise_floor) * factor
    clipped = _subtract_and_clip(noisy, noise_floor, zero_probability=0.3)
    channels = torch.cat([clipped, scenes.clutter, factor], 1)
    for dim in (-2, -1):
        channels = channels.lerp(channels.roll(1, dim), draw_uniform(count, 0, 1))
    measured, ground_truth, factor = channels.chunk(3, 1)
    noise = measure_noise(factor)._replace(floor=noise_floor)
    measured = _replace_zeros(measured, noise_floor)
    return Examples.from_noise(measured, ground_truth, noise, scenes.exponent)


def simulate_per_look_subtraction(scenes: Scenes) -> Examples:
    """Clip each look at zero before averaging, as in terrain-corrected Sentinel-1 products.

    The ground truth is the mean after clipping, and the noise floor reproduces its variance.
    """
    count, size = len(scenes.clutter), scenes.clutter.shape[-1]
    thermal = _compute_robust_level(scenes.clutter) * draw_log_uniform(count, 0.1, 10)
    total = scenes.clutter + draw_white_speckle(scenes.scatterers).point_intensity + thermal
    look_count = int(torch.randint(3, 11, ()))
    looks = total * -torch.rand(count, look_count, size, size).clamp_min(1e-9).log()
    filters = make_gaussian_filters(draw_uniform(count, 0.3, 0.5, channels=2), size)
    measured = apply_filters((looks - thermal).clamp_min(0).mean(1, keepdim=True), filters)
    positive_fraction = torch.exp(-thermal / total)
    ground_truth = apply_filters(total * positive_fraction, filters)
    noise = Noise(
        look_count / compute_variance_gain(filters),
        measure_noise(measured / ground_truth).correlation,
        ground_truth * ((2 / positive_fraction - 1).sqrt() - 1),
    )
    measured = _replace_zeros(measured, ground_truth)
    return Examples.from_noise(measured, ground_truth, noise, scenes.exponent)


def build_mosaic(first: Examples, second: Examples) -> Examples:
    """Join two products along a straight seam."""
    mask = draw_half_plane_mask(len(first.measured), first.measured.shape[-1])
    return Examples(*(torch.where(mask, *fields) for fields in zip(first, second, strict=True)))


def simulate_upsampling(scenes: Scenes) -> Examples:
    """Apply white speckle, and resample to a finer grid that may be rotated."""
    count, size = len(scenes.clutter), scenes.clutter.shape[-1]
    coarse = apply_speckle(scenes, lambda points: draw_white_speckle(points, (0.8, 12)))
    axis = torch.linspace(-1, 1, size)
    aligned = (axis.expand(size, size), axis[:, None].expand(size, size))
    is_aligned = draw_bernoulli(count, 0.5)
    axes = zip(aligned, draw_rotated_grid(count, axis), strict=True)
    grid = torch.stack([torch.where(is_aligned, *pair) for pair in axes], -1)[:, 0]
    factor = coarse.measured / coarse.ground_truth
    channels = torch.cat([coarse.measured, coarse.ground_truth, factor], 1)
    nearest, bilinear = (
        functional.grid_sample(
            channels, grid / draw_log_uniform(count, 1.1, max_zoom), mode, "reflection", False
        )
        for mode, max_zoom in (("nearest", 4), ("bilinear", 6))
    )
    channels = torch.where(draw_bernoulli(count, 0.45), nearest, bilinear)
    measured, ground_truth, factor = channels.chunk(3, 1)
    noise = measure_noise(factor.clamp_max(12))
    return Examples.from_noise(measured, ground_truth, noise, scenes.exponent)


def quantize_examples(examples: Examples) -> Examples:
    """Round the amplitude to few levels, saturate it, or clip it at a black level."""
    measured, ground_truth = examples.measured, examples.ground_truth
    count, level = len(measured), _compute_robust_level(ground_truth)
    step_count = torch.where(draw_bernoulli(count, 0.5), draw_log_uniform(count, 1, 10), 100)
    step = level.sqrt() / step_count
    white = level * draw_log_uniform(count, 1.3, 12)
    white = torch.where(draw_bernoulli(count, 0.6), white, torch.inf)
    black = level * draw_log_uniform(count, 0.03, 1) * draw_bernoulli(count, 0.35)
    rounded = ((measured.sqrt() / step).round() * step).square()
    stored = _replace_zeros(rounded.clamp(black, white), step.square())
    # Values below the black level are unidentifiable, so the target is the stored values' mean.
    quantiles = (measured / ground_truth).flatten(1)[:, :1024].sort().values.view(count, 16, 1, -1)
    clipping_bias = (black - ground_truth * quantiles.mean(-1, keepdim=True)).clamp_min(0)
    target = (ground_truth + clipping_bias.mean(1, keepdim=True)).minimum(white)
    return examples._replace(measured=stored, ground_truth=target)


def remove_pixels(examples: Examples) -> Examples:
    """Mark pixels as missing: at random, on a lattice, or in whole lines."""
    count, size = len(examples.measured), examples.measured.shape[-1]
    valid_fraction = torch.where(
        draw_bernoulli(count, 0.7), draw_uniform(count, 0.5, 0.95), draw_uniform(count, 0.05, 0.5)
    )
    random_mask = torch.rand_like(examples.measured) < valid_fraction
    period = draw_uniform(count, 2, 3.4, channels=2).floor() + 2 * draw_bernoulli(count, 0.1)
    index = torch.arange(size) + draw_uniform(count, 0, 60, channels=2).floor()
    is_on_line = index % period == 0
    rows, columns = is_on_line[:, :1].mT, is_on_line[:, 1:]
    checkerboard = (index[:, :1].mT + index[:, 1:]) % period[:, :1] == 0
    lattice = torch.where(draw_bernoulli(count, 0.5), rows, columns)
    lattice = torch.where(draw_bernoulli(count, 0.3), checkerboard, lattice)
    lattice = torch.where(draw_bernoulli(count, 0.55), rows & columns, lattice)
    lattice ^= draw_bernoulli(count, 0.15)
    valid_mask = torch.where(draw_bernoulli(count, 0.33), lattice, random_mask)
    return examples._replace(measured=examples.measured.masked_fill(~valid_mask, torch.nan))


def add_nodata_regions(examples: Examples) -> Examples:
    """Mark a region of 7 % of the examples as missing."""
    count, size = len(examples.measured), examples.measured.shape[-1]
    nodata = draw_region_mask(count, size) & draw_bernoulli(count, 0.07)
    return examples._replace(measured=examples.measured.masked_fill(nodata, torch.nan))


def simulate_message_passing(scenes: Scenes) -> Examples:
    """Simulate the prior's input in `vamp`: speckle on a floor proportional to a block's power."""
    clean = scenes.clutter
    count, size = len(clean), clean.shape[-1]
    block = 32 if torch.rand(()) < 0.75 else 16
    level = functional.avg_pool2d(clean, block, ceil_mode=True)
    level = level.repeat_interleave(block, 2).repeat_interleave(block, 3)[..., :size, :size]
    level = torch.where(draw_bernoulli(count, 0.7), level, compute_spatial_mean(clean))
    log_modulation = draw_smooth_field(count, size, size // 8) * draw_uniform(count, 0, 0.8)
    modulation = (log_modulation * draw_bernoulli(count, 0.15)).exp()
    floor_ratio = torch.where(
        draw_bernoulli(count, 0.7),
        draw_log_uniform(count, 0.3, 6),
        draw_log_uniform(count, 0.01, 60),
    )
    noise_floor, looks = level * modulation * floor_ratio, draw_looks(count, (4, 130))
    measured = (clean + noise_floor) * draw_gamma_noise(looks, clean) - noise_floor
    return Examples.from_noise(measured, clean, Noise(looks, floor=noise_floor), scenes.exponent)


def simulate_holograms(scenes: Scenes) -> Examples:
    """Pass the scene and additive noise through a circular, annular or square aperture."""
    clean = scenes.clutter
    count, size = len(clean), clean.shape[-1]
    frequency = 2 * torch.fft.fftfreq(size).abs()
    circular, square = (
        torch.hypot(frequency, frequency[:, None]),
        frequency.maximum(frequency[:, None]),
    )
    radius = torch.where(draw_bernoulli(count, 0.85), circular, square)
    outer = torch.where(
        draw_bernoulli(count, 0.6), draw_uniform(count, 0.8, 1.1), draw_uniform(count, 0.2, 0.8)
    )
    inner = outer * draw_uniform(count, 0.1, 0.5) * draw_bernoulli(count, 0.25)
    aperture = ((inner <= radius) & (radius <= outer)).float()
    looks = (draw_log_uniform(count, 1, 10) * torch.where(outer < 0.7, 4, 1)).floor()
    noise_floor = compute_spatial_mean(clean) * draw_log_uniform(count, 0.003, 1)
    intensity, _ = simulate_looks(aperture, looks, (clean + noise_floor).sqrt())
    psf = torch.fft.ifft2(aperture).abs().square()
    correlation = psf[..., 1:2, :1] / psf[..., :1, :1]
    noise = Noise(looks, (correlation, correlation), noise_floor)
    return Examples.from_noise(intensity - noise_floor, clean, noise, scenes.exponent)


def draw_real_examples(acquisitions: RandomCropSampler, count: int, size: int) -> Examples:
    """Draw real acquisitions, with the mean of the other acquisitions as the ground truth.

    A network could memorise the few sites, so each crop gets a random contrast and is multiplied
    by the texture of another crop.
    """
    measured, reference = sample_acquisitions(acquisitions, count, size)
    other = sample_acquisitions(acquisitions, count, size)[1]
    other = other.roll(torch.randint(size, (2,)).tolist(), (2, 3))
    other_weight = draw_uniform(count, 0, 1)
    weight = (1 - other_weight.square()).sqrt().clamp_min(0.6)
    gain = reference ** (weight * draw_log_uniform(count, 0.8, 1.4) - 1) * other**other_weight
    gain /= compute_spatial_mean(reference * gain)
    measured, reference = measured * gain, reference * gain
    ratio = (measured / reference).clamp_max(6)
    valid_mask = torch.ones_like(ratio, dtype=torch.bool)
    variance = compute_multiscale_means((ratio - 1).square(), valid_mask, 4)[-1]
    noise = measure_noise(ratio)._replace(looks=1 / variance)
    examples = Examples.from_noise(measured, reference, noise, torch.tensor(float(RADAR_EXPONENT)))
    return examples._replace(is_real=torch.ones_like(reference))


def _compute_robust_level(reflectivity: Tensor) -> Tensor:
    """Compute a power mean that is insensitive to point targets."""
    return compute_spatial_mean(reflectivity**0.25) ** 4


def _subtract_and_clip(intensity: Tensor, noise_floor: Tensor, zero_probability: float) -> Tensor:
    """Subtract the noise floor, and clip at zero or at a small positive value."""
    count = len(intensity)
    minimum = noise_floor * draw_log_uniform(count, 1e-4, 3e-2)
    return (intensity - noise_floor).maximum(minimum * ~draw_bernoulli(count, zero_probability))


def _replace_zeros(measured: Tensor, scale: Tensor) -> Tensor:
    """Replace zeros as `clamp_positive` does at inference."""
    local_mean = apply_binomial_filter(apply_binomial_filter(measured), 2)
    return torch.where(measured > 0, measured, ZERO_FILL_FRACTION * local_mean).maximum(
        1e-8 * scale
    )

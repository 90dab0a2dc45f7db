"""Clean training scenes: crops of photographs, and simulated radar scenes."""

from typing import NamedTuple

import torch
from torch import Tensor

from speckle_runner.models.speckle import draw_gamma_noise
from speckle_runner.numerics.filters import apply_binomial_filter
from speckle_runner.training.data.corpus import MIN_GREY_LEVEL, Corpus, sample_positive_crops
from speckle_runner.training.data.random_fields import (
    compute_spatial_mean,
    draw_bernoulli,
    draw_gaussian_field,
    draw_log_uniform,
    draw_parcels,
    draw_power_law_field,
    draw_region_mask,
    draw_rotated_grid,
    draw_smooth_field,
    draw_uniform,
    standardize_fields,
)

RADAR_EXPONENT = 0
"""The `exponent` that marks a scene which is not a photograph."""


class Scenes(NamedTuple):
    """A batch of reflectivity maps, of shape (count, 1, size, size)."""

    clutter: Tensor
    """The reflectivity of distributed targets."""
    scatterers: Tensor
    """The power of point targets, before the point spread function."""
    exponent: Tensor
    """Applied to a photograph's grey levels: 2 if they are amplitudes, and 1 if intensities."""


def draw_photographs(
    corpus: Corpus, count: int, size: int, amplitude_probability: float = 1.0
) -> Scenes:
    """Draw crops of photographs, augmented with tone curves, composites and gratings."""
    image = _sample_detailed_crops(corpus, count, size)
    alpha = apply_binomial_filter(draw_region_mask(count, size).float())
    image = image.lerp(image.roll(1, 0), alpha * draw_bernoulli(count, 0.2))
    grating_count = int(torch.binomial(torch.tensor(float(count)), torch.tensor(0.08)))
    image[:grating_count] *= _draw_gratings(grating_count, size) if grating_count else 1
    image = image.clamp(MIN_GREY_LEVEL, 1)
    exponent = 1.0 + draw_bernoulli(count, amplitude_probability)
    return Scenes(image**exponent, torch.zeros_like(image), exponent)


def draw_radar_scenes(corpus: Corpus, count: int, size: int) -> Scenes:
    """Draw land cover, parcels, relief, roads and texture beside water, with point targets."""
    level, border_distance = draw_parcels(count, size)
    log_scene = _draw_land_cover(corpus, count, size)
    log_scene += level * draw_log_uniform(count, 0.1, 1.3) * draw_bernoulli(count, 0.35)
    log_scene += _draw_relief(count, size) * draw_bernoulli(count, 0.3)
    log_scene += _draw_roads(border_distance) * draw_bernoulli(count, 0.3)
    log_scene += _draw_rough_texture(count, size) * draw_bernoulli(count, 0.62)
    is_water = draw_region_mask(count, size) & draw_bernoulli(count, 0.2)
    is_water |= draw_bernoulli(count, 0.08)
    swell = draw_smooth_field(count, size, 3) * draw_uniform(count, -0.1, 0.2).clamp_min(0)
    log_scene = torch.where(is_water, swell + draw_uniform(count, -3, 0.5), log_scene)
    for _ in range(2):  # Steps of up to 60 dB.
        step = draw_uniform(count, -1, 1) * draw_log_uniform(count, 0.3, 14)
        log_scene += step * draw_bernoulli(count, 0.2) * draw_region_mask(count, size)
    return add_scatterers(_build_radar_scenes(log_scene))


def draw_fine_grained_scenes(corpus: Corpus, count: int, size: int) -> Scenes:
    """Draw land cover with texture as fine as speckle, which only the looks distinguish from it."""
    texture = draw_power_law_field(count, size, draw_uniform(count, -0.4, 0.6).clamp_min(0))
    texture += draw_uniform(count, -0.15, 0.2).clamp_min(0) * texture.clamp(-2, 4).square()
    is_textured = ~(draw_region_mask(count, size) & draw_bernoulli(count, 0.4))
    texture *= draw_log_uniform(count, 0.05, 0.6) * is_textured
    scenes = _build_radar_scenes(_draw_land_cover(corpus, count, size) + texture)
    return add_scatterers(scenes, probability=0.2)


def draw_piecewise_constant_scenes(count: int, size: int) -> Scenes:
    """Draw constant parcels, large steps and isolated points, as in open sea and ratio images."""
    contrast = draw_log_uniform(count, 0.1, 1.5) * draw_bernoulli(count, 0.35)
    step = draw_uniform(count, -16, 16) * draw_log_uniform(count, 0.15, 2).clamp_max(1)
    step *= draw_bernoulli(count, 0.6)
    log_scene = draw_parcels(count, size)[0] * contrast + step * draw_region_mask(count, size)
    density = draw_log_uniform(count, 2e-4, 3e-3) * draw_bernoulli(count, 0.6)
    gain = 10 ** (draw_uniform(count, 0.8, 3) + torch.rand_like(log_scene))
    return _place_scatterers(_build_radar_scenes(log_scene), density, gain)


def draw_smooth_scenes(count: int, size: int) -> Scenes:
    """Draw fields without edges, on which any block or streak in the estimate is an artefact."""
    field = draw_gaussian_field(count, size, draw_log_uniform(count, 3, size / 5))
    field *= draw_log_uniform(count, 0.02, 1) * draw_bernoulli(count, 0.8)
    return add_scatterers(_build_radar_scenes(field), probability=0.15)


def draw_sea_scenes(count: int, size: int) -> Scenes:
    """Draw faint waves on wind fields, which speckle hides but which resemble faint edges."""
    waves = draw_gaussian_field(count, size, draw_log_uniform(count, 1, 6))
    wind = draw_power_law_field(count, size, draw_uniform(count, 1, 2.5))
    waves *= draw_log_uniform(count, 0.04, 0.35)
    return _build_radar_scenes(waves + wind * draw_log_uniform(count, 0.04, 0.4))


def draw_textured_scenes(
    corpus: Corpus, count: int, size: int, *, are_looks_known: bool = False
) -> Scenes:
    """Draw smooth, stepped or photographic scenes times a texture of up to 12 dB.

    Weak white texture and Gamma texture cannot be distinguished from speckle in one image, so they
    are drawn only if `are_looks_known`.
    """
    field = draw_gaussian_field(count, size, draw_log_uniform(count, 3, size / 5))
    stepped = torch.where(draw_bernoulli(count, 0.5), field.floor(), draw_parcels(count, size)[0])
    log_scene = torch.where(draw_bernoulli(count, 0.55), field, stepped)
    log_scene *= draw_log_uniform(count, 0.05, 2) * draw_bernoulli(count, 0.92)
    log_photograph = 2 * (_sample_detailed_crops(corpus, count, size) + 0.03).log()
    log_scene = torch.where(draw_bernoulli(count, 0.3), log_photograph, log_scene)

    texture = torch.where(
        draw_bernoulli(count, 0.75),
        draw_gaussian_field(count, size, draw_log_uniform(count, 0.65, 3.5)),
        draw_power_law_field(count, size, draw_uniform(count, 0.6, 2)),
    )
    texture *= draw_log_uniform(count, 0.05, 2.5)
    if are_looks_known:
        std = draw_log_uniform(count, 0.05, 2.7)
        log_gamma = draw_gamma_noise(std.clamp_max(1) ** -2, texture).log()
        white = torch.where(draw_bernoulli(count, 0.3), log_gamma, std * torch.randn_like(texture))
    else:
        white = draw_uniform(count, 0.7, 2.7) * torch.randn_like(texture)
    texture = torch.where(draw_bernoulli(count, 0.55 if are_looks_known else 0.1), white, texture)
    is_textured = ~draw_region_mask(count, size) | draw_bernoulli(count, 0.8)
    log_scene += texture * is_textured * draw_bernoulli(count, 0.9)

    density = draw_log_uniform(count, 3e-4, 6e-3) * draw_bernoulli(count, 0.35)
    gain = 10 ** (1 + 2.2 * torch.rand_like(log_scene))
    return _place_scatterers(_build_radar_scenes(log_scene), density, gain)


def draw_flooded_scenes(count: int, size: int) -> Scenes:
    """Draw parcels, of which 10 to 50 % are water, 6 to 18 dB below the land."""
    level, _ = draw_parcels(count, size)
    # The trailing digits of a parcel's level are an independent uniform number.
    is_water = (level * 1000).remainder(1) < draw_uniform(count, 0.1, 0.5)
    log_water = draw_uniform(count, -4.1, -1.4)
    return _build_radar_scenes(
        torch.where(is_water, log_water, level * draw_uniform(count, 0.2, 0.7))
    )


def add_dark_background(scenes: Scenes) -> Scenes:
    """Attenuate a region of half of the scenes by 10 to 40 dB, as around a compact object."""
    count, size = len(scenes.clutter), scenes.clutter.shape[-1]
    is_background = draw_region_mask(count, size) ^ draw_bernoulli(count, 0.5)
    is_background &= draw_bernoulli(count, 0.5)
    clutter = scenes.clutter * torch.where(is_background, draw_log_uniform(count, 1e-4, 0.1), 1)
    return scenes._replace(clutter=clutter / compute_spatial_mean(clutter))


def add_scatterers(scenes: Scenes, probability: float = 0.45, max_gain: float = 1e6) -> Scenes:
    """Add isolated or dense (urban) point targets to each scene with the given probability."""
    count, size = len(scenes.clutter), scenes.clutter.shape[-1]
    urban_mask = draw_region_mask(count, size) | draw_bernoulli(count, 0.3)
    urban_density = draw_log_uniform(count, 3e-3, 6e-2) * urban_mask
    is_urban = draw_bernoulli(count, 0.35)
    density = torch.where(is_urban, urban_density, draw_log_uniform(count, 1e-4, 3e-3))
    density *= draw_bernoulli(count, probability)
    quantile = torch.rand_like(scenes.clutter)
    isolated_gain = 6 * (max_gain / 6) ** quantile.square()
    pareto_gain = 2 * quantile.clamp_min(1e-6) ** -draw_uniform(count, 0.5, 1.1)
    gain = torch.where(is_urban, pareto_gain.clamp_max(max_gain), isolated_gain)
    return _place_scatterers(scenes, density, gain)


def _place_scatterers(scenes: Scenes, density: Tensor, gain: Tensor) -> Scenes:
    is_point = torch.rand_like(scenes.clutter) < density
    return scenes._replace(scatterers=scenes.clutter * gain * is_point)


def _build_radar_scenes(log_clutter: Tensor) -> Scenes:
    """Build scenes of unit mean without point targets."""
    clutter = (log_clutter - compute_spatial_mean(log_clutter)).exp()
    clutter /= compute_spatial_mean(clutter)
    exponent = torch.full_like(clutter[..., :1, :1], RADAR_EXPONENT)
    return Scenes(clutter, torch.zeros_like(clutter), exponent)


def _sample_detailed_crops(corpus: Corpus, count: int, size: int) -> Tensor:
    """Prefer crops with large gradients, since sky and defocused areas dominate photographs."""
    first, second = (sample_positive_crops(corpus.photographs, count, size) for _ in range(2))
    detail = [compute_spatial_mean(crop.diff(dim=-1).abs()) for crop in (first, second)]
    image = torch.where((detail[1] > detail[0]) & draw_bernoulli(count, 0.7), second, first)
    aerial = sample_positive_crops(corpus.aerial, count, size)
    image = torch.where(draw_bernoulli(count, 0.1), aerial, image)
    # Unsharp masking restores the sharpening of cameras, which downscaling has removed.
    blurred = apply_binomial_filter(image) / apply_binomial_filter(torch.ones_like(image[:1]))
    image = image + (image - blurred) * draw_uniform(count, -0.7, 0.9).clamp_min(0)
    image = image.clamp(MIN_GREY_LEVEL, 1)
    image = torch.where(draw_bernoulli(count, 0.1), 1.004 - image, image)
    return image ** draw_log_uniform(count, 0.65, 1.3) * draw_uniform(count, 0.8, 1.2)


def _draw_gratings(count: int, size: int) -> Tensor:
    """Draw warped sinusoidal factors over part of an image, as of cloth, fences and furrows."""
    x, _ = draw_rotated_grid(count, torch.arange(size * 1.0))
    position = x + draw_smooth_field(count, size, 4) * draw_uniform(count, 0, 8)
    wave = torch.sin(2 * torch.pi * position / draw_log_uniform(count, 2.3, 14))
    return 1 + wave * draw_uniform(count, 0.1, 0.6) * ~draw_region_mask(count, size)


def _draw_land_cover(corpus: Corpus, count: int, size: int) -> Tensor:
    photograph, aerial = (sample_positive_crops(sampler, count, size) for sampler in corpus[:2])
    log_image = torch.where(draw_bernoulli(count, 0.75), aerial, photograph).log()
    log_image -= compute_spatial_mean(log_image)
    # Roads and roofs are bright in optical images, and either dark or bright in radar images.
    contrast = draw_uniform(count, -1, 1).sign() * draw_log_uniform(count, 0.3, 3)
    contrast *= draw_bernoulli(count, 0.55)
    binarized = (log_image < 0) * draw_uniform(count, -14, 14)
    return torch.where(draw_bernoulli(count, 0.03), binarized, log_image * contrast)


def _draw_relief(count: int, size: int) -> Tensor:
    """Draw the shading of ridged terrain, where slopes that face the radar are thin and bright."""
    terrain = draw_power_law_field(count, size, draw_uniform(count, 1.8, 3))
    terrain = terrain.abs() + 0.5 * (terrain.roll(size // 2, -1).mT - 0.3).abs()
    angle = draw_uniform(count, 0, 2 * torch.pi)
    row_slope, column_slope = (terrain.roll(1, dim) - terrain for dim in (-2, -1))
    slope = standardize_fields(angle.cos() * row_slope + angle.sin() * column_slope)
    return draw_log_uniform(count, 0.1, 0.7) * (slope + 0.25 * slope.clamp(0, 4).square())


def _draw_roads(border_distance: Tensor) -> Tensor:
    """Draw dark or bright lines of one or two pixels, on parcel borders or on smooth curves."""
    count, size = len(border_distance), border_distance.shape[-1]
    field = draw_smooth_field(count, size, int(torch.randint(3, 10, ())))
    curve_distance = field.abs() / torch.hypot(*torch.gradient(field, dim=(-2, -1))).clamp_min(1e-3)
    distance = torch.where(draw_bernoulli(count, 0.6), border_distance, curve_distance)
    coverage = (draw_log_uniform(count, 0.7, 2) - distance).clamp(0, 1)
    return torch.log1p(coverage * torch.expm1(draw_uniform(count, -2.2, 1.6)))


def _draw_rough_texture(count: int, size: int) -> Tensor:
    """Draw pixel-scale log texture with a heavy upper tail and a spatially varying variance."""
    texture = draw_power_law_field(count, size, draw_uniform(count, 0.3, 1.4))
    texture = texture + draw_uniform(count, -0.05, 0.3) * texture.clamp(-2, 4).square()
    modulation = draw_smooth_field(count, size, int(torch.randint(3, 14, ())))
    modulation *= draw_uniform(count, 0.1, 0.7)
    std = (draw_log_uniform(count, 0.1, 0.7) * modulation.exp()).clamp_max(1.3)
    # Dense urban areas at fine resolution are rougher than any natural surface.
    return texture * torch.where(draw_bernoulli(count, 0.12), draw_uniform(count, 0.7, 1.4), std)

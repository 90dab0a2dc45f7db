"""The weight of each type of training example, and the batches drawn from their mixture."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

from speckle_runner.training.data.corpus import Corpus
from speckle_runner.training.data.degradations import (
    Examples,
    apply_speckle,
    build_mosaic,
    draw_real_examples,
    quantize_examples,
    remove_pixels,
    simulate_noise_subtraction,
    simulate_per_look_subtraction,
    simulate_resampled_subtraction,
    simulate_upsampling,
)
from speckle_runner.training.data.scenes import (
    Scenes,
    draw_flooded_scenes,
    draw_photographs,
    draw_radar_scenes,
    draw_smooth_scenes,
    draw_textured_scenes,
)
from speckle_runner.training.data.speckle import (
    SpeckleSampler,
    draw_coherent_speckle,
    draw_real_speckle,
    draw_resampled_speckle,
    draw_white_speckle,
)

BATCHES_PER_POOL = 20


class MixtureComponent(NamedTuple):
    """One type of example."""

    weight: float
    """The number of examples, relative to the nominal size of a pool."""
    draw: Callable[[int], Examples]


def list_sensor_components(corpus: Corpus, size: int) -> list[MixtureComponent]:
    """List the types of example whose noise is estimated at inference."""
    photographs = partial(draw_photographs, corpus, size=size, amplitude_probability=0.92)
    intensities = partial(draw_photographs, corpus, size=size, amplitude_probability=0.15)
    radar = partial(draw_radar_scenes, corpus, size=size)
    textured = partial(draw_textured_scenes, corpus, size=size)
    smooth = partial(draw_smooth_scenes, size=size)
    flooded = partial(draw_flooded_scenes, size=size)
    white, coherent, resampled = draw_white_speckle, draw_coherent_speckle, draw_resampled_speckle
    real: SpeckleSampler = resampled
    if corpus.acquisitions:
        real = partial(draw_real_speckle, acquisitions=corpus.acquisitions)

    def choose_speckle() -> SpeckleSampler:
        samplers: list[SpeckleSampler] = [white, white, coherent, resampled]
        return samplers[int(torch.randint(len(samplers), ()))]

    def draw_any_scenes(count: int) -> Scenes:
        return photographs(count) if torch.rand(()) < 0.55 else radar(count)

    def draw_any_examples(count: int) -> Examples:
        return apply_speckle(draw_any_scenes(count), choose_speckle())

    def draw_mosaics(count: int) -> Examples:
        scenes = draw_any_scenes(count)
        return build_mosaic(*(apply_speckle(scenes, choose_speckle()) for _ in range(2)))

    def draw_coasts(count: int) -> Examples:
        sea = simulate_per_look_subtraction(radar(count))
        return build_mosaic(apply_speckle(radar(count), real), sea)

    def draw_acquisitions(count: int) -> Examples:
        if not corpus.acquisitions:
            return apply_speckle(radar(count), resampled)
        return draw_real_examples(corpus.acquisitions, count, size)

    inpainting_speckle = partial(white, looks_range=(2, 40))
    texture_speckle = partial(white, looks_range=(1, 200))
    return [
        MixtureComponent(0.23, lambda n: apply_speckle(photographs(n), white)),
        MixtureComponent(0.14, lambda n: apply_speckle(photographs(n), coherent)),
        MixtureComponent(0.02, lambda n: apply_speckle(photographs(n), resampled)),
        MixtureComponent(
            0.10, lambda n: remove_pixels(apply_speckle(intensities(n), inpainting_speckle))
        ),
        MixtureComponent(0.01, lambda n: remove_pixels(draw_any_examples(n))),
        MixtureComponent(0.06, lambda n: simulate_noise_subtraction(photographs(n), coherent)),
        MixtureComponent(
            0.02, lambda n: simulate_noise_subtraction(draw_any_scenes(n), choose_speckle())
        ),
        MixtureComponent(0.05, draw_mosaics),
        MixtureComponent(0.03, lambda n: simulate_upsampling(draw_any_scenes(n))),
        MixtureComponent(0.03, lambda n: quantize_examples(draw_any_examples(n))),
        MixtureComponent(0.05, lambda n: apply_speckle(radar(n), white)),
        MixtureComponent(0.07, lambda n: apply_speckle(radar(n), coherent)),
        MixtureComponent(0.05, lambda n: apply_speckle(radar(n), resampled)),
        MixtureComponent(0.03, lambda n: apply_speckle(radar(n), real)),
        MixtureComponent(0.02, lambda n: simulate_per_look_subtraction(radar(n))),
        MixtureComponent(0.04, draw_coasts),
        MixtureComponent(0.13, draw_acquisitions),
        MixtureComponent(0.13, lambda n: apply_speckle(textured(n), texture_speckle)),
        MixtureComponent(0.015, lambda n: apply_speckle(textured(n), coherent)),
        MixtureComponent(0.015, lambda n: apply_speckle(textured(n), resampled)),
        MixtureComponent(0.02, lambda n: apply_speckle(smooth(n), choose_speckle())),
        MixtureComponent(0.01, lambda n: apply_speckle(smooth(n), real)),
        MixtureComponent(0.015, lambda n: simulate_per_look_subtraction(smooth(n))),
        MixtureComponent(0.02, lambda n: simulate_resampled_subtraction(flooded(n), coherent)),
        MixtureComponent(0.01, lambda n: simulate_resampled_subtraction(flooded(n), white)),
    ]


def draw_pool(components: Sequence[MixtureComponent], pool_size: int) -> Examples:
    """Draw `weight * pool_size` examples of each component, in one vectorised call each."""
    return concatenate_examples(
        [component.draw(max(1, round(component.weight * pool_size))) for component in components]
    )


def concatenate_examples(groups: Sequence[Examples]) -> Examples:
    """Join examples along the batch axis."""
    return Examples(*(torch.cat(fields) for fields in zip(*groups, strict=True)))


def iter_shuffled_batches(pool: Examples, batch_size: int) -> Iterator[Examples]:
    """Yield full batches in random order, and drop the remainder."""
    order = torch.randperm(len(pool.measured))
    for indices in order[: len(order) // batch_size * batch_size].view(-1, batch_size):
        yield Examples(*(field[indices] for field in pool))

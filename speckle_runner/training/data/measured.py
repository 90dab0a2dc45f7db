"""Tiles of a user's speckled data, read as `speckle-run` reads them and split for validation."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import fields
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from speckle_runner.errors import InputError, ModelMismatchError, ParameterError
from speckle_runner.io.input_group import InputGroup
from speckle_runner.io.source import Window
from speckle_runner.models.gamma import GammaProblem
from speckle_runner.runner.plan import InputItem, Job, plan_job
from speckle_runner.settings.run import RunSettings
from speckle_runner.settings.series import Series, Temporal
from speckle_runner.settings.solvers import Learned
from speckle_runner.settings.tasks import Sar
from speckle_runner.settings.training import TrainingSettings
from speckle_runner.tasks import registry
from speckle_runner.tasks.scene import BandGroup, Scene
from speckle_runner.training.data.pairs import pair_complex_parts, pair_dates

logger = logging.getLogger(__name__)

# A tile is small enough for one spectrum to describe it. The unit is a decimated pixel.
TILE_SIZE = 256
# The limit over all images: 200 MB of planes. Larger inputs are sampled at random tiles.
MAX_PIXEL_COUNT = 2**23
MAX_IMAGES_PER_TILE = 12
# A tile is used if it has this many pixels that are valid in an image and in its target.
MIN_VALID_PIXEL_COUNT = 2**10
# One tile in this many is held out or, with fewer tiles, the same fraction of each.
VALIDATION_PERIOD = 5
# The pixels that are scored at each checkpoint, which resolve about 0.05 dB.
MAX_VALIDATION_PIXEL_COUNT = 2**18


class Tile(NamedTuple):
    """The images of one window of one scene."""

    images: list[Tensor]
    """The planes of each `Pair`, of shape (6, height, width)."""
    is_complex: bool


class MeasuredData(NamedTuple):
    """The images for training and for validation, which share no pixel of a channel."""

    training: list[Tensor]
    validation: list[Tensor]
    is_complex: bool


def plan_inputs(pattern: str | list[str], settings: TrainingSettings) -> list[Job]:
    """Find and hash the files: complex images are separate scenes, and other images are dates.

    In a list of directories or globs, each entry has the dates of one site.
    """
    task = settings.task
    assert isinstance(task, Series)
    build_settings = partial(RunSettings, output=settings.output, data_dir=settings.data_dir)
    scene_task = Sar(**{field.name: getattr(task, field.name) for field in fields(Sar)})
    with suppress(InputError):  # Opening the files as a series reports the error, if it persists.
        job = plan_job(build_settings(task=scene_task, solver=Learned(), input=pattern))
        with registry.load(scene_task, _get_source(job.items[0])) as scene:
            if any(map(_is_complex_group, scene.groups)):
                return [job]
    patterns: Sequence[str | list[str]] = [pattern]
    if isinstance(pattern, list) and all(Path(entry).is_dir() or "*" in entry for entry in pattern):
        patterns = pattern
    return [
        plan_job(build_settings(task=task, solver=Temporal(), input=entry)) for entry in patterns
    ]


def read_measured_data(
    training_jobs: Sequence[Job], validation_jobs: Sequence[Job], seed: int
) -> MeasuredData:
    """Read the tiles of the inputs. Without `validation_jobs`, some tiles are held out."""
    rng = np.random.default_rng(seed)
    tiles = _read_tiles("input", training_jobs, MAX_PIXEL_COUNT, rng)
    if validation_jobs:
        held_out = _read_tiles("validation", validation_jobs, MAX_VALIDATION_PIXEL_COUNT, rng)
    else:
        tiles, held_out = _split_tiles(tiles)
    if len({tile.is_complex for tile in tiles + held_out}) > 1:
        raise InputError("the data mix complex and real images, which need different losses")
    training = [image for tile in tiles for image in tile.images]
    validation = [image for tile in held_out for image in tile.images]
    pixel_count = sum(image[0].numel() for image in validation)
    stride = max(1, round(pixel_count / MAX_VALIDATION_PIXEL_COUNT))
    return MeasuredData(training, validation[::stride], tiles[0].is_complex)


def count_valid_pixels(image: Tensor) -> int:
    """Count the pixels of a `Pair`'s planes that are valid in both of its images."""
    return int((~image[:2].isnan().any(0)).sum())


def _get_source(item: InputItem) -> Path | InputGroup:
    assert not isinstance(item.source, str)  # Only `images=` has built-in sources.
    return item.source


def _is_complex_group(group: BandGroup) -> bool:
    return np.iscomplexobj(group.read(Window.from_shape((1, 1))).values)


def _read_tiles(
    key: str, jobs: Sequence[Job], max_pixel_count: int, rng: np.random.Generator
) -> list[Tile]:
    """Read random tiles, with an equal share of `max_pixel_count` for each scene."""
    items = [(job.settings.task, item) for job in jobs for item in job.items]
    items = items[:: math.ceil(len(items) * TILE_SIZE**2 / max_pixel_count)]
    tiles: list[Tile] = []
    errors: list[InputError] = []
    for task, item in items:
        remaining_count = max_pixel_count / len(items)
        with registry.load(task, _get_source(item)) as scene:
            for window, groups in _iter_windows(key, item.name, scene, rng):
                try:
                    tile = _read_tile(window, groups)
                except ModelMismatchError as error:
                    errors.append(error.add_prefix(f"{key} {item.name}"))
                    remaining_count -= len(groups[:MAX_IMAGES_PER_TILE]) * TILE_SIZE**2
                else:
                    tiles += [tile] if tile.images else []
                    remaining_count -= sum(image[0].numel() for image in tile.images)
                if remaining_count <= 0:
                    break
    if len(errors) > len(tiles):
        raise errors[0]
    if errors:
        logger.warning("used %d tiles and skipped %d: %s", len(tiles), len(errors), errors[0])
    if not tiles:
        reason = f"no tile has {MIN_VALID_PIXEL_COUNT} complex pixels, or pixels with two dates"
        raise ParameterError(key, ", ".join(item.name for _, item in items), reason)
    return tiles


def _iter_windows(
    key: str, name: str, scene: Scene, rng: np.random.Generator
) -> Iterator[tuple[Window, list[BandGroup]]]:
    """Yield a scene's windows in random order, with the complex bands or with a channel's dates."""
    channels: dict[str, list[BandGroup]] = defaultdict(list)
    for group in scene.groups:
        if group.attach_stack and group.is_registered:
            channels[group.label].append(group)
    complex_groups = [group for group in scene.groups if _is_complex_group(group)]
    stacks = [complex_groups] if complex_groups else [g for g in channels.values() if len(g) > 1]
    if not stacks:
        raise ParameterError(
            key,
            name,
            "is one real-valued image for each channel, which has no independent target; give "
            "single-look complex images only, or at least two co-registered dates",
        )
    size = TILE_SIZE * scene.oversampling_factor
    row_slices, column_slices = (_split_evenly(length, size) for length in scene.spatial_shape)
    windows = [Window(rows, columns) for rows in row_slices for columns in column_slices]
    for index in rng.permutation(len(windows)):
        for groups in stacks:
            yield windows[index], [groups[position] for position in rng.permutation(len(groups))]


def _split_evenly(length: int, max_size: int) -> list[slice]:
    count = math.ceil(length / max_size)
    return [slice(index * length // count, (index + 1) * length // count) for index in range(count)]


def _read_tile(window: Window, groups: Sequence[BandGroup]) -> Tile:
    """Read up to `MAX_IMAGES_PER_TILE` of `groups`, on the grid on which a run solves them."""
    arrays = ((group, group.read(window).values) for group in groups)
    usable = (
        (group, values)
        for group, values in arrays
        if np.count_nonzero(abs(values) > 0) >= MIN_VALID_PIXEL_COUNT
    )
    images, problems = [], []
    for group, values in islice(usable, MAX_IMAGES_PER_TILE):
        if np.iscomplexobj(values):
            assert group.noise
            field = torch.from_numpy(values.astype(np.complex64))
            images.append(pair_complex_parts(group.noise.oversampling.decimate(field)[0]))
        else:
            assert group.attach_stack
            problem = group.attach_stack(group.build_case(values), window).problem
            assert isinstance(problem, GammaProblem)
            problems.append(problem)
    if len(problems) > 1:
        images = pair_dates(problems)
    images = [image for image in images if count_valid_pixels(image) >= MIN_VALID_PIXEL_COUNT]
    return Tile(images, is_complex=not problems)


def _split_tiles(tiles: list[Tile]) -> tuple[list[Tile], list[Tile]]:
    """Split into tiles for training and for validation. All dates of a pixel are in one part."""
    if len(tiles) >= VALIDATION_PERIOD:
        training = [tile for index, tile in enumerate(tiles, 1) if index % VALIDATION_PERIOD]
        return training, tiles[VALIDATION_PERIOD - 1 :: VALIDATION_PERIOD]
    training = []
    validation: list[Tile] = []
    for tile in tiles:
        # The cut is across the longer axis, at a quantile of the valid pixels.
        valid_mask = ~torch.stack([image[:2] for image in tile.images]).isnan().any(1)
        dim = 1 if valid_mask.shape[1] >= valid_mask.shape[2] else 2
        counts = valid_mask.sum((0, 3 - dim)).cumsum(0)
        cut = int((counts <= counts[-1] * (1 - 1 / VALIDATION_PERIOD)).sum())
        parts = zip(*(image.tensor_split([cut], dim) for image in tile.images), strict=True)
        for part, images in zip((training, validation), parts, strict=True):
            part.append(tile._replace(images=list(filter(count_valid_pixels, images))))
    return training, validation

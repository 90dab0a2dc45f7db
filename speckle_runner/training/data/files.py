"""The training and validation files of one training run."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from speckle_runner.errors import InputError, ParameterError
from speckle_runner.io.arrays.images import read_image
from speckle_runner.io.files import find_files
from speckle_runner.preprocessing.noise_estimation import estimate_band_noise
from speckle_runner.settings.base import IMAGE_SUFFIXES
from speckle_runner.settings.training import MIN_CROP_SIZE, TrainingSettings
from speckle_runner.training.data.corpus import (
    Corpus,
    build_pyramid,
    read_aerial_tile,
    read_photograph,
    read_site,
)
from speckle_runner.training.data.crop_sampler import RandomCropSampler

MAX_VALIDATION_COUNT, MAX_VALIDATION_SIZE = 20, 256
SAMPLED_IMAGE_COUNT, SAMPLE_SIZE = 7, 192
# The estimate for a photograph is in the hundreds or above, even for grass or gravel.
MIN_CLEAN_LOOKS = 30.0
INPUT_ADVICE = "use input= in place of images= to train without a ground truth"


class TrainingFiles(NamedTuple):
    """File paths by role. The last three fields are the openly licensed datasets."""

    validation: list[Path]
    images: list[Path]
    """Read as grey levels: the files of `images=`, or the baselines' training set."""
    photographs: list[Path]
    aerial: list[Path]
    sites: list[list[Path]]
    """The acquisitions of each site and polarisation."""

    @property
    def training(self) -> list[Path]:
        """All files but those for validation."""
        acquisitions = [path for site in self.sites for path in site]
        return [*self.images, *self.photographs, *self.aerial, *acquisitions]

    def read_validation(self, device: torch.device) -> list[Tensor]:
        """Read the top-left corner of each validation image."""
        size = MAX_VALIDATION_SIZE
        return [_read_grey_image(path)[:size, :size].to(device) for path in self.validation]

    def read_images(self, crop: int, device: torch.device, *, with_pyramid: bool) -> list[Tensor]:
        """Read images of shape (1, height, width), skipping those smaller than `crop`."""
        images = [_read_grey_image(path) for path in self.images]
        if with_pyramid:
            images = [level for image in images for level in build_pyramid(image)]
        images += [level for path in self.photographs for level in read_photograph(path)]
        images = [image[None].to(device) for image in images if min(image.shape) >= crop]
        if not images:
            raise ParameterError("crop", crop, "exceeds the shorter side of every training image")
        return images

    def read_corpus(self, crop: int, device: torch.device) -> Corpus:
        """Read all training files. The photographs replace aerial tiles if there are none."""
        photographs = RandomCropSampler(self.read_images(crop, device, with_pyramid=True))
        aerial = [
            image[None].to(device) for path in self.aerial for image in read_aerial_tile(path)
        ]
        acquisitions = [pair.to(device) for site in self.sites for pair in read_site(site)]
        return Corpus(
            photographs,
            RandomCropSampler(aerial) if aerial else photographs,
            RandomCropSampler(acquisitions) if acquisitions else None,
        )


def find_training_files(settings: TrainingSettings) -> TrainingFiles:
    """List the training files and the validation images, which are disjoint."""
    data_dir = Path(settings.data_dir)
    files = TrainingFiles([], [], [], [], [])
    if settings.images:
        files.images.extend(find_files("images", settings.images, IMAGE_SUFFIXES))
        _reject_speckled_images(files.images, settings.images)
    elif settings.task:
        files.images.extend(_list_dataset(data_dir / "t91"))
    else:
        files.photographs.extend(
            _list_dataset(data_dir / "clic") + _list_dataset(data_dir / "gb82")
        )
        files.aerial.extend(_list_dataset(data_dir / "naip"))
        files.sites.extend(group_by_site(_list_dataset(data_dir / "rtc")))
    if settings.validation:
        validation = find_files("validation", settings.validation, IMAGE_SUFFIXES)
    elif settings.images:
        validation = files.images[-min(MAX_VALIDATION_COUNT, 1 + len(files.images) // 10) :]
    else:
        validation = _list_dataset(data_dir / "bsd400")[-MAX_VALIDATION_COUNT:]
    images = [path for path in files.images if path not in validation]
    files = files._replace(validation=validation, images=images)
    if not files.training:
        raise ParameterError(
            "images", settings.images, "no training image remains after the validation split"
        )
    return files


def group_by_site(paths: list[Path]) -> list[list[Path]]:
    """Group OPERA files by burst (the fourth field of the name) and polarisation (the last)."""
    sites: dict[tuple[str, str], list[Path]] = {}
    for path in paths:
        fields = path.stem.split("_")
        sites.setdefault((fields[3], fields[-1]), []).append(path)
    return [sorted(sites[key], key=lambda path: path.name) for key in sorted(sites)]


def _reject_speckled_images(paths: list[Path], pattern: str) -> None:
    """Reject a ground truth if half of it is speckled, since a network would learn the speckle."""
    sampled, speckled = paths[:: math.ceil(len(paths) / SAMPLED_IMAGE_COUNT)], {}
    for path in sampled:
        try:
            image = _read_grey_image(path)
        except InputError as error:
            raise InputError(f"{error}. If this is measured data, {INPUT_ADVICE}") from error
        top, left = (max(0, side - SAMPLE_SIZE) // 2 for side in image.shape)
        intensity = image[top : top + SAMPLE_SIZE, left : left + SAMPLE_SIZE].square()
        if min(intensity.shape) >= MIN_CROP_SIZE and intensity.any():
            noise = estimate_band_noise([intensity.where(intensity > 0, torch.nan)], None, True)
            if noise.summary.looks < MIN_CLEAN_LOOKS:
                speckled[path] = noise.summary.looks
    if 2 * len(speckled) >= len(sampled):
        path, looks = next(iter(speckled.items()))
        reason = f"must be clean, but {path.name} has speckle of {looks:.1f} looks; {INPUT_ADVICE}"
        raise ParameterError("images", pattern, reason)


def _list_dataset(directory: Path) -> list[Path]:
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory; run `speckle-data`, or set images=")
    return sorted(path for path in directory.rglob("[!.]*") if path.suffix in IMAGE_SUFFIXES)


def _read_grey_image(path: Path) -> Tensor:
    image = torch.from_numpy(read_image(path)).float()
    return image.reshape(-1, image.shape[-1])

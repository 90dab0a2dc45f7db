"""Reading an image set as real planes, with its nodata."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy
import torch

from speckle_runner.errors import InputError
from speckle_runner.io.insar.bands import ImageSet, read_amplitude
from speckle_runner.io.source import Patch, Window
from speckle_runner.models.interferometry import InsarProblem
from speckle_runner.models.noise import Noise
from speckle_runner.preprocessing.band_reader import MAX_VALID_MAGNITUDE
from speckle_runner.preprocessing.sampling import read_sample_windows

# Zeros in a row or a column of this length are fill. Shorter runs are dark, quantised samples.
MIN_FILL_LENGTH = 4
# The relative tolerance on the modulus of an interferogram, which allows for integer amplitudes.
MODULUS_TOLERANCE = 0.05


@dataclass
class ImageReader:
    """Reads the real parts of N images and then their imaginary parts, within `crop`.

    An interferogram becomes two images with its phase difference, and a last plane that holds its
    modulus relative to the product of their amplitudes.
    """

    image_set: ImageSet
    crop: Window
    nodata: float | None

    @property
    def image_count(self) -> int:
        """N, the number of acquisitions."""
        return max(2, len(self.image_set.images))

    def read(self, window: Window) -> Patch:
        """Read a window. Each image has its own nodata."""
        # The margin makes the detection of fill independent of the window.
        margin = MIN_FILL_LENGTH - 1
        padded = Window(
            *(
                slice(max(0, span.start - margin), min(length, span.stop + margin))
                for span, length in zip(window, self.crop.shape, strict=True)
            )
        )
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            fields, extra_planes = self._read_fields(padded.to_absolute(self.crop))
            fill_mask = _find_zero_fill(fields == 0)
            fields[fill_mask | ~(abs(fields) < MAX_VALID_MAGNITUDE**0.5)] = complex(np.nan, np.nan)
        inner = window.relative_to(padded)
        planes = np.stack([*fields.real, *fields.imag, *extra_planes], dtype=np.float32)
        fill_mask = (fill_mask[0] | fill_mask[1:].all(0))[inner]
        return Patch(planes[:, *inner], fill_mask if fill_mask.any() else None)

    def _read_fields(self, window: Window) -> tuple[np.ndarray, list[np.ndarray]]:
        images = [image.read(window, self.nodata) for image in self.image_set.images]
        if not self.image_set.amplitudes:
            return np.stack(images, dtype=np.complex64), []
        first, second = (read_amplitude(a, window, self.nodata) for a in self.image_set.amplitudes)
        fields = np.stack([first, second * np.sign(images[0]).conj()], dtype=np.complex64)
        return fields, [np.nan_to_num(abs(images[0]) / (first * second), posinf=0)]

    @cached_property
    def samples(self) -> list[np.ndarray]:
        """The planes of the scene's sample windows."""
        return [sample.values for sample in read_sample_windows(self.read, self.crop.shape)]

    @cached_property
    def is_multilooked(self) -> bool:
        """Whether the input is an interferogram whose modulus holds its sample coherence.

        Otherwise the modulus is constant or proportional to the product of the amplitudes.
        """
        if not self.image_set.amplitudes:
            return False
        pixels = np.concatenate([sample.reshape(len(sample), -1) for sample in self.samples], 1)
        products = pixels[0] * np.hypot(pixels[1], pixels[3])
        ratios, products = pixels[-1, products > 0], products[products > 0]
        if not len(ratios):
            raise InputError("the interferogram's amplitudes are not positive; they may be in dB")
        for values in (ratios, ratios * products):
            low, high = np.quantile(values, (0.25, 0.75))
            if high - low < MODULUS_TOLERANCE / 10 * high:
                return False
        if (fraction := np.mean(ratios > 1 + MODULUS_TOLERANCE)) > MODULUS_TOLERANCE:
            raise InputError(
                f"the interferogram's modulus exceeds the product of the amplitudes in "
                f"{fraction:.0%} of the pixels; pass the amplitudes that it was formed from"
            )
        return True

    def build_problem(self, planes: torch.Tensor, noise: Noise) -> InsarProblem:
        """Build the problem of planes that `read` returned."""
        count = self.image_count
        fields = torch.complex(planes[:count], planes[count : 2 * count])
        return InsarProblem(fields, noise, planes[-1].clamp(0, 1) if self.is_multilooked else None)


def _find_zero_fill(zero_mask: np.ndarray) -> np.ndarray:
    if not zero_mask.any():
        return zero_mask
    runs = (np.ones(shape, bool) for shape in ((1, 1, MIN_FILL_LENGTH), (1, MIN_FILL_LENGTH, 1)))
    fill_mask: np.ndarray = np.logical_or(
        *(scipy.ndimage.binary_opening(zero_mask, run) for run in runs)
    )
    return fill_mask

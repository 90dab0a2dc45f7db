"""Decoding of image files, and writing of PNG previews."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from speckle_runner.errors import FileFormatError, InputError, ResourceLimitError
from speckle_runner.io.arrays.csv import read_signal
from speckle_runner.io.arrays.files import read_npy
from speckle_runner.io.files import atomic_write, wrap_read_errors
from speckle_runner.io.formats import TIFF_SUFFIXES
from speckle_runner.io.source import get_full_scale

LUMA_WEIGHTS = (0.299, 0.587, 0.114)
"""The weights of red, green and blue in ITU-R BT.601, which Pillow also uses."""
MAX_IMAGE_PIXELS = 2 * Image.MAX_IMAGE_PIXELS if Image.MAX_IMAGE_PIXELS else np.inf
PNG_BIT_DEPTH_OFFSET = 24
MAX_EXTREMA_FRACTION = 0.1
"""The limit on the fraction of pixels that are extrema of their row. Speckle has 1/3 or more."""
MISSING_PIXEL_COLOUR = (220, 30, 30)
ORIENTATION_TRANSFORMS = {
    2: (False, (1,)),
    3: (False, (0, 1)),
    4: (False, (0,)),
    5: (True, ()),
    6: (True, (1,)),
    7: (True, (0, 1)),
    8: (True, (0,)),
}
"""For each value of the Orientation tag: whether to transpose, and then the axes to flip."""


class DecodedImage(NamedTuple):
    """The raw values of an image, with its Orientation tag applied."""

    channels: np.ndarray
    """Shape (height, width, 1) for greyscale, or (height, width, 3) for colour."""
    alpha: np.ndarray | None = None
    white_level: int | None = None
    """The value of white if it is below the maximum of the dtype, as in 12-bit images."""

    def to_grey(self) -> np.ndarray:
        """Return the luma, in the dtype of `channels`."""
        if self.channels.shape[2] == 1:
            return self.channels[..., 0]
        if self.channels.dtype == np.uint8:
            return np.array(Image.fromarray(self.channels).convert("L"))
        luma: np.ndarray = self.channels @ np.array(LUMA_WEIGHTS)
        is_integer = self.channels.dtype.kind in "iu"
        # Rounding errors in the weighted sum must not exceed the white level.
        luma = np.rint(luma) if is_integer else np.minimum(luma, self.channels.max(2))
        return np.asarray(luma, self.channels.dtype)


def decode_image(path: Path) -> DecodedImage:
    """Decode a single-frame PNG, JPEG, BMP or TIFF file."""
    with wrap_read_errors(path, "an image"):
        if path.suffix.lower() in TIFF_SUFFIXES and (decoded := _decode_high_depth_tiff(path)):
            return decoded
        with Image.open(path, formats=("PNG", "JPEG", "BMP", "TIFF", "GIF", "WEBP")) as file:
            # The additional frames of a JPEG are previews, and TIFF pages were counted above.
            if file.format not in ("MPO", "TIFF") and getattr(file, "n_frames", 1) > 1:
                raise FileFormatError("is animated; save its frames as a multi-page TIFF or .npy")
            if file.format == "PNG" and file.mode.startswith("RGB") and _is_16_bit_png(path):
                file.load()  # Pillow detects a truncated file.
                return _decode_with_gdal(path, "PNG", file.getexif().get(ExifTags.Base.Orientation))
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith(("I", "F")):
                levels, key = np.array(image), image.info.get("transparency")
                return DecodedImage(levels[..., None], None if key is None else levels != key)
            alpha = np.array(image.convert("RGBA"))[..., 3] if image.has_transparency_data else None
            if Image.getmodebase(image.mode) == "L":
                return DecodedImage(np.array(image.convert("L"))[..., None], alpha)
            colour_image = image.convert("RGBA") if image.has_transparency_data else image
            return DecodedImage(np.array(colour_image.convert("RGB")), alpha)


def _is_16_bit_png(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(PNG_BIT_DEPTH_OFFSET + 1)[-1] == 16


def _decode_high_depth_tiff(path: Path) -> DecodedImage | None:
    """Decode a TIFF of more than 8 bits per sample, and return None for any other.

    Pillow reduces colour images to 8 bits, and does not support float64.
    """
    from speckle_runner.io.gdal.tiff_metadata import read_tiff_metadata

    metadata = read_tiff_metadata(path)
    if metadata.page_count > 1:
        raise FileFormatError(f"has {metadata.page_count} pages; an image must have one")
    if metadata.bit_depth <= 8:
        return None
    return _decode_with_gdal(path, "GTiff", metadata.orientation)


def _decode_with_gdal(path: Path, driver: str, orientation: int | None) -> DecodedImage:
    from speckle_runner.io.gdal.open import get_white_level, open_dataset

    with open_dataset(path, [driver]) as dataset:
        if (pixel_count := dataset.width * dataset.height) > MAX_IMAGE_PIXELS:
            raise ResourceLimitError(
                f"{pixel_count:,} pixels exceeds limit of {MAX_IMAGE_PIXELS:,}"
            )
        colours = [interpretation.name for interpretation in dataset.colorinterp]
        has_alpha = len(colours) > 1 and colours[-1] == "alpha"
        if len(colours) - has_alpha not in (1, 3):
            raise FileFormatError(f"has {len(colours)} bands; an image must be greyscale or RGB")
        white_level, is_inverted = get_white_level(dataset)
        planes = dataset.read()
        if "NODATA_VALUES" in dataset.tags():  # The transparent colour of a PNG.
            planes, has_alpha = np.concatenate([planes, [dataset.dataset_mask()]]), True
        values = apply_orientation(np.moveaxis(planes, 0, -1), orientation)
    channels, alpha = (values[..., :-1], values[..., -1]) if has_alpha else (values, None)
    return DecodedImage(white_level - channels if is_inverted else channels, alpha, white_level)


def apply_orientation(values: np.ndarray, orientation: int | None) -> np.ndarray:
    """Transpose and flip the first two axes as the TIFF or EXIF Orientation tag specifies."""
    is_transposed, flipped_axes = ORIENTATION_TRANSFORMS.get(orientation or 1, (False, ()))
    return np.flip(values.swapaxes(0, 1) if is_transposed else values, flipped_axes)


def is_transparency(channel: np.ndarray) -> bool:
    """Return whether a channel tagged as alpha is smooth or binary, and so is not data.

    Many writers tag any fourth channel as alpha.
    """
    signs = np.sign(np.diff(channel.astype(np.float32)))
    extrema_count = np.count_nonzero(signs[:, 1:] * signs[:, :-1] < 0)
    return bool(extrema_count <= MAX_EXTREMA_FRACTION * signs.size) or len(np.unique(channel)) <= 2


def read_grey_levels(path: Path) -> np.ndarray:
    """Read the raw grey levels of an image. Colour is converted to luma, and alpha is dropped."""
    return decode_image(path).to_grey()


def to_unit_range(values: np.ndarray, name: object) -> np.ndarray:
    """Scale unsigned integers to [0, 1] by their dtype; other values must already be in [0, 1]."""
    if values.dtype.kind == "u":
        return np.asarray(values / get_full_scale(values.dtype))
    if values.dtype.kind == "c" or not np.isfinite(values).all():
        raise InputError(f"{name}: a clean image cannot contain NaN, infinite or complex values")
    if values.min() < 0 or values.max() > 1:
        raise InputError(
            f"{name}: {values.dtype} values must lie in [0, 1], "
            f"but range from {values.min():g} to {values.max():g}"
        )
    return values.astype(np.float64)


def read_image(path: Path) -> np.ndarray:
    """Read a clean image or signal as greyscale values in [0, 1]."""
    if path.suffix.lower() == ".csv":
        return to_unit_range(read_signal(path), path)
    if path.suffix.lower() != ".npy":
        image = decode_image(path)
        levels = image.to_grey()
        return to_unit_range(levels / image.white_level if image.white_level else levels, path)
    values = read_npy(path)
    if values.ndim not in (1, 2):
        raise FileFormatError(f"{path}: an array of shape {values.shape} is not a greyscale image")
    return to_unit_range(np.asarray(values), path)


def write_preview(path: Path, image: np.ndarray) -> None:
    """Save values in [0, 1] with 8 bits: greyscale with NaN in red, or RGB along the last axis."""
    missing_mask = np.isnan(image)
    pixels = np.rint(255 * np.nan_to_num(image).clip(0, 1)).astype(np.uint8)
    if missing_mask.any():
        colour = np.array(MISSING_PIXEL_COLOUR, np.uint8)
        pixels = np.where(missing_mask[..., None], colour, pixels[..., None])
    with atomic_write(path) as temporary_path:
        Image.fromarray(pixels).save(temporary_path, compress_level=1)

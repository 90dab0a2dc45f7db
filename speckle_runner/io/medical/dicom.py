"""DICOM images with one or more frames, of which only the scanned regions are despeckled.

No element that identifies a patient is read here. The result is the only file that contains them.
"""

import copy
import hashlib
import math
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, override

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.pixels.decoders.base import get_decoder
from pydicom.pixels.processing import apply_color_lut
from pydicom.pixels.utils import pixel_array

from speckle_runner.errors import FileFormatError, NoValidDataError
from speckle_runner.io.files import atomic_write, check_disk_space, wrap_read_errors
from speckle_runner.io.medical.colour_map import ColourMap
from speckle_runner.io.source import BandInfo, BandSelection, Patch, Sink, Source, Window
from speckle_runner.runtime.memory import require_memory
from speckle_runner.version import VERSION

SPECKLED_MODALITIES = ("US", "IVUS", "OCT", "OPT", "IVOCT")
# The codes of `RegionSpatialFormat` and `RegionDataType`: DICOM PS3.3, section C.8.5.5.1.
FORMAT_2D, TISSUE_AND_COLOUR_FLOW = 1, (1, 2)
LOSSY_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLSNearLossless)
# The decoded frames, the result, its bytes and the file's own bytes.
PIXEL_COPY_COUNT = 4
STALE_KEYWORDS = (
    *("ExtendedOffsetTable", "ExtendedOffsetTableLengths", "IconImageSequence"),
    *("SmallestImagePixelValue", "LargestImagePixelValue", "DigitalSignaturesSequence"),
)


class DicomSource(Source):
    """The frames of a DICOM image as bands of grey levels.

    Pixels outside the 2-D tissue regions, and coloured overlays, are nodata.
    """

    suffix = ".dcm"

    def __init__(self, path: Path) -> None:
        # Validation warnings would quote the values of elements.
        with wrap_read_errors(path, "DICOM"), pydicom.config.disable_value_validation():
            self._dataset = dataset = pydicom.dcmread(path)
            self._frames = _decode_frames(dataset)
            self.band_count, height, width = self._frames.shape[:3]
            self.shape = (height, width)
            self._region_mask = _build_region_mask(dataset, self.shape)
            self._palette = _read_palette(dataset)
            self._colour_map = None
            if self._palette is not None or self._frames.ndim == 4:
                pixels = self._frames[self.band_count // 2][self._region_mask]
                self._colour_map = ColourMap.from_pixels(self._expand_palette(pixels))
            self._slope, self._intercept = _get_grey_transform(dataset)

    @override
    def get_dtype(self, band: int) -> np.dtype:
        return np.dtype(np.uint8) if self._colour_map else self._frames.dtype

    @override
    def get_band_info(self, band: int) -> BandInfo:
        if self._dataset.get("Modality") not in SPECKLED_MODALITIES:
            return BandInfo()
        unit = "log-compressed" if self.get_dtype(band) == np.uint8 else ""
        return BandInfo(unit=unit, long_name="backscatter")

    @override
    def read(self, band: int, window: Window) -> np.ndarray:
        levels = self._decode_levels(self._frames[band][window])
        return np.where(self._region_mask[window], levels, np.nan)

    @override
    @contextmanager
    def open_sink(self, path: Path, selection: BandSelection) -> Iterator[Sink]:
        check_disk_space(path, self._frames.nbytes)
        frames = self._frames.copy()
        yield _DicomSink(self, frames, selection)
        with atomic_write(path) as temporary_path, pydicom.config.disable_value_validation():
            derived = copy.deepcopy(self._dataset)
            _replace_pixel_data(derived, frames)
            _mark_as_derived(derived, path.parent)
            pydicom.dcmwrite(temporary_path, derived)

    def update_pixels(self, pixels: np.ndarray, levels: np.ndarray) -> None:
        """Encode `levels` into the stored `pixels`, except where they are NaN or unchanged."""
        changed_mask = abs(levels - self._decode_levels(pixels)) > 0
        pixels[changed_mask] = self._encode_levels(levels[changed_mask])

    def _expand_palette(self, pixels: np.ndarray) -> np.ndarray:
        return pixels if self._palette is None else self._palette[pixels]

    def _decode_levels(self, pixels: np.ndarray) -> np.ndarray:
        if self._colour_map:
            return self._colour_map.to_levels(self._expand_palette(pixels))
        return np.asarray(pixels.astype(np.float32) * self._slope + self._intercept)

    def _encode_levels(self, levels: np.ndarray) -> np.ndarray:
        if self._colour_map is None:
            count = 2**self._dataset.BitsStored
            minimum = -count // 2 if self._dataset.PixelRepresentation else 0
            stored = np.rint((levels - self._intercept) / self._slope)
            return np.asarray(stored.clip(minimum, minimum + count - 1))
        if self._palette is None:
            return np.asarray(np.rint(self._colour_map.to_colours(levels)))
        palette_levels = self._colour_map.to_levels(self._palette)
        indices = np.argsort(palette_levels)[: np.count_nonzero(~np.isnan(palette_levels))]
        midpoints = (palette_levels[indices[1:]] + palette_levels[indices[:-1]]) / 2
        return np.asarray(indices[np.searchsorted(midpoints, levels)])


class _DicomSink(NamedTuple):
    """Updates a copy of the frames, so that all other pixels keep their stored values."""

    source: DicomSource
    frames: np.ndarray
    selection: BandSelection

    def write(self, index: int, window: Window, patch: Patch) -> None:
        frame = self.frames[self.selection.bands[index]]
        self.source.update_pixels(frame[window.to_absolute(self.selection.window)], patch.values)


def read_burned_in_annotation(path: Path) -> str:
    """Return whether the pixels identify the patient: "YES", "NO", or "" if it is not declared."""
    with wrap_read_errors(path, "DICOM"), pydicom.config.disable_value_validation():
        return str(pydicom.dcmread(path, stop_before_pixels=True).get("BurnedInAnnotation", ""))


def _decode_frames(dataset: Dataset) -> np.ndarray:
    """Return an array of shape (frames, height, width), with a last axis of RGB if in colour."""
    if "PixelData" not in dataset:
        raise FileFormatError("is a DICOM file without integer pixel data")
    shape = (int(dataset.get("NumberOfFrames") or 1), dataset.Rows, dataset.Columns)
    shape += (3,) * (dataset.SamplesPerPixel == 3)
    if dataset.BitsAllocated not in ((8, 16, 32) if len(shape) == 3 else (8,)):
        raise FileFormatError(
            f"BitsAllocated={dataset.BitsAllocated} is not supported with "
            f"SamplesPerPixel={dataset.SamplesPerPixel}"
        )
    byte_count = math.prod(shape) * dataset.BitsAllocated // 8
    require_memory(PIXEL_COPY_COUNT * byte_count, "decoding the DICOM frames")
    syntax = dataset.file_meta.TransferSyntaxUID
    prefix = f"cannot decode the transfer syntax '{syntax.name}' ({syntax})"
    try:
        decoder = get_decoder(syntax)
    except NotImplementedError as error:
        raise FileFormatError(f"{prefix}; export the image uncompressed") from error
    plugins = "; ".join(decoder.missing_dependencies)
    advice = "export the image uncompressed" + f", or install a decoder: {plugins}" * bool(plugins)
    try:
        return pixel_array(dataset).reshape(shape)
    except RuntimeError as error:  # No plugin is installed, or each one failed.
        raise FileFormatError(f"{prefix}; {advice}") from error


def _build_region_mask(dataset: Dataset, shape: tuple[int, int]) -> np.ndarray:
    """Return the mask of the 2-D tissue regions, or of the whole frame if none is declared."""
    regions = dataset.get("SequenceOfUltrasoundRegions") or []
    tissue_mask, other_mask = np.full(shape, not regions), np.zeros(shape, bool)
    for region in regions:
        is_tissue = (
            region.RegionSpatialFormat == FORMAT_2D
            and region.RegionDataType in TISSUE_AND_COLOUR_FLOW
        )
        rows = slice(region.RegionLocationMinY0, region.RegionLocationMaxY1 + 1)
        columns = slice(region.RegionLocationMinX0, region.RegionLocationMaxX1 + 1)
        (tissue_mask if is_tissue else other_mask)[rows, columns] = True
    if not (mask := tissue_mask & ~other_mask).any():
        raise NoValidDataError("has no 2-D tissue region in its SequenceOfUltrasoundRegions")
    return mask


def _read_palette(dataset: Dataset) -> np.ndarray | None:
    """Return the RGB colour of each stored value, from 0 to 255, or None without a palette."""
    if dataset.PhotometricInterpretation != "PALETTE COLOR":
        return None
    colours = apply_color_lut(np.arange(2**dataset.BitsStored, dtype=np.uint16), dataset)[:, :3]
    return np.asarray(colours / (257 if colours.max() > 255 else 1), np.float32)


def _get_grey_transform(dataset: Dataset) -> tuple[float, float]:
    """Return the slope and the intercept that make stored values increase with the echo."""
    if dataset.PhotometricInterpretation == "MONOCHROME1":
        return -1.0, -1.0 if dataset.PixelRepresentation else 2.0**dataset.BitsStored - 1
    return float(dataset.get("RescaleSlope") or 1), float(dataset.get("RescaleIntercept") or 0)


def _replace_pixel_data(dataset: Dataset, frames: np.ndarray) -> None:
    """Store `frames` uncompressed, because a lossy codec would change the copied pixels."""
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax in LOSSY_SYNTAXES:
        dataset.LossyImageCompression = "01"
    if syntax.is_compressed:
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    if frames.ndim == 4:
        dataset.PhotometricInterpretation, dataset.PlanarConfiguration = "RGB", 0
    for keyword in ("PixelData", *STALE_KEYWORDS):
        dataset.pop(keyword, None)
    dtype = f"{'<' if syntax.is_little_endian else '>'}{frames.dtype.kind}"
    data = frames.astype(f"{dtype}{dataset.BitsAllocated // 8}", copy=False).tobytes()
    dataset.add_new("PixelData", "OB" if dataset.BitsAllocated == 8 else "OW", data)


def _mark_as_derived(dataset: Dataset, output_directory: Path) -> None:
    """Assign new UIDs. The results of one series in one `output_directory` form one new series."""
    reference = Dataset()
    reference.ReferencedSOPClassUID = dataset.get("SOPClassUID")
    reference.ReferencedSOPInstanceUID = dataset.get("SOPInstanceUID")
    dataset.SourceImageSequence = [reference]
    image_type = dataset["ImageType"] if "ImageType" in dataset else None
    other_types = list(image_type.value)[1:] if image_type and image_type.VM > 1 else ["SECONDARY"]
    dataset.ImageType = ["DERIVED", *other_types]
    dataset.DerivationDescription = f"Despeckled by speckle-runner {VERSION}"
    key = f"{output_directory.resolve()} {dataset.get('SeriesInstanceUID')}"
    digest = hashlib.sha256(key.encode(errors="replace")).digest()
    dataset.SeriesInstanceUID = f"2.25.{uuid.UUID(bytes=digest[:16], version=4).int}"
    dataset.SOPInstanceUID = uid.generate_uid(prefix=None)
    dataset.file_meta.MediaStorageSOPInstanceUID = dataset.SOPInstanceUID

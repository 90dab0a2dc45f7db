"""PolSARpro-style directories, which contain one file per matrix element or channel."""

import math
import re
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast, override

import numpy as np

from speckle_runner.errors import FileFormatError, InputError, ParameterError
from speckle_runner.io.arrays.source import ArraySource
from speckle_runner.io.files import atomic_write, check_disk_space, find_files, prefix_errors
from speckle_runner.io.formats import TIFF_SUFFIXES
from speckle_runner.io.open import find_rasters, list_dependent_files, open_raster
from speckle_runner.io.polsar.bands import SINCLAIR_CHANNELS, OutputBand
from speckle_runner.io.polsar.envi import RawSink, create_band, translate_header
from speckle_runner.io.source import (
    BandInfo,
    BandSelection,
    Geotransform,
    Patch,
    Sink,
    Source,
    Window,
)

if TYPE_CHECKING:
    from speckle_runner.io.gdal.source import GdalSource

ELEMENT_FILE_PATTERN = re.compile(
    r"([ct][1-9]{2}(_real|_imag)?|s[12]{2}|([iq]_)?[hv]{2})\.(bin|img|tiff?)", re.I
)
ANCILLARY_FILE_PATTERN = re.compile(r"config.*\.txt|mask_valid_pixels\..*", re.I)
"""Files that remain valid for the result, unlike previews and decompositions of the input."""
MASK_FILENAME = "mask_valid_pixels.bin"
SIZE_KEYS = ("Nrow", "Ncol")
POLAR_TYPES = {"hh hv": "pp1", "hh vh": "pp1", "hv vv": "pp2", "vh vv": "pp2", "hh vv": "pp3"}
"""The `PolarType` of each pair of channels."""
MASK_STRIP_HEIGHT = 256
"""The number of mask rows that are copied at a time."""


def list_element_files(directory: Path) -> list[Path]:
    """List the element and channel files in `directory`. A regular file has none."""
    files = sorted(directory.iterdir()) if directory.is_dir() else []
    return [file for file in files if ELEMENT_FILE_PATTERN.fullmatch(file.name)]


def find_matrix_inputs(pattern: str) -> list[Path]:
    """Expand `pattern` to input paths. A directory of element files is a single input."""
    path = Path(pattern).expanduser()
    if list_element_files(path):
        return [path.resolve()]
    try:
        matches = find_files("input", pattern, include=Path.is_dir)
    except InputError:
        matches = []
    # The `.data` directory of a SNAP product is read through its `.dim` document.
    directories = [
        match
        for match in matches
        if list_element_files(match) and match.with_suffix(".dim") not in matches
    ]
    try:
        files = find_rasters(pattern)
    except InputError:
        if not directories:
            raise
        files = []
    for file in files:
        if ELEMENT_FILE_PATTERN.fullmatch(file.name):
            reason = f"{file.name} is a single matrix element; pass its directory, {file.parent}"
            raise ParameterError("input", pattern, reason)
    return [*directories, *files]


def list_matrix_input_files(path: Path) -> list[Path]:
    """List `path` and all files that are read with it."""
    if not (files := list_element_files(path)):
        return list_dependent_files(path)
    dependencies = (dependency for file in files for dependency in list_dependent_files(file))
    return [path, *dependencies, *_list_ancillary_files(path)]


def _list_ancillary_files(directory: Path) -> list[Path]:
    return sorted(
        file
        for file in directory.iterdir()
        if ANCILLARY_FILE_PATTERN.fullmatch(file.name) and file.is_file()
    )


def _find_header(file: Path) -> Path | None:
    stems = file, file.with_suffix("")
    headers = (Path(f"{stem}{suffix}") for stem in stems for suffix in (".hdr", ".HDR"))
    return next(filter(Path.is_file, headers), None)


class DirectorySource(Source):
    """A source with one band per file, named by its stem. Pixels outside `mask` read as zero."""

    suffix = ""

    def __init__(
        self, files: Sequence[Path], sources: Sequence[Source], mask: Source | None
    ) -> None:
        self.files, self.sources, self.mask = files, sources, mask
        self.band_count, self.shape = len(files), sources[0].shape
        for file, source in zip([*files, Path(MASK_FILENAME)], [*sources, mask], strict=True):
            if source and (source.band_count, source.shape) != (1, self.shape):
                raise FileFormatError(
                    f"{file.name} has {source.band_count} band(s) of shape {source.shape}; "
                    f"expected one band with the shape of {files[0].name}, {self.shape}"
                )
        if len({file.stem.casefold() for file in files}) < len(files):
            raise FileFormatError(
                "contains an element in two formats; use a separate directory for each format"
            )

    @override
    def get_dtype(self, band: int) -> np.dtype:
        return self.sources[band].get_dtype(0)

    @override
    def get_band_info(self, band: int) -> BandInfo:
        return self.sources[band].get_band_info(0)._replace(name=self.files[band].stem)

    @override
    def read(self, band: int, window: Window) -> np.ndarray:
        values = self.sources[band].read(0, window)
        if self.mask:
            values[~(self.mask.read(0, window) > 0) & ~np.isnan(values)] = 0
        return values

    @override
    def get_geotransform(self) -> Geotransform | None:
        return self.sources[0].get_geotransform()

    @override
    def open_sink(self, path: Path, selection: BandSelection) -> AbstractContextManager[Sink]:
        outputs = [OutputBand(band, self.files[band].stem, "") for band in selection.bands]
        return self.open_element_sink(path, outputs, selection.window, selection.bands)

    @contextmanager
    def open_element_sink(
        self, path: Path, outputs: Sequence[OutputBand], crop: Window, input_bands: Collection[int]
    ) -> Iterator[Sink]:
        """Open a directory with one file per output, each in the format of its source band."""
        plane_count = sum(1 + output.is_complex for output in outputs)
        check_disk_space(path, 4 * plane_count * math.prod(crop.shape))
        with atomic_write(path) as directory, ExitStack() as stack:
            directory.mkdir()
            for file in _list_ancillary_files(self.files[0].parent):
                self._copy_ancillary_file(file, directory / file.name, crop)
            _update_polar_type(directory / "config.txt", [self.files[b].stem for b in input_bands])
            sinks: list[Sink] = []
            for band, name, _, is_complex, _ in outputs:
                input_file, source = self.files[band], self.sources[band]
                file = directory / f"{name}{input_file.suffix}"
                if input_file.suffix.lower() in TIFF_SUFFIXES:
                    selection = BandSelection(
                        [0], crop, signed=[0], complex_valued=[0] * is_complex
                    )
                    template = _rename_band(source, name)
                    sinks.append(stack.enter_context(template.open_sink(file, selection)))
                else:
                    fill_values = source.get_band_info(0).encoding.fill_values
                    header = _find_header(input_file)
                    raw_band = create_band(file, crop, header, fill_values, is_complex)
                    sinks.append(RawSink([raw_band]))
            yield _MultiFileSink(sinks)

    def _copy_ancillary_file(self, file: Path, target: Path, crop: Window) -> None:
        """Copy `file`. For a crop, update the size, origin and mask, and omit mask previews."""
        if crop.shape == self.shape:
            shutil.copyfile(file, target)
        elif file.suffix.lower() == ".txt":
            text = translate_header(file.read_bytes().decode("latin-1"), crop)
            for key, length in zip(SIZE_KEYS, crop.shape, strict=True):
                text = re.sub(rf"({key}\s+)\d+", rf"\g<1>{length}", text)
            target.write_bytes(text.encode("latin-1"))
        elif self.mask and file.name == MASK_FILENAME:
            band, (height, width) = create_band(target, crop, _find_header(file)), crop.shape
            for top in range(0, height, MASK_STRIP_HEIGHT):
                strip = Window(slice(top, min(top + MASK_STRIP_HEIGHT, height)), slice(0, width))
                band.open_memmap()[strip] = self.mask.read(0, strip.to_absolute(crop))


def _update_polar_type(config: Path, input_stems: Sequence[str]) -> None:
    """Make `config` describe the matrix that is computed from the channel files `input_stems`."""
    names = {stem.lower().rpartition("_")[2] for stem in input_stems}
    channels = sorted(SINCLAIR_CHANNELS.get(name, name) for name in names)
    if config.is_file() and set(channels) <= set(SINCLAIR_CHANNELS.values()):
        content = config.read_bytes()
        polar_type = POLAR_TYPES.get(" ".join(channels), "full")
        polar_case = "bistatic" if len(channels) == 4 else "monostatic"
        for key, value in (("PolarType", polar_type), ("PolarCase", polar_case)):
            content = re.sub(rf"({key}\s+)\w+".encode(), rf"\g<1>{value}".encode(), content)
        config.write_bytes(content)


def _rename_band(source: Source, name: str) -> Source:
    """Copy a single-band GeoTIFF source, replacing any band name (HH) with `name` (C12_real)."""
    renamed = copy(cast("GdalSource", source))
    (band,) = renamed.bands
    renamed.bands = [replace(band, info=band.info._replace(name=band.info.name and name))]
    return renamed


class _MultiFileSink:
    def __init__(self, sinks: Sequence[Sink]) -> None:
        self.sinks = sinks

    def write(self, index: int, window: Window, patch: Patch) -> None:
        self.sinks[index].write(0, window, patch)


@contextmanager
def open_directory(directory: Path) -> Iterator[DirectorySource]:
    """Open a directory of element files. `config.txt` gives the size of files without a header."""
    files, mask_path = list_element_files(directory), directory / MASK_FILENAME
    with ExitStack() as stack:

        def open_file(file: Path) -> Source:
            with prefix_errors(file):
                if _find_header(file) or file.suffix.lower() in TIFF_SUFFIXES:
                    return stack.enter_context(open_raster(file))
                return _open_headerless_file(file)

        # PolSARpro may write the mask without a header; only config.txt then gives its size.
        has_mask = mask_path.is_file() and (
            _find_header(mask_path) or (directory / "config.txt").is_file()
        )
        sources = list(map(open_file, files))
        yield DirectorySource(files, sources, open_file(mask_path) if has_mask else None)


def _open_headerless_file(file: Path) -> ArraySource:
    config = file.with_name("config.txt")
    text = config.read_text("latin-1") if config.is_file() else ""
    matches = [re.search(rf"{key}\s+0*([1-9]\d*)", text) for key in SIZE_KEYS]
    shape = tuple(int(match[1]) for match in matches if match)
    if len(shape) != 2:
        raise FileFormatError("has no .hdr, and its directory has no config.txt with Nrow and Ncol")
    dtype = np.dtype("<f4" if re.match(r"[ctiqm]", file.name, re.I) else "<c8")
    if (size := file.stat().st_size) != (expected_size := math.prod(shape) * dtype.itemsize):
        raise FileFormatError(
            f"has {size:,} bytes, but the shape {shape} in config.txt requires {expected_size:,}"
        )
    return ArraySource(lambda: np.memmap(file, dtype, "r", shape=shape))

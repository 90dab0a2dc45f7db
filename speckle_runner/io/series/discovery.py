"""Discovery of the files of a time series, and grouping of files and bands by channel."""

import glob
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from statistics import multimode
from typing import NamedTuple

from speckle_runner.errors import InputError, ParameterError
from speckle_runner.io.band_names import (
    POLARISATION,
    RATIO,
    BandType,
    classify_file_name,
    split_words,
)
from speckle_runner.io.files import MANIFEST_NAME, get_natural_sort_key
from speckle_runner.io.formats import PILLOW_SUFFIXES, complete_dicom_name, is_zarr
from speckle_runner.io.input_group import InputGroup
from speckle_runner.io.input_lists import make_output_names
from speckle_runner.io.open import find_rasters
from speckle_runner.io.sentinel1.product import is_product
from speckle_runner.io.source import Source
from speckle_runner.io.subdatasets import is_url
from speckle_runner.io.urls import redact_urls

DEFAULT_SERIES_NAME = "series"
PREVIEW_PATTERN = re.compile(r"\b(browse|preview|quick ?look|thumb(nail)?|rgb)$")
# A polarisation, its power (`HHHH`), or another channel name. Linear polarisations may be adjacent
# to digits (`20240101VV`); the others may not, so that `ch1` does not match.
CHANNEL_PATTERN = re.compile(
    rf"(?<![a-z])(hh|hv|vh|vv)\1?(?![a-z])|\b({POLARISATION}|(?:co|cross) ?pol)\b"
)
TIMESTAMP_PATTERN = re.compile(r"\d{8}T\d{6}", re.I)
CALIBRATION_PATTERN = re.compile(r"(?:sigma|gamma|beta)0(?:-rtc|-elp)?", re.I)
DIAGONAL_ELEMENT_PATTERN = re.compile(r"\b[ct](11|22|33|44)\b")


def parse_polarisation(name: str) -> str:
    """Return the polarisation in `name`, such as "VV" for `Sigma0_VV_20240101`, or "".

    Of several polarisations, the most frequent is returned: "VV" for `S1_VV_VH_0101_VV`.
    """
    matches = CHANNEL_PATTERN.findall(split_words(name))
    polarisations = ("".join(groups).replace(" ", "") for groups in matches)
    return "+".join(sorted(multimode(polarisations), reverse=True)).upper()


def _identify_channels(names: Sequence[str], parse_name: Callable[[str], str]) -> list[str]:
    """Return the channel of each name: its polarisation, or a diagonal element such as `C11`.

    Diagonal elements are used only if every name has one, since `t11` may be a frame number.
    """
    polarisations = [parse_name(name) for name in names]
    matches = (DIAGONAL_ELEMENT_PATTERN.search(split_words(name)) for name in names)
    elements = [match[0].upper() for match in matches if match]
    return elements if len(elements) == len(names) and not any(polarisations) else polarisations


def find_series(pattern: str) -> list[InputGroup]:
    """Expand a file, a directory or a glob recursively, and group the files by channel."""
    path = Path(pattern).expanduser()
    if not path.exists() and (is_url(pattern) or not glob.has_magic(pattern)):
        return [_build_single_file_group(find_rasters(pattern)[0])]
    if path.is_file() or (path.exists() and is_zarr(path)):
        return [_build_single_file_group(path.absolute())]
    literal_parts = takewhile(lambda part: not glob.has_magic(part), path.parts)
    root = Path(os.path.abspath(path if path.is_dir() else Path(*literal_parts)))
    files = sorted(set(_iterate_files(pattern, root)), key=get_natural_sort_key)
    if not files:
        find_rasters(pattern)  # Raises a more specific error, if one applies.
        raise ParameterError(
            "input", pattern, "contains no acquisitions, only output of other runs"
        )
    return group_by_channel(_assign_output_names(files, root))


def _build_single_file_group(path: Path) -> InputGroup:
    (name,) = make_output_names([path])
    return InputGroup(name, {name: path})


def _iterate_files(pattern: str, root: Path) -> Iterator[Path]:
    expanded = str(Path(pattern).expanduser())
    is_directory = Path(expanded).is_dir()
    matches = [root] if is_directory else map(Path, glob.glob(expanded, recursive=True))
    patterns = [glob.escape(str(path)) + "/**/*" for path in matches if _is_plain_directory(path)]
    for subpattern in patterns if is_directory else [*patterns, pattern]:
        try:
            rasters = find_rasters(subpattern)
        except InputError:  # Another pattern may match files.
            continue
        for file in map(Path, map(os.path.abspath, rasters)):
            ancestors = takewhile(lambda directory: directory != root, file.parents)
            if not any(map(_is_excluded_directory, ancestors)):
                yield file


def _is_plain_directory(path: Path) -> bool:
    return path.is_dir() and not is_zarr(path)


def _is_excluded_directory(directory: Path) -> bool:
    """Return whether `directory` is an output directory, a Zarr store or a SNAP product's data."""
    is_snap = directory.suffix == ".data" and directory.with_suffix(".dim").exists()
    return is_snap or is_zarr(directory) or (directory / MANIFEST_NAME).exists()


def _assign_output_names(files: list[Path], root: Path) -> dict[str, Path]:
    """Name each file by its path relative to `root`, with its suffix only if names collide."""
    paths = [file.relative_to(root) if root in file.parents else Path(file.name) for file in files]
    stems = [
        path.with_name(complete_dicom_name(file).stem).as_posix()
        for path, file in zip(paths, files, strict=True)
    ]
    stem_counts = Counter(map(str.casefold, stems))
    return {
        stem if stem_counts[stem.casefold()] == 1 else path.as_posix(): file
        for stem, path, file in zip(stems, paths, files, strict=True)
    }


def group_by_channel(files: dict[str, Path]) -> list[InputGroup]:
    """Group `files` by channel, skipping the masks, previews, ratios and metadata of products."""
    # The query of a URL is not part of its file name.
    inputs, files = files, {name: Path(redact_urls(str(file))) for name, file in files.items()}
    names = [name for name, file in files.items() if not _is_auxiliary_file(file.stem)] or [*files]
    channels = dict(zip(names, _identify_channels(names, _parse_path_polarisation), strict=True))
    kept = _drop_companion_files(
        [files[name] for name in names], [files[name] for name in names if channels[name]], True
    )
    # One acquisition may be exported as both sigma0 and gamma0.
    calibrations = {name: "".join(CALIBRATION_PATTERN.findall(name)[-1:]).lower() for name in names}
    is_split = all(calibrations.values()) and len(set(calibrations.values())) > 1
    groups: dict[str, dict[str, Path]] = {}
    for name in (name for name in names if files[name] in kept):
        label = (channels[name] or DEFAULT_SERIES_NAME) + f"_{calibrations[name]}" * is_split
        groups.setdefault(label, {})[name] = inputs[name]
    skipped_files = [file.name for file in files.values() if file not in kept]
    return [InputGroup(label, group, skipped_files) for label, group in groups.items()]


def find_scenes(pattern: str) -> list[Path]:
    """List the rasters of `input=pattern`, without a product directory's previews and metadata."""
    files = find_rasters(pattern, include_products=True)
    if not Path(pattern).expanduser().is_dir():
        return files
    kept = _drop_companion_files(files, [file for file in files if parse_polarisation(file.stem)])
    return [file for file in files if file in kept or is_product(file)]


def _drop_companion_files(
    files: list[Path], polarised_files: list[Path], is_series: bool = False
) -> set[Path]:
    """Drop the companions, in other formats, of the data files and then of the polarised files.

    A companion has the timestamp of such a file or, in a series, a format that is in the minority.
    """
    kept, suffix_counts = set(files), Counter(file.suffix.lower() for file in files)
    data_files = [file for file in files if file.suffix.lower() not in PILLOW_SUFFIXES]
    for candidates in (data_files, polarised_files):
        primary = kept.intersection(candidates)
        suffixes = {file.suffix.lower() for file in primary}
        timestamps = {time for file in primary for time in TIMESTAMP_PATTERN.findall(file.name)}
        kept = {
            file
            for file in kept
            if file.suffix.lower() in suffixes
            or (
                timestamps.isdisjoint(TIMESTAMP_PATTERN.findall(file.name))
                and not (is_series and suffix_counts[file.suffix.lower()] <= len(primary))
            )
        }
    return kept


def _is_auxiliary_file(stem: str) -> bool:
    words = split_words(stem)
    is_derived = RATIO.fullmatch(words.rpartition(" ")[2]) or PREVIEW_PATTERN.search(words)
    return bool(is_derived) or classify_file_name(stem) in (BandType.AUXILIARY, BandType.DOUBTFUL)


def _parse_path_polarisation(path: str) -> str:
    """Return the polarisation in the last component of `path` that has one."""
    return next(filter(None, map(parse_polarisation, reversed(path.split("/")))), "")


class SeriesKey(NamedTuple):
    """A key that is equal for exactly the acquisitions of one series."""

    name: str
    """The polarisation or colour, or "" if the band has neither."""
    position: Hashable
    """Distinguishes series with the same `name`."""


def get_series_keys(
    source: Source, bands: Sequence[int], is_single_acquisition: bool
) -> list[SeriesKey]:
    """Return the series key of each band.

    Bands that no metadata distinguishes are acquisitions of one series, unless the source
    `is_single_acquisition`.
    """
    keys: list[SeriesKey] = []
    ranks_by_name: dict[str, dict[Hashable, int]] = defaultdict(dict)
    labels = [source.get_band_info(band).label for band in bands]
    for band, channel in zip(bands, _identify_channels(labels, parse_polarisation), strict=True):
        name = channel or source.get_band_info(band).colour
        position = source.get_series_key(band, is_single_acquisition)
        if position is None and is_single_acquisition:
            position = band
        if name:  # The order and the layout of named bands may differ between files.
            ranks = ranks_by_name[name]
            position = ranks.setdefault(position, len(ranks))
        keys.append(SeriesKey(name, position))
    return keys

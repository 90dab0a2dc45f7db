"""Identification of the complex images, or of an interferogram and its amplitudes, among bands."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from speckle_runner.errors import InputError
from speckle_runner.io.band_names import (
    CROSS_TERM,
    IMAGINARY,
    REAL,
    BandType,
    classify_band_name,
    get_channel_name,
    get_declared_domain,
    split_words,
)
from speckle_runner.io.series.discovery import parse_polarisation
from speckle_runner.io.source import BandInfo, Source, Window, is_fill_value

CO_POLARISATIONS = ("VV", "HH")


class Band(NamedTuple):
    """One band of a source. If it has no name, `info` has that of its file."""

    source: Source
    number: int
    """The zero-based index in `source`."""
    info: BandInfo
    file_name: str

    def read(self, window: Window, nodata: float | None) -> np.ndarray:
        """Read a window, with NaN at `nodata`. Zeros remain, even if they are tagged as nodata."""
        values = self.source.read(self.number, window)
        if 0 in self.info.encoding.fill_values:
            values[np.isnan(values)] = 0
        return np.where(is_fill_value(values, nodata), np.nan, values) if nodata else values


class ComplexImage(NamedTuple):
    """One complex band, or an I band and its Q band."""

    name: str
    parts: Sequence[Band]

    def read(self, window: Window, nodata: float | None) -> np.ndarray:
        """Read a window as complex values."""
        first, *rest = (part.read(window, nodata) for part in self.parts)
        return first + 1j * rest[0] if rest else first


class ImageSet(NamedTuple):
    """At least two complex images, or one interferogram with the amplitudes of its two images."""

    images: Sequence[ComplexImage]
    amplitudes: Sequence[Band] = ()


def find_images(sources: Mapping[str, Source]) -> ImageSet:
    """Find the images in `sources`. One polarisation is selected."""
    images, real_bands = _classify_bands(sources)
    polarisations = [parse_polarisation(image.name) for image in images]
    if len(set(polarisations) - {""}) > 1:
        selected = next((p for p in polarisations if p in CO_POLARISATIONS), polarisations[0])
        images = [image for image, p in zip(images, polarisations, strict=True) if p == selected]
    acquisitions = [image for image in images if not CROSS_TERM.search(split_words(image.name))]
    if len(acquisitions) > 1:
        return ImageSet(acquisitions)
    if len(images) == 1 and len(real_bands) == 2:
        return ImageSet(images, real_bands)
    if not images:
        raise InputError(
            "is real-valued, but interferometry needs the phase: pass complex images, or their i "
            "and q bands. For amplitudes or intensities use task=series or task=sar"
        )
    raise InputError(
        f"has {len(acquisitions)} complex images of one polarisation, "
        f"{len(images) - len(acquisitions)} interferograms and {len(real_bands)} amplitudes; "
        "expected at least 2 co-registered complex images, or 1 interferogram with 2 amplitudes"
    )


def _classify_bands(sources: Mapping[str, Source]) -> tuple[list[ComplexImage], list[Band]]:
    """Return the complex images, and the real bands that may be amplitudes."""
    parts: dict[object, list[Band]] = defaultdict(list)
    names: dict[object, str] = {}
    real_bands = []
    for file_name, source in sources.items():
        for number in range(source.band_count):
            info = source.get_band_info(number)
            has_file_prefix = len(sources) > 1 and file_name != info.label
            name = f"{file_name} {info.label}".strip() if has_file_prefix else info.label
            if source.band_count > 1 and not info.label:
                name = f"{name} band {number + 1}".strip()
            band = Band(source, number, info._replace(name=info.name or file_name), file_name)
            key: object = (file_name, number)
            if source.get_dtype(number).kind != "c":
                if not _get_complex_part(band.info):
                    real_bands += [band] * _is_amplitude(band.info)
                    continue
                key = get_channel_name(BandInfo(name))
            parts[key].append(band)
            names.setdefault(key, name)
    for key, bands in parts.items():
        bands.sort(key=lambda band: _get_complex_part(band.info))
        if isinstance(key, str) and [_get_complex_part(b.info) for b in bands] != ["i", "q"]:
            raise InputError(
                f"{bands[0].info.name} is real-valued and named as a part of a complex image, "
                "which must have exactly one i (real) band and one q (imaginary) band"
            )
    return [ComplexImage(names[key], bands) for key, bands in parts.items()], real_bands


def _get_complex_part(info: BandInfo) -> str:
    """Return `i` or `q` for a part of a complex image, and otherwise an empty string.

    The unit does not decide, because SNAP also gives other bands the unit `real`.
    """
    words = split_words(f"{info.name.rpartition('/')[2]} {info.frame}")
    return "i" if REAL.search(words) else "q" if IMAGINARY.search(words) else ""


def _is_amplitude(info: BandInfo) -> bool:
    is_backscatter = classify_band_name(info) in (BandType.BACKSCATTER, BandType.UNKNOWN)
    return is_backscatter and not info.is_auxiliary


def read_amplitude(band: Band, window: Window, nodata: float | None) -> np.ndarray:
    """Read a band as an amplitude, converting it if its name or unit declares another domain."""
    values, domain = band.read(window, nodata), get_declared_domain(band.info)
    if domain == "db":
        values = 10 ** (values / 20)
    return np.sqrt(values) if domain == "intensity" else values

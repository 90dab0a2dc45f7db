"""Properties of a band that are estimated once, from samples, and apply to all its windows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from speckle_runner.errors import InputError, NoValidDataError
from speckle_runner.io.source import Window
from speckle_runner.models.gamma import NO_VALID_DATA_MESSAGE, validate_intensities
from speckle_runner.numerics.tiling import TILE_SIZE, split_axis
from speckle_runner.preprocessing.band_domains import select_band_domains
from speckle_runner.preprocessing.band_reader import BandReader
from speckle_runner.preprocessing.classification.roles import (
    BandRoles,
    assign_roles,
    format_band_label,
)
from speckle_runner.preprocessing.noise_estimation import BandNoise, estimate_band_noise
from speckle_runner.preprocessing.radiometry.domains import (
    Domain,
    diagnose_values,
    find_untagged_fill,
    resolve_domain,
)
from speckle_runner.preprocessing.radiometry.log_compression import LogCompression
from speckle_runner.preprocessing.sampling import Sampler, make_sampler
from speckle_runner.preprocessing.static_pixels import GraphicsDetector, StaticPixelDetector

MIN_FILL_MAGNITUDE = 90
"""Typical fill values are -99, 255 and 9999. A smaller outlier may be a quantisation level."""
POOLED_SLICE_COUNT = 7
MIN_SPECKLED_PIXEL_COUNT = 64
"""One cell of the noise estimator."""


@dataclass(frozen=True)
class BandProperties:
    """The domain and the noise of a band that is despeckled."""

    domain: Domain
    noise: BandNoise
    read_samples: Callable[[], list[torch.Tensor]]
    """Return the intensity of the sample windows, with NaN for nodata."""
    static_detector: StaticPixelDetector | None = None
    """Finds the pixels that are copied instead of despeckled."""


class BandAnalysis(NamedTuple):
    """The result of `analyze_bands`, keyed by band index in the source."""

    bands: dict[int, BandProperties]
    """The bands that are despeckled."""
    roles: BandRoles
    """The other selected bands."""

    def drop_samples(self) -> "BandAnalysis":
        """Return a copy small enough to keep for many files or to send to another process."""
        bands = {band: replace(self.bands[band], read_samples=list) for band in self.bands}
        return self._replace(bands=bands)


DomainCache = dict[tuple[np.dtype, str | None], Domain]
"""Domains inferred from statistics, keyed by dtype and by the domain that was given, if any."""


def analyze_bands(
    reader: BandReader, domain_cache: DomainCache | None = None, allow_decimation: bool = True
) -> BandAnalysis:
    """Determine the role, the domain and the noise of each selected band.

    Parameters
    ----------
    reader : BandReader
        The bands to analyse. On return, `reader.selection` lists the output bands: each I/Q pair
        has become one band.
    domain_cache : DomainCache, optional
        Shared by the acquisitions of a series, so that values of one dtype get one domain.
    allow_decimation : bool
        Whether to detect oversampling.

    Raises
    ------
    NoValidDataError
        If no selected band has a valid pixel.
    InputError
        If a band cannot be despeckled, or its domain cannot be determined.
    """
    sampler = make_sampler(reader)
    roles = assign_roles(reader, sampler)
    bands = [band for band in reader.selection.bands if band not in roles]
    given_domains = select_band_domains(reader, bands, sampler)
    if reader.settings.volume and bands:
        domain_cache = _fit_volume_domain(reader, bands, sampler, given_domains[bands[0]])
    properties: dict[int, BandProperties] = {}
    for band in bands:
        cache = {} if domain_cache is None else domain_cache
        try:
            properties[band] = _analyze_band(
                reader, band, sampler, given_domains[band], cache, allow_decimation
            )
        except InputError as error:
            if reader.source.band_count > 1:
                error.add_prefix(format_band_label(reader, band))
            raise
    if not properties and (not reader.is_radar or _is_all_nodata(reader)):
        raise NoValidDataError(NO_VALID_DATA_MESSAGE)
    return BandAnalysis(properties, roles)


def _fit_volume_domain(
    reader: BandReader, bands: list[int], sampler: Sampler, given_domain: str | None
) -> DomainCache:
    """Fit one log compression to evenly spaced slices, so that their intensities are comparable."""
    indices = np.unique(np.linspace(0, len(bands) - 1, POOLED_SLICE_COUNT).astype(int))
    samples = [values for index in indices for _, values in sampler(bands[index])]
    valid_values = np.concatenate([values[~np.isnan(values)] for values in samples])
    cache: DomainCache = {}
    _resolve_band_domain(reader, bands[0], samples, valid_values, given_domain, cache)
    return cache


def _is_all_nodata(reader: BandReader) -> bool:
    """Return whether every pixel is NaN. Untagged zeros count as data, since they are copied."""
    row_tiles, column_tiles = (split_axis(length, TILE_SIZE, 0) for length in reader.shape)
    return all(
        np.isnan(reader.read_unprocessed(band, Window(row_tile.core, column_tile.core))).all()
        for band, row_tile, column_tile in product(reader.selection.bands, row_tiles, column_tiles)
    )


def _analyze_band(
    reader: BandReader,
    band: int,
    sampler: Sampler,
    given_domain: str | None,
    domain_cache: DomainCache,
    allow_decimation: bool,
) -> BandProperties:
    samples = [values for _, values in sampler(band)]
    valid_values = np.concatenate([values[~np.isnan(values)] for values in samples])
    is_complex = valid_values.dtype.kind == "c"
    domain = _resolve_band_domain(reader, band, samples, valid_values, given_domain, domain_cache)
    try:
        validate_intensities(reader.to_intensity(valid_values, domain))
    except InputError as error:
        if not reader.is_radar or is_complex or valid_values.min() >= 0:
            raise
        raise InputError(
            f"{np.mean(valid_values < 0):.0%} of the values are negative, which is invalid for "
            f"{domain}. {diagnose_values(valid_values, reader.settings.scale)}"
        ) from error

    static_detector, has_static_samples = _build_static_detector(reader, band, sampler, domain)

    def read_samples() -> list[torch.Tensor]:
        arrays = (
            reader.read(band, window, static_detector).values if has_static_samples else values
            for window, values in sampler(band)
        )
        return [
            reader.to_intensity(values, domain) for values in arrays if not np.isnan(values).all()
        ]

    # A complex value is a single realisation of the field, so it has one look.
    looks = reader.settings.L or (1.0 if is_complex else None)
    noise = estimate_band_noise(read_samples(), looks, allow_decimation)
    if isinstance(domain, LogCompression) and looks is None:
        domain = domain.limit_bias(float(noise.summary.looks))
    return BandProperties(domain, noise, read_samples, static_detector)


def _build_static_detector(
    reader: BandReader, band: int, sampler: Sampler, domain: Domain
) -> tuple[StaticPixelDetector | None, bool]:
    """Return the band's detector of static pixels, and whether the samples may contain any.

    A band that is static almost everywhere is analysed with those pixels. They are solved too,
    unless the band is a blank frame among others.
    """
    dtype, samples = reader.get_dtype(band), [values for _, values in sampler(band)]
    if not reader.is_radar or dtype.kind == "c":
        return None, False
    detector = StaticPixelDetector.from_samples(samples)
    if str(domain) == "log" or dtype == np.uint8:
        detector = replace(detector, graphics=GraphicsDetector.from_samples(samples, domain))
    elif not any(detector.compute_mask(values).any() for values in samples):
        return detector, False
    speckled_count = sum(
        np.count_nonzero(~np.isnan(reader.read(band, window, detector).values))
        for window, _ in sampler(band)
    )
    if speckled_count >= MIN_SPECKLED_PIXEL_COUNT:
        return detector, True
    return detector if detector.graphics and reader.source.band_count > 1 else None, False


def _resolve_band_domain(
    reader: BandReader,
    band: int,
    samples: list[np.ndarray],
    valid_values: np.ndarray,
    given_domain: str | None,
    domain_cache: DomainCache,
) -> Domain:
    """Validate `given_domain`, or else detect the domain from statistics."""
    settings, dtype = reader.settings, reader.get_dtype(band)
    # The white text of a dark display image resembles a fill value.
    if dtype.kind != "c" and not (dtype == np.uint8 and given_domain == "log"):
        fill_value = find_untagged_fill(valid_values) if reader.is_radar else None
        if fill_value is not None and abs(fill_value / settings.scale) >= MIN_FILL_MAGNITUDE:
            packing = reader.source.get_band_info(band).encoding if dtype.kind in "iu" else None
            raise InputError(diagnose_values(valid_values, settings.scale, packing))
    key = dtype, given_domain
    domain = domain_cache.get(key) or resolve_domain(samples, dtype, given_domain, settings.scale)
    if given_domain == "log" or (given_domain is None and dtype.kind == "u" and domain != "db"):
        domain_cache[key] = domain
    return domain

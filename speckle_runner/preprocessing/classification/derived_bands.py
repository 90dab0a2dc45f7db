"""Detection of related bands: I/Q pairs, and ratios of two other bands."""

from itertools import permutations

import numpy as np

from speckle_runner.io.band_names import BandType, get_channel_name
from speckle_runner.preprocessing.classification.band_ratios import (
    DIFFERENCE_FORMULA,
    FORMULAS,
    BandRatio,
)
from speckle_runner.preprocessing.classification.features import BandFeatures
from speckle_runner.preprocessing.radiometry.domains import is_calibrated_db

ROUNDING_TOLERANCE = 1e-3
"""Well above the relative error of a formula evaluated in single precision."""
MAX_NAMED_RATIO_MISFIT = 0.5
"""A band named as a ratio may have been resampled. Unrelated bands have a misfit above 1."""
MAX_SEARCHED_BANDS = 12
"""The search for ratios is cubic in the band count, and a longer stack is a time series."""
STORAGE_FACTORS = (1.0, 10.0, 100.0, 1000.0, 10_000.0)
"""The factors by which a ratio may be multiplied for storage as integers."""


def find_iq_pairs(features: BandFeatures) -> dict[int, int]:
    """Map each I band to its Q band. Only metadata and names identify them."""
    i_bands, q_bands = (
        {
            get_channel_name(features.infos[band]): band
            for band in features.textures
            if features.types[band] is band_type
        }
        for band_type in (BandType.I, BandType.Q)
    )
    return {band: q_bands[channel] for channel, band in i_bands.items() if channel in q_bands}


def find_ratios(features: BandFeatures) -> dict[int, BandRatio]:
    """Find the bands that are a function of two others of the same acquisition or page."""
    frames: dict[str, list[int]] = {}
    for band in features.textures:
        is_named = features.types[band] in (BandType.RATIO, BandType.BACKSCATTER)
        if is_named or not features.classify_by_values(band):
            # Labels along a polarisation dimension are band names, not frames.
            frame = features.infos[band].frame
            frames.setdefault(frame if frame[-1:].isdigit() else "", []).append(band)
    ratios: dict[int, BandRatio] = {}
    for bands in frames.values():
        ratios |= _find_frame_ratios(features, bands)
    return ratios


def _find_frame_ratios(features: BandFeatures, bands: list[int]) -> dict[int, BandRatio]:
    named = [band for band in bands if features.types[band] is BandType.RATIO]
    unnamed = [band for band in bands if features.types[band] is BandType.UNKNOWN]
    # Each of three related bands is a function of the other two. Without a name, the ratio is
    # taken to be the last band that is not calibrated dB, since a ratio lies around 0 dB.
    unnamed.sort(key=lambda band: (is_calibrated_db(features.textures[band].values), -band))
    candidates = named + (unnamed if len(bands) <= MAX_SEARCHED_BANDS else [])
    if len(bands) < 3 or not candidates:
        return {}
    pixels = features.read_common_pixels(bands)
    ratios: dict[int, BandRatio] = {}
    for band in candidates:
        if any(band in (ratio.first, ratio.second) for ratio in ratios.values()):
            continue
        operands = [other for other in bands if other not in (band, *named, *ratios)]
        nearest = sorted(operands, key=lambda other: abs(other - band))[:MAX_SEARCHED_BANDS]
        if ratio := _fit_formula(features, band, nearest, pixels):
            ratios[band] = ratio
    return ratios


def _fit_formula(
    features: BandFeatures, band: int, operands: list[int], pixels: dict[int, np.ndarray]
) -> BandRatio | None:
    """Return the formula of two `operands` that reproduces `band` best, if within tolerance."""
    is_named = features.types[band] is BandType.RATIO
    db_bands = [
        operand
        for operand in operands
        if features.domain == "db" or is_calibrated_db(features.textures[operand].values)
    ]
    is_integer = features.reader.get_dtype(band).kind in "iu"
    candidates = [
        BandRatio(formula, first, second, factor)
        for factor in (STORAGE_FACTORS if is_integer and is_named else STORAGE_FACTORS[:1])
        for first, second in permutations(operands, 2)
        for formula in FORMULAS
        # Among linear powers, a matching difference only indicates a sum band, such as VV + VH.
        if formula != DIFFERENCE_FORMULA or is_named or first in db_bands
    ]
    scale = abs(features.infos[band].encoding.scale)
    quantization_step = (1 + ROUNDING_TOLERANCE) * scale if is_integer else 0.0
    misfits = {
        ratio: ratio.compute_misfit(
            pixels[band], pixels[ratio.first], pixels[ratio.second], quantization_step
        )
        for ratio in candidates
    }
    best = min(misfits, key=misfits.__getitem__, default=None)
    tolerance = MAX_NAMED_RATIO_MISFIT if is_named else ROUNDING_TOLERANCE
    return best if best and misfits[best] < tolerance else None

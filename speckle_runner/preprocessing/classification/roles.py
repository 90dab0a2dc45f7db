"""Assignment of a role to each band: despeckled, combined, recomputed, copied or rejected.

Metadata determine the role; else the name of the band or of its file; else the pixel values,
where they are unambiguous. Otherwise the user must select the bands.
"""

import re
from dataclasses import dataclass, field

from speckle_runner.errors import InputError
from speckle_runner.io.band_names import BandType, get_declared_domain
from speckle_runner.preprocessing.band_reader import BandReader
from speckle_runner.preprocessing.classification.backscatter import (
    MAX_ANGLE_LAG_RATIO,
    MIN_RELATIVE_LAG_RATIO,
    WEAK_NOISE_REASON,
    is_calibrated_backscatter,
    is_phase,
    is_same_quantity,
    is_unambiguous_speckle,
    is_zero_mean,
    measure_texture,
)
from speckle_runner.preprocessing.classification.band_ratios import BandRatio
from speckle_runner.preprocessing.classification.derived_bands import find_iq_pairs, find_ratios
from speckle_runner.preprocessing.classification.features import BandFeatures
from speckle_runner.preprocessing.sampling import Sampler

AUXILIARY_NAME_REASON = "not named as backscatter"
DOUBTFUL_NAME_REASON = "may be named as an auxiliary layer"
DIFFERENT_LEVEL_REASON = "differs from the other bands in level and noise"
AMBIGUOUS_REASONS = (DOUBTFUL_NAME_REASON, DIFFERENT_LEVEL_REASON, WEAK_NOISE_REASON)


@dataclass
class BandRoles:
    """The selected bands that are not despeckled, keyed by band index."""

    passed_through: dict[int, str] = field(default_factory=dict)
    """The bands that are copied, each with the reason."""
    ratios: dict[int, BandRatio] = field(default_factory=dict)
    """The bands that are recomputed from two despeckled bands."""

    def __contains__(self, band: int) -> bool:
        return band in self.passed_through or band in self.ratios


def format_band_label(reader: BandReader, band: int) -> str:
    """Return the label of a band in messages and tables, such as "band 2 (VH)"."""
    name = reader.source.get_band_info(band).label
    return f"band {band + 1}" + f" ({name})" * bool(name)


def assign_roles(reader: BandReader, sampler: Sampler) -> BandRoles:
    """Classify the selected bands, and combine the I/Q pairs in `reader`.

    Raises
    ------
    InputError
        If a band is a cross term, a phase, or an unpaired I or Q band, or its role is ambiguous.
    """
    if not reader.is_radar:
        return BandRoles({} if sampler(0) else {0: "empty"})
    features, roles = BandFeatures(reader, sampler), BandRoles()
    for band, band_type in features.types.items():
        is_real = reader.get_dtype(band).kind != "c"
        if band_type is BandType.AUXILIARY and is_real and not reader.has_explicit_bands:
            roles.passed_through[band] = AUXILIARY_NAME_REASON
        elif not (samples := sampler(band)):
            roles.passed_through[band] = "empty"
        elif is_real:
            features.textures[band] = measure_texture([sample.values for sample in samples])

    reader.combine_iq_pairs(pairs := find_iq_pairs(features))
    for band in (*pairs, *pairs.values()):
        del features.textures[band]
    if not reader.has_explicit_bands:
        roles.ratios = find_ratios(features)
        for band, ratio in roles.ratios.items():
            del features.textures[band]
            features.types[ratio.first] = features.types[ratio.second] = BandType.BACKSCATTER
        reasons = {band: _get_auxiliary_reason(features, band) for band in features.textures}
        roles.passed_through |= {band: reason for band, reason in reasons.items() if reason}
    bands = [band for band in features.types if band not in roles]
    _reject_signed_bands(features, bands)
    if bands and not reader.has_explicit_bands:
        roles.passed_through |= _compare_unnamed_bands(features, bands)
        _reject_ambiguous_bands(features, roles)
    roles.passed_through = dict(sorted(roles.passed_through.items()))
    return roles


def _get_auxiliary_reason(features: BandFeatures, band: int) -> str | None:
    band_type, texture = features.types[band], features.textures[band]
    if band_type is BandType.RATIO:
        return "a ratio of bands that are not in the input"
    if band_type not in (BandType.UNKNOWN, BandType.DOUBTFUL) or is_phase(texture):
        return None
    is_doubtful = band_type is BandType.DOUBTFUL and not is_unambiguous_speckle(texture)
    return features.classify_by_values(band) or (DOUBTFUL_NAME_REASON if is_doubtful else None)


def _compare_unnamed_bands(features: BandFeatures, bands: list[int]) -> dict[int, str]:
    """Describe the unnamed `bands` that differ from the most probable backscatter band."""
    textures = {band: features.textures[band] for band in bands if band in features.textures}
    unnamed = [band for band in textures if features.types[band] is BandType.UNKNOWN]
    if not unnamed:
        return {}
    reference = textures[
        max(textures, key=lambda b: (b not in unnamed, is_calibrated_backscatter(textures[b])))
    ]
    return {
        band: "smoother than the backscatter, and in other units"
        if textures[band].lag1_lag8_ratio < MIN_RELATIVE_LAG_RATIO * reference.lag1_lag8_ratio
        else DIFFERENT_LEVEL_REASON
        for band in unnamed
        if not features.infos[band].colour
        and not is_same_quantity(textures[band], reference, features.domain)
    }


def _reject_ambiguous_bands(features: BandFeatures, roles: BandRoles) -> None:
    """Raise if a band would be copied for an inconclusive reason, and name both selections."""
    reasons = roles.passed_through
    if ambiguous := sorted(band for band in reasons if reasons[band] in AMBIGUOUS_REASONS):
        bands = [band for band in features.types if band not in roles]
        raise InputError(
            f"cannot determine whether {format_band_label(features.reader, ambiguous[0])} is "
            f"backscatter ({reasons[ambiguous[0]]}). Set {_format_selection(features, bands)} to "
            f"omit it, or {_format_selection(features, sorted(bands + ambiguous))} to despeckle it"
        )


def _reject_signed_bands(features: BandFeatures, bands: list[int]) -> None:
    """Raise if any of `bands` is not a power, and name the selection that excludes those."""
    rejected = {
        band: description
        for band in bands
        if (description := _classify_signed_band(features, band))
    }
    if not rejected:
        return
    band, description = next(iter(rejected.items()))
    if power_bands := [band for band in bands if band not in rejected]:
        advice = f"Select the power bands: {_format_selection(features, power_bands)}"
    elif band in features.textures and features.textures[band].values.min() >= 0:
        advice = f"If it is a power, set {_format_selection(features, [band])}"
    else:
        advice = "Pass a power band, complex values, or two bands named i and q"
        if features.types[band] is BandType.UNKNOWN and description != "a phase":
            advice += "; if the values are dB, set task.domain=db"
    reader = features.reader
    subject = "the band" if reader.source.band_count == 1 else format_band_label(reader, band)
    raise InputError(f"{subject} is {description}, which cannot be despeckled alone. {advice}")


def _format_selection(features: BandFeatures, bands: list[int]) -> str:
    """Return the key that selects exactly `bands`, when it is added to the current settings."""
    reader, infos = features.reader, features.infos
    names = list(dict.fromkeys(infos[band].name for band in bands))
    matches = [band for band in infos if any(map(infos[band].matches_name, names))]
    is_plain = all(re.fullmatch(r"[A-Za-z_][\w/.-]*", name, re.ASCII) for name in names)
    if is_plain and matches == bands and not (reader.settings.bands or reader.source.is_subdataset):
        return f"task.variables=[{','.join(names)}]"
    # `task.bands` indexes the bands that `task.variables` selects.
    numbers = dict(zip(infos, reader.settings.bands or range(1, len(infos) + 1), strict=False))
    return f"task.bands=[{','.join(str(numbers[band]) for band in bands)}]"


def _classify_signed_band(features: BandFeatures, band: int) -> str | None:
    """Describe a band that is a cross term, a phase or an unpaired I or Q band; else None."""
    band_type, texture = features.types[band], features.textures.get(band)
    # An explicit selection overrides the band's name, but not negative values.
    if features.reader.has_explicit_bands and texture and texture.values.min() >= 0:
        return None
    if band_type is BandType.CROSS_TERM:
        return "a cross term"
    if texture is None:
        return None
    if band_type is BandType.PHASE or (is_phase(texture) and not features.infos[band].colour):
        return "a phase"
    is_db = "db" in (features.domain, get_declared_domain(features.infos[band]))
    is_zero_mean_noise = (
        is_zero_mean(texture.values) and texture.lag1_lag8_ratio > MAX_ANGLE_LAG_RATIO
    )
    is_component = band_type in (BandType.I, BandType.Q) or (is_zero_mean_noise and not is_db)
    if is_component and texture.values.min() < 0:
        return "a cross term, or an unpaired I or Q band"
    return None

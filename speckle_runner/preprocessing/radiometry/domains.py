"""The radiometric domain of pixel values: amplitude, intensity, dB or log-compressed levels."""

from collections.abc import Sequence

import numpy as np

from speckle_runner.errors import InputError, ParameterError
from speckle_runner.io.source import MAX_EXACT_RAW_VALUE, Encoding
from speckle_runner.preprocessing.radiometry.domain_detection import detect_unsigned_domain
from speckle_runner.preprocessing.radiometry.log_compression import LogCompression

Domain = str | LogCompression
"""One of "amplitude", "intensity" and "db"; or, for "log", the fitted compression."""

MIN_DB_NEGATIVE_FRACTION = 0.9
"""Calibrated backscatter is below 0 dB, except on buildings and ships."""
DB_MEDIAN_RANGE = (-50.0, -0.5)
"""No scene is darker than the sensor's noise, and signed linear values are closer to zero."""
MAX_LINEAR_MEDIAN, MAX_LINEAR_NEGATIVE_FRACTION = 0.5, 0.05
"""The median is -3 dB as an intensity, and -6 dB as an amplitude."""
CONSTANT_FILL_VALUES = (-32768, -32767, -9999, -999, -99, 9999, 32767, 65535)
"""A band that has only one of these values contains no measurement."""
MAX_DB_MAGNITUDE = 200.0
MAX_TARGET_RUN_LENGTH = 8
"""A longer run of equal values is an area, not a point target."""
TYPICAL_DB_MAGNITUDE, TYPICAL_DB_IQR = 13.0, 5.0
"""Scenes have a median near -13 dB and an IQR of 5 dB, from which a scale factor is inferred."""


def to_intensity(values: np.ndarray, domain: Domain) -> np.ndarray:
    """Convert `values` from `domain` to intensity.

    Complex values give their squared magnitude. Negative amplitudes keep their sign, so that they
    can be validated later.
    """
    intensity: np.ndarray
    if values.dtype.kind == "c":
        intensity = values.real**2 + values.imag**2
    elif isinstance(domain, LogCompression):
        intensity = domain.to_intensity(values)
    elif domain == "db":
        intensity = np.exp(values * float(np.log(10) / 10))
    else:
        intensity = values * np.abs(values) if domain == "amplitude" else values
    return intensity


def from_intensity(intensity: np.ndarray, domain: Domain) -> np.ndarray:
    """Convert `intensity` to `domain`. This inverts `to_intensity` for real values."""
    if isinstance(domain, LogCompression):
        return domain.from_intensity(intensity)
    if domain == "log":
        raise ParameterError(
            "task.domain", domain, "cannot be simulated: its scale is unknown; use task.domain=db"
        )
    if domain == "db":
        with np.errstate(divide="ignore"):
            return np.asarray(10 * np.log10(intensity))
    return np.sqrt(intensity) if domain == "amplitude" else intensity


def is_calibrated_db(valid_values: np.ndarray) -> bool:
    """Return whether real values are unambiguously calibrated backscatter in dB."""
    is_negative = np.mean(valid_values < 0) >= MIN_DB_NEGATIVE_FRACTION
    return bool(is_negative and DB_MEDIAN_RANGE[0] < np.median(valid_values) < DB_MEDIAN_RANGE[1])


def is_calibrated_linear(valid_values: np.ndarray) -> bool:
    """Return whether real values are in the range of linear backscatter, which dB never is."""
    is_positive = np.mean(valid_values < 0) <= MAX_LINEAR_NEGATIVE_FRACTION
    return bool(is_positive and 0 < np.median(valid_values) < MAX_LINEAR_MEDIAN)


def resolve_domain(
    samples: Sequence[np.ndarray], dtype: np.dtype, given_domain: str | None, scale: float = 1.0
) -> Domain:
    """Validate or detect the domain of a band, which is also the domain of its result.

    Parameters
    ----------
    samples : sequence of ndarray
        Windows of the band, multiplied by `scale`, with NaN for nodata.
    dtype : dtype
        The type of the values in the file.
    given_domain : str or None
        The domain from the settings or the metadata, if any.
    scale : float
        The value of `task.scale`. Values that an error message recommends account for it.

    Raises
    ------
    InputError
        If the values contradict `given_domain`, or no domain can be detected.
    """
    if dtype.kind == "c":
        if given_domain not in (None, "amplitude"):
            raise InputError(
                f"contains complex values, which are returned as amplitude, not {given_domain}: "
                "omit task.domain"
            )
        return "amplitude"
    if given_domain == "log":
        return LogCompression.from_samples(samples)
    values = np.concatenate([sample[~np.isnan(sample)] for sample in samples])
    is_db = is_calibrated_db(values)
    if given_domain not in (None, "db") and is_db:
        raise InputError(
            f"{np.mean(values < 0):.0%} of the values are negative: this is dB, not "
            f"{given_domain}. Set task.domain=db"
        )
    if given_domain == "db" and is_calibrated_linear(values):
        raise InputError(
            f"the values are positive, with the median {np.median(values):.2g}: they are linear, "
            "not dB. Set task.domain=intensity or task.domain=amplitude"
        )
    if given_domain == "db" or (given_domain is None and is_db):
        is_out_of_range = np.abs(values[np.isfinite(values)]).max(initial=0) > MAX_DB_MAGNITUDE
        if is_out_of_range or (
            np.median(values) < DB_MEDIAN_RANGE[0] and _compute_iqr(values) > 3 * TYPICAL_DB_IQR
        ):
            raise InputError(
                f"values from {values.min():.4g} to {values.max():.4g} are out of range for dB. "
                f"{diagnose_values(values, scale)}"
            )
        return "db"
    if given_domain is None and dtype.kind != "u":
        raise InputError(
            f"cannot determine the domain of the {dtype} values. {diagnose_values(values, scale)}"
        )
    domain = given_domain or detect_unsigned_domain([sample / scale for sample in samples], dtype)
    if domain is None:
        raise InputError(
            f"the {dtype} values may be the intensity of many looks, or the amplitude of textured "
            "ground. Set task.domain=intensity or task.domain=amplitude"
        )
    return LogCompression.from_samples(samples) if domain == "log" else domain


def _compute_iqr(values: np.ndarray) -> float:
    return float(np.ptp(np.quantile(values, [0.25, 0.75])))


def find_untagged_fill(valid_values: np.ndarray) -> np.floating | None:
    """Return the minimum or the maximum if it repeats and is far from all other values."""
    extremes: tuple[np.floating, np.floating] = valid_values.min(), valid_values.max()
    if extremes[0] == extremes[1] and extremes[0] in CONSTANT_FILL_VALUES:
        return extremes[0]
    for extreme in extremes:
        others = valid_values[valid_values != extreme]
        # Intensities have a long upper tail but no negative one, where a single outlier suffices.
        if extreme < 0:
            next_extreme = others.min(initial=0)
            min_count = 1 if extreme == np.round(extreme) else 2
        else:
            # Saturated ships also repeat the maximum, but rarely and in short runs.
            indices = np.flatnonzero(valid_values == extreme)
            distances = indices[MAX_TARGET_RUN_LENGTH:] - indices[:-MAX_TARGET_RUN_LENGTH]
            has_long_run = (distances == MAX_TARGET_RUN_LENGTH).any()
            next_extreme = np.abs(others).max(initial=0)
            min_count = max(2, len(valid_values) // (1000 if has_long_run else 100))
        is_frequent = 0 < len(others) <= len(valid_values) - min_count
        if is_frequent and abs(extreme) > 2 * abs(next_extreme):
            return extreme
    return None


def diagnose_values(
    valid_values: np.ndarray, scale: float = 1.0, packing: Encoding | None = None
) -> str:
    """Return the probable reason why values fit no domain, and the settings that correct it.

    `packing` is the encoding of a band that is stored as integers.
    """
    if (fill_value := find_untagged_fill(valid_values)) is not None:
        raw_value = fill_value if scale == 1 else np.float32(fill_value / np.float64(scale))
        text = str(raw_value).removesuffix(".0")  # The shortest text that round-trips.
        if packing and packing.is_scaled and not packing.is_log10:
            stored = round((float(raw_value) - packing.offset) / packing.scale)
            text = str(stored) if abs(stored) < MAX_EXACT_RAW_VALUE else text
        return f"{text} is probably an untagged fill value: set task.nodata={text}"
    negative_fraction, median = np.mean(valid_values < 0), float(np.median(valid_values))
    if median <= DB_MEDIAN_RANGE[0] and negative_fraction > 0.6:
        excess = max(-median / TYPICAL_DB_MAGNITUDE, _compute_iqr(valid_values) / TYPICAL_DB_IQR)
        factor = 10 ** max(1, round(np.log10(excess / scale)))
        return f"They are probably dB x {factor}: set task.domain=db task.scale={1 / factor:g}"
    if 0.4 < negative_fraction < 0.6 and abs(valid_values.mean()) < 0.1 * valid_values.std():
        return (
            "They are probably a cross term, or an unpaired I or Q band: "
            "pass a power band, or two bands named i and q"
        )
    if negative_fraction > 0.3:
        return "If they are dB, set task.domain=db. A cross term or a phase cannot be despeckled"
    return (
        "Set task.domain=amplitude or task.domain=intensity (for scaled dB, also task.scale; "
        "for log-compressed grey levels, task.domain=log)"
    )

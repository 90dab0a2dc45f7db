"""Estimation of the looks and the speckle correlation of a 1-D signal."""

import numpy as np
from scipy import ndimage
from scipy.special import polygamma

from speckle_runner.models.noise import MAX_LOOKS, Noise, threshold_correlation

# The correlation of speckle has mostly decayed at this lag.
DECORRELATION_LAG = 4
# A difference of more than this many standard deviations is a discontinuity of the signal.
STEP_Z_THRESHOLD = 4.0
# From a few hundred samples, two estimates of one variance rarely differ by this factor.
SIGNIFICANT_VARIANCE_RATIO = 1.35
MAX_SEGMENT_LENGTH, MIN_SPECTRUM_SAMPLE_COUNT = 256, 32
LOOKS_GRID = np.geomspace(MAX_LOOKS, 0.05, 400)


def estimate_signal_noise(f: np.ndarray, looks: float | None = None) -> Noise:
    """Estimate the noise of positive intensities `f`, with NaN for missing samples.

    The variance of log f, which is ψ′(L), is estimated from the variogram, excluding
    discontinuities. Short-period oscillations of the signal inflate the variogram, so the floor of
    the power spectrum is used where it is significantly lower. `looks`, if given, replaces the
    estimate of L.
    """
    log_f = np.log(f)
    valid_log_f = log_f[~np.isnan(log_f)]
    near, far, farther = (
        _compute_variogram(valid_log_f, lag)
        for lag in (1, DECORRELATION_LAG, 2 * DECORRELATION_LAG)
    )
    # The variogram of speckle reaches a sill, while that of discontinuities keeps rising linearly.
    # Extrapolation to lag 0 removes the latter.
    sill = 2 * far - max(far, farther) if farther < np.inf else near
    variance = sill if sill > SIGNIFICANT_VARIANCE_RATIO * near else near
    if SIGNIFICANT_VARIANCE_RATIO * (spectral_floor := _estimate_spectral_floor(log_f)) < variance:
        variance = spectral_floor
    if looks:
        variance = min(variance, polygamma(1, looks))
    adjacent = _compute_variogram(log_f, 1)
    is_correlated = SIGNIFICANT_VARIANCE_RATIO * adjacent < variance < np.inf
    correlation = threshold_correlation(float(1 - adjacent / variance)) if is_correlated else 0.0
    estimated_looks = MAX_LOOKS
    if variance < np.inf:
        estimated_looks = float(np.interp(variance, polygamma(1, LOOKS_GRID), LOOKS_GRID))
    return Noise(looks or estimated_looks, (0.0, correlation))


def _compute_variogram(log_f: np.ndarray, lag: int) -> float:
    """Return half the mean squared difference, excluding discontinuities and constant runs.

    The result is infinite if no difference remains.
    """
    squares = (log_f[lag:] - log_f[:-lag]) ** 2
    # A long constant run is fill, clipping or saturation, not speckle.
    squares = squares[~np.isnan(squares) & (ndimage.maximum_filter1d(squares, 9) != 0)]
    if not squares.size:
        return np.inf
    mean = 3 * np.median(squares) or squares.mean()
    for _ in range(5):
        mean = squares[squares <= STEP_Z_THRESHOLD**2 * mean].mean()
    return float(mean / 2)


def _estimate_spectral_floor(log_f: np.ndarray) -> float:
    """Return the variance in the spectrum, excluding spectral lines and low frequencies."""
    valid_indices = np.flatnonzero(~np.isnan(log_f))
    if len(valid_indices) < MIN_SPECTRUM_SAMPLE_COUNT:
        return np.inf
    signal = log_f[valid_indices]
    # Regularly spaced gaps only change the sampling rate. Irregular gaps are interpolated.
    if np.ptp(np.diff(valid_indices)) != 0:
        signal = np.interp(np.arange(len(log_f)), valid_indices, signal)
    # With four or more segments, the median of the spectrum is close to its mean.
    power = _compute_welch_spectrum(signal, min(MAX_SEGMENT_LENGTH, len(signal) // 4))[1:-1]
    floor = ndimage.median_filter(power, len(power) // 4 | 1, mode="mirror")
    cutoff_index = len(floor) // 4
    floor[:cutoff_index] = floor[cutoff_index]
    return float(floor.mean() * len(signal) / len(valid_indices)) or np.inf


def _compute_welch_spectrum(signal: np.ndarray, segment_length: int) -> np.ndarray:
    """Return Welch's two-sided power spectral density.

    Importing `scipy.signal` would take longer than solving a signal.
    """
    hop = segment_length - segment_length // 2
    segments = np.lib.stride_tricks.sliding_window_view(signal, segment_length)[::hop]
    window = np.hanning(segment_length + 1)[:-1]
    spectra = np.fft.rfft((segments - segments.mean(1, keepdims=True)) * window)
    density: np.ndarray = np.mean(np.abs(spectra) ** 2, 0) / np.sum(window**2)
    return density

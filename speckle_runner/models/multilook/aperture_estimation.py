"""Estimation of an aperture M, by selecting among models of the power spectrum of the looks.

The models are a flat spectrum, Gaussian tapers, a smooth taper of any shape, and a passband with a
hard edge. The one with the lowest penalised Whittle likelihood is selected.
"""

import logging
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.errors import ModelMismatchError
from speckle_runner.models.multilook.passband import (
    EDGE_SAMPLES,
    MAX_FLAT_RATIO,
    TAPER_SAMPLES,
    estimate_support,
    estimate_taper,
)
from speckle_runner.models.multilook.spectrum import (
    ROUNDING_TOLERANCE,
    compute_periodogram,
    compute_quantiles,
    count_independent_looks,
    limit_noise_variance,
    smooth_spectrum,
)
from speckle_runner.operators.sensing.fourier import Aperture

logger = logging.getLogger(__name__)

# The penalties, in nats, for a parameter of a Gaussian taper, for each smoothing window of a free
# taper, and for each independent sample on the boundary of a passband.
PARAMETER_PENALTY, WINDOW_PENALTY, BOUNDARY_PENALTY = 5.0, 7.0, 1.0
# The penalty for each smoothing window of a stopband is the gain that chance alone gives.
STOPBAND_PENALTY = 1.5
# Besides its boundary, a passband has a position and a noise level.
PASSBAND_PARAMETERS = 3
# A Gaussian taper is fitted on at most about this many bins per axis, in this many Fisher steps.
MAX_FITTED_BINS, SCORING_ITERATIONS = 96, 20
# The limit on the variation of the spectrum divided by that of an estimated passband.
MAX_MODEL_RATIO = 2.0
# Spectral leakage outside the aperture may reach this fraction of the peak.
MAX_LEAKAGE_FRACTION = 0.15
# Speckle spreads its power, so that no frequency has this fraction of it.
MAX_PEAK_FRACTION = 0.2
# A taper is centred if it transmits this fraction of its peak power at zero frequency.
MIN_CENTRE_TRANSMISSION = 0.9

NoiseLimit = Callable[[float, Tensor], float]
"""Maps a noise variance that was fitted to a spectrum, and that spectrum, to an admissible one."""


class SpectrumModel(NamedTuple):
    """A candidate aperture. The tensors have the layout of `fft2`."""

    name: str
    mask: Tensor
    """|M|, with a peak of 1."""
    expected_power: Tensor
    penalty: float


def estimate_aperture(looks: Tensor, sigma_z: float | None = None) -> Aperture:
    """Estimate |M|, at any spectral position, from looks of shape (L, H, W)."""
    scale = max(float(look.abs().max()) for look in looks) or 1.0
    power = compute_periodogram(looks, scale)
    all_pass = torch.ones_like(power)
    if not power.any():
        return Aperture(all_pass, is_estimated=True)
    if (peak_fraction := float(power.max() / power.sum())) > MAX_PEAK_FRACTION:
        raise ModelMismatchError(
            f"cannot estimate an aperture: one frequency has {peak_fraction:.0%} of the power of "
            "y, so y is not speckle. Likely causes: a specular object; a residual reference wave"
        )
    look_count = count_independent_looks(looks, scale)
    given_variance = None if sigma_z is None else (sigma_z / scale) ** 2

    def limit_noise(variance: float, expected_power: Tensor) -> float:
        if given_variance is not None:
            return min(variance, given_variance)
        return limit_noise_variance(variance, looks, scale, expected_power)

    def compute_cost(model: SpectrumModel) -> float:
        expected = model.expected_power.double().clamp_min(1e-3 * ROUNDING_TOLERANCE * power.mean())
        cost = look_count * float((expected.log() + power / expected).sum()) + model.penalty
        return cost if math.isfinite(cost) else math.inf

    def generate_models() -> Iterator[SpectrumModel]:
        yield SpectrumModel("flat", all_pass, all_pass * power.mean(), 0.0)
        yield from _fit_gaussian_tapers(power, given_variance, limit_noise)
        yield _fit_taper("smooth taper", power, all_pass, given_variance or 0.0, look_count)
        yield from _fit_passband(power, look_count, limit_noise)

    model = min(generate_models(), key=compute_cost)
    logger.debug("Selected the aperture model %r, at %.3g looks", model.name, look_count)
    return Aperture(_normalize_envelope(model.mask), is_estimated=True)


def _normalize_envelope(mask: Tensor) -> Tensor:
    """Scale an illumination envelope to unit mean power, and leave a pupil at its peak of 1.

    The spectrum of a Fresnel reconstruction is the illumination of the sensor. Unlike a pupil, it
    neither falls towards zero nor peaks at zero frequency, and its maximum defines no scale.
    """
    transmission = mask.square()
    is_pupil = (
        compute_quantiles(transmission, 0.1)[0] < MAX_LEAKAGE_FRACTION
        or transmission[0, 0] > MIN_CENTRE_TRANSMISSION
    )
    return mask if is_pupil else mask / transmission[mask > 0].mean().sqrt()


def _fit_gaussian_tapers(
    power: Tensor, given_variance: float | None, limit_noise: NoiseLimit
) -> Iterator[SpectrumModel]:
    """Fit a centred round Gaussian and a general one, each without and with additive noise."""
    bin_side = math.ceil(min(power.shape) / MAX_FITTED_BINS)
    mean_power = float(power.mean())
    for is_centred in (True, False):
        features, shifts = _build_quadratic_features(power, is_centred)
        planes = torch.cat([features, power.roll(shifts, (0, 1))[None] / mean_power])
        bins = functional.avg_pool2d(planes, bin_side).flatten(1).double()
        for fits_noise in (False, True) if given_variance is None else (False,):
            variance = (given_variance or 0.0) / mean_power
            weights, variance = _fit_log_quadratic(bins[:-1].T, bins[-1], variance, fits_noise)
            signal = _evaluate_log_quadratic(features, weights, shifts)
            if fits_noise and signal.isfinite().all():
                limited = limit_noise(variance * mean_power, signal) / mean_power
                if not math.isclose(limited, variance):
                    weights, variance = _fit_log_quadratic(bins[:-1].T, bins[-1], limited, False)
                    signal = _evaluate_log_quadratic(features, weights, shifts)
            if not 0 < signal.max() < math.inf:
                continue
            penalty = PARAMETER_PENALTY * (len(weights) - 1 + fits_noise)
            yield SpectrumModel(
                "Gaussian",
                (signal / signal.max()).sqrt(),
                (signal + variance) * mean_power,
                penalty,
            )


def _evaluate_log_quadratic(features: Tensor, weights: Tensor, shifts: tuple[int, int]) -> Tensor:
    values: Tensor = torch.tensordot(weights.float(), features, 1).exp()
    return values.roll((-shifts[0], -shifts[1]), (0, 1))


def _build_quadratic_features(power: Tensor, is_centred: bool) -> tuple[Tensor, tuple[int, int]]:
    """Return monomials of the frequency, and the shifts that move the taper's centre to theirs."""
    shifts, coordinates = [], []
    for axis, length in enumerate(power.shape):
        phase = float(torch.fft.ifft(power.sum(1 - axis))[1].angle())
        shifts.append(length // 2 - (0 if is_centred else round(phase * length / math.tau)))
        coordinates.append((torch.arange(length, device=power.device) - length // 2) / length)
    y, x = torch.meshgrid(coordinates, indexing="ij")
    monomials = [y * y + x * x] if is_centred else [y * y, x * x, y * x, y, x]
    return torch.stack([torch.ones_like(y), *monomials]), (shifts[0], shifts[1])


def _fit_log_quadratic(
    features: Tensor, power: Tensor, variance: float, fits_noise: bool
) -> tuple[Tensor, float]:
    """Fit power ≈ exp(features · weights) + variance by Fisher scoring. `power` has a mean of 1."""
    weights = features.new_zeros(features.shape[1])
    variance = compute_quantiles(power, 0.05)[0] + ROUNDING_TOLERANCE if fits_noise else variance
    for _ in range(SCORING_ITERATIONS):
        signal = (features @ weights).exp()
        expected = (signal + variance)[:, None]
        jacobian = features * signal[:, None] / expected
        if fits_noise:
            jacobian = torch.cat([jacobian, variance / expected], 1)
        fisher = jacobian.T @ jacobian
        fisher.diagonal().add_(ROUNDING_TOLERANCE)
        step = torch.linalg.solve(fisher, jacobian.T @ (power / expected[:, 0] - 1))
        # No logarithm changes by more than 2 in one step, which prevents divergence.
        step /= max(1.0, float((features @ step[: len(weights)]).abs().max()) / 2)
        weights += step[: len(weights)]
        if fits_noise:
            variance *= float(step[-1].clamp(-1, 1).exp())
    return weights, variance


def _fit_taper(
    name: str, power: Tensor, support: Tensor, variance: float, look_count: float
) -> SpectrumModel:
    """Fit a smooth taper within `support`, and the smoothed power outside it."""
    mask = support * estimate_taper(power, support, variance, look_count)
    transmission = mask.square()
    signal_energy = ((power - variance) * support).sum().clamp_min(0)
    expected = variance + transmission * signal_energy / transmission.sum()
    # The leakage of a cropped hologram decays into the stopband, which is therefore smoothed.
    stopband, sample_count = 1 - support, EDGE_SAMPLES / look_count
    leakage = smooth_spectrum(power * stopband, sample_count) / smooth_spectrum(
        stopband, sample_count
    )
    expected = torch.where(support > 0, expected, leakage)
    penalty = STOPBAND_PENALTY * float(stopband.sum()) / sample_count
    if not torch.equal(mask, support):
        penalty += WINDOW_PENALTY * max(1.0, float(support.sum()) * look_count / TAPER_SAMPLES)
    boundary_length = sum(float((support != support.roll(1, axis)).sum()) for axis in (0, 1))
    penalty += BOUNDARY_PENALTY * boundary_length * math.sqrt(min(1.0, look_count))
    return SpectrumModel(name, mask, expected, penalty)


def _fit_passband(
    power: Tensor, look_count: float, limit_noise: NoiseLimit
) -> Iterator[SpectrumModel]:
    """Fit a passband with a hard edge, unless the spectrum is flat.

    The lowest plateau of the smoothed spectrum is the stopband. A second pass with a higher
    threshold excludes the spectral leakage of a cropped hologram.
    """
    smoothed = smooth_spectrum(power, EDGE_SAMPLES / max(1.0, look_count))
    low, high = compute_quantiles(smoothed, 0.02, 0.995)
    # The relative standard deviation is 1 / √samples, and these quantiles are under 5 of it apart.
    sampling_ratio = math.exp(5 / math.sqrt(EDGE_SAMPLES))
    if high <= MAX_FLAT_RATIO * sampling_ratio * low:
        return
    is_plateau = smoothed <= sampling_ratio * max(low, ROUNDING_TOLERANCE * high)
    plateau = max(float(smoothed[is_plateau].mean()), ROUNDING_TOLERANCE * high / 10)
    for threshold in (plateau, max(plateau, MAX_LEAKAGE_FRACTION * high)):
        support = estimate_support(power, smoothed, threshold, max(1.0, look_count))
        if not support.any():
            return
        variance = limit_noise(plateau, support)
        if ((power - variance) * (1 - 2 * support)).sum() > 0:  # Most of the signal is outside.
            return
        model = _fit_taper("passband", power, support, variance, look_count)
        sample_count = EDGE_SAMPLES / look_count
        ratios = smooth_spectrum(support * power / model.expected_power, sample_count)
        ratios /= smooth_spectrum(support, sample_count)
        low_ratio, high_ratio = compute_quantiles(ratios[support > 0], 0.05, 0.95)
        # A taper cannot fit the step from the passband to its leakage.
        if high_ratio < MAX_MODEL_RATIO * low_ratio:
            break
    yield model._replace(penalty=model.penalty + PASSBAND_PARAMETERS * PARAMETER_PENALTY)

"""Statistics of the power spectrum of a hologram's looks.

For any scene, the expected spectrum is |M|² mean(v) + σ_z², where M is the aperture.
"""

import math
from collections.abc import Iterable
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.errors import ModelMismatchError
from speckle_runner.numerics.dense import compute_squared_magnitude
from speckle_runner.operators.sensing.fourier import PartialFourier

# The spectrum is tested in this many bins per axis. A bin is reciprocal to as many image pixels.
BINS_PER_AXIS = 12
# Multiples of the expected sampling error that are subtracted from the squared error of the bins,
# and from that of single frequencies.
BIN_ERROR_FACTOR, FREQUENCY_ERROR_FACTOR = 3.0, 2.0
# The variance of single frequencies is tested only in a passband with more frequencies than this.
MIN_TESTED_FREQUENCIES = 150
# The rounding error of a smoothed float32 spectrum, relative to its peak.
ROUNDING_TOLERANCE = 1e-6
# The side, in pixels, of the tiles whose mean intensities describe the scene.
TILE_SIDE = 8
# The noise is bounded by the power in the darkest fraction of tiles, each of this many samples.
DARK_FRACTION, DARK_TILE_SAMPLES = 0.25, 32
# The allowance for the sampling error of that bound, in standard deviations.
NOISE_BOUND_Z_THRESHOLD = 2.0
# The noise is measured in at most this fraction of the spectrum, where the signal is weakest.
WEAK_BAND_FRACTION = 0.25
# The edge of the filter that selects it is smoothed over this fraction of the spectrum.
FILTER_EDGE_AREA = 0.02
# Single-look speckle exceeds this multiple of the median of its neighbours once in 300,000 spectra.
OFFSET_POWER_RATIO = 30.0
# The frequencies next to an offset have at most this multiple of the power of those further away.
MAX_NEIGHBOUR_RATIO = 8.0


def compute_periodogram(looks: Tensor, scale: float) -> Tensor:
    """Compute mean_l |F y_l / scale|² for `looks` of shape (L, H, W)."""
    spectra = (torch.fft.fft2((look / scale).to(torch.complex64), norm="ortho") for look in looks)
    return _sum_powers(spectra) / len(looks)


def count_independent_looks(looks: Tensor, scale: float) -> float:
    """Count the independent samples per frequency in the periodogram of `looks`.

    An object that fills a fraction of the image has that fraction of independent frequencies, and
    correlated looks repeat the same samples.
    """
    fields = (looks / scale).to(torch.complex64)
    intensity = _compute_tile_means(fields, TILE_SIDE)
    gram = fields.flatten(1) @ fields.flatten(1).mH
    look_count = gram.diagonal().real.sum().square() / compute_squared_magnitude(gram).sum()
    return float(look_count * intensity.mean().square() / intensity.square().mean())


def remove_constant_offset(looks: Tensor) -> Tensor:
    """Subtract a constant from each look if zero frequency has more power than speckle explains."""
    scale = float(looks.abs().max()) or 1.0
    if min(looks.shape[1:]) < 2 * TILE_SIDE:
        return looks
    power = compute_periodogram(looks, scale)
    neighbourhood = power.roll((7, 7), (0, 1))[:15, :15]
    nearest_median = neighbourhood[6:9, 6:9].median()
    is_spike = (
        power[0, 0]
        > max(4, OFFSET_POWER_RATIO / len(looks) ** 0.5) * neighbourhood[5:10, 5:10].median()
    )
    # A specular object has a broad peak. It is kept, so that the test of the spectrum rejects it.
    if not is_spike or nearest_median > MAX_NEIGHBOUR_RATIO * neighbourhood.median():
        return looks
    # Dark regions measure the offset best, and an error in it would brighten them most.
    centred = looks - looks.mean((1, 2), keepdim=True)
    intensity = _compute_tile_means(centred / scale, TILE_SIDE)
    if not intensity.any():
        return looks
    weights = 1 / (intensity + ROUNDING_TOLERANCE * intensity.max())
    weights = functional.interpolate(weights[None, None], looks.shape[1:])[0]
    return centred.sub_((centred * (weights / weights.sum())).sum((1, 2), keepdim=True))


def limit_noise_variance(variance: float, looks: Tensor, scale: float, response: Tensor) -> float:
    """Limit an estimate of (σ_z / scale)² to the power that the darkest regions contain.

    Additive noise is uniform over the image, whereas leakage and the tails of a taper follow the
    scene. The power is measured at the frequencies where `response`, of shape (H, W), is lowest.
    """
    weak_mask = response < compute_quantiles(response, WEAK_BAND_FRACTION)[0]
    weak_mask |= response == response.min()
    # A filter with a hard edge would spread the power of bright regions over the dark ones.
    weak_filter = weak_mask * smooth_spectrum(weak_mask, FILTER_EDGE_AREA * response.numel()) ** 6
    gain = float(weak_filter.square().mean())
    side = math.ceil(math.sqrt(DARK_TILE_SAMPLES * float((weak_filter**4).mean())) / gain)
    if not variance or 2 * side > min(response.shape) or weak_mask.all():
        return variance
    masks, tile_powers = torch.stack([weak_filter, (~weak_mask).float()]), []
    for look in looks:
        bands = torch.fft.ifft2(torch.fft.fft2((look / scale).to(torch.complex64)) * masks)
        tile_powers.append(torch.stack([_compute_tile_means(band[None], side) for band in bands]))
    weak_power, strong_power = torch.stack(tile_powers).mean(0).flatten(1)
    # The other frequencies select the tiles, so that the selection does not bias their power.
    dark_tiles = strong_power.argsort()[: math.ceil(DARK_FRACTION * len(strong_power))]
    dark_power = float(weak_power[dark_tiles].mean()) / gain
    relative_std = (len(dark_tiles) * DARK_TILE_SAMPLES * len(looks)) ** -0.5
    is_excessive = variance > dark_power * (1 + NOISE_BOUND_Z_THRESHOLD * relative_std)
    return dark_power if is_excessive else variance


def _sum_powers(fields: Iterable[Tensor]) -> Tensor:
    return reduce(torch.add, map(compute_squared_magnitude, fields))


def _compute_tile_means(fields: Tensor, side: int) -> Tensor:
    """Average |fields|², of shape (L, H, W), over the looks and over tiles of about `side`."""
    intensity = _sum_powers(fields) / len(fields)
    tile_counts = [max(1, length // side) for length in intensity.shape]
    return functional.adaptive_avg_pool2d(intensity[None], (tile_counts[0], tile_counts[1]))[0]


def estimate_stopband_noise(looks: Tensor, scale: float, stopband_mask: Tensor) -> float:
    """Estimate σ_z / scale from the median power outside the aperture.

    Unlike the mean, the median is insensitive to leakage at the edge of the passband, which occurs
    in a cropped hologram or if the given aperture is slightly too small.
    """
    gamma_median = (1 - 1 / (9 * len(looks))) ** 3  # The Wilson-Hilferty approximation.
    median_power = float(compute_periodogram(looks, scale)[stopband_mask].median())
    return math.sqrt(median_power / gamma_median)


def validate_passband(looks: Tensor, scale: float, stopband_mask: Tensor) -> None:
    """Raise `ModelMismatchError` if the passband has only noise, while the stopband has signal.

    A zero order in the stopband is accepted, since the passband then exceeds the noise.
    """
    power = compute_periodogram(looks, scale)
    passband_power, stopband_powers = power[~stopband_mask].mean(), power[stopband_mask]
    noise_power = stopband_powers.median().maximum(ROUNDING_TOLERANCE * stopband_powers.mean())
    if passband_power < 2 * noise_power and stopband_powers.mean() > 2 * passband_power:
        raise ModelMismatchError(
            "y has its signal outside the aperture. Likely causes: aperture is not in fftshift "
            "order, or belongs to a different measurement. Omit it to estimate it"
        )


def compute_spectrum_error(
    y: Tensor, noise: Tensor, rows: PartialFourier, effective_looks: float
) -> float:
    """Compute the relative error of the passband spectrum, in excess of sampling error.

    `y` has shape (L, rows) and is in reduced rows, so its expected power is a constant + `noise`.
    """
    power = _sum_powers(y) / len(y)
    weights = 1 / (1 + noise).square()
    signal_power = ((weights * (power - noise)).sum() / weights.sum()).clamp_min(ROUNDING_TOLERANCE)
    ratios = power / (signal_power + noise)
    bin_shape = (min(BINS_PER_AXIS, rows.shape[0]), min(BINS_PER_AXIS, rows.shape[1]))
    planes = rows.to_spectrum(torch.stack([ratios - 1, torch.ones_like(power)]))
    errors, passband_fractions = functional.adaptive_avg_pool2d(planes, bin_shape)
    passband_area = passband_fractions.sum()
    squared_errors = errors.square() / passband_fractions.clamp_min(ROUNDING_TOLERANCE)
    bin_error = squared_errors.sum() / passband_area
    # A few point targets produce fringes across the bins, so sampling error depends on the scene.
    fields = (rows.adjoint(look * weights.sqrt()).view(1, *rows.shape) for look in y)
    intensity = _sum_powers(fields)
    tiles = functional.avg_pool2d(intensity, BINS_PER_AXIS, ceil_mode=True, divisor_override=1)
    concentration = (tiles / tiles.sum()).square().sum()
    sampling_error = concentration / effective_looks * (passband_fractions > 0).sum()
    bin_excess = bin_error - BIN_ERROR_FACTOR * sampling_error / passband_area
    # Errors at single frequencies cancel within a bin, but raise the variance above speckle's.
    relative_variance = ratios.var(correction=0) / ratios.mean().square()
    frequency_excess = relative_variance - FREQUENCY_ERROR_FACTOR / effective_looks
    frequency_excess *= len(ratios) > MIN_TESTED_FREQUENCIES
    return math.sqrt(max(0.0, float(bin_excess), float(frequency_excess)))


def smooth_spectrum(plane: Tensor, sample_count: float) -> Tensor:
    """Apply a periodic Gaussian filter that averages about `sample_count` samples."""
    row_frequencies = torch.fft.fftfreq(plane.shape[0], device=plane.device)
    column_frequencies = torch.fft.rfftfreq(plane.shape[1], device=plane.device)
    squared_radii = row_frequencies[:, None] ** 2 + column_frequencies**2
    response = (-math.pi / 2 * max(sample_count, 9) * squared_radii.double()).exp()
    filtered: Tensor = torch.fft.irfft2(torch.fft.rfft2(plane.double()) * response, plane.shape)
    return filtered.float()


def compute_quantiles(values: Tensor, *probabilities: float) -> list[float]:
    """Return the order statistics of `values` at `probabilities`."""
    values = values.flatten()
    return [float(values.kthvalue(1 + int(p * (len(values) - 1))).values) for p in probabilities]

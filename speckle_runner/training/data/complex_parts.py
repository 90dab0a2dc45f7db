"""Preparation of single-look complex data, so that its real and imaginary parts are independent.

The parts of a speckle field are independent if its power spectrum is symmetric about zero
(Dalsasso, Denis and Tupin: MERLIN). Otherwise a pixel's real part correlates with its neighbours'
imaginary parts, and a network that predicts one part from the other learns to keep speckle.
"""

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.errors import ModelMismatchError
from speckle_runner.numerics.dense import compute_squared_magnitude
from speckle_runner.numerics.filters import compute_local_mean

# The width of the Gaussian lag window in pixels. A tile then gives its spectrum to about 5 %.
LAG_WINDOW_SIGMA = 8.0
# The zero padding, in pixels, that keeps the filter from wrapping around the tile.
PADDING = 32
# A chirp's peak must exceed this multiple of the mean power, which noise does once in 10⁴ tiles.
MIN_CHIRP_PEAK_RATIO = 15.0
CHIRP_OVERSAMPLING = 64
# The mean of exp(2i · phase) over a block has magnitude 1 for a smooth phase, and about 0.1 for
# oversampled speckle.
CIRCULARITY_BLOCK_SIZE, MAX_NONCIRCULARITY = 32, 0.4


def symmetrize_spectrum(field: Tensor) -> Tensor:
    """Demodulate and filter a complex tile, with NaN for nodata, to a spectrum with S(f) = S(-f).

    Raises
    ------
    ModelMismatchError
        If the phase is not uniformly distributed, as that of speckle is.
    """
    missing_mask = field.isnan()
    # Without this normalisation, a few bright targets would determine the spectrum.
    level = compute_local_mean(compute_squared_magnitude(field), 3).sqrt()
    field = field.masked_fill(missing_mask, 0)
    normalized = torch.where(level > 0, field / level, 0)
    for dim in (0, 1):
        chirp = _estimate_chirp(normalized, dim).conj()
        field, normalized = field * chirp, normalized * chirp
    power = _estimate_power_spectrum(normalized)
    # The spectrum is mirrored about the frequency k / 2 at which the two overlap most.
    overlap = torch.fft.ifft2(torch.fft.fft2(power.sqrt()).square()).real
    row_shift, column_shift = divmod(int(overlap.argmax()), overlap.shape[1])
    mirrored = power.flip(0, 1).roll((row_shift + 1, column_shift + 1), (0, 1))
    gain = (2 * mirrored / (power + mirrored)).sqrt()
    filtered = torch.fft.ifft2(torch.fft.fft2(field, power.shape) * gain)
    rows, columns = (torch.arange(side, device=field.device) for side in field.shape)
    half_turns = (
        rows[:, None] * row_shift / power.shape[0] + columns * column_shift / power.shape[1]
    )
    field = filtered[: len(rows), : len(columns)] * torch.exp(-1j * torch.pi * half_turns)
    _require_circular_phase(field.masked_fill(missing_mask, 0))
    return field.masked_fill(missing_mask, complex(torch.nan, torch.nan))


def _estimate_chirp(field: Tensor, dim: int) -> Tensor:
    """Return exp(iπ a n²), where a is the drift per line of the spectrum's centre along `dim`.

    The Doppler centroid drifts in TOPS and spotlight images. Without a significant drift, a = 0.
    """
    lines = field.movedim(dim, 0)
    lag_products = (lines[1:] * lines[:-1].conj()).sum(1)
    power = compute_squared_magnitude(torch.fft.fft(lag_products, CHIRP_OVERSAMPLING * len(lines)))
    is_significant = power.max() > MIN_CHIRP_PEAK_RATIO * power.mean()
    rate = int(power.argmax()) / len(power) if is_significant else 0.0
    indices = torch.arange(len(lines), dtype=torch.float64, device=field.device)
    return torch.exp(1j * torch.pi * rate * indices.square()).to(field.dtype).unsqueeze(1 - dim)


def _estimate_power_spectrum(field: Tensor) -> Tensor:
    """Smooth the periodogram of the zero-padded `field`. The result is positive."""
    shape = [side + PADDING for side in field.shape]
    autocorrelation = torch.fft.ifft2(compute_squared_magnitude(torch.fft.fft2(field, shape)))
    row_lags, column_lags = (
        torch.fft.fftfreq(side, 1 / side, device=field.device) for side in shape
    )
    window = torch.exp(-(row_lags[:, None] ** 2 + column_lags**2) / (2 * LAG_WINDOW_SIGMA**2))
    power: Tensor = torch.fft.fft2(autocorrelation * window).real
    return power.clamp_min(1e-6 * float(power.max()))


def _require_circular_phase(field: Tensor) -> None:
    """Reject a `field`, with zeros for nodata, whose phase is constant over blocks, modulo π."""
    phasors = field.sgn().square()
    planes = torch.stack([phasors.real, phasors.imag, phasors.abs()])
    real, imaginary, coverage = functional.avg_pool2d(
        planes, CIRCULARITY_BLOCK_SIZE, ceil_mode=True
    )
    if real.hypot(imaginary).sum() > MAX_NONCIRCULARITY * coverage.sum():
        raise ModelMismatchError(
            "the phase is smooth, as in an interferogram or a detected image, so the values are "
            "not single-look complex"
        )

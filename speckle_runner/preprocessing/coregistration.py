"""Detection of shifts and flips between two acquisitions, by cross-correlation."""

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.numerics.filters import compute_multiscale_means

# One bright ship in each acquisition must not be detected as a shift of the scene. Therefore the
# band-passed image is clipped at this many standard deviations, and a match must hold in more than
# a third of the blocks of a 4 x 4 grid.
CLIP_STD_COUNT, BLOCKS_PER_AXIS, MIN_MATCHING_FRACTION = 2.5, 4, 0.35
# A match needs this correlation, and this z-score relative to the correlations at other shifts.
MIN_CORRELATION, PEAK_Z_THRESHOLD = 0.1, 7.0
# A shift is reported if the unshifted correlation is below this fraction of the peak. The
# difference must also be significant: along a straight coast, all shifts match almost equally.
MAX_UNSHIFTED_FRACTION, GAIN_Z_THRESHOLD = 0.7, 6.0
# The median absolute deviation of the standard normal distribution.
NORMAL_MAD = 0.6745
# Flips result from mixing ascending and descending passes, or from rows stored south to north.
FLIP_AXES = {
    "flipped vertically": (0,),
    "flipped horizontally": (1,),
    "rotated by 180 degrees": (0, 1),
}


def bandpass_log_intensity(intensity: Tensor) -> Tensor:
    """Return the log intensity at scales of 3 to 15 pixels, with unit norm and 0 at nodata."""
    valid_mask = ~intensity.isnan()
    means = compute_multiscale_means(intensity.log(), valid_mask, 3)
    bandpassed = torch.where(valid_mask, means[0] - means[-1], 0)
    limit = CLIP_STD_COUNT * bandpassed[valid_mask].abs().median() / NORMAL_MAD
    bandpassed = bandpassed.clamp(-limit, limit)
    norm: Tensor = bandpassed.norm()
    return bandpassed / norm.clamp_min(1e-12)


def detect_misregistration(reference: Tensor, secondary: Tensor) -> str | None:
    """Describe the shift or flip of `secondary` relative to `reference`; None if they are aligned.

    Both arguments are results of `bandpass_log_intensity`.
    """
    unshifted_correlation = float((reference * secondary).sum())
    matches = []
    for flip_name, axes in {"": (), **FLIP_AXES}.items():
        peak, (row_shift, column_shift) = _find_correlation_peak(
            reference, secondary.flip(axes), unshifted_correlation, bool(axes)
        )
        if peak:
            description = flip_name or f"shifted by {row_shift} rows and {column_shift} columns"
            matches.append((peak, description))
    return max(matches)[1] if matches else None


def _find_correlation_peak(
    reference: Tensor, secondary: Tensor, baseline: float, is_flipped: bool
) -> tuple[float, tuple[int, int]]:
    """Return the peak correlation, or 0 unless significantly above `baseline`, and its shift."""
    spectrum = torch.fft.rfft2(secondary) * torch.fft.rfft2(reference).conj()
    correlation = torch.fft.irfft2(spectrum, reference.shape)
    peak = float(correlation.max())
    peak_index = divmod(int(correlation.argmax()), reference.shape[1])
    row_shift, column_shift = (
        (index + length // 2) % length - length // 2
        for index, length in zip(peak_index, reference.shape, strict=True)
    )
    # Opposite look directions invert the shading of slopes. The correlation is then negative
    # without a shift, and has equal side lobes at opposite shifts, unlike a true shift.
    baseline = abs(baseline)
    if not is_flipped:
        baseline = max(baseline, float(correlation[-row_shift, -column_shift]))
    if peak < max(MIN_CORRELATION, baseline / MAX_UNSHIFTED_FRACTION):
        return 0, (row_shift, column_shift)
    # With nodata, most shifts have little overlap, and their correlations understate the noise.
    valid_fraction = float(reference.count_nonzero()) / reference.numel()
    std = float(correlation.abs().median()) / NORMAL_MAD / valid_fraction
    products = reference * secondary.roll((-row_shift, -column_shift), (0, 1)) * reference.numel()
    blocks = functional.adaptive_avg_pool2d(products[None], BLOCKS_PER_AXIS)
    is_significant = peak > max(PEAK_Z_THRESHOLD * std, baseline + GAIN_Z_THRESHOLD * std)
    is_global = blocks[blocks != 0].quantile(1 - MIN_MATCHING_FRACTION) >= peak / 2
    return peak if is_significant and is_global else 0, (row_shift, column_shift)

"""Detection of fringes and of coherence, from the spectra of patches of a complex product."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.numerics.hermitian_layout import get_diagonal_indices, list_elements

# Small patches detect curved fringes, and large ones weak or widely spaced fringes.
PATCH_SIZES = (16, 32)
# The power of a Fourier coefficient of speckle exceeds this multiple of its mean once in 10⁷.
MIN_PEAK_RATIO = 16.0
# A constant phase peaks at zero frequency, and an edge between two phases has a symmetric spectrum.
MIN_ZERO_FREQUENCY_RATIO, MIN_MIRROR_RATIO = 2.0, 8.0
MIN_PATCH_COUNT = 4
# Incoherent images pass `has_coherence` with a probability of about exp(-COHERENCE_LOG_ODDS).
COHERENCE_PATCH_SIZES, COHERENCE_LOG_ODDS = (16, 32, 64, 256), 8.0
MIN_TESTED_PIXELS = 1024
"""With fewer independent pixels, `has_coherence` can miss a coherence of 0.2."""


def measure_fringe_fraction(samples: list[Tensor], redundancy: float) -> float:
    """Return the fraction of the patches in which a cross term has a phase ramp.

    `samples` are planes of shape (p², height, width), with NaN at nodata. `redundancy` is the
    factor by which the speckle's correlation increases the variance of a mean.
    """
    fractions = [0.0]
    for size in PATCH_SIZES:
        masks = [_detect_ramps(s, size, redundancy) for s in samples if min(s.shape[1:]) >= size]
        if sum(map(len, masks)) >= MIN_PATCH_COUNT:
            fractions.append(float(torch.cat(masks).float().mean()))
    return max(fractions)


def _detect_ramps(planes: Tensor, size: int, redundancy: float) -> Tensor:
    """Return, for each patch with valid data, whether it has a one-sided spectral peak."""
    amplitudes = planes[get_diagonal_indices(len(planes))].sqrt()
    correlations = torch.stack(
        [
            torch.complex(*(planes[index : index + 2] / (amplitudes[i] * amplitudes[j])))
            for index, (i, j, part) in enumerate(list_elements(math.isqrt(len(planes))))
            if part == "real"
        ]
    )
    patches = correlations.nan_to_num(0, 0, 0).unfold(1, size, size).unfold(2, size, size)
    power = torch.fft.fft2(patches).abs().square().flatten(1, 2)
    mirrored = power.flip(-2, -1).roll((1, 1), (-2, -1))
    mean = power.mean((-2, -1), keepdim=True)
    threshold = torch.maximum(
        MIN_PEAK_RATIO * redundancy * mean, MIN_ZERO_FREQUENCY_RATIO * power[..., :1, :1]
    )
    has_ramp: Tensor = (power > threshold.maximum(MIN_MIRROR_RATIO * mirrored)).any((0, 2, 3))
    return has_ramp[(mean > 0).any((0, 2, 3))]


def has_coherence(interferograms: Tensor, redundancy: float, test_count: int) -> bool:
    """Return whether a patch of any interferogram has a significant spectral peak.

    `interferograms` is complex with shape (count, height, width), and has NaN at nodata.
    `test_count` is the number of interferogram pixels in the whole scene.
    """
    phasors = interferograms.nan_to_num().sgn()
    threshold = redundancy * (math.log(test_count) + COHERENCE_LOG_ODDS)
    for size in COHERENCE_PATCH_SIZES:
        padding = (0, -phasors.shape[2] % size, 0, -phasors.shape[1] % size)
        patches = functional.pad(phasors, padding).unfold(1, size, size).unfold(2, size, size)
        # Without zero padding, a frequency between the bins would lose up to 8 dB.
        power = torch.fft.fft2(patches, (2 * size, 2 * size)).abs().square().flatten(-2)
        if (power.amax(-1) > threshold * power.mean(-1)).any():
            return True
    return False

"""The coherence of a pair, from despeckled interference patterns.

The intensity |z₀ + exp(ia) z₁|² / 2 is ordinary speckle with the mean R (1 + Re(γ exp(-ia))), so
despeckling it at several angles a determines the complex coherence γ.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from speckle_runner.models.interferometry import InsarProblem, pack_estimate
from speckle_runner.numerics.filters import compute_local_mean
from speckle_runner.numerics.phase import apply_gaussian_filter
from speckle_runner.priors.base import DenoiserOutput
from speckle_runner.solvers.insar.pilot import (
    PATCH_SIZES,
    extract_dominant_fringe,
    extract_fringes,
    fit_median_pilot,
    fit_smooth_pilot,
)
from speckle_runner.solvers.insar.significance import MIN_CERTAIN_COHERENCE, detect_coherence

Despeckle = Callable[[Tensor, float, int], DenoiserOutput]
"""Despeckles a 2-D intensity, given its looks relative to one image and the index of a view."""

# The mean of two intensities has between 1 and 2 times their looks, depending on the coherence.
MEAN_INTENSITY_LOOKS = 1.5
# A pixel above this multiple of the reflectivity is scaled down, so as not to dominate a patch.
MAX_RELATIVE_INTENSITY = 3.0
# In units of the noise power. A higher one keeps fewer peaks, and gives a smoother phase.
PILOT_THRESHOLD, SMOOTH_THRESHOLD, STRAIGHT_THRESHOLD = 3.0, 4.0, 6.0
# The patch size and the exponent of the dominant fringe: if it is curved, and if it is straight.
CURVED_FRINGE, STRAIGHT_FRINGE = (32, 4), (64, 2)
PILOT_SIGMA = 4.0
# The squared phase difference, in units of the Cramér-Rao bound of one look, at which the
# despeckled and the smooth phase have equal weights; then their blend and the straight fringes.
DETAIL_THRESHOLD, CURVATURE_THRESHOLD = 0.022, 0.01
# Where no spectral peak is significant, this fraction of the despeckled estimate takes its place.
FALLBACK_WEIGHT = 0.05
# The weight of the neighbours in a pixel's phase, which removes residues around bright targets.
NEIGHBOUR_WEIGHT = 0.3
# Keeps the dark fringe of a perfectly coherent pair positive.
MAX_COHERENCE = 0.9999
# For one look, the local mean of the estimated coherence of pure noise stays below the first value.
# The mean is of values clipped at three times that, so that a coherent area does not extend.
MAX_NOISE_COHERENCE, NOISE_COHERENCE_SIGMA = 0.06, 8.0


def estimate_pair(problem: InsarProblem, despeckle: Despeckle) -> Tensor:
    """Return the packed estimate of the complex coherence and of the amplitude."""
    intensities, interferogram = problem.compute_intensities(), problem.compute_interferograms()[0]
    first, second = intensities
    # Unequal levels would lower the coherence. Both are scaled to their geometric mean.
    log_ratio = (first / second).log().nan_to_num(torch.nan, torch.nan, torch.nan)
    gain = (compute_local_mean(log_ratio, 3) / 2).exp()
    mean = (first / gain + second * gain) / 2
    reflectivity = despeckle(mean, MEAN_INTENSITY_LOOKS, 0).estimate
    looks = problem.noise.compute_independent_looks()
    normalized = (interferogram / reflectivity.maximum(mean / MAX_RELATIVE_INTENSITY)).nan_to_num()
    fringes = extract_fringes(normalized, PILOT_THRESHOLD / looks)

    def estimate_coherence(pilot: Tensor, exponent: float, is_rotated: bool) -> Tensor:
        # Removing part of the reflectivity weakens texture, while edges still guide the despeckler.
        scale = reflectivity**-exponent
        carrier = pilot * (1 + 1j) / 2**0.5 if is_rotated else pilot
        baseband = interferogram * carrier.conj() * (MAX_COHERENCE * scale)
        return carrier * _despeckle_patterns(mean * scale, baseband, despeckle, 4 * is_rotated)

    pilot = fit_smooth_pilot(fringes, PILOT_SIGMA)
    coarse = estimate_coherence(pilot, 0.25, is_rotated=True)
    fine = estimate_coherence(fit_median_pilot(coarse + fringes, 1.0), 0.5, is_rotated=False)
    smooth = pilot * extract_fringes(normalized * pilot.conj(), SMOOTH_THRESHOLD / looks)
    straight = extract_fringes(normalized, STRAIGHT_THRESHOLD / looks, PATCH_SIZES[-1:])
    detailed = _regularize_phase((coarse + fine) / 2, smooth)

    def blend_with(smooth: Tensor, straight: Tensor) -> Tensor:
        blended = _blend_phases(detailed, smooth, DETAIL_THRESHOLD / looks)
        return _blend_phases(blended, straight, CURVATURE_THRESHOLD / looks)

    # The dominant fringes are more accurate, but would pass the test by fitting pure noise.
    is_coherent, modulus = _test_coherence(
        blend_with(smooth, straight), normalized, ~mean.isnan(), looks
    )
    curved, straight = (
        extract_dominant_fringe(normalized, PILOT_THRESHOLD / looks, *parameters)
        for parameters in (CURVED_FRINGE, STRAIGHT_FRINGE)
    )
    filtered = blend_with(smooth + curved, straight)
    coherence = modulus * torch.where(is_coherent, filtered, normalized).sgn()
    return pack_estimate(coherence[None], reflectivity.sqrt())


def _despeckle_patterns(
    mean: Tensor, baseband: Tensor, despeckle: Despeckle, first_view: int
) -> Tensor:
    """Fit the coherence to the despeckled intensities at four angles, by weighted least squares."""
    terms = (baseband.real, -baseband.real, baseband.imag, -baseband.imag)
    outputs = [despeckle(mean + term, 1.0, view) for view, term in enumerate(terms, first_view)]
    patterns = torch.stack([output.estimate for output in outputs])
    patterns = patterns / patterns.mean(0)
    variances = torch.stack(
        [
            (pattern if spread is None else pattern * spread).square()
            for pattern, (_, spread) in zip(patterns, outputs, strict=True)
        ]
    )
    # The only constraint is that opposite angles have equal sums. The variances share its residual.
    signs = patterns.new_tensor([1, 1, -1, -1])[:, None, None]
    patterns -= signs * variances * ((signs * patterns).sum(0) / variances.sum(0))
    coherence = torch.complex(*(patterns[::2] - patterns[1::2])) * (2 / patterns.sum(0))
    return coherence.nan_to_num() / coherence.abs().nan_to_num().clamp_min(1)


def _test_coherence(
    coherence: Tensor, normalized: Tensor, valid_mask: Tensor, looks: float
) -> tuple[Tensor, Tensor]:
    """Return where the interferogram `normalized` supports the estimate, and the latter's modulus.

    There the modulus is at least the sample coherence about the estimated phase, because the
    despeckler underestimates weak fringes that the pilot does not follow.
    """
    modulus, phasors = coherence.abs(), coherence.sgn()
    is_coherent, sample_mean = detect_coherence(
        (normalized * phasors.conj()).real, valid_mask, looks
    )
    noise_level = MAX_NOISE_COHERENCE * looks**-0.25
    excess = (modulus.clamp_max(3 * noise_level) - noise_level) * valid_mask
    is_coherent |= apply_gaussian_filter(excess, NOISE_COHERENCE_SIGMA) > 0
    is_coherent |= (modulus > MIN_CERTAIN_COHERENCE) | (normalized == 0)
    return is_coherent, modulus.maximum(sample_mean)


def _regularize_phase(detailed: Tensor, smooth: Tensor) -> Tensor:
    """Let neighbours decide the phase of a pixel with much lower coherence than theirs."""
    carrier = (smooth + FALLBACK_WEIGHT * detailed).sgn()
    neighbours = apply_gaussian_filter(detailed * carrier.conj(), 1.0) * carrier
    return detailed.abs() * (detailed + NEIGHBOUR_WEIGHT * neighbours).sgn()


def _blend_phases(detailed: Tensor, smooth: Tensor, threshold: float) -> Tensor:
    """Move the phase of `detailed` to that of `smooth` where noise explains their difference."""
    difference = (detailed * (smooth + FALLBACK_WEIGHT * detailed).conj()).angle()
    squared_coherence = detailed.abs().square().clamp(0.05**2, MAX_COHERENCE)
    statistic = difference.square() * 2 * squared_coherence / (1 - squared_coherence)
    # The narrow window detects edges, and the wide one rough terrain.
    statistic = apply_gaussian_filter(statistic, 8).maximum(
        apply_gaussian_filter(statistic, 1.5) / 2
    )
    smooth_weight = 1 / (1 + (statistic / threshold).square())
    return detailed * torch.polar(torch.ones_like(difference), -smooth_weight * difference)

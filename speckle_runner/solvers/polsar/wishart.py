"""Polarimetric despeckling by alternating estimation of the power u and signature Σ of C = u Σ."""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from speckle_runner.models.noise import ScalarOrMap
from speckle_runner.models.problem import Step
from speckle_runner.models.wishart import WishartProblem, compute_purity, regularize_covariance
from speckle_runner.networks.despeckler import MAX_TRAINED_LOOKS
from speckle_runner.numerics.filters import compute_multiscale_means
from speckle_runner.numerics.hermitian import (
    add_diagonal_loading,
    apply_congruence,
    compute_plane_dot,
    compute_trace,
    invert_hermitian,
    to_dual,
)
from speckle_runner.numerics.neighbours import get_overlap_slices
from speckle_runner.priors.base import DenoiserInput
from speckle_runner.priors.self_ensemble import apply_prior
from speckle_runner.settings.polsar import Wishart
from speckle_runner.solvers.polsar.residuals import ResidualCheck
from speckle_runner.solvers.polsar.signatures import DIAGONAL_LOADING, GuidedFilter, normalise_trace
from speckle_runner.solvers.prior_factory import build_prior

# Whitening ignores components 20 dB below the span: thermal noise does not scale with the scene.
WHITENING_LOADING = 0.01
# Single-look speckle exceeds its surroundings by 13 dB once in millions of pixels.
TARGET_CONTRAST = 20.0
# The distance in pixels to a point target's surroundings, which is outside its main lobe.
TARGET_CLEARANCE = 6
# The Frobenius norm of the error that single-look speckle leaves in a wide mean's signature.
SAMPLING_ERROR = 0.03
# The second refinement gains about 0.1 dB, and takes a third more time.
REFINEMENT_COUNT = 2


def solve(problem: WishartProblem, settings: Wishart, generator: torch.Generator) -> Iterator[Step]:
    """Estimate C = u Σ from the measured matrices S, with the despeckler D.

    After u ← D(tr S), the updates Σ ← guided mean of S / u and u ← D(tr(Σ⁻¹ S) / p) alternate.
    Both are averaged over the iterations, each of which uses different dihedral transforms in D.
    """
    prior = build_prior(settings.prior, settings.weights, problem.planes.device)
    valid_mask, noise = ~problem.planes[0].isnan(), problem.noise
    scale = compute_trace(problem.planes).nanmean(dtype=torch.float64).float()
    measured = problem.planes / scale
    # Nodata is replaced with a positive definite matrix, which has zero weight.
    placeholder = add_diagonal_loading(torch.zeros_like(measured[:, :1, :1]), 1.0)
    measured = torch.where(valid_mask, measured, placeholder)
    span = compute_trace(measured)
    channel_looks = torch.full_like(span, float(noise.looks))
    if problem.looks_mapper:
        channel_looks = problem.looks_mapper(problem.planes / scale)
    looks = channel_looks / noise.compute_redundancy()

    def despeckle_intensity(
        intensity: Tensor, channel_count: ScalarOrMap, first_view: int, views: int = 1
    ) -> Tensor:
        total_noise = noise._replace(looks=(channel_looks * channel_count)[None, None])
        masked = intensity.masked_fill(~valid_mask, torch.nan)[None, None]
        output = apply_prior(prior, DenoiserInput(masked, total_noise), views, first_view)
        # Pixels with more looks than the network was trained on are changed less.
        weight = (MAX_TRAINED_LOOKS / (channel_looks * channel_count)).clamp_max(1)
        return torch.where(valid_mask, intensity * (1 - weight) + output.estimate[0, 0] * weight, 1)

    # Dividing by the root of the span keeps a bright point from dominating its neighbourhood.
    pilot = compute_multiscale_means(measured / span.sqrt(), valid_mask.expand_as(measured), 3)[-1]
    pilot = normalise_trace(torch.where(valid_mask, pilot, measured))
    power = despeckle_intensity(span, 1 / compute_purity(pilot), first_view=0)
    signature = GuidedFilter(power, valid_mask, looks).initialise_signatures(measured / power)
    mean_log_power, mean_signature = torch.zeros_like(power), torch.zeros_like(signature)
    views = settings.views or 1
    for t in range(1 + REFINEMENT_COUNT):
        if t:
            signature = GuidedFilter(power, valid_mask, looks).refine_signatures(
                signature, measured / power
            )
            mean_signature += signature / REFINEMENT_COUNT
        power = despeckle_intensity(
            *_apply_whitening_filter(measured, signature), 1 + t * views, views
        )
        mean_log_power += power.log() / (1 + REFINEMENT_COUNT)

    # A target that is bright in a weak channel only is detected after whitening by the clutter.
    target_weight = torch.maximum(
        _compute_target_weight(span, valid_mask),
        _compute_target_weight(_apply_whitening_filter(measured, pilot)[0], valid_mask),
    )
    power, clutter_weight = mean_log_power.exp(), 1 - target_weight
    check = ResidualCheck(
        measured.masked_fill(~valid_mask | (target_weight > 0), torch.nan),
        noise._replace(looks=channel_looks),
    )
    clutter = check.restore_channels(
        check.restore_fringes(regularize_covariance(power * mean_signature)),
        lambda channel: despeckle_intensity(channel, 1.0, 0, views),
    )
    clutter = _correct_bias(
        clutter_weight * clutter, clutter_weight * measured, GuidedFilter(power, valid_mask, looks)
    )
    estimate = regularize_covariance(clutter + target_weight * measured)
    yield Step(1, estimate * scale, fit_test=check.compute_fit_test(estimate))


def _apply_whitening_filter(measured: Tensor, signature: Tensor) -> tuple[Tensor, Tensor]:
    """Apply the polarimetric whitening filter.

    Returns the minimum-speckle intensity whose mean is the span, and the effective number of
    channels, which is less than p where channels are redundant.
    """
    inverse, _ = invert_hermitian(add_diagonal_loading(signature, WHITENING_LOADING))
    # With W = (Σ + εI)⁻¹, WΣ = I - εW, so tr((WΣ)²) follows from tr(WΣ) and tr(W²).
    gain, size = compute_plane_dot(inverse, signature), len(signature) ** 0.5
    squares = compute_plane_dot(inverse, inverse / to_dual(torch.ones_like(inverse[:, :1, :1])))
    variance = 2 * gain - size + WHITENING_LOADING**2 * squares
    return compute_plane_dot(inverse, measured) / gain, gain.square() / variance


def _compute_target_weight(intensity: Tensor, valid_mask: Tensor) -> Tensor:
    """Compute the weight in [0, 1] of the measured matrix, which is near 1 at point targets.

    A point target has no speckle. It must exceed its surroundings in all eight directions, which
    excludes lines and the corners of bright regions.
    """
    level = compute_multiscale_means(intensity.log(), valid_mask, 2)[-1]
    level = level.masked_fill(~valid_mask, -torch.inf)
    background = torch.full_like(level, -torch.inf)
    for offset in product((-TARGET_CLEARANCE, 0, TARGET_CLEARANCE), repeat=2):
        if any(offset):
            centre, neighbour = get_overlap_slices(level.shape, *offset)
            background[centre] = torch.maximum(background[centre], level[neighbour])
    background = torch.where(background.isfinite(), background, level)
    weight = 1 - (TARGET_CONTRAST * background.exp() / intensity).square()
    return weight.clamp_min(0) * valid_mask


def _correct_bias(estimate: Tensor, measured: Tensor, guided_filter: GuidedFilter) -> Tensor:
    """Match the mean of `estimate` to that of `measured`, over pixels of similar power.

    The bias has two causes. A signature overfits the samples that it was estimated from, so
    whitening by it underestimates the power. In urban areas, the brightest pixels have a
    different scattering mechanism from the others.
    """
    expected = guided_filter.average_by_power(measured)
    actual = guided_filter.average_by_power(estimate)
    gain = (compute_trace(expected) / compute_trace(actual)).nan_to_num(1, 1)
    estimate, expected, actual = gain * estimate, normalise_trace(expected), normalise_trace(actual)
    error = expected - actual
    step = 1 - SAMPLING_ERROR**2 / (guided_filter.looks * compute_plane_dot(to_dual(error), error))
    start = add_diagonal_loading(actual, DIAGONAL_LOADING)
    is_biased = step > 0
    estimate[:, is_biased] = apply_congruence(
        estimate[:, is_biased],
        start[:, is_biased],
        (start + step * error)[:, is_biased],
    )
    return estimate

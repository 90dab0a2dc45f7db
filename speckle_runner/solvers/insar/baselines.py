"""The reference filters for interferometry: the boxcar, Goldstein's filter and EMI."""

from collections.abc import Iterator

import torch
from torch import Tensor

from speckle_runner.models.interferometry import InsarProblem, pack_estimate
from speckle_runner.models.problem import Step
from speckle_runner.numerics.dense import compute_batched_eigh
from speckle_runner.numerics.filters import apply_box_filter
from speckle_runner.numerics.patch_spectra import filter_patch_spectra, smooth_spectra
from speckle_runner.numerics.tiling import split_axis
from speckle_runner.settings.insar import Emi, Goldstein
from speckle_runner.settings.solvers import Lee
from speckle_runner.solvers.insar import linking

# Goldstein's filter gives only a phase, around which the coherence is measured in this window.
COHERENCE_WINDOW = 7
GOLDSTEIN_OVERLAP = 4
# The covariance matrices are computed in strips of about this many elements.
STRIP_ELEMENTS = 2**23


def solve(
    problem: InsarProblem, settings: Lee | Goldstein, generator: torch.Generator
) -> Iterator[Step]:
    """Run the reference filter of `settings`. For a pair, EMI equals the boxcar."""
    interferograms, intensities = problem.compute_interferograms(), problem.compute_intensities()
    valid_mask = ~interferograms.isnan()
    interferograms = interferograms.nan_to_num()
    window = settings.window if isinstance(settings, Lee) else COHERENCE_WINDOW
    first, others = (
        apply_box_filter(values.where(valid_mask, 0), window).sqrt()
        for values in (intensities[:1], intensities[-len(interferograms) :])
    )
    if isinstance(settings, Goldstein):
        phasors = torch.stack([_apply_goldstein_filter(x, settings) for x in interferograms]).sgn()
        means = _average_complex(interferograms * phasors.conj(), window).abs() * phasors
    else:
        means = _average_complex(interferograms, window)
    coherences = (means / (first * others)).nan_to_num(0, 0, 0)
    if problem.is_pair:
        amplitude = (first * others / apply_box_filter(valid_mask.float(), window)).sqrt()
        yield Step(1, pack_estimate(coherences, amplitude[0]))
        return
    fields = problem.fields.nan_to_num() / intensities.nanmean((1, 2), True).sqrt()
    temporal_coherence = torch.empty_like(intensities[0])
    strip_height = max(window, STRIP_ELEMENTS // (len(fields) ** 2 * fields.shape[2]))
    for rows in split_axis(fields.shape[1], strip_height, window // 2):
        strip = fields[:, rows.padded].nan_to_num()
        sums = _average_complex((strip[:, None] * strip.conj()).flatten(0, 1), window)[
            :, rows.inner
        ]
        matrices = torch.unflatten(sums.movedim(0, -1), -1, (len(fields), -1))
        powers = matrices.diagonal(0, -2, -1).real.mean(-1)[..., None, None]
        correlations, _ = linking.normalize_covariances((matrices / powers).nan_to_num())
        core = coherences[:, rows.core]
        if isinstance(settings, Emi):
            core.copy_(core.abs() * _link_by_emi(correlations, window).conj().movedim(-1, 0))
        phasors = core.conj().sgn().movedim(0, -1)
        temporal_coherence[rows.core] = linking.compute_temporal_coherence(correlations, phasors)
    yield Step(1, pack_estimate(coherences, temporal_coherence))


def _average_complex(planes: Tensor, window: int) -> Tensor:
    return torch.complex(
        apply_box_filter(planes.real, window), apply_box_filter(planes.imag, window)
    )


def _apply_goldstein_filter(interferogram: Tensor, settings: Goldstein) -> Tensor:
    def compute_gain(power: Tensor) -> Tensor:
        modulus = smooth_spectra(power.sqrt())
        return (modulus / modulus.amax((-2, -1), keepdim=True)).nan_to_num() ** settings.alpha

    return filter_patch_spectra(
        interferogram.sgn(), compute_gain, settings.patch, GOLDSTEIN_OVERLAP
    )


def _link_by_emi(correlations: Tensor, window: int) -> Tensor:
    """Return exp(i(θ - θ₀)) from the smallest eigenvector of |C|⁻¹ ∘ C."""
    moduli = correlations.abs()
    inverse, _ = linking.invert_coherences(moduli, torch.full_like(moduli[..., 0, 0], window**2))
    # The eigenvalue of a missing image alone is 1, which would compete with that of the others.
    is_missing = (moduli > 0).sum(-1) == 1
    matrices = inverse * correlations + torch.diag_embed(is_missing * float(moduli.shape[-1]))
    vectors = compute_batched_eigh(matrices)[1][..., 0]
    return (vectors * vectors[..., :1].conj()).sgn()

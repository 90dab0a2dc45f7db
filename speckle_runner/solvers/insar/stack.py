"""Phase linking of a stack, on pilot phases and in adaptive windows."""

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.models.interferometry import InsarProblem, pack_estimate
from speckle_runner.numerics.filters import compute_local_mean
from speckle_runner.numerics.phase import apply_gaussian_filter
from speckle_runner.solvers.goodness_of_fit import compute_mean_quantile
from speckle_runner.solvers.insar.mixture import CELL_SIZE, Mixture, Models, join_cells, split_cells
from speckle_runner.solvers.insar.pair import MAX_RELATIVE_INTENSITY, PILOT_THRESHOLD, Despeckle
from speckle_runner.solvers.insar.pilot import extract_fringes, fit_median_pilot, fit_smooth_pilot
from speckle_runner.solvers.insar.significance import MIN_CERTAIN_COHERENCE, detect_coherence

PILOT_PATCH_SIZES, FIRST_PILOT_SIGMA, SECOND_PILOT_SIGMA = (16, 32), 4.0, 3.0
# Each refinement step has the width of its Gaussian window, and the prior variance of its update.
REFINEMENT_STEPS = ((3.0, 0.01), (1.5, 0.005), (1.5, 0.005))
# A persistent scatterer has a stable amplitude and exceeds the geometric mean of its surroundings
# by the first contrast, or exceeds it by the second.
MAX_AMPLITUDE_DISPERSION, MIN_STABLE_CONTRAST, MIN_TARGET_CONTRAST = 0.3, 5.0, 30.0
# An image is tested against a sum of the others, whose weights decay with the lag to a floor.
LAG_WEIGHT_DECAY, MIN_LAG_WEIGHT = 0.5, 0.1
# A smaller modulus would lose the phase.
MIN_COHERENCE = 1e-3


def estimate_stack(problem: InsarProblem, despeckle: Despeckle) -> Tensor:
    """Return the packed estimate of the linked phases and of their temporal coherence."""
    height, width = problem.fields.shape[1:]
    padding = (0, -width % CELL_SIZE, 0, -height % CELL_SIZE)
    intensities = functional.pad(problem.compute_intensities(), padding, value=torch.nan)
    logs = intensities.log().nan_to_num(torch.nan, torch.nan, torch.nan)
    # Each image is scaled to the common local level, so that none dominates the mean.
    gains = torch.stack([compute_local_mean(log, 4) for log in logs - logs.nanmean(0)]).exp()
    intensities /= gains
    mean = intensities.nanmean(0)
    level = despeckle(mean, len(intensities) ** 0.5, 0).estimate
    pixel_level = level.fmax(mean / MAX_RELATIVE_INTENSITY)
    scale = (gains * pixel_level).rsqrt()
    fields = (functional.pad(problem.fields, padding) * scale).masked_fill(intensities.isnan(), 0)
    del logs, gains, scale
    redundancy = problem.noise.compute_redundancy()
    phasors, qualities, distances = _link_phases(fields, level, ~mean.isnan(), redundancy)
    is_linked = _detect_linked_images(fields * phasors.conj(), redundancy)
    is_linked |= qualities[:-1] > MIN_CERTAIN_COHERENCE

    dispersion = (mean / intensities.sqrt().nanmean(0).square() - 1).clamp_min(0).sqrt()
    contrast = mean / _compute_geometric_mean(mean)
    is_stable = (dispersion < MAX_AMPLITUDE_DISPERSION) & (contrast > MIN_STABLE_CONTRAST)
    # Coherent speckle can also be stable and bright, but it fits its model: twice its squared
    # distance is χ² with 2N degrees of freedom.
    distances *= pixel_level / _compute_geometric_mean(level.masked_fill(mean.isnan(), torch.nan))
    is_outlier = distances > len(fields) * compute_mean_quantile(mean.new_tensor(2 * len(fields)))
    is_scatterer = (is_stable & is_outlier) | (contrast > MIN_TARGET_CONTRAST)
    measured = (fields * fields[0].conj()).sgn()
    phasors = torch.where((is_scatterer | ~is_linked) & (measured != 0), measured, phasors)
    qualities = torch.where(is_scatterer, qualities.maximum(1 - 2 * dispersion.square()), qualities)
    coherences = phasors.conj() * qualities[:-1].clamp(MIN_COHERENCE, 1)
    coherences[0] = 1
    return pack_estimate(coherences, qualities[-1].clamp_max(1))[:, :height, :width]


def _compute_geometric_mean(intensity: Tensor) -> Tensor:
    return compute_local_mean(intensity.log().masked_fill(intensity == 0, torch.nan), 3).exp()


def _detect_linked_images(aligned: Tensor, redundancy: float) -> Tensor:
    """Return where an image and the first both cohere with others, given the linked phases."""
    indices = torch.arange(len(aligned), device=aligned.device)
    masks = []
    for index, image in enumerate(aligned):
        lags = (indices - index).abs()
        weights = (LAG_WEIGHT_DECAY**lags + MIN_LAG_WEIGHT) * (lags > 0)
        others = torch.tensordot(weights.to(aligned.dtype), aligned, 1)
        valid_mask = (image != 0) & (others != 0)
        power = compute_local_mean(others.abs().square().where(valid_mask, torch.nan), 4)
        residuals = ((image * others.conj()).real * power.rsqrt()).nan_to_num(0, 0, 0)
        masks.append(detect_coherence(residuals, valid_mask, 1 / redundancy)[0])
    return torch.stack(masks) & masks[0]


def _link_phases(
    fields: Tensor, level: Tensor, valid_mask: Tensor, redundancy: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each pixel's exp(i(θ - θ₀)), `Models.qualities` and squared Mahalanobis distance."""
    # Consecutive images have the highest coherence and the fewest fringes.
    pilots = torch.ones_like(fields)
    for k in range(1, len(fields)):
        interferogram = fields[k] * fields[k - 1].conj()
        fringes = extract_fringes(interferogram, PILOT_THRESHOLD * redundancy, PILOT_PATCH_SIZES)
        pilots[k] = pilots[k - 1] * fit_smooth_pilot(fringes, FIRST_PILOT_SIGMA)
    mixture = Mixture(level.log(), valid_mask, redundancy)

    def fit_models() -> tuple[Tensor, Models]:
        models = mixture.fit(fields * pilots.conj())
        parts = mixture.blend_pixels(torch.cat([models.phasors.real, models.phasors.imag], -1))
        return torch.complex(*parts.chunk(2)).sgn() * pilots, models

    for k, plane in enumerate(fit_models()[0][1:], 1):
        pilots[k] = fit_median_pilot(plane, SECOND_PILOT_SIGMA)
    phasors, models = fit_models()
    precisions = mixture.blend_cells(models.precisions)
    information = mixture.blend_pixels(models.information) * valid_mask
    # Newton steps on each image's phase recover detail that is finer than the windows.
    for sigma, variance in REFINEMENT_STEPS:
        cells = split_cells(fields * phasors.conj())
        gradient = cells.imag * (precisions @ cells.real) - cells.real * (precisions @ cells.imag)
        prior = redundancy / (8 * torch.pi * sigma**2 * variance)
        step = apply_gaussian_filter(join_cells(gradient), sigma)
        step /= apply_gaussian_filter(information, sigma) + prior
        phasors *= torch.polar(torch.ones_like(step), step[0] - step)
    cells = split_cells(fields * phasors.conj())
    distances = cells.real * (precisions @ cells.real) + cells.imag * (precisions @ cells.imag)
    return phasors, mixture.blend_pixels(models.qualities), join_cells(distances).sum(0)

"""The default series solver, which despeckles the common scene and each acquisition's ratio to it.

This extends the decomposition of RABASAR (Zhao et al., 2019); docs/series.md lists the stages. D
denotes the despeckler.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from speckle_runner.models.gamma import GammaProblem
from speckle_runner.models.noise import Noise, threshold_correlation
from speckle_runner.models.problem import Diagnostics, FitTest, Step
from speckle_runner.models.series import AcquisitionProblem
from speckle_runner.priors.base import DenoiserInput, DenoiserOutput, Prior
from speckle_runner.priors.self_ensemble import apply_prior
from speckle_runner.runtime.tensor_store import SpooledTensorStore
from speckle_runner.settings.series import Temporal
from speckle_runner.solvers.gamma import learned
from speckle_runner.solvers.goodness_of_fit import compute_fit_test
from speckle_runner.solvers.prior_factory import build_prior
from speckle_runner.solvers.series.blending import blend_estimates
from speckle_runner.solvers.series.changes import clip_insignificant_peaks, smooth_changes
from speckle_runner.solvers.series.distinct import DistinctAcquisitions
from speckle_runner.solvers.series.robust_mean import compute_robust_mean
from speckle_runner.solvers.series.steps import iterate_step_factors
from speckle_runner.solvers.series.temporal_mean import (
    TemporalMean,
    add_coherent_speckle,
    compute_weighted_mean,
    despeckle_mean,
    measure_temporal_mean,
)

# A ratio's looks are overstated to the despeckler by this fraction, so that it preserves small
# changes; smoothing then removes the remaining noise. At one look the fraction is halved, or
# speckle's long tail would survive as false point targets.
EXTRA_LOOKS_FRACTION = 0.3
# Smoothing halves the error of a change.
CHANGE_ERROR_FACTOR = 0.5
# The variance between acquisitions includes unresolved change. Up to this multiple of the
# estimator's speckle variance it counts as noise; the excess is detail of one acquisition.
MAX_VARIANCE_RATIO = 3.0
# The noise maps are smooth, so their medians are computed on a decimated grid.
DIAGNOSTICS_STRIDE = 8


class EstimateStore:
    """The despeckler's outputs by acquisition key, for images with the shape of `like`."""

    def __init__(self, like: Tensor) -> None:
        self.estimates, self._spreads = SpooledTensorStore(like), SpooledTensorStore(like)
        self._has_spread = False

    def __setitem__(self, key: Hashable, output: DenoiserOutput) -> None:
        self.estimates[key] = output.estimate
        if output.spread is not None:
            self._spreads[key], self._has_spread = output.spread, True

    def __getitem__(self, key: Hashable) -> DenoiserOutput:
        return DenoiserOutput(self.estimates[key], self._spreads[key] if self._has_spread else None)


class StackSolution(NamedTuple):
    """The results for the distinct acquisitions of one tile."""

    acquisitions: DistinctAcquisitions
    outputs: EstimateStore
    diagnostics: dict[Hashable, Diagnostics]
    fit_tests: dict[Hashable, FitTest]


def solve(
    problem: AcquisitionProblem, settings: Temporal, generator: torch.Generator
) -> Iterator[Step]:
    """Estimate u_t = g_t s, with g_t = smooth(D(f_t / s)) and s = D(mean_t f_t / g_t)."""
    solution = problem.stack.get_or_compute(
        settings.name, partial(_solve_stack, problem, settings, generator)
    )
    if solution is None:
        yield from learned.solve(problem, settings, generator)
        return
    key = solution.acquisitions.originals[problem.key]
    u, spread = solution.outputs[key]
    u *= problem.f / solution.acquisitions.intensities[key]  # The calibration of a duplicate.
    # Nodata is restored when the estimate is written.
    is_missing = problem.f.isnan()
    yield Step(
        1,
        torch.where(is_missing, u.nanmean(), u),
        notes=solution.diagnostics[key],
        spread=None if spread is None else spread.masked_fill(is_missing, 0),
        fit_test=solution.fit_tests[key],
    )


def _solve_stack(
    problem: AcquisitionProblem, settings: Temporal, generator: torch.Generator
) -> StackSolution | None:
    """Solve the stack of `problem`; None without a second acquisition or a noise mapper."""
    like, noise_mapper, views = problem.f, problem.noise_mapper, settings.views or 1
    if noise_mapper is None:
        return None
    acquisitions = DistinctAcquisitions(like)
    for acquisition in problem.stack.iter_acquisitions(like.device):
        acquisitions.add_acquisition(acquisition.key, acquisition.f)
    if len(keys := acquisitions.keys) < 2:
        return None
    acquisitions.estimate_weights()
    prior = build_prior(settings.prior, settings.weights, like.device)

    def despeckle_image(speckled: GammaProblem, min_views: int = 1) -> DenoiserOutput:
        (step,) = learned.solve(speckled, replace(settings, views=max(views, min_views)), generator)
        return DenoiserOutput(step.estimate.masked_fill(speckled.f.isnan(), torch.nan), step.spread)

    def iterate_ratios(divisors: EstimateStore) -> Iterator[tuple[Tensor, Tensor]]:
        for key, f, weight in acquisitions.iter_weighted():
            yield f.div_(divisors.estimates[key]), weight

    outputs, changes = EstimateStore(like), EstimateStore(like)
    ratio_looks, floors = SpooledTensorStore(like), SpooledTensorStore(like)
    for key in keys:
        f = acquisitions.intensities[key]
        outputs[key] = despeckle_image(GammaProblem(f, problem.noise, None, noise_mapper))
    # The robust mean rejects the ships and floods in the single-image estimates, and their mean
    # residual holds the detail that they lack. All static texture then cancels in a ratio.
    scene = compute_robust_mean(lambda: (outputs.estimates[key].log() for key in keys), like).exp()
    scene *= compute_weighted_mean(partial(iterate_ratios, outputs), like)[0]
    for key in keys:
        ratio = acquisitions.intensities[key].div_(scene)
        noise = _map_noise(ratio, noise_mapper)
        floors[key] = noise.floor * scene
        ratio_looks[key] = torch.where(ratio.isnan(), 0, noise.looks)
        looks = noise.looks * (1 + EXTRA_LOOKS_FRACTION / (1 + 1 / noise.looks))
        changes[key] = _despeckle_ratio(prior, views, ratio, noise._replace(looks=looks))
    smooth_changes(changes.estimates, ratio_looks, acquisitions, scene)
    mean = measure_temporal_mean(partial(iterate_ratios, changes), like)
    for key, f, weight in acquisitions.iter_weighted():
        looks = weight * mean.looks / mean.total_weight
        changes.estimates[key] = clip_insignificant_peaks(changes.estimates[key], f / scene, looks)

    mean = measure_temporal_mean(partial(iterate_ratios, changes), like)
    looks_per_weight = mean.looks / mean.total_weight
    mean, coherence = add_coherent_speckle(mean)
    coherence.masked_fill_(acquisitions.detect_identical_speckle(), 1)
    # The risk estimate of the blend assumes independent speckle.
    min_weight = coherence.masked_fill(mean.valid_count == 1, 1)
    common, min_spread = despeckle_mean(mean, despeckle_image)
    min_spread *= 1 - min_weight
    for key, f, weight in acquisitions.iter_weighted():
        looks = (weight * looks_per_weight).maximum(ratio_looks[key] / MAX_VARIANCE_RATIO)
        noise = Noise(looks, mean.correlation)
        joint = _multiply_estimates(common, changes[key], CHANGE_ERROR_FACTOR)
        look_fraction = weight / mean.total_weight
        outputs[key] = blend_estimates(
            f, noise, joint, outputs[key], common.estimate, look_fraction, min_weight, min_spread
        )

    solution = StackSolution(acquisitions, outputs, {}, {})
    factors = iterate_step_factors(
        partial(iterate_ratios, outputs), like, partial(_despeckle_ratio, prior, views)
    )
    for (key, f, weight), factor in zip(acquisitions.iter_weighted(), factors, strict=True):
        outputs[key] = output = _multiply_estimates(outputs[key], factor)
        looks = (weight * looks_per_weight).masked_fill_(f.isnan(), torch.nan)
        solution.diagnostics[key] = _summarise_noise(looks, mean)
        # Coherent speckle does not vary between acquisitions, but it is in the residual.
        looks = (looks * (1 - coherence)).nan_to_num_(1).clamp_min_(0.5)
        noise = Noise(looks, mean.correlation, floors[key])
        solution.fit_tests[key] = compute_fit_test(f, output.estimate, noise)
    return solution


def _despeckle_ratio(prior: Prior, views: int, ratio: Tensor, noise: Noise) -> DenoiserOutput:
    """Apply `prior` without the fallback of `learned`, which would undo overstated looks."""
    inputs = DenoiserInput(ratio + noise.floor, noise).map(lambda values: values[None, None])
    estimate, spread = apply_prior(prior, inputs, views)
    estimate = estimate[0, 0].masked_fill(ratio.isnan(), torch.nan)
    return DenoiserOutput(estimate, None if spread is None else spread[0, 0])


def _multiply_estimates(
    first: DenoiserOutput, second: DenoiserOutput, second_error_factor: float = 1.0
) -> DenoiserOutput:
    """Multiply two estimates whose errors are independent."""
    product = first.estimate * second.estimate
    if first.spread is None or second.spread is None:
        return DenoiserOutput(product)
    return DenoiserOutput(product, first.spread.hypot(second_error_factor * second.spread))


def _map_noise(f: Tensor, noise_mapper: Callable[[Tensor], Noise]) -> Noise:
    """Estimate the noise of `f`, as maps with its shape and unit."""
    scale = f.nanmean()
    noise = noise_mapper((f / scale)[None, None]).map(lambda values: values[0, 0])
    return noise._replace(floor=noise.floor * scale)


def _summarise_noise(looks: Tensor, mean: TemporalMean) -> Diagnostics:
    """Return the medians of the noise maps over the pixels at which `looks` is not NaN."""
    stride = min(DIAGNOSTICS_STRIDE, math.isqrt(min(looks.shape)))
    maps = torch.stack(
        [values[::stride, ::stride] for values in (looks, mean.looks, *mean.correlation)]
    )
    medians = maps.masked_fill(maps[0].isnan(), torch.nan).flatten(1).nanmedian(1).values
    median_looks, looks_of_mean, rows, columns = medians.tolist()
    noise = Noise(median_looks, (threshold_correlation(rows), threshold_correlation(columns)))
    return {**noise.get_diagnostics(), "looks_of_mean": looks_of_mean}

"""Vector approximate message passing, with per-pixel prior variances from a despeckler."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.errors import ParameterError
from speckle_runner.models.gamma import MIN_RELATIVE_INTENSITY
from speckle_runner.models.multilook.problem import MultilookProblem
from speckle_runner.models.multilook.reduction import ReducedProblem
from speckle_runner.models.noise import Noise
from speckle_runner.models.problem import Step
from speckle_runner.numerics.dense import compute_squared_magnitude
from speckle_runner.numerics.filters import compute_local_mean
from speckle_runner.operators.sensing.blocks import BlockGrid
from speckle_runner.operators.sensing.mixing import Mixing
from speckle_runner.runtime.devices import use_mixed_precision
from speckle_runner.settings.solvers import Auto
from speckle_runner.solvers.multilook.plug_and_play import Iterate, PlugAndPlay

# On the family of random problems, eight iterations score no higher.
DEFAULT_ITERATIONS = 3
# Below this rate m/n the iterates oscillate, so more are computed and the last three are averaged.
LOW_RATE_THRESHOLD, LOW_RATE_ITERATIONS = 0.2, 5
# The error of τ equals the speckle of about this many looks per row of A. It matters near 5 %.
LOOKS_PER_ROW = 14
# Without damping, the iteration oscillates at low rates.
DAMPING = 0.5
# Column gains make the noise vary between pixels. This fraction of the variation is equalised by
# shrinkage towards the previous estimate, and the rest is passed to the prior as a map of looks.
# Either method alone loses 0.3 dB or more.
EQUALIZATION_EXPONENT = 0.8
# A larger gain on a pixel's deviation from the previous estimate causes overshoot.
MAX_DEVIATION_GAIN = 1.3
# The ratio of the actual error to the despeckler's prediction, on the validation images.
ERROR_SCALE_FACTOR = 0.93
# Up to this Gamma shape k, the first iteration uses a wider smoothing filter.
WIDE_FILTER_MAX_LOOKS = 5.0
# A local mean can fall below the noise floor, so v is clamped to this fraction of the floor.
MIN_FLOOR_FRACTION = 0.03


def solve(problem: MultilookProblem, settings: Auto, generator: torch.Generator) -> Iterator[Step]:
    """Despeckle iteratively, with the interference as a noise floor, and validate the result."""
    if not is_applicable(problem.reduced):
        raise ParameterError(
            "solver",
            "vamp",
            "requires a compressive A that mixes all pixels of a block, as a random matrix does, "
            "and that is stored or has orthonormal rows; use solver=em or solver=auto",
        )
    driver = PlugAndPlay(problem, settings)
    fit = yield from driver.run_iterations("vamp", generate_iterates(driver))
    yield driver.build_final_step("vamp", fit)


def is_applicable(reduced: ReducedProblem) -> bool:
    """Return whether the interference at each pixel is Gaussian, with a computable variance."""
    return bool(reduced.rows and reduced.rows.is_orthonormal and reduced.mixing is Mixing.EVEN)


def generate_iterates(driver: PlugAndPlay, is_final: bool = True) -> Iterator[Iterate]:
    """Yield the iterates of VAMP, which models the interference as Gaussian noise of variance τ.

    Starting from the field estimate u = 0, each iteration computes

        e = the error variance of u, from y - Au;    w = e / (e + noise);    p = Σ_i w_i |A_ij|²
        r = u + Aᴴ w (y - Au) / p;    τ = e (1/p - 1);    v = despeckle(mean |r|², τ)
        g = v / (v + τ);    α = mean g;    u = (g - α) r / (1 - α)

    If A has column gains, u is the field multiplied by the gains, and one iteration is added.
    `is_final` is False if another method continues from the result.
    """
    grid, reduced = driver.problem.grid, driver.problem.reduced
    y, a, noise = reduced.y, reduced.require_rows(), reduced.noise
    is_low_rate = a.m < LOW_RATE_THRESHOLD * a.n
    default_count = LOW_RATE_ITERATIONS if is_low_rate else DEFAULT_ITERATIONS
    iteration_count = driver.settings.T or default_count + (reduced.gains is not None)
    power_gains = noise.new_ones(a.n) if reduced.gains is None else reduced.gains.square()
    is_observed = power_gains > 0
    # The rounding error of a bfloat16 product is far below the interference.
    autocast = partial(use_mixed_precision, y.device, driver.uses_mixed_precision and a.is_stored)
    field, residual = y.new_zeros(*y.shape[:2], a.n), y.clone()
    w = (1 / (1 + noise)).expand(len(y), -1, -1)
    recent_estimates: list[Tensor] = []
    for t in range(1, iteration_count + 1):
        is_last = t == iteration_count
        e = _estimate_error_variance(residual, noise, w)
        w = e / (e + noise)
        p = torch.where(is_observed, a.compute_leverages(w).clamp(MIN_RELATIVE_INTENSITY, 1), 1)
        tau = e * (1 / p - 1)
        s = torch.zeros_like(field[:, 0].real)
        for blocks, looks in reduced.list_chunks():
            r = field[blocks, looks]
            with autocast():
                r.addcdiv_(a.adjoint(residual[blocks, looks] * w[blocks]), p[blocks])
            s[blocks] += compute_squared_magnitude(r).sum(1)
        # τ varies with each pixel's leverage, but the despeckler gets one noise floor per block.
        noise_floor = tau[..., is_observed].mean((1, 2))[:, None]
        if t == 1:
            v = field_variance = measured_power = e[:, 0]
        s *= (field_variance + noise_floor) / ((field_variance + tau.mean(1)) * y.shape[1])
        # With few rows the noise floor has an error that does not decrease with the look count.
        null_fraction = 1 - float(p[..., is_observed].mean())
        k = 1 / (1 / reduced.gamma_shape + null_fraction**2 / (LOOKS_PER_ROW * a.m))
        speckle = Noise(k, floor=noise_floor)
        if reduced.gains is not None:
            s, speckle = _compensate_gains(s, speckle, v, power_gains)
        if t == 1 and iteration_count >= DEFAULT_ITERATIONS:
            v = _smooth_intensity(s, speckle, k, grid)
        else:
            v = driver.despeckle_blocks(s, speckle, t, driver.get_view_count(is_final and is_last))
            driver.scale_error(ERROR_SCALE_FACTOR)
        estimated_power = (v * power_gains)[:, is_observed].mean(1)
        v = v * _compute_power_correction(estimated_power, measured_power, grid) ** null_fraction
        is_averaged = is_low_rate and t > DEFAULT_ITERATIONS
        recent_estimates = [*recent_estimates[-2:], v] if is_averaged else [v]
        yield Iterate(torch.stack(recent_estimates).sqrt().mean(0).square(), is_last)
        if is_last:
            return
        field_variance = (v * power_gains).clamp_min(MIN_RELATIVE_INTENSITY)
        g = field_variance[:, None] / (field_variance[:, None] + tau)
        alpha = g[..., is_observed].mean(-1, keepdim=True).clamp_max(1 - 1e-4)
        field *= (g - alpha) * ((1 - DAMPING * null_fraction**4) / (1 - alpha))
        for blocks, looks in reduced.list_chunks():
            with autocast():
                residual[blocks, looks] = y[blocks, looks] - a.apply(field[blocks, looks])


def _smooth_intensity(s: Tensor, noise: Noise, k: float, grid: BlockGrid) -> Tensor:
    """Estimate v by a local mean. Two iterations later, the despeckler would gain only 0.01 dB."""
    mean = compute_local_mean(grid.canvas(s - noise.floor), 1 if k > WIDE_FILTER_MAX_LOOKS else 2)
    return grid.split(mean).clamp_min(MIN_FLOOR_FRACTION * noise.floor + MIN_RELATIVE_INTENSITY)


def _compensate_gains(
    s: Tensor, noise: Noise, v: Tensor, power_gains: Tensor
) -> tuple[Tensor, Noise]:
    """Convert the power of the gain-weighted field to that of the scene, with one floor per block.

    Division by the gains g gives each pixel the noise floor τ / g², whose pattern a despeckler
    would preserve as scene structure. Each deviation from the previous estimate `v` is therefore
    moved to the geometric mean floor, and scaled towards the variance at that floor. Unobserved
    pixels become NaN.
    """
    is_observed = power_gains > 0
    mean_floor = noise.floor / power_gains[is_observed].log().mean().exp()
    expected = v + mean_floor
    precision = expected * power_gains / (v * power_gains + noise.floor)
    deviation_gain = (precision**EQUALIZATION_EXPONENT).clamp_max(MAX_DEVIATION_GAIN)
    deviation = (s - noise.floor) / power_gains - v
    equalized = (expected + deviation_gain * deviation).maximum(0.02 * expected)
    looks = noise.looks * torch.where(is_observed, precision / deviation_gain, 1).square()
    return torch.where(is_observed, equalized, torch.nan), Noise(looks, floor=mean_floor)


def _compute_power_correction(
    estimated_power: Tensor, measured_power: Tensor, grid: BlockGrid
) -> Tensor:
    """Compute the smooth factor that scales each block's mean to its measured power.

    With a high noise floor the despeckler estimates that mean poorly, but y gives it directly.
    """
    powers = torch.stack([measured_power[:, 0], estimated_power])
    powers = powers.view(2, 1, grid.rows, grid.columns)
    measured, estimated = functional.interpolate(powers, None, grid.block_shape, "bilinear")
    return grid.split(measured / estimated)


def _estimate_error_variance(residual: Tensor, noise: Tensor, w: Tensor) -> Tensor:
    """Estimate e for each block, with noisy rows down-weighted. Its standard error is a minimum."""
    block_count, look_count, row_count = residual.shape
    power = compute_squared_magnitude(residual.view(block_count, -1, len(noise), row_count)).mean(1)
    weights = (w / w.amax((1, 2), keepdim=True)).square()
    weights /= weights.sum((1, 2), keepdim=True)
    total_power, noise_power = ((weights * x).sum((1, 2), keepdim=True) for x in (power, noise))
    standard_error: Tensor = noise_power / (look_count * row_count) ** 0.5
    return (total_power - noise_power).maximum(standard_error).clamp_min(MIN_RELATIVE_INTENSITY)

"""A Monte Carlo test of a matrix-free A, which compares y with looks simulated through A.

The distribution of power over the frequencies of y is nearly independent of the scene. So is its
distribution over the entries of y, if A mixes all pixels. An incorrect A changes both.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.models.multilook.problem import MultilookProblem
from speckle_runner.numerics.dense import compute_squared_magnitude
from speckle_runner.operators.sensing.matrix_free import MatrixFreeOperator
from speckle_runner.operators.sensing.mixing import Mixing, get_even_indices

# The number of simulated looks, which is also the maximum number of measured looks in the test.
SIMULATED_LOOK_COUNT = 16
# The spectrum is averaged into this many bins along each of its last two axes.
BINS_PER_AXIS = 8
# Differences between powers below this fraction of the mean are suppressed. They are rounding
# error, or noise that is too weak to be fitted.
POWER_OFFSET = 0.02
# The allowance for sampling error, as a multiple of the discrepancy between two simulations.
SAMPLING_ERROR_FACTOR = 2.0


def compute_power_discrepancy(problem: MultilookProblem, a: MatrixFreeOperator, v: Tensor) -> float:
    """Compute the RMS of (p - p′) / (p + p′), in excess of sampling error.

    p is the power distribution of `problem.y`, and p′ that of the scene `v` measured through `a`.
    """
    reduced = problem.reduced
    y = problem.y[0][problem.y[0].any(1)]
    y = y[get_even_indices(len(y), SIMULATED_LOOK_COUNT, y.device)] / reduced.unit
    # The control simulation has the effective look count of y, and thus its sampling error.
    control_count = max(1, min(len(y), math.floor(reduced.looks)))
    look_count = SIMULATED_LOOK_COUNT + control_count
    fields = a.draw_probes(look_count, a.n, seed=3) * v.sqrt()
    noise = a.draw_probes(look_count, a.m, seed=4) * (reduced.sigma_z / reduced.unit)
    simulated, control = torch.split(
        (a.apply(fields) + noise)[0], [SIMULATED_LOOK_COUNT, control_count]
    )

    def compute_binned_spectrum(looks: Tensor) -> Tensor:
        planes = looks.reshape(-1, *(1, *a.output_shape)[-2:])
        power = compute_squared_magnitude(torch.fft.fft2(planes)).mean(0, keepdim=True)
        bin_shape = (min(BINS_PER_AXIS, power.shape[1]), BINS_PER_AXIS)
        return functional.adaptive_avg_pool2d(power, bin_shape)

    def compute_entry_powers(looks: Tensor) -> Tensor:
        return compute_squared_magnitude(looks).mean(0)

    statistics = [compute_binned_spectrum]
    if reduced.mixing is Mixing.EVEN:
        statistics.append(compute_entry_powers)
    max_excess = 0.0
    for compute_power in statistics:
        expected = compute_power(simulated)
        discrepancy, sampling_error = (
            _compute_squared_discrepancy(compute_power(looks), expected) for looks in (y, control)
        )
        max_excess = max(max_excess, discrepancy - SAMPLING_ERROR_FACTOR * sampling_error)
    return math.sqrt(max_excess)


def _compute_squared_discrepancy(power: Tensor, expected: Tensor) -> float:
    power, expected = power / power.mean(), expected / expected.mean()
    return float(((power - expected) / (power + expected + POWER_OFFSET)).square().mean())

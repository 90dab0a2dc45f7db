"""The intervals of a hologram's estimate, with the errors that the despeckler cannot predict."""

import torch
from torch import Tensor

from speckle_runner.models.intervals import INTERVAL_FACTOR
from speckle_runner.models.multilook.aperture_likelihood import ApertureLikelihood
from speckle_runner.models.multilook.problem import MultilookProblem
from speckle_runner.models.multilook.reduction import MIN_STOPBAND_FRACTION
from speckle_runner.models.multilook.spectrum import compute_quantiles

# Texture below this fraction of the speckle's standard deviation leaves no trace in the data. It
# contributes at most the second value, about 0.2 dB, to the expected error of log v.
UNDETECTABLE_TEXTURE_FRACTION, MAX_TEXTURE_SPREAD = 0.2, 0.05
# The intensities of the background and of the object are these quantiles of the estimate.
DARK_QUANTILE, BRIGHT_QUANTILE = 0.1, 0.98
# A background below this fraction of the object's intensity may consist of additive noise.
MAX_BACKGROUND_FRACTION = 0.15
# The estimate varies within a background of noise, by up to this factor above `DARK_QUANTILE`.
BACKGROUND_MARGIN = 1.3


def compute_hologram_interval(
    problem: MultilookProblem, v: Tensor, spread: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the lower bound of `v`, and the expected error of log v that gives the upper bound.

    `spread` is the despeckler's prediction of that error. The lower bound reaches zero where `v`
    is below the noise floor. If σ_z is neither given nor measurable, a dark background may be
    entirely noise, so its level is subtracted as well.
    """
    reduced, speckle_std = problem.reduced, problem.reduced.gamma_shape**-0.5
    texture_spread = min(MAX_TEXTURE_SPREAD, UNDETECTABLE_TEXTURE_FRACTION * speckle_std)
    factor = (INTERVAL_FACTOR * (spread.square() + texture_spread**2).sqrt()).exp()
    noise_floor, local_mean = reduced.noise.mean(), v
    if reduced.rows is not None:
        _, noise_floor, local_mean = ApertureLikelihood(reduced).compute_local_terms(v)
    floor_error = speckle_std * noise_floor * (noise_floor / (v + noise_floor)) ** 2
    # Near a bright region, part of the estimate is power from the sidelobes of the aperture.
    lower_bound = v / factor * (v / local_mean).clamp_max(1) - floor_error
    has_stopband = reduced.y.shape[-1] < (1 - MIN_STOPBAND_FRACTION) * problem.operator.n
    if problem.sigma_z is None and not reduced.sigma_z and not has_stopband:
        background, object_level = compute_quantiles(v, DARK_QUANTILE, BRIGHT_QUANTILE)
        if background < MAX_BACKGROUND_FRACTION * object_level:
            lower_bound -= BACKGROUND_MARGIN * background
    return lower_bound.clamp_min(0), torch.log(factor + floor_error / v) / INTERVAL_FACTOR

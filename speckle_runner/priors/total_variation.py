"""A despeckler that needs no training: isotropic total variation of the amplitude."""

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.models.noise import Noise
from speckle_runner.numerics.filters import compute_multiscale_means, fill_missing
from speckle_runner.priors.base import DenoiserInput, DenoiserOutput

# Fixed counts make tiles agree, and avoid the synchronisation of a convergence test.
OUTER_ITERATIONS, INNER_ITERATIONS = 5, 20
# Tuned on T91: the scale of λ, its exponent in the relative noise, and the bias per noise floor.
STRENGTH, NOISE_EXPONENT, FLOOR_BIAS = 0.65, 0.25, 0.03


class TotalVariation:
    """The prior that `solver.prior=tv` selects."""

    halo = 64

    def __call__(self, inputs: DenoiserInput) -> DenoiserOutput:
        """Despeckle a batch, one image at a time."""
        return inputs.denoise_each(_minimize_total_variation)


def _minimize_total_variation(s: Tensor, noise: Noise) -> Tensor:
    """Return v = x² for the x ≥ 0 that minimises Σ k (log(x² + τ) + s / (x² + τ)) + λ |∇x|.

    k is the number of looks and τ the noise floor. Fisher scoring approximates the likelihood by
    weighted least squares, which the Chambolle-Pock iteration solves. λ adapts to the local noise
    level, so the result is scale-equivariant.
    """
    floor, looks = (
        torch.as_tensor(value, dtype=s.dtype, device=s.device).expand_as(s)
        for value in (noise.floor, noise.looks)
    )
    valid_mask = ~s.isnan()
    looks, s = looks * valid_mask, fill_missing(s, valid_mask)
    total = compute_multiscale_means(s, torch.ones_like(valid_mask), 3)[-1].maximum(floor)
    x = (total - floor).maximum(0.1 * total).sqrt()
    noise_std = total / (2 * x * looks.mean().sqrt())
    weight = STRENGTH * (8 * noise_std / x).clamp_max(8) ** NOISE_EXPONENT / noise_std
    primal_step = 0.35 * noise_std.minimum(x) / weight / 8**0.5
    dual_step = 1 / (8 * functional.max_pool2d(primal_step[None], 3, 1, 1)[0])
    lower_bound, dual, extrapolated = 1e-3 * x, x.new_zeros(2, *x.shape), x
    for _ in range(OUTER_ITERATIONS):
        total = x.square() + floor
        gradient = 2 * x * looks * (total - s) / total.square()
        # The larger of the expected and the observed curvature keeps bright outliers stable.
        curvature = 4 * looks * (x / total).square() * (s / total).clamp_min(1)
        prox_scale = 1 / (1 + primal_step * curvature)
        prox_offset = primal_step * (curvature * x - gradient)
        for _ in range(INNER_ITERATIONS):
            dual[0, :-1].addcmul_(dual_step[:-1], extrapolated.diff(dim=0))
            dual[1, :, :-1].addcmul_(dual_step[:, :-1], extrapolated.diff(dim=1))
            dual /= (torch.hypot(*dual) / weight).clamp_min_(1)
            divergence = dual[0] + dual[1] - dual[0].roll(1, 0) - dual[1].roll(1, 1)
            next_x = (x + prox_offset).addcmul_(primal_step, divergence).mul_(prox_scale)
            next_x = next_x.maximum(lower_bound)
            x, extrapolated = next_x, 2 * next_x - x
    # Smoothing preserves the mean of x², which biases x upwards where the floor masks detail.
    v = x.square()
    return (v - FLOOR_BIAS * floor / looks.mean().sqrt()).maximum(v / 2)

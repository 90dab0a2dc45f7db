"""The test against zero coherence, at which a filter would turn noise into fringes."""

import torch
from torch import Tensor

from speckle_runner.numerics.phase import apply_gaussian_filter

# The narrow window detects small coherent areas, and the wide one weak coherence.
NARROW_SIGMA, WIDE_SIGMA = 3.0, 12.0
# In standard deviations. It is high because the phase was fitted to the same noise.
MIN_Z_SCORE = 7.5
# The wide window averages clipped scores, so that a coherent area does not extend into noise.
MAX_POOLED_Z_SCORE = 4.0
# A solver's own estimate of the coherence exceeds this value only where there is a signal.
MIN_CERTAIN_COHERENCE = 0.3


def detect_coherence(residuals: Tensor, valid_mask: Tensor, looks: float) -> tuple[Tensor, Tensor]:
    """Test where the local mean of `residuals` is significantly positive.

    Parameters
    ----------
    residuals : Tensor of shape (height, width)
        The real part of an interferogram of unit-power images, after the removal of its filtered
        phase. Its mean is the coherence if that phase is correct. It is 0 at nodata.
    valid_mask : Tensor of shape (height, width)
        The pixels that have data.
    looks : float
        The number of independent looks per pixel.

    Returns
    -------
    is_significant : Tensor of shape (height, width)
        Whether the mean is significant in either window.
    mean : Tensor of shape (height, width)
        The lower of the two means there, and 0 elsewhere.
    """
    valid = valid_mask.to(residuals.dtype)

    def compute_mean_and_error(values: Tensor, sigma: float) -> tuple[Tensor, Tensor]:
        total, weight = apply_gaussian_filter(torch.stack([values * valid, valid]), sigma)
        weight = weight.clamp_min(1e-6)
        # A full window has 4πσ² samples, each with the variance 1 / (2 looks).
        return total / weight, (8 * torch.pi * sigma**2 * looks * weight).rsqrt()

    narrow, narrow_error = compute_mean_and_error(residuals, NARROW_SIGMA)
    clipped = narrow.minimum(MAX_POOLED_Z_SCORE * narrow_error)
    wide, wide_error = compute_mean_and_error(clipped, WIDE_SIGMA)
    is_significant = (narrow > MIN_Z_SCORE * narrow_error) | (wide > MIN_Z_SCORE * wide_error)
    return is_significant, narrow.minimum(wide) * is_significant

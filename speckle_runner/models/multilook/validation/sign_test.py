"""A sign test that distinguishes fields from detected values.

For any A, a measured field is positive and negative with equal probability.
"""

from torch import Tensor

from speckle_runner.errors import ModelMismatchError
from speckle_runner.operators.sensing.mixing import get_even_indices

# This many independent signs are all positive with a probability of 1e-9.
MIN_INDEPENDENT_SIGNS = 30
# The mean sign exceeds this for decibels, or for an offset of half the standard deviation.
MAX_MEAN_SIGN = 0.3
# The allowance for sampling error in the mean sign, in standard deviations.
SIGN_Z_THRESHOLD = 5.5
# More blocks or looks than this do not improve the test.
MAX_SAMPLES_PER_AXIS = 64


def validate_signs(y: Tensor, singular_values: Tensor) -> None:
    """Raise `ModelMismatchError` if a real `y`, of shape (blocks, looks, m), has a sign bias."""
    if y.is_complex() and y.imag.any():
        return
    squared_values = (singular_values[0] / singular_values.max()).square()
    # Correlated rows of A give correlated signs, so the sample count uses the effective rank.
    effective_rank = float(squared_values.sum().square() / squared_values.square().sum())
    sign_count = int(y.count_nonzero()) * effective_rank / y.shape[2]
    if y.real.min() >= 0 and sign_count >= MIN_INDEPENDENT_SIGNS:
        reason = "has no negative values, so it contains magnitudes or intensities"
    elif _has_sign_bias(y.real, effective_rank):
        reason = "is mostly of one sign, so it contains magnitudes or decibels, or has an offset"
    else:
        return
    raise ModelMismatchError(
        f"y {reason}. The multilook model requires fields, with their sign or phase; save a "
        "detected image as .npy or TIFF and use task=sar"
    )


def _has_sign_bias(y: Tensor, effective_rank: float) -> bool:
    """Return whether the mean sign is significant both across rows and across looks.

    Either test alone is insufficient: signs are correlated between correlated looks, and between
    the rows that a single scatterer dominates.
    """
    blocks, looks = (
        get_even_indices(length, MAX_SAMPLES_PER_AXIS, y.device) for length in y.shape[:2]
    )
    signs = y[blocks[:, None], looks].sign()
    is_nonzero = signs.any(2)
    mean_signs = signs[is_nonzero].mean(1)
    if len(mean_signs) < 8:
        return False
    row_standard_error = (int(is_nonzero.any(1).sum()) * effective_rank) ** -0.5
    look_standard_error = float(mean_signs.std()) / len(mean_signs) ** 0.5
    threshold = max(MAX_MEAN_SIGN, SIGN_Z_THRESHOLD * max(row_standard_error, look_standard_error))
    return bool(abs(float(mean_signs.mean())) > threshold)

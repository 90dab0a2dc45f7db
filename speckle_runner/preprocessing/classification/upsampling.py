"""Recognition of speckle that interpolation has made smooth. Samples are 2-D, NaN for nodata."""

from collections.abc import Sequence

import numpy as np

from speckle_runner.preprocessing.classification.texture import compute_noise_exponent

SILL_LAGS = (4, 8, 16)
"""Speckle that was upsampled by up to 8 is uncorrelated at one of these lags."""
MIN_SILL_RATIO, MIN_CALIBRATED_SILL_RATIO = 0.85, 0.62
"""D(n) / D(2n) is 0.5 for a ramp, 0.55 to 0.8 for terrain and 1 for uncorrelated speckle."""
MIN_LOG_DIFFERENCE = 0.07
"""The median difference of the logarithms of interpolated amplitudes with about 20 looks."""
MIN_NOISE_EXPONENT = 0.5
"""Halfway between additive variation and speckle."""
MAX_LINE_COUNT, MIN_PAIR_COUNT = 256, 1024


def is_upsampled_speckle(samples: Sequence[np.ndarray], is_calibrated: bool) -> bool:
    """Return whether linear values vary multiplicatively, and the variogram reaches a sill."""
    min_ratio = MIN_CALIBRATED_SILL_RATIO if is_calibrated else MIN_SILL_RATIO
    for lag in SILL_LAGS:
        near, far = _collect_pairs(samples, lag), _collect_pairs(samples, 2 * lag)
        if far.shape[1] < MIN_PAIR_COUNT:
            break
        difference, sill = (np.median(abs(np.log(pair[0] / pair[1]))) for pair in (near, far))
        has_sill = difference > max(MIN_LOG_DIFFERENCE, min_ratio * sill)
        if has_sill and compute_noise_exponent(*near)[0] > MIN_NOISE_EXPONENT:
            return True
    return False


def _collect_pairs(samples: Sequence[np.ndarray], lag: int) -> np.ndarray:
    """Return the positive pixel pairs at `lag` along either axis, with the shape (2, count)."""
    images = [image for sample in samples for image in (sample, sample.T)]
    lines = [image[:: 1 + len(samples) * len(image) // MAX_LINE_COUNT] for image in images]
    pairs = np.hstack([[line[:, :-lag].ravel(), line[:, lag:].ravel()] for line in lines])
    return np.asarray(pairs[:, (pairs > 0).all(0)], float)

"""PSNR and SSIM for peak value 1, with the estimate clipped to [0, 1] and NaN pixels excluded."""

import math
from typing import NamedTuple

import numpy as np
import scipy

# scikit-image's default, which most published figures use.
SSIM_WINDOW_SIZE = 7


class SquaredError(NamedTuple):
    """A sum of squared errors with its pixel count, so that tiles can be pooled."""

    total: float
    pixel_count: int


def compute_squared_error(estimate: np.ndarray, ground_truth: np.ndarray) -> SquaredError:
    """Sum the squared error over the valid pixels."""
    squares = (estimate.clip(0, 1) - ground_truth) ** 2
    return SquaredError(float(np.nansum(squares)), int(np.count_nonzero(~np.isnan(squares))))


def compute_pooled_psnr(*errors: SquaredError) -> float:
    """Compute the PSNR in dB over all the pixels of `errors`."""
    total, pixel_count = map(sum, zip(*errors, strict=True))
    return -10 * math.log10(total / pixel_count) if total else math.inf


def compute_psnr(estimate: np.ndarray, ground_truth: np.ndarray) -> float:
    """Compute the PSNR in dB."""
    return compute_pooled_psnr(compute_squared_error(estimate, ground_truth))


def compute_scores(estimate: np.ndarray, ground_truth: np.ndarray) -> dict[str, float]:
    """Compute `psnr` and `ssim`. SSIM averages the windows without nodata, if there are any."""
    scores = {"psnr": compute_psnr(estimate, ground_truth)}
    valid_windows = scipy.ndimage.minimum_filter(
        ~np.isnan(estimate), SSIM_WINDOW_SIZE, mode="constant"
    )
    if valid_windows.any():
        from skimage.metrics import structural_similarity  # Slow to import.

        clipped = np.nan_to_num(estimate).clip(0, 1)
        _, ssim_map = structural_similarity(  # type: ignore[no-untyped-call]
            clipped, ground_truth, win_size=SSIM_WINDOW_SIZE, data_range=1, full=True
        )
        scores["ssim"] = float(ssim_map[valid_windows].mean(dtype=np.float64))
    return scores

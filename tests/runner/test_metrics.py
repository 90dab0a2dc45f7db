import numpy as np
import pytest
from skimage.metrics import structural_similarity

from speckle_runner.runner.metrics.full_reference import compute_scores


def test_scores_exclude_nodata(image, rng):
    estimate = (image + rng.normal(0, 0.1, image.shape)).clip(0, 1)
    cropped_scores = compute_scores(estimate[:, 40:], image[:, 40:])
    expected_ssim = structural_similarity(estimate[:, 40:], image[:, 40:], data_range=1)
    assert cropped_scores["ssim"] == pytest.approx(expected_ssim)
    estimate[:, :40] = np.nan
    assert compute_scores(estimate, image) == pytest.approx(cropped_scores)

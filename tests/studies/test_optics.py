"""The studies of camera frames and of volumes."""

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

from speckle_runner.studies import quality
from speckle_runner.studies.camera_frames import compute_registered_psnr


def test_registered_psnr_ignores_gain_and_position(rng):
    amplitude = ndimage.gaussian_filter(rng.random((40, 40)), 2)
    moved = ndimage.shift(amplitude, (0.3, -0.3), mode="nearest") + rng.normal(0, 1e-3, (40, 40))
    assert compute_registered_psnr(7 * np.pad(moved, 5), amplitude) == pytest.approx(60, abs=1)


def test_quality_scores_camera_frames_and_volumes():
    assert quality.main(["--quick", "--only", "camera_frames", "volumes"]) == 0
    frame = pd.read_csv("results/quality-quick/camera_frames.csv").iloc[0]
    assert frame["Found, mm"] == pytest.approx(frame["Distance, mm"], rel=0.05)
    assert frame["Difference"] > -1
    assert pd.read_csv("results/quality-quick/volumes.csv")["Gain"].mean() > 0.6

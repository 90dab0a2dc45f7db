"""The PNG previews of an output directory."""

import math
from pathlib import Path

import numpy as np

from speckle_runner.io.arrays.images import write_preview
from speckle_runner.report.charts import save_signal

Previews = dict[str, np.ndarray]
"""Images by label, with black at 0, white at 1 and NaN at nodata."""

MAX_PREVIEW_SIZE = 2048
# The brightest targets saturate, so that they do not darken the rest of the preview.
WHITE_PERCENTILE = 99.8
# The y-axis of a signal extends to this multiple of the estimate's peak, to show most speckle.
SIGNAL_HEADROOM = 1.8


def normalize_previews(images: Previews) -> Previews:
    """Scale all images by the white level of the estimate. Signals keep their values."""
    estimate, white_level = images["estimate"], 1.0
    if estimate.ndim > 1:
        white_level = float(np.nanpercentile(_decimate_image(estimate), WHITE_PERCENTILE))
    return {label: image / (white_level or 1.0) for label, image in images.items()}


def write_grey_preview(path: Path, previews: Previews, label: str) -> None:
    """Write `previews[label]`: a signal as a plot, and an image with its channels side by side."""
    image = previews[label]
    if image.ndim == 1:
        save_signal(path, image, y_max=SIGNAL_HEADROOM * previews["estimate"].max() or 1)
    else:
        channels = image.reshape(-1, *image.shape[-2:])
        write_preview(path, _decimate_image(np.hstack(list(channels))))


def _decimate_image(image: np.ndarray) -> np.ndarray:
    step = math.ceil(max(image.shape) / MAX_PREVIEW_SIZE)
    return image[(slice(None, None, step),) * image.ndim]

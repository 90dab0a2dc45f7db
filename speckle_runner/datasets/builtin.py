"""Images that need no download, selected with `images=builtin:NAME`."""

from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

import numpy as np

from speckle_runner.io.arrays.images import read_image


def _load_skimage_image(name: str) -> np.ndarray:
    return read_image(Path(str(files("skimage") / "data" / name)))


def load_camera() -> np.ndarray:
    """Load the CC0 photograph by Lav Varshney, downsampled to 256 x 256."""
    return np.asarray(_load_skimage_image("camera.png").reshape(256, 2, 256, 2).mean((1, 3)))


def load_phantom() -> np.ndarray:
    """Load the Shepp-Logan phantom p, rescaled to (3 p + 1) / 4."""
    return np.asarray((3 * _load_skimage_image("phantom.png") + 1) / 4)


def make_steps() -> np.ndarray:
    """Make a piecewise constant signal of 1,000 samples with the levels 2/4, 4/4, 1/4 and 3/4."""
    return np.repeat([0.5, 1.0, 0.25, 0.75], 250)


def make_shapes() -> np.ndarray:
    """Make a rectangle, a disc and a triangle at levels 2/4, 4/4 and 3/4 on a background of 1/4."""
    y, x = np.mgrid[0:1:256j, 0:1:256j]
    rectangle = (abs(y - 0.3) < 0.18) & (abs(x - 0.35) < 0.25)
    disc = np.hypot(y - 0.5, x - 0.66) < 0.2
    triangle = (y < 0.9) & (abs(x - 0.3) < 0.6 * (y - 0.55))
    return np.select([disc, rectangle, triangle], [1.0, 0.5, 0.75], 0.25)


BUILTIN_IMAGES: dict[str, Callable[[], np.ndarray]] = {
    "builtin:camera": load_camera,
    "builtin:phantom": load_phantom,
    "builtin:steps": make_steps,
    "builtin:shapes": make_shapes,
}

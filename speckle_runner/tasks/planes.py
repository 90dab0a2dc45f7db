"""Decimation of several planes that share one grid."""

import numpy as np
import torch
from torch import Tensor

from speckle_runner.models.problem import Conversion
from speckle_runner.preprocessing.oversampling import Oversampling
from speckle_runner.tasks.case import identity


def decimate_planes(
    planes: Tensor, reference: Tensor, oversampling: Oversampling
) -> tuple[Tensor, Conversion]:
    """Return oversampled planes at their native resolution, and the function that upsamples.

    Repeated lines are detected in the image `reference`.
    """
    if oversampling == Oversampling():
        return planes, identity
    decimated, upsamplers = zip(
        *(oversampling.decimate(plane, reference) for plane in planes), strict=True
    )
    return torch.stack(decimated), lambda estimate: np.stack(list(map(upsamplers[0], estimate)))

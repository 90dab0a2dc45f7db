"""Problems, noise models and likelihoods.

A problem holds the measurements and their model, and never the ground truth. The multilook model is
in the subpackage `multilook`.
"""

from speckle_runner.models.gamma import GammaProblem
from speckle_runner.models.interferometry import InsarProblem
from speckle_runner.models.noise import Noise
from speckle_runner.models.problem import FitTest, Layer, Problem, Step
from speckle_runner.models.series import AcquisitionProblem
from speckle_runner.models.wishart import WishartProblem

__all__ = [
    "AcquisitionProblem",
    "FitTest",
    "GammaProblem",
    "InsarProblem",
    "Layer",
    "Noise",
    "Problem",
    "Step",
    "WishartProblem",
]

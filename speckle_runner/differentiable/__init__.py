"""Operators, likelihoods, simulation and the despeckler, for use with PyTorch's autograd.

Each takes and returns tensors with leading batch axes, on any device, in float32 or float64, and
under autocast. The solvers run the same code.
"""

from speckle_runner.differentiable.despeckler import DespecklerModule
from speckle_runner.differentiable.likelihoods import compute_gamma_nll, compute_multilook_nll
from speckle_runner.differentiable.simulation import simulate_intensity, simulate_looks
from speckle_runner.operators import Convolution
from speckle_runner.operators.sensing import Aperture, MatrixOperator, RandomFourier

__all__ = [
    "Aperture",
    "Convolution",
    "DespecklerModule",
    "MatrixOperator",
    "RandomFourier",
    "compute_gamma_nll",
    "compute_multilook_nll",
    "simulate_intensity",
    "simulate_looks",
]

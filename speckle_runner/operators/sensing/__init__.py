"""Sensing operators: the matrix A of the multilook model, stored or matrix-free."""

from speckle_runner.operators.sensing.base import SensingOperator
from speckle_runner.operators.sensing.blocks import BlockGrid
from speckle_runner.operators.sensing.fourier import Aperture, RandomFourier
from speckle_runner.operators.sensing.matrix import MatrixOperator
from speckle_runner.operators.sensing.matrix_free import MatrixFreeOperator
from speckle_runner.operators.sensing.mixing import Mixing

__all__ = [
    "Aperture",
    "BlockGrid",
    "MatrixFreeOperator",
    "MatrixOperator",
    "Mixing",
    "RandomFourier",
    "SensingOperator",
]

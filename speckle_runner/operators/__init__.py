"""Linear operators with their adjoints: forward models A and regularisers R.

The multilook model's sensing operators are in the subpackage `sensing`.
"""

from speckle_runner.operators.base import FunctionOperator, Identity, Operator
from speckle_runner.operators.convolution import Convolution, make_gaussian_kernel
from speckle_runner.operators.gradient import Gradient

__all__ = [
    "Convolution",
    "FunctionOperator",
    "Gradient",
    "Identity",
    "Operator",
    "make_gaussian_kernel",
]

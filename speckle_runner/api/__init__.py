"""The Python API.

Arrays are returned as arrays, and tensors as tensors on the same device. A solver is given by name
or as its settings, such as `DipM3(lam=0.06)`. The keywords are the command's configuration keys,
with `looks` for `task.L`. With `full=True`, `uncertainty`, `reference` or `save_iterates`, a call
returns a `Result`.
"""

from speckle_runner.api.insar import filter_interferogram
from speckle_runner.api.multilook import reconstruct
from speckle_runner.api.polsar import despeckle_covariance
from speckle_runner.api.restoration import restore
from speckle_runner.api.result import Result
from speckle_runner.api.sar import despeckle, despeckle_series
from speckle_runner.api.simulation import simulate
from speckle_runner.priors.adapters import GaussianPrior

__all__ = [
    "GaussianPrior",
    "Result",
    "despeckle",
    "despeckle_covariance",
    "despeckle_series",
    "filter_interferogram",
    "reconstruct",
    "restore",
    "simulate",
]

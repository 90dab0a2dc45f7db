"""The protocol for image priors, and the priors that need no trained weights."""

from speckle_runner.priors.adapters import FunctionPrior, GaussianPrior
from speckle_runner.priors.base import DenoiserInput, DenoiserOutput, Prior
from speckle_runner.priors.total_variation import TotalVariation

__all__ = [
    "DenoiserInput",
    "DenoiserOutput",
    "FunctionPrior",
    "GaussianPrior",
    "Prior",
    "TotalVariation",
]

"""Solvers for polarimetric covariance matrices. Each exported module defines `solve`."""

from speckle_runner.solvers.polsar import boxcar, wishart

__all__ = ["boxcar", "wishart"]

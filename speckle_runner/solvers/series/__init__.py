"""Solvers for time series. Each exported module defines `solve`."""

from speckle_runner.solvers.series import quegan, temporal

__all__ = ["quegan", "temporal"]

"""Solvers for interferometric pairs and stacks. Each exported module defines `solve`."""

from speckle_runner.solvers.insar import baselines, fringe

__all__ = ["baselines", "fringe"]

"""Solvers for the multilook model. Each module defines `solve`, which the registry calls."""

__all__ = ["auto", "average", "baselines", "dipm3", "em", "rms", "vamp"]

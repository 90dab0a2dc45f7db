"""Classification of bands as backscatter, auxiliary data, I/Q components or band ratios."""

from speckle_runner.preprocessing.classification.roles import BandRoles, assign_roles

__all__ = ["BandRoles", "assign_roles"]

"""The multilook model y_l = A X w_l + z_l: its problem class, reduction and likelihoods."""

from speckle_runner.models.multilook.problem import MultilookProblem

__all__ = ["MultilookProblem"]

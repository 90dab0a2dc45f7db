"""Solvers for the Gamma model f = (Au) ⊙ η. Each listed module defines `solve`."""

__all__ = ["bcd", "learned", "lee", "window_filters"]

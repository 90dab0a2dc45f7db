"""The task `polsar`: despeckling of polarimetric covariance matrices."""

from speckle_runner.tasks.polsar.task import build_scene, load, simulate

__all__ = ["build_scene", "load", "simulate"]

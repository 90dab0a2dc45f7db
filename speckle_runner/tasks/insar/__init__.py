"""The task `insar`: the phase and the coherence of co-registered complex images."""

from speckle_runner.tasks.insar.task import build_scene, load, simulate

__all__ = ["build_scene", "load", "simulate"]

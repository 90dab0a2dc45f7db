"""Tasks build problems from a ground-truth image or from a measured file. They import no solver."""

from speckle_runner.tasks.case import Case
from speckle_runner.tasks.scene import BandGroup, DerivedBand, Scene, Simulation

__all__ = ["BandGroup", "Case", "DerivedBand", "Scene", "Simulation"]

"""Settings of the classical window filters, which are baselines beside `Lee`."""

from dataclasses import dataclass
from typing import ClassVar, override

from speckle_runner.settings.base import SolverSettings
from speckle_runner.settings.solvers import Lee


@dataclass
class Kuan(Lee):
    """Kuan's filter, `u = m + k (f - m)` with `k = (1 - 1 / (L c²)) / (1 + 1 / L)`.

    Here m is the local mean, and c the local coefficient of variation.

    Parameters
    ----------
    window : int, default 7
        As in `Lee`.
    """

    name = "kuan"


@dataclass
class GammaMap(Lee):
    """The Gamma-MAP filter: the posterior mode under a Gamma prior fitted to each window.

    Parameters
    ----------
    window : int, default 7
        As in `Lee`.
    """

    name = "gamma_map"


@dataclass
class Frost(Lee):
    """Frost's filter: a local mean with the weights `exp(-damping c² distance)`.

    Here c is the local coefficient of variation, and the distance is in pixels.

    Parameters
    ----------
    window : int, default 7
        As in `Lee`.
    damping : float, default 0.1
        Larger values smooth less. Orfeo ToolBox calls it `deramp`, with the same default.
    """

    name = "frost"

    damping: float = 0.1

    @override
    def check(self) -> None:
        super().check()
        self.require_positive("damping")


@dataclass
class RefinedLee(SolverSettings):
    """Lee's refined filter, which uses the half of a 7 × 7 window on a pixel's side of an edge."""

    name = "refined_lee"
    T: ClassVar[int] = 1
    models: ClassVar[tuple[str, ...]] = Lee.models

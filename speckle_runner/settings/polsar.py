"""Settings of the task `polsar` and of its solvers."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, override

from speckle_runner.io.open import split_frequency_grids
from speckle_runner.io.polsar.polsarpro import find_matrix_inputs, list_matrix_input_files
from speckle_runner.settings.region import MultichannelInput
from speckle_runner.settings.solvers import Learned, Lee


@dataclass
class Polsar(MultichannelInput):
    """Polarimetric covariance matrices. The ground-truth image is the square root of the span.

    Parameters
    ----------
    L : float, optional
        The number of looks, at least 1. By default it is estimated from measured data, and is 1
        in a simulation.
    matrix : {"C2", "C3", "T3", "C4"}, default "C3"
        The matrix type to simulate.
    nodata : float, optional
        A fill value that the file's metadata do not declare.
    variables : list of str, optional
        The matrix elements or channels to read. By default, all.
    window : list of int, optional
        The region to process, as [column, row, width, height] in pixels.
    bbox : list of float, optional
        Instead of `window`: the region as [west, south, east, north].
    bbox_crs : str, optional
        The CRS of `bbox`. By default, longitude and latitude.
    """

    name = "polsar"
    model = "polsar"
    simulation_keys = ("matrix",)

    L: float | None = None
    matrix: str = "C3"

    @override
    def check(self) -> None:
        super().check()
        self.require("L", self.L is None or self.L >= 1, "at least 1")
        self.require_choice("matrix", "C2", "C3", "T3", "C4")

    @override
    def find_inputs(self, pattern: str) -> list[Path]:
        return find_matrix_inputs(pattern)

    @override
    def split_input(self, path: Path) -> dict[str, Path]:
        return {} if self.window else split_frequency_grids(path, self.variables or ())

    @override
    def list_dependent_files(self, path: Path) -> list[Path]:
        return list_matrix_input_files(path)


@dataclass
class Wishart(Learned):
    """The default solver for covariance matrices, factored as `C = u Σ`.

    The despeckler estimates the power u, and a guided filter the normalised covariance Σ.

    Parameters
    ----------
    views, weights, prior
        As in `Learned`.
    """

    name = "wishart"
    T: ClassVar[int] = 1
    models = ("polsar",)

    @property
    @override
    def tells_spread(self) -> bool:
        return False


@dataclass
class Boxcar(Lee):
    """The boxcar filter: the mean of covariance matrices or interferograms in a square window.

    Parameters
    ----------
    window : int, default 5
        The side length of the window in pixels; odd, from 3 to 63.
    """

    name = "boxcar"
    models = ("polsar", "insar")

    window: int = 5

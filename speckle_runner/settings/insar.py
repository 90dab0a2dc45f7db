"""Settings of the task `insar` and of its solvers."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, override

from speckle_runner.io.input_group import InputGroup
from speckle_runner.io.insar.discovery import group_stacks
from speckle_runner.io.open import find_rasters, list_dependent_files
from speckle_runner.io.series.discovery import find_series, group_by_channel
from speckle_runner.settings.base import SolverSettings
from speckle_runner.settings.region import MultichannelInput
from speckle_runner.settings.solvers import Learned, Lee

# The memory of a tile grows with the square of the number of images.
MAX_IMAGE_COUNT = 64


@dataclass
class Insar(MultichannelInput):
    """Co-registered complex images, whose phase and coherence relative to the first are estimated.

    The ground-truth image of a simulation is the amplitude.

    Parameters
    ----------
    dates : int, default 2
        The number of images to simulate, from 2 to 64.
    variables : list of str, optional
        The variables to read from NetCDF, HDF5 or Zarr. By default, the complex ones.
    nodata, window, bbox, bbox_crs
        As in `Polsar`.
    """

    name = "insar"
    model = "insar"
    simulation_keys = ("dates",)

    dates: int = 2

    @override
    def check(self) -> None:
        super().check()
        self.require("dates", 2 <= self.dates <= MAX_IMAGE_COUNT, f"from 2 to {MAX_IMAGE_COUNT}")

    @override
    def find_input_groups(self, pattern: str) -> list[InputGroup]:
        return group_stacks(find_series(pattern), self.variables or ())

    @override
    def find_inputs(self, pattern: str) -> list[Path]:
        return find_rasters(pattern)

    @override
    def group_inputs(self, files: dict[str, Path]) -> list[InputGroup]:
        return group_stacks(group_by_channel(files), self.variables or ())

    @override
    def list_dependent_files(self, path: Path) -> list[Path]:
        return list_dependent_files(path)


@dataclass
class Fringe(Learned):
    """The default solver for interferometry, which removes the local fringes before it averages.

    A pair's coherence is fitted to despeckled interference patterns. A stack's phases are linked in
    adaptive windows.

    Parameters
    ----------
    views, weights, prior
        As in `Learned`.
    """

    name = "fringe"
    T: ClassVar[int] = 1
    models = ("insar",)
    halo = 96  # A multiple of the stride of the largest spectral patches, so that tiles share them.

    @property
    @override
    def tells_spread(self) -> bool:
        return False


@dataclass
class Goldstein(SolverSettings):
    """Goldstein's filter, which weights each patch's spectrum by a power of its smoothed modulus.

    Parameters
    ----------
    alpha : float, default 1.0
        The exponent, at least 0. Larger values filter more.
    patch : int, default 32
        The side length of a patch in pixels: 8, 16 or 32.
    """

    name = "goldstein"
    T: ClassVar[int] = 1
    models = ("insar",)

    alpha: float = 1.0
    patch: int = 32

    @override
    def check(self) -> None:
        self.require("alpha", self.alpha >= 0, "at least 0")
        self.require("patch", self.patch in (8, 16, 32), "8, 16 or 32")


@dataclass
class Emi(Lee):
    """Phase linking by EMI: the smallest eigenvector of `|C|⁻¹ ∘ C`, for the local covariance C.

    Parameters
    ----------
    window : int, default 9
        The side length of the window in pixels; odd, from 3 to 63.
    """

    name = "emi"
    models = ("insar",)

    window: int = 9

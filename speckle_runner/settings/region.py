"""The keys that several tasks share to select a part of their input."""

from dataclasses import dataclass
from typing import override

from speckle_runner.io.formats import RASTER_SUFFIXES
from speckle_runner.settings.base import TaskSettings


@dataclass(kw_only=True)
class MapRegion(TaskSettings):
    """Base class of the tasks that have a field `window`, to which `bbox` is an alternative.

    Parameters
    ----------
    bbox : list of float, optional
        The region to process, as [west, south, east, north].
    bbox_crs : str, optional
        The CRS of `bbox`. By default, longitude and latitude.
    """

    bbox: list[float] | None = None
    bbox_crs: str | None = None

    @override
    def check(self) -> None:
        super().check()
        if self.bbox is None:
            return
        self.require("bbox", len(self.bbox) == 4, "[west,south,east,north]")
        self.require("bbox", getattr(self, "window", None) is None, "null if task.window is set")
        west, south, east, north = self.bbox
        # A box crosses the antimeridian if its west edge is positive and its east edge negative.
        is_ordered = south < north and (west < east or 180 >= west > 0 > east >= -180)
        self.require(
            "bbox", is_ordered, "[west,south,east,north], with west < east and south < north"
        )
        is_geographic = max(abs(south), abs(north)) <= 90 and max(abs(west), abs(east)) <= 360
        requirement = "longitudes and latitudes, unless task.bbox_crs is set"
        self.require("bbox", is_geographic or self.bbox_crs is not None, requirement)

    @override
    def idle_keys(self) -> dict[str, str]:
        return super().idle_keys() | ({} if self.bbox else {"bbox_crs": "without task.bbox"})


@dataclass(kw_only=True)
class MultichannelInput(MapRegion):
    """Base class of the tasks that solve all channels of a raster together. See `Polsar`."""

    input_suffixes = RASTER_SUFFIXES
    input_keys = ("nodata", "variables", "window", "bbox")

    nodata: float | None = None
    variables: list[str] | None = None
    window: list[int] | None = None

    @override
    def check(self) -> None:
        super().check()
        self.require("variables", self.variables != [], "a list of names")
        self.require_box("window")

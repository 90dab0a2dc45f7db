"""The mapping from the pixels of a raster to ground coordinates."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.errors import CRSError
from rasterio.io import DatasetReader
from rasterio.rpc import RPC
from rasterio.transform import Affine


def find_projection_file(path: Path) -> Path | None:
    """Return the `.prj` sidecar of a raster, if it exists."""
    return next(filter(Path.is_file, map(path.with_suffix, (".prj", ".PRJ"))), None)


@dataclass(frozen=True)
class Georeferencing:
    """A geotransform or control points in `crs`, and optional RPCs or geolocation arrays."""

    crs: CRS | None = None
    transform: Affine | None = None
    control_points: Sequence[GroundControlPoint] = ()
    rpcs: RPC | None = None
    geolocation: Mapping[str, str] = field(default_factory=dict)
    """GDAL's GEOLOCATION metadata, which reference latitude and longitude rasters."""

    @classmethod
    def from_dataset(cls, dataset: DatasetReader, path: Path | None = None) -> Self:
        """Read a dataset's georeferencing, and the `.prj` of `path`, which GDAL does not read."""
        points, points_crs = dataset.gcps
        transform = None if dataset.transform.is_identity else dataset.transform
        crs = points_crs if points and transform is None else dataset.crs
        if not crs and transform and path and (projection_file := find_projection_file(path)):
            with suppress(CRSError):  # The transform is useful even without a CRS.
                crs = CRS.from_wkt(projection_file.read_text("latin-1"))
        points = () if transform else points
        return cls(crs or None, transform, points, dataset.rpcs, dataset.tags(ns="GEOLOCATION"))

    def __bool__(self) -> bool:
        return any((self.crs, self.transform, self.control_points, self.rpcs, self.geolocation))

    def shift_origin(self, row: float, column: float) -> Self:
        """Return the georeferencing of the raster whose corner is at (`row`, `column`)."""
        points = [
            GroundControlPoint(p.row - row, p.col - column, p.x, p.y, p.z, p.id, p.info)
            for p in self.control_points
        ]
        transform, rpcs = self.transform, self.rpcs
        if transform or (self.crs and not points):
            transform = (transform or Affine.identity()) @ Affine.translation(column, row)
        if rpcs:
            offsets = {"line_off": rpcs.line_off - row, "samp_off": rpcs.samp_off - column}
            rpcs = RPC(**(rpcs.to_dict() | offsets))
        geolocation = dict(self.geolocation)
        for key, shift in (("LINE_OFFSET", row), ("PIXEL_OFFSET", column)):
            if key in geolocation:
                geolocation[key] = str(float(geolocation[key]) - shift)
        return replace(
            self, transform=transform, control_points=points, rpcs=rpcs, geolocation=geolocation
        )

    def to_profile(self) -> dict[str, Any]:
        """Return the corresponding keyword arguments of `rasterio.open`."""
        if self.control_points:
            return {"crs": self.crs or CRS(), "gcps": list(self.control_points), "rpcs": self.rpcs}
        return {"crs": self.crs, "transform": self.transform, "rpcs": self.rpcs}

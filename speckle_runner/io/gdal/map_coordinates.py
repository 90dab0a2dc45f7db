"""Conversion between the pixels of a scene and map coordinates: footprints and bounding boxes."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Self

import numpy as np
from affine import Affine
from rasterio import warp
from rasterio._err import CPLE_BaseError
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.errors import CRSError
from rasterio.transform import AffineTransformer, GCPTransformer, TransformerBase

from speckle_runner.errors import ParameterError
from speckle_runner.io.gdal.georeferencing import Georeferencing
from speckle_runner.io.gdal.open import configure_gdal
from speckle_runner.io.source import Source, Window

LONGITUDE_LATITUDE = CRS.from_epsg(4326)
POINTS_PER_SIDE = 33
"""The number of points at which a side of a rectangle is transformed, since it may curve."""
EDGE_TOLERANCE = 1e-3
"""In pixels. A box on pixel edges must not gain a line through rounding errors."""
MIN_CONTROL_POINTS, MAX_SPLINE_POINTS = 3, 500
"""The cost of a thin-plate spline is cubic in its points. Denser grids are subsampled."""


def parse_crs(key: str, text: str) -> CRS:
    """Return the CRS that the setting `key` names, as an authority code, PROJ string or WKT."""
    try:
        with configure_gdal():
            return CRS.from_user_input(text)
    except (CRSError, ValueError) as error:
        raise ParameterError(key, text, "must be a CRS, such as EPSG:32633") from error


class PixelGrid:
    """A scene's affine transform, or the thin-plate spline through its control points."""

    def __init__(self, georeferencing: Georeferencing, shape: tuple[int, int]) -> None:
        points, crs = list(georeferencing.control_points), georeferencing.crs
        if len(points) > MAX_SPLINE_POINTS:
            indices = np.random.default_rng(0).choice(len(points), MAX_SPLINE_POINTS, False)
            points = [points[index] for index in indices]
        if points and crs and crs.is_geographic:
            longitudes = _unwrap_longitudes(np.array([p.x for p in points]), points[0].x)
            points = [
                GroundControlPoint(p.row, p.col, x, p.y, p.z)
                for p, x in zip(points, longitudes.tolist(), strict=True)
            ]
        self.georeferencing = replace(georeferencing, control_points=points)
        self.crs, self.shape = crs, shape
        self.is_georeferenced = bool(georeferencing.transform) or len(points) >= MIN_CONTROL_POINTS

    @classmethod
    def from_source(cls, source: Source) -> Self:
        """Build the grid of a source of any format."""
        if geotransform := source.get_geotransform():
            crs, coefficients = geotransform
            crs = CRS.from_user_input(crs) if crs else None
            return cls(Georeferencing(crs, Affine(*coefficients)), source.shape)
        points = [
            GroundControlPoint(row, col, x, y) for col, row, x, y in source.get_control_points()
        ]
        return cls(Georeferencing(source.get_control_point_crs(), None, points), source.shape)

    def compute_outline(
        self, window: Window, crs: CRS | None, points_per_side: int = POINTS_PER_SIDE
    ) -> np.ndarray:
        """Return x and y in `crs` along the edge of `window`, clockwise from its first pixel."""
        rows, columns = window
        bounds = columns.start, rows.start, columns.stop, rows.stop
        column_indices, row_indices = _sample_outline(bounds, points_per_side)
        with self._open_transformer() as transformer:
            points = np.array(transformer.xy(row_indices, column_indices, offset="ul"))
        return _transform_points(points, self.crs, crs)

    def project_control_points(self, crs: CRS) -> list[GroundControlPoint]:
        """Return the control points, if there are any, with their x and y in `crs`."""
        if not (points := self.georeferencing.control_points):
            return []
        projected = _transform_points(np.array([(p.x, p.y) for p in points]).T, self.crs, crs)
        return [
            GroundControlPoint(point.row, point.col, x, y)
            for point, (x, y) in zip(points, projected.T.tolist(), strict=True)
        ]

    def find_window(
        self, bbox: Sequence[float], bbox_crs: str | None, extent: Window | None = None
    ) -> Window | None:
        """Return the smallest window that covers the part of `bbox` within `extent`, if any.

        `extent` is the whole scene by default. If the scene has no CRS, `bbox` is in the
        coordinates of its transform.
        """
        extent = extent or Window.from_shape(self.shape)
        crs = parse_crs("task.bbox_crs", bbox_crs) if bbox_crs else LONGITUDE_LATITUDE
        outline = self.compute_outline(extent, crs)
        west, south, east, north = bbox
        if self.crs and crs.is_geographic:
            width = east - west + 360 * (east < west)
            west = float(_unwrap_longitudes(np.array(west + width / 2), outline[0, 0])) - width / 2
            east = west + width
        # Far from the scene, neither its projection nor its spline need be invertible.
        lower = np.maximum((west, south), outline.min(1))
        upper = np.minimum((east, north), outline.max(1))
        if not (lower < upper).all():
            return None
        x, y = _transform_points(_sample_outline((*lower, *upper), POINTS_PER_SIDE), crs, self.crs)
        with self._open_transformer() as transformer:
            pixels = np.array(transformer.rowcol(x, y, op=np.asarray))
        start, stop = np.array([[span.start, span.stop] for span in extent]).T[..., None]
        contains_outline = ((outline > lower[:, None]) & (outline < upper[:, None])).all(0).any()
        if not (contains_outline or ((pixels >= start - 1) & (pixels <= stop + 1)).all(0).any()):
            return None
        rows, columns = (
            slice(math.floor(axis.min() + EDGE_TOLERANCE), math.ceil(axis.max() - EDGE_TOLERANCE))
            for axis in pixels.clip(start, stop)
        )
        return Window(rows, columns) if min(Window(rows, columns).shape) > 0 else None

    def _open_transformer(self) -> AbstractContextManager[TransformerBase]:
        transformer: AbstractContextManager[TransformerBase]
        if self.georeferencing.transform:
            transformer = AffineTransformer(self.georeferencing.transform)
        else:
            transformer = GCPTransformer(self.georeferencing.control_points, tps=True)
        return transformer


def find_bbox_window(
    source: Source | None, bbox: Sequence[float], bbox_crs: str | None, extent: Window
) -> Window:
    """Return the window of `task.bbox` within `extent`, both in the pixels of `source`."""
    grid = PixelGrid.from_source(source) if source else None
    if not (grid and grid.is_georeferenced):
        reason = (
            "requires a geotransform or control points, and the input has neither; use task.window"
        )
        raise ParameterError("task.bbox", list(bbox), reason)
    if window := grid.find_window(bbox, bbox_crs, extent):
        return window
    crs = parse_crs("task.bbox_crs", bbox_crs) if bbox_crs else LONGITUDE_LATITUDE
    corners = _format_points(grid.compute_outline(extent, crs, 2))
    reason = f"[west,south,east,north] is outside the scene, whose corners are {corners}"
    raise ParameterError("task.bbox", list(bbox), reason)


def format_footprint(source: Source, window: Window) -> str | None:
    """Return the longitude and latitude of the corners of `window`, if they are known."""
    try:
        grid = PixelGrid.from_source(source)
        if not (grid.is_georeferenced and grid.crs):
            return None
        corners = grid.compute_outline(window, LONGITUDE_LATITUDE, 2)
    except (CRSError, ParameterError):  # Such as a local CRS, or that of another planet.
        return None
    corners[0] = _unwrap_longitudes(corners[0], 0)
    return _format_points(corners)


def _format_points(points: np.ndarray) -> str:
    return " ".join(f"({x:.5f}, {y:.5f})" for x, y in points.T)


def _sample_outline(bounds: Sequence[float], points_per_side: int) -> np.ndarray:
    """Return x and y along the edge of the rectangle (min x, min y, max x, max y)."""
    left, top, right, bottom = bounds
    corners = np.array([(left, top), (right, top), (right, bottom), (left, bottom)], float)
    sides = np.linspace(corners, np.roll(corners, -1, 0), points_per_side - 1, False, axis=1)
    return np.asarray(sides.reshape(-1, 2).T)


def _transform_points(points: np.ndarray, source: CRS | None, target: CRS | None) -> np.ndarray:
    if not (source and target) or source == target:
        return points
    try:
        with configure_gdal():
            points = np.array(warp.transform(source, target, *points))
    except (CPLE_BaseError, CRSError) as error:
        reason = f"coordinates in {source} cannot be transformed to it"
        raise ParameterError("the CRS", target, reason) from error
    if target.is_geographic:
        points[0] = _unwrap_longitudes(points[0], points[0, 0])
    return points


def _unwrap_longitudes(longitudes: np.ndarray, reference: float) -> np.ndarray:
    """Shift longitudes by full turns to within 180° of `reference`, across the antimeridian."""
    return np.asarray(longitudes - 360 * np.round((longitudes - reference) / 360))

"""The image geometry in a product's annotation: its bursts and its geolocation grid."""

from collections.abc import Iterator
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS

from speckle_runner.io.gdal.georeferencing import Georeferencing
from speckle_runner.io.sentinel1.product import find_text
from speckle_runner.io.source import Window


class Burst(NamedTuple):
    """A block of lines in the measurement file, which is the whole image unless it is a TOPS SLC.

    A line is an index in that file, and a row is an index in the merged image.
    """

    first_line: int
    first_row: int
    rows: range
    """The rows that this burst supplies. Overlaps are divided in the middle."""
    start_time: datetime | None = None
    valid_columns: np.ndarray | None = None
    """The first and the last valid column of each line, or -1 twice, with shape (2, lines)."""

    def compute_valid_mask(self, window: Window) -> np.ndarray | None:
        """Return the valid pixels of a window of the measurement file; None if all are valid."""
        if self.valid_columns is None:
            return None
        lines, columns = window.translate(-self.first_line, 0)
        first, last = self.valid_columns[:, lines, None]
        indices = np.arange(columns.start, columns.stop)
        return np.asarray((first >= 0) & (indices >= first) & (indices <= last))


class Geometry:
    """The size, the bursts and the control points of one image, read from its annotation."""

    def __init__(self, annotation: Element) -> None:
        line_count = int(find_text(annotation, ".//imageInformation/numberOfLines"))
        width = int(find_text(annotation, ".//imageInformation/numberOfSamples"))
        self.file_shape = line_count, width
        self.bursts = _merge_bursts(annotation) or [Burst(0, 0, range(line_count))]
        self.shape = self.bursts[-1].rows.stop, width
        points = list(map(self._read_control_point, annotation.iter("geolocationGridPoint")))
        self.georeferencing = Georeferencing(CRS.from_epsg(4326) if points else None, None, points)

    def split_window(self, window: Window) -> Iterator[tuple[Burst, Window]]:
        """Yield the windows of the measurement file that make up `window`, from the top."""
        for burst in self.bursts:
            start = max(window.rows.start, burst.rows.start)
            stop = min(window.rows.stop, burst.rows.stop)
            if start < stop:
                part = Window(slice(start, stop), window.columns)
                yield burst, part.translate(burst.first_line - burst.first_row, 0)

    def _read_control_point(self, element: Element) -> GroundControlPoint:
        line, column, longitude, latitude, height = (
            float(find_text(element, key))
            for key in ("line", "pixel", "longitude", "latitude", "height")
        )
        burst = self.bursts[sum(burst.first_line <= line for burst in self.bursts[1:])]
        row = line - burst.first_line + burst.first_row
        return GroundControlPoint(row, column, longitude, latitude, height)


def _merge_bursts(annotation: Element) -> list[Burst]:
    """Position the bursts by their azimuth times, which are multiples of the line interval."""
    elements = annotation.findall("swathTiming/burstList/burst")
    if not elements:
        return []
    burst_length = int(find_text(annotation, "swathTiming/linesPerBurst"))
    line_interval = float(find_text(annotation, ".//imageInformation/azimuthTimeInterval"))
    times = [read_azimuth_time(element) for element in elements]
    first_rows = [round((time - times[0]).total_seconds() / line_interval) for time in times]
    valid_columns = [
        np.stack([read_array(element, f"{end}ValidSample") for end in ("first", "last")])
        for element in elements
    ]
    valid_rows = [
        first_row + np.flatnonzero(columns[0] >= 0)
        for first_row, columns in zip(first_rows, valid_columns, strict=True)
    ]
    # The rows between two bursts that do not overlap belong to neither.
    seams = [
        int(upper[-1] + lower[0] + 1) // 2 if len(upper) and len(lower) else first_row
        for (upper, lower), first_row in zip(pairwise(valid_rows), first_rows[1:], strict=True)
    ]
    extents = pairwise([0, *seams, first_rows[-1] + burst_length])
    return [
        Burst(
            index * burst_length,
            first_row,
            range(max(start, first_row), min(stop, first_row + burst_length)),
            times[index],
            valid_columns[index],
        )
        for index, (first_row, (start, stop)) in enumerate(zip(first_rows, extents, strict=True))
    ]


def read_azimuth_time(element: Element) -> datetime:
    """Return the zero-Doppler time of a burst or a vector."""
    return datetime.fromisoformat(find_text(element, "azimuthTime"))


def read_array(element: Element, path: str) -> np.ndarray:
    """Return the space-separated numbers of the descendant at `path`."""
    return np.array(find_text(element, path).split(), float)

"""The calibration and thermal noise tables, interpolated to the pixels of a measurement file.

With the digital number DN, the calibrated intensity is (|DN|² - noise) / calibration², where the
noise is the product of a range table and an azimuth table.
"""

from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple, Self
from xml.etree.ElementTree import Element

import numpy as np

from speckle_runner.errors import FileFormatError
from speckle_runner.io.sentinel1.geometry import read_array, read_azimuth_time
from speckle_runner.io.sentinel1.product import find_text
from speckle_runner.io.series.grid import intersect_windows
from speckle_runner.io.source import Window

CALIBRATION_ELEMENTS = {"sigma0": "sigmaNought", "gamma0": "gamma", "beta0": "betaNought"}


class RangeVector(NamedTuple):
    """The values of a table at some columns of one line."""

    line: float
    columns: np.ndarray
    values: np.ndarray

    @classmethod
    def from_element(cls, element: Element, name: str) -> Self:
        """Read the positive values. Zeros mark the columns in which that line has no data."""
        columns, values = read_array(element, "pixel"), read_array(element, name)
        return cls(float(find_text(element, "line")), columns[values > 0], values[values > 0])

    def interpolate(self, columns: slice) -> np.ndarray:
        """Return the value in each of `columns`."""
        indices = np.arange(columns.start, columns.stop)
        return np.asarray(np.interp(indices, self.columns, self.values), np.float32)


class RangeTable:
    """Range vectors, which are interpolated bilinearly and extrapolated as constants."""

    def __init__(self, elements: Sequence[Element], name: str) -> None:
        vectors = ((RangeVector.from_element(element, name), element) for element in elements)
        pairs = sorted((pair for pair in vectors if len(pair[0].values)), key=lambda p: p[0].line)
        if not pairs:
            raise FileFormatError(f"has no positive {name} values")
        self._vectors = [vector for vector, _ in pairs]
        self._elements = [element for _, element in pairs]

    def interpolate(self, window: Window) -> np.ndarray:
        """Return the value at each pixel of `window`."""
        lines, vector_count = np.arange(window.rows.start, window.rows.stop), len(self._vectors)
        positions = np.interp(lines, [vector.line for vector in self._vectors], range(vector_count))
        indices, fractions = positions.astype(int), (positions % 1).astype(np.float32)
        values = np.empty(window.shape, np.float32)
        for start, stop in pairwise([*np.unique(indices, return_index=True)[1], len(lines)]):
            vectors = self._vectors[indices[start] : indices[start] + 2]
            first, last = (vectors[end].interpolate(window.columns) for end in (0, -1))
            np.outer(fractions[start:stop], last - first, out=values[start:stop])
            values[start:stop] += first
        return values

    def find_nearest_vector(self, time: datetime) -> RangeVector:
        """Return the vector whose azimuth time is closest to `time`."""
        distances = [abs(read_azimuth_time(element) - time) for element in self._elements]
        return self._vectors[distances.index(min(distances))]


def read_calibration_table(root: Element, calibration: str) -> RangeTable:
    """Read the table of `calibration`, which is a key of `CALIBRATION_ELEMENTS`."""
    return RangeTable(root.findall(".//calibrationVector"), CALIBRATION_ELEMENTS[calibration])


class AzimuthBlock(NamedTuple):
    """The factor by which the noise varies along the lines of a part of one sub-swath."""

    window: Window
    lines: np.ndarray
    factors: np.ndarray

    @classmethod
    def from_element(cls, element: Element) -> Self:
        """Read a `noiseAzimuthVector`."""
        rows, columns = (
            slice(
                int(find_text(element, f"first{axis}")), int(find_text(element, f"last{axis}")) + 1
            )
            for axis in ("AzimuthLine", "RangeSample")
        )
        lines, factors = read_array(element, "line"), read_array(element, "noiseAzimuthLut")
        return cls(Window(rows, columns), lines, factors)


class NoiseTable:
    """The mean power of the thermal noise in DN². Before March 2018 it has no azimuth blocks."""

    def __init__(self, root: Element) -> None:
        if elements := root.findall(".//noiseRangeVector"):
            self._range_table = RangeTable(elements, "noiseRangeLut")
        else:
            self._range_table = RangeTable(root.findall(".//noiseVector"), "noiseLut")
        # Stripmap products may list a block that has no values.
        blocks = (e for e in root.iter("noiseAzimuthVector") if e.findtext("noiseAzimuthLut"))
        self._blocks = list(map(AzimuthBlock.from_element, blocks))

    def interpolate(self, window: Window, burst_time: datetime | None = None) -> np.ndarray:
        """Return the noise in `window`, which must lie in the burst that starts at `burst_time`.

        Each burst has its own range vector. It is selected by time, because the line numbers of
        those vectors are offset by a whole burst in some swaths.
        """
        if burst_time is None:
            noise = self._range_table.interpolate(window)
        else:
            profile = self._range_table.find_nearest_vector(burst_time).interpolate(window.columns)
            noise = np.tile(profile, (window.shape[0], 1))
        for block in self._blocks:
            if overlap := intersect_windows(block.window, window):
                lines = np.arange(overlap.rows.start, overlap.rows.stop)
                factors = np.interp(lines, block.lines, block.factors).astype(np.float32)
                noise[overlap.relative_to(window)] *= factors[:, None]
        return noise

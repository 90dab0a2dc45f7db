"""Synthetic Sentinel-1 products with a known backscatter, for benchmarks and tests."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path

import numpy as np
import tifffile

START_TIME, LINE_INTERVAL = datetime.fromisoformat("2024-01-01T05:00:00"), 0.002
SUBSWATH_NOISE = (2400.0, 1200.0, 1700.0)
"""The mean noise power in DN² at the near edge of each sub-swath of a GRD."""
CALIBRATION_FACTORS = {"sigmaNought": 1.0, "gamma": 0.9, "betaNought": 0.75}
STRIP_HEIGHT, GRID_SIZE, VECTOR_SPACING = 256, (10, 21), 40
INVALID_MARGIN = 4
"""The lines at each end of a burst, and the columns at each side, that contain no data."""


@dataclass(frozen=True)
class SyntheticProduct:
    """A GRD product of `shape`, or an SLC product whose swaths have that shape once merged."""

    shape: tuple[int, int]
    polarisations: Sequence[str] = ("vv",)
    swaths: Sequence[str] = ()
    burst_rows: Sequence[int] = (0,)
    """The first row of each burst of an SLC. A stripmap SLC, with one entry, lists no bursts."""
    mode: str = "IW"
    """IW, EW, or a stripmap beam from S1 to S6."""
    has_azimuth_noise: bool = True
    origin: tuple[float, float] = (12.0, 42.0)
    """The longitude and the latitude of the first pixel."""

    def write(
        self,
        directory: Path,
        compute_sigma0: Callable[[np.ndarray, np.ndarray], np.ndarray | float],
    ) -> Path:
        """Write the product of a scene given as a function of rows and columns; return its path."""
        product_type = "SLC_" if self.swaths else "GRDH"
        root = directory / f"S1A_{self.mode}_{product_type}_1SDV_{START_TIME:%Y%m%dT%H%M%S}.SAFE"
        (root / "annotation/calibration").mkdir(parents=True)
        (root / "measurement").mkdir()
        manifest = '<XFDU><software name="Sentinel-1 IPF" version="003.40"/></XFDU>'
        (root / "manifest.safe").write_text(manifest, "utf-8")
        rng = np.random.default_rng(0)
        for index, swath in enumerate(self.swaths or [self.mode]):
            for polarisation in self.polarisations:
                stem = f"s1a-{swath}-{product_type[:3]}-{polarisation}-001".lower()
                documents = {
                    stem: self._format_annotation(index * self.shape[1]),
                    f"calibration/calibration-{stem}": self._format_calibration(),
                    f"calibration/noise-{stem}": self._format_noise(),
                }
                for name, text in documents.items():
                    (root / f"annotation/{name}.xml").write_text(f"<root>{text}</root>", "utf-8")
                lines = np.arange(self._line_count)
                strips = (
                    self._simulate_lines(lines[top : top + STRIP_HEIGHT], compute_sigma0, rng)
                    for top in range(0, len(lines), STRIP_HEIGHT)
                )
                tifffile.imwrite(
                    root / f"measurement/{stem}.tiff",
                    (line.tobytes() for strip in strips for line in strip),
                    shape=(len(lines), self.shape[1]),
                    dtype=np.complex64 if self.swaths else np.uint16,
                    rowsperstrip=1,
                )
        return root

    def compute_gain(self, columns: np.ndarray) -> np.ndarray:
        """Return the calibration value of σ⁰."""
        return 660 - 100 * columns / self.shape[1]

    def compute_coordinates(self, row: float, column: float) -> tuple[float, float]:
        """Return the longitude and the latitude of a pixel, on a rotated grid of about 10 m."""
        longitude = self.origin[0] + 1.2e-4 * column - 2e-5 * row
        return (longitude + 180) % 360 - 180, self.origin[1] - 9e-5 * row - 1.5e-5 * column

    @property
    def _burst_length(self) -> int:
        return self.shape[0] - self.burst_rows[-1]

    @property
    def _line_count(self) -> int:
        return self._burst_length * len(self.burst_rows)

    @property
    def _subswath_edges(self) -> list[int]:
        count = 1 if self.swaths else len(SUBSWATH_NOISE)
        return [self.shape[1] * index // count for index in range(count + 1)]

    def _to_rows(self, lines: np.ndarray) -> np.ndarray:
        bursts, offsets = np.divmod(lines, self._burst_length)
        return np.asarray(np.take(self.burst_rows, bursts) + offsets)

    def _compute_range_noise(self, columns: np.ndarray) -> np.ndarray:
        subswaths = np.searchsorted(self._subswath_edges, columns, "right") - 1
        return np.asarray(np.take(SUBSWATH_NOISE, subswaths) * (1 - 0.2 * columns / self.shape[1]))

    def _compute_azimuth_noise(self, lines: np.ndarray) -> np.ndarray:
        return 1 + 0.5 * self.has_azimuth_noise * lines / self._line_count

    def _simulate_lines(
        self,
        lines: np.ndarray,
        compute_sigma0: Callable[[np.ndarray, np.ndarray], np.ndarray | float],
        rng: np.random.Generator,
    ) -> np.ndarray:
        columns = np.arange(self.shape[1])
        power = np.outer(self._compute_azimuth_noise(lines), self._compute_range_noise(columns))
        power += (
            compute_sigma0(self._to_rows(lines)[:, None], columns) * self.compute_gain(columns) ** 2
        )
        if not self.swaths:
            speckle = rng.standard_gamma(4.4, power.shape, np.float32) / 4.4
            return np.asarray(np.sqrt(power * speckle).round(), np.uint16)
        field = rng.standard_normal((*power.shape, 2)).view(complex)[..., 0]
        return np.asarray((field * np.sqrt(power / 2)).round(), np.complex64)

    def _format_annotation(self, first_column: int) -> str:
        (height, width), points = (self._line_count, self.shape[1]), []
        lines, columns = (
            np.unique(np.linspace(0, length - 1, count, dtype=int))
            for length, count in zip((height, width), GRID_SIZE, strict=True)
        )
        for line, row in zip(lines, self._to_rows(lines), strict=True):
            for column in columns:
                x, y = self.compute_coordinates(row, first_column + column)
                points.append(
                    {"line": line, "pixel": column, "longitude": x, "latitude": y, "height": 0}
                )
        size = {
            "numberOfLines": height,
            "numberOfSamples": width,
            "azimuthTimeInterval": LINE_INTERVAL,
        }
        text = _format_elements("imageInformation", [size])
        if len(self.burst_rows) > 1:
            rows = np.arange(self._burst_length)
            valid = (rows >= INVALID_MARGIN) & (rows < self._burst_length - INVALID_MARGIN)
            samples = {
                "firstValidSample": np.where(valid, INVALID_MARGIN, -1),
                "lastValidSample": np.where(valid, width - 1 - INVALID_MARGIN, -1),
            }
            bursts = ({"azimuthTime": _format_time(row), **samples} for row in self.burst_rows)
            timing = {
                "linesPerBurst": self._burst_length,
                "burstList": _format_elements("burst", bursts),
            }
            text += _format_elements("swathTiming", [timing])
        return text + _format_elements("geolocationGridPoint", points)

    def _format_vectors(
        self, tag: str, compute_tables: Callable[[np.ndarray], dict[str, np.ndarray]]
    ) -> str:
        edges = np.array(self._subswath_edges)
        columns = np.unique([*range(0, self.shape[1], VECTOR_SPACING), *edges[:-1], *edges[1:] - 1])
        lines = np.linspace(0, self._line_count - 1, 27, dtype=int)
        vectors = (
            {
                "azimuthTime": _format_time(row),
                "line": line,
                "pixel": columns,
                **compute_tables(columns),
            }
            for line, row in zip(lines, self._to_rows(lines), strict=True)
        )
        return _format_elements(tag, vectors)

    def _format_calibration(self) -> str:
        return self._format_vectors(
            "calibrationVector",
            lambda columns: {
                k: f * self.compute_gain(columns) for k, f in CALIBRATION_FACTORS.items()
            },
        )

    def _format_noise(self) -> str:
        name = "noiseRange" if self.has_azimuth_noise else "noise"
        text = self._format_vectors(
            f"{name}Vector", lambda columns: {f"{name}Lut": self._compute_range_noise(columns)}
        )
        lines = np.array([0, self._line_count - 1])
        blocks = (
            {"firstAzimuthLine": 0, "lastAzimuthLine": lines[1], "line": lines}
            | {"firstRangeSample": start, "lastRangeSample": stop - 1}
            | {"noiseAzimuthLut": self._compute_azimuth_noise(lines)}
            for start, stop in pairwise(self._subswath_edges)
        )
        return text + _format_elements("noiseAzimuthVector", blocks) * self.has_azimuth_noise


def _format_time(row: int) -> str:
    return (START_TIME + timedelta(seconds=row * LINE_INTERVAL)).isoformat()


def _format_elements(tag: str, elements: Iterable[Mapping[str, object]]) -> str:
    """Format each mapping as an XML element, with a child for each of its scalars or arrays."""

    def format_child(name: str, value: object) -> str:
        text = " ".join(map(str, value.tolist())) if isinstance(value, np.ndarray) else value
        return f"<{name}>{text}</{name}>"

    return "".join(
        format_child(tag, "".join(format_child(*child) for child in children.items()))
        for children in elements
    )

"""Writer of raw binary bands with ENVI headers, the storage format of PolSARpro and SNAP."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from speckle_runner.io.arrays.source import preallocate_file
from speckle_runner.io.source import Patch, Window

STALE_FIELD_PATTERN = re.compile(
    r"^\s*(description|samples|lines|data type|header offset|band names"
    r"|data (gain|offset) values|file compression)\s*=\s*(\{[^}]*\}|.*).*\n?",
    re.I | re.M,
)


class RawBand(NamedTuple):
    """A file of float32 or complex64 values in row-major order."""

    path: Path
    dtype: str
    shape: tuple[int, int]
    fill_value: float = np.nan

    def open_memmap(self) -> np.ndarray:
        """Map the file for writing. One mapping per window keeps resident memory bounded."""
        return np.memmap(self.path, self.dtype, "r+", shape=self.shape)


def create_band(
    path: Path,
    crop: Window,
    template_header: Path | None,
    fill_values: Sequence[complex] = (),
    is_complex: bool = False,
) -> RawBand:
    """Create a band file with the byte order and georeferencing of `template_header`, if any."""
    text = template_header.read_text("latin-1") if template_header else ""
    height, width = crop.shape
    if template_header:
        has_double_suffix = Path(template_header.stem).suffix.lower() == path.suffix.lower()
        header = Path(f"{path}.hdr") if has_double_suffix else path.with_suffix(".hdr")
        translated = translate_header(STALE_FIELD_PATTERN.sub("", text), crop)
        first_line, _, fields = translated.rstrip().partition("\n")
        header.write_text(
            f"{first_line}\nsamples = {width}\nlines = {height}\nheader offset = 0\n"
            f"data type = {6 if is_complex else 4}\n{fields}\nband names = {{ {path.stem} }}\n",
            "latin-1",
        )
    is_big_endian = re.search(r"^\s*byte order\s*=\s*1", text, re.I | re.M)
    dtype = (">" if is_big_endian else "<") + ("c8" if is_complex else "f4")
    with path.open("wb") as file:
        file.truncate(np.dtype(dtype).itemsize * height * width)
    preallocate_file(path)
    return RawBand(path, dtype, crop.shape, (*fill_values, np.nan)[0].real)


def translate_header(text: str, crop: Window) -> str:
    """Move the origin of an ENVI header's `map info` and `geo points` to the corner of `crop`."""
    row, column = crop.rows.start, crop.columns.start

    def translate_map_info(match: re.Match[str]) -> str:
        fields = match[2].split(",")
        rotation = re.search(r"rotation\s*=\s*([^,]+)", match[2], re.I)
        east, north, width, height = map(float, fields[3:7])
        angle = math.radians(float(rotation[1])) if rotation else 0.0
        east += width * (column * math.cos(angle) + row * math.sin(angle))
        north += height * (column * math.sin(angle) - row * math.cos(angle))
        return match[1] + ",".join([*fields[:3], repr(east), repr(north), *fields[5:]])

    def translate_geo_points(match: re.Match[str]) -> str:
        points = np.array(match[2].replace(",", " ").split(), float).reshape(-1, 4)
        points[:, :2] -= column, row
        return match[1] + ",".join(f"\n {x}, {y}, {lat}, {lon}" for x, y, lat, lon in points)

    if not (row or column):
        return text
    text = re.sub(r"(map info\s*=\s*\{)([^}]+)", translate_map_info, text, flags=re.I)
    return re.sub(r"(geo points\s*=\s*\{)([^}]+)", translate_geo_points, text, flags=re.I)


class RawSink:
    """A sink that writes each band to a separate raw file."""

    def __init__(self, bands: Sequence[RawBand]) -> None:
        self.bands = bands

    def write(self, index: int, window: Window, patch: Patch) -> None:
        """Write `patch` to band `index`, with nodata encoded as the band's fill value."""
        band, values = self.bands[index], patch.values
        # A valid cross term can be exactly zero, which is SNAP's fill value.
        successor = np.nextafter(np.float32(band.fill_value), np.float32("inf"))
        values[values == band.fill_value] = successor
        values[np.isnan(values)] = band.fill_value
        if patch.zero_fill_mask is not None:
            values[patch.zero_fill_mask] = 0
        band.open_memmap()[window] = values

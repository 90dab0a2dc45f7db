"""Values of `input` that are not plain paths: GDAL subdataset names and URLs."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

VARIABLE_PATTERN = re.compile(
    r'(?P<driver>NETCDF|HDF5|ZARR|SAFE):(?:"(?P<quoted>[^"]+)"|(?P<bare>.+?)):(?P<variable>[^:"]+)',
    re.I,
)
TIFF_PAGE_PATTERN = re.compile(r"GTIFF_DIR:(?P<page>\d+):(?P<file>.+)", re.I)
REMOTE_PATTERN = re.compile(r"\b(https?|ftps?|s3|gs|az|oss):/|/vsi(?!zip/|tar/|gzip/)", re.I)


class SubdatasetName(NamedTuple):
    """A file, and the requested variable or page of it."""

    file: Path
    variable: str | None = None
    page: int | None = None
    """One-based index among all image file directories of a TIFF."""


def parse_subdataset_name(name: str) -> SubdatasetName:
    """Parse `NETCDF:"cube.nc":VV`, `HDF5:a.h5://group/HH`, `ZARR:…` or `GTIFF_DIR:2:a.tif`."""
    if match := VARIABLE_PATTERN.fullmatch(name):
        file = Path(match["quoted"] or match["bare"])
        return SubdatasetName(file, variable=match["variable"].strip("/"))
    if match := TIFF_PAGE_PATTERN.fullmatch(name):
        return SubdatasetName(Path(match["file"]), page=int(match["page"]))
    return SubdatasetName(Path(name))


def map_file_path(name: str, transform: Callable[[str], str]) -> str:
    """Apply `transform` to the file path within `name`. A URL is returned unchanged."""
    if is_url(name):
        return name
    if match := VARIABLE_PATTERN.fullmatch(name):
        file = transform(match["quoted"] or match["bare"])
        return f'{match["driver"]}:"{file}":{match["variable"]}'
    if match := TIFF_PAGE_PATTERN.fullmatch(name):
        return f"GTIFF_DIR:{match['page']}:{transform(match['file'])}"
    return transform(name)


def is_url(name: str) -> bool:
    """Return whether GDAL would fetch `name` over a network."""
    return REMOTE_PATTERN.match(name) is not None

"""TIFF structure that GDAL does not expose: pages, stack axes and truncation."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tifffile import PLANARCONFIG, TiffFile, TiffPage

from speckle_runner.errors import FileFormatError
from speckle_runner.io.files import quote_override_value, wrap_read_errors

SNAP_TAG = 65000
"""The private tag in which SNAP stores the product's DIMAP document, with its band names."""
IMAGEJ_CALIBRATION_KEYS = ("unit", "spacing", "finterval", "fps")


class Calibration(NamedTuple):
    """The pixel size and the axis names of a stack."""

    resolution: tuple[float, float]
    unit: int
    axes: str
    """In tifffile's axis codes, such as `TCYX`."""
    imagej_metadata: dict[str, Any] | None

    def to_imwrite_options(self, shape: tuple[int, ...], exceeds_imagej: bool) -> dict[str, Any]:
        """Return the keyword arguments of `tifffile.imwrite` for a result of `shape`.

        `exceeds_imagej` is True if the ImageJ format cannot represent that result.
        """
        options: dict[str, Any] = {"resolution": self.resolution, "resolutionunit": self.unit}
        if len(self.axes) != len(shape):
            return options
        is_imagej = self.imagej_metadata is not None and not exceeds_imagej and "I" not in self.axes
        return options | {
            "imagej": is_imagej,
            "metadata": {"axes": self.axes, **(self.imagej_metadata or {})},
        }


class TiffMetadata(NamedTuple):
    """The content of the image file directories (IFDs) of a TIFF."""

    page_offsets: list[int]
    """The byte offset of each page's IFD, excluding overviews, thumbnails and masks."""
    first_offset: int
    """The byte offset of the first IFD, which GDAL opens even if it is a thumbnail."""
    page_count: int
    """Exceeds the number of IFDs in large ImageJ stacks, which have an IFD for one page only."""
    stack_shape: tuple[int, ...]
    """The page count, or the lengths of the time and channel axes that a hyperstack declares."""
    bit_depth: int
    is_planar: bool
    orientation: int | None
    dimap_document: str | None
    calibration: Calibration


@contextmanager
def _suppress_tifffile_logs() -> Iterator[None]:
    """Discard tifffile's records of irrelevant private tags, and of corruption that is raised."""
    logger, log_filter = logging.getLogger("tifffile"), logging.Filter(__name__)
    logger.addFilter(log_filter)
    try:
        yield
    finally:
        logger.removeFilter(log_filter)


@_suppress_tifffile_logs()
def read_tiff_metadata(path: Path) -> TiffMetadata:
    """Read the IFDs of a TIFF, and reject a truncated file or pages of different shapes."""
    with wrap_read_errors(path, "a TIFF"), TiffFile(path) as file:
        ifds = [page.aspage() for page in file.pages]
        if _is_truncated(file, ifds):
            size = file.filehandle.size
            raise FileFormatError(f"cannot be read: it is truncated, at {size:,} bytes")
        pages = [page for page in ifds if not (page.is_reduced or page.is_mask)] or ifds[:1]
        first_page = pages[0]
        if other_page := next((page for page in pages if page.shape != first_page.shape), None):
            raise FileFormatError(
                f"its pages differ in shape, {first_page.shape} and {other_page.shape}; pass one "
                f"at a time, as {format_page_input(path, ifds.index(other_page) + 1)}"
            )
        page_count = len(pages)
        if page_count == 1 and (file.is_imagej or file.is_shaped):
            page_count = _count_contiguous_pages(file, first_page)
        snap_value = first_page.tags.valueof(SNAP_TAG)
        return TiffMetadata(
            [page.offset for page in pages],
            ifds[0].offset,
            page_count,
            _get_stack_shape(file, first_page, page_count),
            int(np.max(first_page.bitspersample)),
            first_page.planarconfig == PLANARCONFIG.SEPARATE,
            first_page.tags.valueof("Orientation"),
            snap_value if isinstance(snap_value, str) else None,
            _read_calibration(file, first_page, page_count),
        )


def format_page_input(path: Path, page_number: int) -> str:
    """Return the command-line argument that selects one page, in any working directory."""
    return f"input={quote_override_value(f'GTIFF_DIR:{page_number}:{path.absolute()}')}"


def _has_axis_metadata(file: TiffFile) -> bool:
    return bool(file.is_imagej or file.is_shaped or file.is_ome)


def _read_calibration(file: TiffFile, first_page: TiffPage, page_count: int) -> Calibration:
    metadata = file.imagej_metadata
    return Calibration(
        first_page.resolution,
        first_page.resolutionunit,
        file.series[0].axes if page_count > 1 and _has_axis_metadata(file) else "",
        metadata and {key: metadata[key] for key in IMAGEJ_CALIBRATION_KEYS if key in metadata},
    )


def _count_contiguous_pages(file: TiffFile, first_page: TiffPage) -> int:
    """Count the pages of a stack with one IFD, whose other pages follow the first as raw pixels."""
    if not first_page.is_contiguous:
        return 1
    if file.is_imagej:
        page_count = int((file.imagej_metadata or {}).get("images", 1))
    else:
        series = file.series[0]
        page_count = max(1, series.size // first_page.size) if series.is_truncated else 1
    if first_page.dataoffsets[0] + page_count * first_page.nbytes > file.filehandle.size:
        raise FileFormatError(f"cannot be read: it declares {page_count} pages, but is truncated")
    return page_count


def _get_stack_shape(file: TiffFile, first_page: TiffPage, page_count: int) -> tuple[int, ...]:
    if page_count > 1 and _has_axis_metadata(file):
        declared_shape = tuple(file.series[0].shape[: -first_page.ndim])
        return declared_shape if math.prod(declared_shape) == page_count else (page_count,)
    return (page_count,)


def _is_truncated(file: TiffFile, pages: list[TiffPage]) -> bool:
    if not pages or (position := file.pages.next_page_offset) is None:
        return True
    data_ends = (np.add(page.dataoffsets, page.databytecounts).max(initial=0) for page in pages)
    # The next-IFD offset of the last IFD is zero, unless it points to pages that are lost.
    file.filehandle.seek(position)
    return any(file.filehandle.read(file.tiff.offsetsize)) or max(data_ends) > file.filehandle.size

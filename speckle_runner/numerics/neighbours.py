"""Slices that pair each pixel with its neighbour at an offset."""

from collections.abc import Sequence

PixelSlices = tuple[slice, slice]


def get_overlap_slices(
    shape: Sequence[int], row_offset: int, column_offset: int
) -> tuple[PixelSlices, PixelSlices]:
    """Return slices of the pixels that have a neighbour at the offset, and of those neighbours."""

    def get_slice(length: int, offset: int) -> slice:
        return slice(max(0, -offset), max(0, length - max(0, offset)))

    height, width = shape
    pixels = get_slice(height, row_offset), get_slice(width, column_offset)
    neighbours = get_slice(height, -row_offset), get_slice(width, -column_offset)
    return pixels, neighbours

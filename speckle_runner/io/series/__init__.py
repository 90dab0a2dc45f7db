"""Discovery of the acquisitions of a time series, and their alignment on a common grid."""

from speckle_runner.io.series.discovery import SeriesKey, find_series, get_series_keys
from speckle_runner.io.series.grid import compute_extents, intersect_windows

__all__ = ["SeriesKey", "compute_extents", "find_series", "get_series_keys", "intersect_windows"]

"""Readers and writers for images, rasters and output directories.

Each format implements a `Source` and a `Sink`, and `open.open_raster` selects the format of a
file. Only these interfaces are exported here, so that importing the package loads no format
library.
"""

from speckle_runner.io.source import BandInfo, BandSelection, Encoding, Patch, Sink, Source, Window

__all__ = ["BandInfo", "BandSelection", "Encoding", "Patch", "Sink", "Source", "Window"]

"""NIfTI volumes, whose slices along the third and later axes are bands."""

import gzip
import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, override

import nibabel
import numpy as np

from speckle_runner.errors import FileFormatError
from speckle_runner.io.arrays.source import ArraySink, ArraySource, preallocate_file
from speckle_runner.io.files import atomic_write, check_disk_space, wrap_read_errors
from speckle_runner.io.source import BandSelection, Encoding, Patch, Sink, Window

# Despeckled floats hardly compress further at a higher level, which is several times slower.
COMPRESSION_LEVEL = 1


@contextmanager
def open_nifti(path: Path) -> Iterator["NiftiSource"]:
    """Open a `.nii` or a `.nii.gz`, which is unpacked to a temporary file for random access."""
    with TemporaryDirectory() as directory:
        with wrap_read_errors(path, "NIfTI"):
            image: Any = nibabel.load(path)
            dtype, data_path = image.dataobj.dtype, path
            if dtype.kind not in "iufc" or len(image.shape) < 2:
                raise FileFormatError(f"is not an image of numbers: {dtype}, shape {image.shape}")
            if path.suffix.lower() == ".gz":
                data_path = Path(directory, "unpacked.nii")
                byte_count = image.dataobj.offset + math.prod(image.shape) * dtype.itemsize
                check_disk_space(data_path, byte_count)
                with gzip.open(path) as packed, data_path.open("wb") as unpacked:
                    while chunk := packed.read(min(2**20, byte_count - unpacked.tell())):
                        unpacked.write(chunk)
            source = NiftiSource(image, data_path, path.suffix.lower())
        yield source


class NiftiSource(ArraySource):
    """The voxels of `image`, memory-mapped from `data_path` with the axes (…, z, y, x)."""

    def __init__(self, image: Any, data_path: Path, suffix: str) -> None:
        proxy, shape = image.dataobj, image.shape[::-1]
        super().__init__(
            lambda: np.memmap(data_path, proxy.dtype, "r", proxy.offset, shape),
            proxy.dtype.newbyteorder("="),
            band_axis=0 if len(shape) > 2 else None,
        )
        self.suffix, self._header = suffix, image.header
        self._encoding = Encoding(scale=float(proxy.slope), offset=float(proxy.inter))

    @override
    def read(self, band: int, window: Window) -> np.ndarray:
        return self._encoding.decode_values(super().read(band, window))

    @override
    @contextmanager
    def open_sink(self, path: Path, selection: BandSelection) -> Iterator[Sink]:
        with atomic_write(path) as temporary_path:
            if self.suffix != ".gz":
                yield self._create_result(temporary_path, selection)
                return
            with TemporaryDirectory(prefix=".", dir=path.parent) as directory:
                unpacked_path = Path(directory, "result.nii")
                yield self._create_result(unpacked_path, selection)
                with (
                    unpacked_path.open("rb") as unpacked,
                    gzip.open(temporary_path, "wb", COMPRESSION_LEVEL) as packed,
                ):
                    shutil.copyfileobj(unpacked, packed)

    def _create_result(self, path: Path, selection: BandSelection) -> Sink:
        """Create a float32 file with this header, and copy the voxels outside `selection`."""
        header, shape = self._header.copy(), self.layout.shape
        header.set_data_dtype(np.float32)
        header.set_slope_inter(1, 0)
        dtype = header.get_data_dtype()
        check_disk_space(path, byte_count := math.prod(shape) * dtype.itemsize)
        with path.open("wb") as file:
            header.write_to(file)
            file.truncate((offset := header.get_data_offset()) + byte_count)
        preallocate_file(path)
        sink = ArraySink(self.layout, lambda: np.memmap(path, dtype, "r+", offset, shape))
        extent = Window.from_shape(self.shape)
        for band in range(self.band_count):
            if selection.window != extent or band not in selection.bands:
                values = self.read(band, extent)
                sink.write(band, extent, Patch(abs(values) if values.dtype.kind == "c" else values))
        return _SelectionSink(sink, selection)


class _SelectionSink(NamedTuple):
    """Writes the selected bands and window at their positions in the whole volume."""

    sink: Sink
    selection: BandSelection

    def write(self, index: int, window: Window, patch: Patch) -> None:
        bands, origin = self.selection.bands, self.selection.window
        self.sink.write(bands[index], window.to_absolute(origin), patch)

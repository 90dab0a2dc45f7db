"""Opening a raster with GDAL, without following references to other files or URLs.

By default GDAL detects a format from the file's content, and several formats are lists of other
files and URLs. Here the suffix selects the driver, and only a `.vrt` may reference other files,
which must be local.
"""

import os
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import rasterio
from rasterio.dtypes import dtype_fwd, typename_rev
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader

from speckle_runner.errors import FileFormatError
from speckle_runner.io.formats import HDF5_SUFFIXES, NETCDF_SUFFIXES, get_drivers
from speckle_runner.io.subdatasets import REMOTE_PATTERN, parse_subdataset_name

CACHE_BYTES = 64 * 2**20
"""The size of the block cache. A large scene would fill GDAL's default, 5% of physical memory."""
HEADER_BYTES = 1024
"""The number of bytes that GDAL reads to detect a format."""
VIRTUAL_FORMAT_SIGNATURE = re.compile(
    rb"<(VRTDataset|GDAL|WCS_|WMT|WMS|Capabilities|MRF_META|TileMap)", re.I
)
FILE_REFERENCE_KEY = re.compile(
    r"sourcefilename|sourcedataset|dempath|[xy]_dataset|.*_filename.*", re.I
)
ZIPPED_TIFF = re.compile(r"/vsizip/\{?(?P<archive>.+?\.zip)\}?/(?P<member>.+\.tiff?)", re.I)
MAX_VRT_DEPTH = 8
OFFLINE_OPTIONS = {
    "CPL_VSIL_CURL_ALLOWED_FILENAME": "none",
    **dict.fromkeys(("GDAL_HTTP_PROXY", "GDAL_HTTPS_PROXY"), "none://none"),
}
"""In addition to the checks below: allow no URL, and set a proxy that curl rejects at once."""
LABEL_DRIVERS = ("ERS", "ISIS2", "ISIS3", "PDS", "PDS4", "PCIDSK", "RS2", "TSX")
"""Drivers of label files, which reference the files that contain their pixels."""


@contextmanager
def configure_gdal(*, allow_network: bool = False) -> Iterator[None]:
    """Apply the GDAL options under which every raster is read and written."""
    network_options = {} if allow_network else OFFLINE_OPTIONS
    with (
        warnings.catch_warnings(),
        rasterio.Env(
            GDAL_CACHEMAX=CACHE_BYTES,
            GDAL_VRT_ENABLE_PYTHON="NO",
            GDAL_ERROR_ON_LIBJPEG_WARNING="YES",  # libjpeg only warns about a truncated file.
            **network_options,
        ),
    ):
        warnings.simplefilter("ignore", NotGeoreferencedWarning)
        yield


@contextmanager
def open_dataset(path: Path, drivers: Sequence[str] = ()) -> Iterator[DatasetReader]:
    """Open a local raster, after checking it for truncation and for forbidden references."""
    path = find_data_file(path)
    list_referenced_files(path)
    drivers = drivers or get_drivers(path)
    with configure_gdal(), open_with_drivers(str(path.absolute()), drivers) as dataset:
        _check_data_files(dataset, path)
        yield dataset


def open_with_drivers(name: str, drivers: Sequence[str]) -> DatasetReader:
    """Open the GDAL dataset `name` with one of `drivers`."""
    try:
        dataset = DatasetReader(name, driver=list(drivers), sharing=False)
    except RasterioError as error:
        format_name = f"a raster of the format {drivers[0]}" if len(drivers) == 1 else "a raster"
        raise FileFormatError(f"cannot be read as {format_name} ({error})") from error
    overview_file = dataset.tags(ns="OVERVIEWS").get("OVERVIEW_FILE", "")
    if overview_file and not overview_file.endswith(f":::BASE:::{Path(name).name}.ovr"):
        dataset.close()
        raise FileFormatError(f"references overviews in another file, {overview_file}")
    return dataset


def find_data_file(path: Path) -> Path:
    """Return the data file of an ENVI header, which GDAL opens instead, or else `path`."""
    if path.suffix.lower() != ".hdr":
        return path
    suffixes = ("", ".img", ".dat", ".bin", ".raw", ".bsq", ".bil", ".bip")
    candidates = (path.with_name(path.stem + suffix) for suffix in suffixes)
    return next(filter(Path.is_file, candidates), path)


def get_white_level(dataset: DatasetReader) -> tuple[int | None, bool]:
    """Return the white level, unless the dtype implies it, and whether 0 represents white."""
    is_inverted = dataset.tags(ns="IMAGE_STRUCTURE").get("MINISWHITE") == "YES"
    if not dataset.dtypes[0].startswith("uint"):
        return (1 if is_inverted else None), is_inverted
    bit_depth = dataset.tags(1, ns="IMAGE_STRUCTURE").get("NBITS")
    if bit_depth or is_inverted:
        return 2 ** int(bit_depth or np.iinfo(dataset.dtypes[0]).bits) - 1, is_inverted
    return None, False


def list_referenced_files(path: Path, depth: int = 0) -> list[Path]:
    """List the sources of a VRT recursively, and reject any other reference that GDAL follows."""
    for suffix in (".msk", ".ovr", ".MSK", ".OVR"):
        # GDAL opens these sidecars with any driver that accepts them.
        if (sidecar := path.with_name(path.name + suffix)).is_file():
            _check_file_format(sidecar, ["GTiff"])
    if path.suffix.lower() != ".vrt":
        _reject_virtual_format(path)
        return []
    if depth > MAX_VRT_DEPTH:
        raise FileFormatError(f"VRT files are nested more than {MAX_VRT_DEPTH} deep, or in a cycle")
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, OSError) as error:
        raise FileFormatError(f"cannot be read as a VRT ({error})") from error
    files = []
    for file, raw_band in dict.fromkeys(_iter_vrt_sources(root, path.absolute().parent)):
        if raw_band is not None:
            _check_raw_source(file, raw_band, root, path)
        elif file.suffix.lower() not in (".vrt", ".zip"):
            _check_file_format(file, get_drivers(file))
        files += [file, *list_referenced_files(file, depth + 1)]
    return list(dict.fromkeys(files))


def _iter_vrt_sources(
    root: ElementTree.Element, directory: Path
) -> Iterator[tuple[Path, ElementTree.Element | None]]:
    """Yield each file that a VRT references, with the raw band that reads it, if there is one."""
    parents = {child: parent for parent in root.iter() for child in parent}
    for element in root.iter():
        tag, attributes = element.tag.rpartition("}")[2], _get_attributes(element)
        # GDAL treats child elements and attributes alike, and ignores the case of their names.
        entries = [(attributes.get("key") or attributes.get("name") or "", element.text, element)]
        entries.append((tag, element.text, parents.get(element, root)))
        entries += [(key, value, element) for key, value in attributes.items()]
        for key, text, owner in entries:
            if text and FILE_REFERENCE_KEY.fullmatch(key) and (tag != "MDI" or "DATASET" in key):
                is_relative = attributes.get("relativetovrt", "") not in ("", "0")
                is_raw = _get_attributes(owner).get("subclass", "").lower() == "vrtrawrasterband"
                is_relative |= is_raw and "relativetovrt" not in attributes
                file = _resolve_local_source(text.strip(), directory if is_relative else Path.cwd())
                yield file, owner if is_raw else None


def _get_attributes(element: ElementTree.Element) -> dict[str, str]:
    return {key.lower(): value for key, value in element.attrib.items()}


def _resolve_local_source(name: str, directory: Path) -> Path:
    if REMOTE_PATTERN.search(name):
        raise FileFormatError(
            f"references the remote source {name}; download it, or pass that URL itself as input"
        )
    if match := ZIPPED_TIFF.fullmatch(name):
        _check_zipped_tiff(archive_path := Path(match["archive"]), match["member"], name)
        return archive_path
    file = directory / parse_subdataset_name(name).file
    if "<" in name or file.suffix.lower() == ".zip" or not file.exists():
        raise FileFormatError(f"cannot be read: its source {name} is not a local file")
    return file


def _check_zipped_tiff(archive_path: Path, member: str, name: str) -> None:
    """Check a TIFF in a zip archive. Sentinel-1 products are often mosaicked without unzipping."""
    with configure_gdal():
        open_with_drivers(name, ["GTiff"]).close()
    with zipfile.ZipFile(archive_path) as archive:
        sidecars = {f"{member}.{suffix}".lower() for suffix in ("msk", "ovr")}
        if sidecars & {entry.lower() for entry in archive.namelist()}:
            raise FileFormatError(
                f"{member} has a mask or overviews in {archive_path.name}; unzip the archive"
            )


def _check_file_format(file: Path, drivers: Sequence[str]) -> None:
    """Check that a file whose format GDAL will detect from its content matches `drivers`."""
    _reject_virtual_format(file)
    if file.suffix.lower() in (*HDF5_SUFFIXES, *NETCDF_SUFFIXES):
        from speckle_runner.io.containers.hdf5 import check_self_contained

        check_self_contained(file)
    with configure_gdal(), open_with_drivers(str(file.absolute()), drivers) as dataset:
        _check_data_files(dataset, file)


def _reject_virtual_format(file: Path) -> None:
    if file.is_file():
        with file.open("rb") as stream:
            # GDAL searches the header as a C string, which ends at the first null byte.
            if VIRTUAL_FORMAT_SIGNATURE.search(stream.read(HEADER_BYTES).partition(b"\0")[0]):
                raise FileFormatError(f"{file.name} references other files; only a .vrt may do so")


def _check_raw_source(
    file: Path, band: ElementTree.Element, root: ElementTree.Element, vrt_path: Path
) -> None:
    """Check the file of a raw band, which reads any bytes as pixels and pads them with zeros."""
    if not file.resolve().is_relative_to(vrt_path.resolve().parent):
        raise FileFormatError(f"reads raw bytes from {file}, which is outside its directory")
    attributes = _get_attributes(root)
    width, height = (int(attributes.get(key, 1)) for key in ("rasterxsize", "rasterysize"))
    item_size = _get_item_size(
        dtype_fwd[typename_rev.get(_get_attributes(band).get("datatype"), 1)]
    )
    pixel_stride = int(band.findtext("PixelOffset") or item_size)
    line_stride = int(band.findtext("LineOffset") or pixel_stride * width)
    last_offset = max(0, line_stride * (height - 1)) + max(0, pixel_stride * (width - 1))
    _check_file_size(file, int(band.findtext("ImageOffset") or 0) + last_offset + item_size)


def _check_data_files(dataset: DatasetReader, file: Path) -> None:
    """Reject a label that references a file outside its directory, and a truncated ENVI file."""
    for data_file in map(Path, dataset.files if dataset.driver in LABEL_DRIVERS else []):
        if not Path(os.path.abspath(data_file)).is_relative_to(os.path.abspath(file.parent)):
            raise FileFormatError(f"references {data_file}, which is outside its directory")
        _reject_virtual_format(data_file)
    # GDAL pads a truncated ENVI file with zeros.
    header = dataset.tags(ns="ENVI") if dataset.driver == "ENVI" else {}
    if header and header.get("file_compression", "0") == "0":
        sample_count = dataset.count * dataset.width * dataset.height
        data_offset = int(header.get("header_offset", 0))
        _check_file_size(file, data_offset + sample_count * _get_item_size(dataset.dtypes[0]))


def _get_item_size(dtype_name: str) -> int:
    return 4 if dtype_name == "complex_int16" else np.dtype(dtype_name).itemsize


def _check_file_size(file: Path, expected_bytes: int) -> None:
    if (size := file.stat().st_size) < expected_bytes:
        raise FileFormatError(
            f"cannot be read: {file.name} is truncated, at {size:,} of {expected_bytes:,} bytes"
        )

"""Discovery of input rasters, and dispatch of each to the source of its format.

GDAL, tifffile and the container libraries are imported only for their own formats, because
importing all of them takes longer than despeckling a small scene.
"""

import logging
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

import numpy as np

from speckle_runner.errors import InputError, ParameterError, ResourceLimitError
from speckle_runner.io.arrays.files import read_npy
from speckle_runner.io.arrays.images import decode_image, is_transparency
from speckle_runner.io.arrays.matlab import MatlabSource
from speckle_runner.io.arrays.source import ArraySource
from speckle_runner.io.files import find_files, make_unique_names
from speckle_runner.io.formats import (
    HDF5_SUFFIXES,
    NETCDF_SUFFIXES,
    PILLOW_SUFFIXES,
    RASTER_SUFFIXES,
    TIFF_SUFFIXES,
    has_header,
    is_medical,
    is_zarr,
)
from speckle_runner.io.medical import open_medical_image
from speckle_runner.io.sentinel1.product import Product, is_listed_product, is_product
from speckle_runner.io.source import BandInfo, Source
from speckle_runner.io.subdatasets import SubdatasetName, is_url, parse_subdataset_name
from speckle_runner.io.urls import redact_urls, restore_url, wrap_url

logger = logging.getLogger(__name__)

# The output is written in full, so a header that declares a larger raster is treated as corrupt.
MAX_SIDE_LENGTH = 500_000
MAX_PIXEL_COUNT = 20 * 10**9


def find_rasters(pattern: str, include_products: bool = False) -> list[Path]:
    """List the rasters of `input=pattern`. A URL or a subdataset name is wrapped in a `Path`."""
    path, subdataset = Path(pattern).expanduser(), parse_subdataset_name(pattern)
    if is_url(pattern):
        return [wrap_url(pattern)]
    if is_zarr(path) or (include_products and path.exists() and is_product(path)):
        return [path.absolute()]
    if subdataset.file != Path(pattern) and not path.exists():
        if not subdataset.file.exists():
            raise ParameterError("input", pattern, f"no such file or directory: {subdataset.file}")
        return [path]
    # A glob that ends in a literal suffix selects files of that type, even an unknown one.
    has_literal_suffix = bool(re.fullmatch(r"\.\w+", path.suffix)) and not path.is_dir()
    return find_files(
        "input",
        pattern,
        RASTER_SUFFIXES,
        lambda file: (
            is_zarr(file)
            or (include_products and is_listed_product(file))
            or (file.is_file() and (has_literal_suffix or has_header(file) or is_medical(file)))
        ),
    )


@contextmanager
def open_raster(
    path: Path, variables: Sequence[str] = (), band_axis: int | None = None
) -> Iterator[Source]:
    """Open a raster in the format that its suffix selects.

    Parameters
    ----------
    path : pathlib.Path
        A file, a Zarr store, a subdataset name or a URL, as returned by `find_rasters`.
    variables : sequence of str, optional
        The variables to select from a NetCDF, HDF5 or Zarr container.
    band_axis : int, optional
        The band axis of an array or a container variable. By default it is inferred.

    Yields
    ------
    Source
        The bands, which can be read until the context exits.
    """
    subdataset = SubdatasetName(path) if path.exists() else parse_subdataset_name(str(path))
    with _open_source(subdataset, variables, band_axis) as source:
        if not isinstance(source, ArraySource):
            _check_size_limits(source.shape)
        source.file_stem = Path(redact_urls(str(subdataset.file))).stem
        logger.debug("opened %d bands of shape %s", source.band_count, source.shape)
        yield source


def _open_source(
    subdataset: SubdatasetName, variables: Sequence[str], band_axis: int | None
) -> AbstractContextManager[Source]:
    path, suffix = subdataset.file, subdataset.file.suffix.lower()
    if not is_url(str(path)):
        if suffix == ".npy":
            return nullcontext(ArraySource(lambda: read_npy(path), band_axis=band_axis))
        if suffix == ".mat":
            return nullcontext(MatlabSource(path, variables, band_axis))
        if _is_container(path):
            from speckle_runner.io.containers.source import open_container

            return open_container(path, variables, band_axis, subdataset.variable)
    if band_axis is not None:
        raise ParameterError(
            "task.band_axis", band_axis, "applies only to arrays; this format defines its bands"
        )
    if is_url(str(path)):
        from speckle_runner.io.gdal.remote import open_remote_geotiff

        return open_remote_geotiff(restore_url(path))
    reject_sentinel_product(path)
    if is_medical(path):
        return open_medical_image(path)
    if suffix in TIFF_SUFFIXES:
        from speckle_runner.io.gdal.tiff_source import open_tiff

        return open_tiff(path, subdataset.page)
    if suffix == ".dim":
        from speckle_runner.io.gdal.dimap import open_dimap

        return open_dimap(path)
    if suffix in PILLOW_SUFFIXES and not _is_georeferenced(path):
        return nullcontext(_build_image_source(path))
    return _open_gdal_source(path)


def split_frequency_grids(path: Path, variables: Sequence[str]) -> dict[str, Path]:
    """Map each grid of a NISAR product that has several to its subdataset name; else return {}."""
    if not (path.suffix.lower() in HDF5_SUFFIXES and path.is_file()):
        return {}
    from speckle_runner.io.containers.source import list_frequency_groups

    with suppress(InputError):  # An unreadable file fails later, without affecting the others.
        if len(groups := list_frequency_groups(path, variables)) > 1:
            names = make_unique_names([Path("/", group) for group in groups])
            return {n: Path(f'HDF5:"{path}":{g}') for n, g in zip(names, groups, strict=True)}
    return {}


def _is_container(path: Path) -> bool:
    return path.suffix.lower() in (*NETCDF_SUFFIXES, *HDF5_SUFFIXES) or is_zarr(path)


@contextmanager
def _open_gdal_source(path: Path) -> Iterator[Source]:
    from speckle_runner.io.gdal.open import open_dataset
    from speckle_runner.io.gdal.source import build_gdal_source

    with open_dataset(path) as dataset:
        yield build_gdal_source(dataset, path)


def _find_sidecars(image_path: Path) -> list[Path]:
    """List an image's `.aux.xml` and its world file, under any name that GIS programs use."""
    suffix = image_path.suffix
    world_suffixes = (f"{suffix[:2]}{suffix[-1]}w", f"{suffix}w", ".wld")
    world_files = [
        image_path.with_suffix(convert_case(world_suffix))
        for world_suffix in world_suffixes
        for convert_case in (str.lower, str.upper)
    ]
    return [file for file in (*world_files, Path(f"{image_path}.aux.xml")) if file.is_file()]


def _is_georeferenced(image_path: Path) -> bool:
    if not _find_sidecars(image_path):
        return False
    from speckle_runner.io.gdal.georeferencing import Georeferencing
    from speckle_runner.io.gdal.open import open_dataset

    with open_dataset(image_path) as dataset:
        return bool(Georeferencing.from_dataset(dataset))


def _build_image_source(path: Path) -> ArraySource:
    """Decode an image with its channels last. Identical colour channels become one band."""
    channels, alpha, _ = decode_image(path)
    dtype, is_grey = channels.dtype, bool((channels == channels[..., :1]).all())
    values = channels[..., :1] if is_grey else channels
    if alpha is not None and not is_transparency(alpha):
        return ArraySource(partial(np.asarray, np.dstack([values, alpha])), dtype, 2)
    if alpha is not None and not alpha.all():
        values = np.where(alpha[..., None] > 0, values, np.float32("nan"))
    if is_grey:
        return ArraySource(lambda: values[..., 0], dtype)
    band_infos = [BandInfo(colour=colour) for colour in ("red", "green", "blue")]
    if alpha is not None:
        values = np.dstack([values, alpha])
        band_infos.append(BandInfo(colour="alpha", is_auxiliary=True))
    return ArraySource(lambda: values, dtype, 2, band_infos)


def _check_size_limits(shape: tuple[int, int]) -> None:
    if max(shape) > MAX_SIDE_LENGTH or math.prod(shape) > MAX_PIXEL_COUNT:
        raise ResourceLimitError(
            f"declares {shape[0]:,} x {shape[1]:,} pixels; the limits are "
            f"{MAX_SIDE_LENGTH:,} per side and {MAX_PIXEL_COUNT:,} in total"
        )


def list_dependent_files(path: Path) -> list[Path]:
    """List `path` and every file that is read with it: sidecars, chunks and VRT sources."""
    files = [path]
    if not is_url(str(path)):
        file = path if path.exists() else parse_subdataset_name(str(path)).file
        # A file that cannot be opened either has no dependencies or fails later, in its reader.
        with suppress(InputError, OSError):
            files += [file, *_list_dependencies(file)]
    return list(dict.fromkeys(files))


def _list_dependencies(path: Path) -> list[Path]:
    if is_product(path):
        return Product(path).list_files()
    suffix = path.suffix.lower()
    if _is_container(path) or is_medical(path) or suffix in (".npy", ".csv", ".mat"):
        return sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else []
    if suffix in PILLOW_SUFFIXES and not _find_sidecars(path):
        return []
    if suffix == ".dim":
        from speckle_runner.io.gdal.dimap import list_dimap_files

        return list_dimap_files(path)
    from speckle_runner.io.gdal.georeferencing import find_projection_file
    from speckle_runner.io.gdal.open import list_referenced_files, open_dataset

    files = []
    for file in (path, *list_referenced_files(path)):
        files.append(file)
        if file.suffix.lower() == ".zarr":
            files += _list_dependencies(file)
        with suppress(InputError), open_dataset(file) as dataset:
            # Viewers create overviews, which are never read here.
            sidecars = [*map(Path, dataset.files), find_projection_file(file) or file]
            files += [other for other in sidecars if other.suffix != ".ovr" and other.is_file()]
    return list(
        {file.resolve(): file for file in files if file.resolve() != path.resolve()}.values()
    )


def reject_sentinel_product(path: Path) -> None:
    """Raise for a SAFE product, in a task that requires co-registered or geocoded rasters."""
    if path.exists() and is_product(path):
        raise ParameterError(
            "input",
            path,
            "is a Sentinel-1 product or an archive, which only task=sar reads; other tasks "
            "require co-registered rasters",
        )

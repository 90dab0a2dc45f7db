"""Zarr stores of formats 2 and 3, read and written with the zarr library."""

import posixpath
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import zarr

from speckle_runner.errors import FileFormatError
from speckle_runner.io.containers.variables import (
    Attributes,
    ContainerStore,
    Variable,
    VariableFactory,
    list_ancestors,
)
from speckle_runner.io.files import wrap_read_errors

DIMENSIONS_KEY = "_ARRAY_DIMENSIONS"
"""The attribute in which xarray stores dimension names in format 2."""
CHUNK_SIDE = 512
"""A square float32 chunk of this side is one megabyte."""


@contextmanager
def _open_writer(
    zarr_format: Literal[2, 3], path: Path, groups: Mapping[str, Attributes]
) -> Iterator[VariableFactory]:
    def create_variable(
        variable: Variable, shape: tuple[int, ...], result_type: type | None
    ) -> Any:
        source = variable.data
        chunks = [max(1, min(lengths)) for lengths in zip(shape, source.chunks, strict=True)]
        if result_type:  # A result is written one band at a time.
            longest_axes = np.argsort(shape, kind="stable")[-2:]
            chunks = [
                min(length, CHUNK_SIDE) if axis in longest_axes else 1
                for axis, length in enumerate(shape)
            ]
        return zarr.create_array(
            path,
            name=variable.path if groups else None,
            shape=shape,
            dtype=result_type or source.metadata.dtype,
            chunks=tuple(chunks),
            fill_value=np.nan if result_type else source.metadata.fill_value,
            attributes=dict(variable.attrs),
            dimension_names=getattr(source.metadata, "dimension_names", None),
            zarr_format=zarr_format,
        )

    for name, attrs in groups.items():
        zarr.create_group(path, path=name, zarr_format=zarr_format, attributes=dict(attrs))
    yield create_variable
    if groups:
        zarr.consolidate_metadata(path)


def _read_attributes(node: "zarr.Group | zarr.Array[Any]") -> Attributes:
    # netCDF-C's own attributes repeat the shapes and types, which a result changes.
    return {key: node.attrs[key] for key in node.attrs if not key.lower().startswith("_nczarr")}


def _list_dimensions(array: "zarr.Array[Any]") -> list[tuple[str, int]]:
    names: Any = getattr(array.metadata, "dimension_names", None) or array.attrs.get(DIMENSIONS_KEY)
    return list(zip(names or [""] * array.ndim, array.shape, strict=True))


def _build_variables(arrays: Mapping[str, "zarr.Array[Any]"]) -> Iterator[Variable]:
    dimensions = {
        (posixpath.dirname(path), name, length)
        for path, array in arrays.items()
        for name, length in _list_dimensions(array)
    }

    def resolve_dimension(group: str, name: str, length: int) -> str:
        """Return the path of the nearest coordinate, or else that in the outermost group."""
        groups = [
            parent for parent in list_ancestors(group) if (parent, name, length) in dimensions
        ]
        paths = [posixpath.join(parent, name) for parent in groups]
        return next((path for path in paths if path in arrays), paths[-1])

    for path, array in arrays.items():
        metadata = array.metadata.to_dict()
        if re.search("pickle", str([metadata[key] for key in metadata if key != "attributes"])):
            raise FileFormatError(
                f"{path} is stored as a pickle, which could execute arbitrary code"
            )
        dims = tuple(
            resolve_dimension(posixpath.dirname(path), name, length) if name else ""
            for name, length in _list_dimensions(array)
        )
        # Zero is the default fill value, and means nodata only in xarray's use of format 2.
        fill_value = array.metadata.fill_value if array.dtype.kind in "iufc" else None
        is_nodata = fill_value or (
            DIMENSIONS_KEY in array.attrs and array.metadata.zarr_format == 2
        )
        yield Variable(
            path, array, dims, _read_attributes(array), fill_value if is_nodata else None
        )


@contextmanager
def open_store(path: Path) -> Iterator[ContainerStore]:
    """Open a Zarr group, or a single array that is named by the stem of `path`."""
    with warnings.catch_warnings():  # They concern features that the specification lacks.
        warnings.filterwarnings("ignore", module="zarr")
        warnings.simplefilter("ignore", zarr.errors.ZarrUserWarning)
        warnings.simplefilter("ignore", zarr.errors.ZarrFutureWarning)
        with wrap_read_errors(path, "Zarr"):
            root = zarr.open(path.absolute(), mode="r")
            nodes = {path.stem: root}
            if isinstance(root, zarr.Group):
                nodes = {"": root, **dict(sorted(root.members(max_depth=None)))}
            arrays = {name: node for name, node in nodes.items() if isinstance(node, zarr.Array)}
            groups = {name: _read_attributes(nodes[name]) for name in nodes if name not in arrays}
            variables = {variable.path: variable for variable in _build_variables(arrays)}
        yield ContainerStore(
            variables, groups, ".zarr", partial(_open_writer, root.metadata.zarr_format)
        )

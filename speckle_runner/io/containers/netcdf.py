"""Classic NetCDF and NetCDF-4 files, read and written with the netCDF4 library."""

# `netCDF4.Variable` is generic only in its type stubs.
from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np

from speckle_runner.errors import FileFormatError
from speckle_runner.io.containers.hdf5 import check_self_contained
from speckle_runner.io.containers.variables import (
    CACHE_BYTES,
    ArrayIndex,
    Attributes,
    ContainerStore,
    Variable,
    VariableFactory,
)
from speckle_runner.io.files import wrap_read_errors


@contextmanager
def _open_writer(path: Path, groups: Mapping[str, Attributes]) -> Iterator[VariableFactory]:
    with netCDF4.Dataset(path, "w") as root:
        root.set_fill_off()  # Every value is written, so prefilling is redundant.
        for name, attrs in groups.items():
            _get_or_create_group(root, name).setncatts(attrs)
        yield partial(_create_variable, root)


def _create_variable(
    root: netCDF4.Dataset, variable: Variable, shape: tuple[int, ...], result_type: type | None
) -> Any:
    group, dims = _get_or_create_group(root, variable.group), []
    for dim, length in zip(variable.dims, shape, strict=True):
        group_path, _, name = dim.rpartition("/")
        dim_group = _get_or_create_group(root, group_path)
        if name not in dim_group.dimensions:
            dim_group.createDimension(name, length)
        dims.append(dim_group.dimensions[name])
    attrs = dict(variable.attrs)
    datatype, fill_value = _copy_datatype(group, variable.data), attrs.pop("_FillValue", None)
    if result_type is np.complex64:
        compound = np.dtype([(field, "f4") for field in datatype.dtype.names])
        name = datatype.name if datatype.dtype == compound else "complex64"
        datatype = group.cmptypes.get(name) or group.createCompoundType(compound, name)
    elif result_type:
        datatype, fill_value = result_type, np.nan
    array = group.createVariable(variable.name, datatype, dims, fill_value=fill_value)
    array.set_auto_maskandscale(False)
    array.set_auto_chartostring(False)
    array.setncatts(attrs)
    return _ComplexArrayAdapter(array) if result_type is np.complex64 else array


class _ComplexArrayAdapter:
    """Writes complex values as a compound of two floats, because NetCDF has no complex type."""

    def __init__(self, target: netCDF4.Variable[Any]) -> None:
        self.target = target

    def __setitem__(self, index: ArrayIndex, values: np.ndarray) -> None:
        self.target[index] = np.ascontiguousarray(values, np.complex64).view(self.target.dtype)


def _build_variable(array: netCDF4.Variable[Any]) -> Variable:
    if isinstance(chunk_shape := array.chunking(), list) and array.dtype is not str:
        # A chunk that is larger than the cache would be decoded again for every window.
        array.set_var_chunk_cache(max(CACHE_BYTES, math.prod(chunk_shape) * array.dtype.itemsize))
    # Every type has a default fill value, but it is valid in a byte and as `_Unsigned` data.
    attrs, dims = _read_attributes(array), tuple(map(_get_path, array.get_dims()))
    type_code = array.dtype.str[1:] if isinstance(array.datatype, np.dtype) else ""
    has_default = type_code not in ("i1", "u1") and "_Unsigned" not in attrs
    fill_value = netCDF4.default_fillvals.get(type_code) if has_default else None
    return Variable(_get_path(array), array, dims, attrs, fill_value)


def _copy_datatype(group: netCDF4.Dataset, array: netCDF4.Variable[Any]) -> Any:
    """Return the datatype of `array` for use in `group`, declaring a user-defined type there."""
    datatype = array.datatype
    if array.dtype is str or isinstance(datatype, np.dtype):
        return array.dtype if array.dtype is str else array.dtype.newbyteorder("=")
    if declared := (group.cmptypes | group.vltypes | group.enumtypes).get(datatype.name):
        return declared
    if isinstance(datatype, netCDF4.EnumType):
        return group.createEnumType(datatype.dtype, datatype.name, datatype.enum_dict)
    if isinstance(datatype, netCDF4.CompoundType):
        return group.createCompoundType(datatype.dtype, datatype.name)
    return group.createVLType(datatype.dtype, datatype.name)


def _walk_groups(group: netCDF4.Dataset) -> Iterator[netCDF4.Dataset]:
    yield group
    for child in group.groups.values():
        yield from _walk_groups(child)


def _get_or_create_group(root: netCDF4.Dataset, path: str) -> netCDF4.Dataset:
    return root.createGroup(path) if path.strip("/") else root


def _get_path(item: netCDF4.Variable[Any] | netCDF4.Dimension) -> str:
    return f"{item.group().path}/{item.name}".lstrip("/")


def _read_attributes(item: netCDF4.Variable[Any] | netCDF4.Dataset) -> Attributes:
    return {key: item.getncattr(key) for key in item.ncattrs()}


def _check_not_truncated(path: Path, variables: Iterable[Variable], data_model: str) -> None:
    """Reject a truncated classic file, which netCDF4 pads with zeros. HDF5 has its own check."""
    if not data_model.startswith("NETCDF3"):
        return
    file_size = path.stat().st_size
    is_complete = file_size > sum(
        math.prod(variable.shape) * variable.dtype.itemsize for variable in variables
    )
    if is_complete and data_model != "NETCDF3_64BIT_DATA":
        from scipy.io import netcdf_file  # It maps every variable, and so detects a missing byte.

        try:
            with warnings.catch_warnings(action="ignore"):
                netcdf_file(path, mmap=True).close()
        except (ValueError, TypeError):
            is_complete = False
    if not is_complete:
        raise FileFormatError(f"cannot be read: it is truncated, at {file_size:,} bytes")


@contextmanager
def open_store(path: Path) -> Iterator[ContainerStore]:
    """Open a NetCDF file for the duration of the context. Its result is NetCDF-4."""
    check_self_contained(path)
    with ExitStack() as stack:
        with wrap_read_errors(path, "NetCDF"):
            root = stack.enter_context(netCDF4.Dataset(path.absolute()))
            root.set_auto_maskandscale(False)
            root.set_auto_chartostring(False)
            groups = {
                group.path.strip("/"): _read_attributes(group) for group in _walk_groups(root)
            }
            arrays = (array for group in _walk_groups(root) for array in group.variables.values())
            variables = {variable.path: variable for variable in map(_build_variable, arrays)}
            _check_not_truncated(path, variables.values(), root.data_model)
        yield ContainerStore(variables, groups, ".nc", _open_writer)

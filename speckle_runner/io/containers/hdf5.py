"""HDF5 files, read and written with h5py."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import h5py

from speckle_runner.errors import FileFormatError
from speckle_runner.io.containers.variables import (
    CACHE_BYTES,
    Attributes,
    ContainerStore,
    Variable,
    VariableFactory,
    to_text,
)
from speckle_runner.io.files import wrap_read_errors

SCALE_ATTRIBUTES = ("CLASS", "NAME", "DIMENSION_LIST", "REFERENCE_LIST")
"""HDF5's dimension scale attributes, whose object references are valid only within one file."""

type Link = h5py.HardLink | h5py.SoftLink | h5py.ExternalLink


def check_self_contained(path: Path) -> None:
    """Reject an HDF5 or NetCDF-4 file that references data in another file."""
    if not h5py.is_hdf5(path):
        return
    with wrap_read_errors(path, "HDF5"), h5py.File(path) as file:
        for name, link in _list_links(file).items():
            is_external = isinstance(link, h5py.ExternalLink)
            if isinstance(link, h5py.HardLink) and isinstance(item := file[name], h5py.Dataset):
                sources = item.virtual_sources() if item.is_virtual else []
                is_external = bool(item.external) or any(s.file_name != "." for s in sources)
            if is_external:
                raise FileFormatError(f"{name} references data in another file; pass that file")


def _list_links(file: h5py.File) -> dict[str, Link]:
    links: dict[str, Link] = {}
    file.visititems_links(links.__setitem__)
    return links


@contextmanager
def _open_writer(
    soft_links: Mapping[str, Link], path: Path, groups: Mapping[str, Attributes]
) -> Iterator[VariableFactory]:
    dims: dict[str, tuple[str, ...]] = {}

    def create_variable(
        variable: Variable, shape: tuple[int, ...], result_type: type | None
    ) -> Any:
        dtype, fill_value = variable.data.dtype, variable.default_fill_value
        dataset = file.create_dataset(
            variable.path,
            shape,
            result_type or dtype,
            fillvalue=None if result_type else fill_value,
        )
        dataset.attrs.update(variable.attrs)
        if result_type:
            dataset.attrs["_FillValue"] = result_type("nan")
        if variable.data.is_scale:
            dataset.make_scale(to_text(variable.data.attrs.get("NAME", "")))
        dims[variable.path] = variable.dims
        return dataset

    # Attributes of more than 64 KiB require the file format of HDF5 1.8.
    with h5py.File(path, "w", libver="v108") as file:
        for name, attrs in groups.items():
            file.require_group(f"/{name}").attrs.update(attrs)
        yield create_variable
        for name in dims:
            for axis, dim in enumerate(dims[name]):
                if dim != name and dim in dims:
                    file[name].dims[axis].attach_scale(file[dim])
        file.update({n: link for n, link in soft_links.items() if n.rpartition("/")[0] in groups})


def _get_dims(dataset: h5py.Dataset) -> tuple[str, ...]:
    if dataset.is_scale and dataset.ndim == 1:
        return (dataset.name.lstrip("/"),)
    return tuple(dim[0].name.lstrip("/") if len(dim) else "" for dim in dataset.dims)


def _get_fill_value(dataset: h5py.Dataset) -> object:
    return (dataset.fillvalue or None) if dataset.dtype.kind in "iufc" else None


def _read_attributes(item: h5py.HLObject) -> Attributes:
    attrs = {key: item.attrs[key] for key in item.attrs if key not in SCALE_ATTRIBUTES}
    return {key: value for key, value in attrs.items() if not isinstance(value, h5py.Reference)}


@contextmanager
def open_store(path: Path) -> Iterator[ContainerStore]:
    """Open an HDF5 file. A dimension has a name only if a dimension scale is attached to it."""
    check_self_contained(path)
    with ExitStack() as stack:
        with wrap_read_errors(path, "HDF5"):
            file = stack.enter_context(h5py.File(path, rdcc_nbytes=CACHE_BYTES))
            links = _list_links(file)
            soft_links = {n: link for n, link in links.items() if isinstance(link, h5py.SoftLink)}
            items = {"": file} | {name: file[name] for name in links if name not in soft_links}
            groups = {n: _read_attributes(g) for n, g in items.items() if isinstance(g, h5py.Group)}
            variables = {
                name: Variable(
                    name, item, _get_dims(item), _read_attributes(item), _get_fill_value(item)
                )
                for name, item in items.items()
                if isinstance(item, h5py.Dataset)
                and item.shape is not None
                and not h5py.check_ref_dtype(item.dtype)
            }
        yield ContainerStore(variables, groups, ".h5", partial(_open_writer, soft_links))

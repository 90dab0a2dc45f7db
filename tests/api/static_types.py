"""The return types of the API's overloads. Only mypy reads this module; nothing calls it."""

from typing import assert_type

import xarray as xr
from torch import Tensor

import speckle_runner as sr
from speckle_runner.api.types import Array, Output


def check_array_types(array: Array, is_full: bool) -> None:
    assert_type(sr.simulate(array, sr.Sar()), Array)
    assert_type(sr.reconstruct(sr.simulate(array, sr.Ormm()), sr.DipM3()), Array)
    assert_type(sr.reconstruct({"y": array, "image_shape": (8, 8), "order": "C"}), Array)
    assert_type(sr.despeckle(array, domain="db", looks=4), Array)
    assert_type(sr.despeckle(array, full=True), sr.Result[Array])
    assert_type(sr.despeckle_series([array, array]), Array)
    assert_type(sr.despeckle_covariance(array, reference=array), sr.Result[Array])
    assert_type(sr.restore(array, uncertainty=True).intervals, Array | None)
    assert_type(sr.restore(array, full=is_full), Output)


def check_tensor_types(tensor: Tensor) -> None:
    assert_type(sr.simulate(tensor, sr.Holography()), dict[str, Tensor])
    assert_type(sr.reconstruct(sr.simulate(tensor, sr.Ormm()), full=True), sr.Result[Tensor])
    assert_type(sr.despeckle(tensor, device=tensor.device), Tensor)
    assert_type(sr.restore(tensor, kernel=[1, 1], reference=tensor).estimate, Tensor)


def check_xarray_types(data_array: xr.DataArray, dataset: xr.Dataset) -> None:
    assert_type(sr.despeckle(data_array), xr.DataArray)
    assert_type(sr.despeckle_series(dataset, variables=["VV"]), xr.Dataset)
    assert_type(sr.despeckle_series(dataset, uncertainty=True), sr.Result[xr.Dataset])

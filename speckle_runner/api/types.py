"""Types that the signatures of the API share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import numpy.typing as npt
import torch

from speckle_runner.api.result import Result
from speckle_runner.settings.base import SolverSettings

if TYPE_CHECKING:
    import xarray as xr

type Array = npt.NDArray[Any]
type ArrayInput = npt.ArrayLike | torch.Tensor | Sequence[torch.Tensor]
type XarrayObject = xr.DataArray | xr.Dataset
type Output = Array | torch.Tensor | Result[Any]
type SceneOutput = Output | XarrayObject
type Device = str | torch.device
type Solver = str | SolverSettings


class ExecutionOptions(TypedDict, total=False):
    """The keywords that every solving function accepts."""

    device: Device
    seed: int


class ResultOptions(TypedDict, total=False):
    """The keywords that add scores or iterates to a `Result`."""

    reference: ArrayInput | None
    regions: ArrayInput | None
    save_iterates: Sequence[int]

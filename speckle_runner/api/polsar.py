"""Despeckling of polarimetric covariance matrices."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, Unpack, overload

import numpy as np
from torch import Tensor

from speckle_runner.api.call import PreparedInput, Request
from speckle_runner.api.result import Result
from speckle_runner.api.types import Array, ArrayInput, Device, ExecutionOptions, Output, Solver
from speckle_runner.api.validation import (
    resolve_solver,
    to_numeric_array,
    to_optional_list,
    validate_arguments,
)
from speckle_runner.io.polsar.arrays import MatrixLayout
from speckle_runner.io.polsar.source import wrap_matrix_array
from speckle_runner.preprocessing.band_reader import get_selected_window
from speckle_runner.settings.polsar import Polsar
from speckle_runner.tasks.polsar.task import build_scene


class CovarianceOptions(ExecutionOptions, total=False):
    """The keywords of `despeckle_covariance` that do not affect its return type."""

    looks: float | None
    nodata: float | None
    window: Sequence[int] | None


@overload
def despeckle_covariance[T: (Array, Tensor)](
    matrices: T | Sequence[Any], solver: Solver = ..., **options: Unpack[CovarianceOptions]
) -> T: ...
@overload
def despeckle_covariance[T: (Array, Tensor)](
    matrices: T | Sequence[Any],
    solver: Solver = ...,
    *,
    full: Literal[True],
    reference: ArrayInput | None = ...,
    **options: Unpack[CovarianceOptions],
) -> Result[T]: ...
@overload
def despeckle_covariance[T: (Array, Tensor)](
    matrices: T | Sequence[Any],
    solver: Solver = ...,
    *,
    reference: ArrayInput,
    **options: Unpack[CovarianceOptions],
) -> Result[T]: ...
@overload
def despeckle_covariance(
    matrices: ArrayInput,
    solver: Solver = ...,
    *,
    full: bool = ...,
    reference: ArrayInput | None = ...,
    **options: Unpack[CovarianceOptions],
) -> Output: ...
@validate_arguments
def despeckle_covariance(
    matrices: ArrayInput,
    solver: Solver = "wishart",
    *,
    looks: float | None = None,
    nodata: float | None = None,
    window: Sequence[int] | None = None,
    device: Device = "auto",
    seed: int = 0,
    full: bool = False,
    reference: ArrayInput | None = None,
) -> Output:
    """Despeckle an image of polarimetric covariance matrices.

    Each pixel is a sample covariance C = (1/L) Σ k kᴴ of L scattering vectors k, so L·C follows a
    complex Wishart distribution. The estimate is the expected value of C.

    Parameters
    ----------
    matrices : array or tensor of shape (height, width, p, p) or (p, p, height, width)
        Hermitian matrices in any basis, in linear power units, with p from 2 to 4. A fifth, leading
        axis is a batch axis. Complex channels k of shape (height, width, p) or (p, height, width)
        are converted to their covariance. NaN, a mask or a zero matrix marks nodata.
    solver : str or SolverSettings, default "wishart"
        "wishart" or "boxcar", by name or as settings such as `Boxcar(window=7)`.
    looks : float, optional
        The number of looks L, at least 1. Estimated by default.
    nodata : float, optional
        A fill value that marks nodata.
    window : sequence of int, optional
        The pixels to process and return: (column, row, width, height).
    device : str or torch.device, default "auto"
        "cpu", "cuda" or "cuda:N". "auto" selects the GPU of a CUDA tensor, or else any available
        GPU, or else the CPU.
    seed : int, default 0
        Seed of the solver's random numbers, from 0 to 2³² - 1.
    full : bool, default False
        Return a `Result`.
    reference : array or tensor of shape (..., height, width), optional
        Return a `Result` with scores against this ground truth in [0, 1]: the square root of the
        span, which is the trace of the matrix.

    Returns
    -------
    array, tensor or Result
        The matrices in complex64, in the basis and the units of the input.

    Raises
    ------
    InputError
        If `matrices` does not hold covariance matrices or channels, or a keyword is invalid.

    Examples
    --------
    >>> import numpy as np
    >>> import speckle_runner as sr
    >>> matrices = sr.simulate(np.full((32, 32), 0.5), sr.Polsar(L=4))
    >>> sr.despeckle_covariance(matrices, "boxcar", looks=4).shape
    (32, 32, 3, 3)
    """
    settings = resolve_solver(solver, "polsar", "despeckle_covariance()")
    task = Polsar(looks, nodata=nodata, window=to_optional_list(window))
    request = Request(settings, device, seed, full, False, reference, ())
    values = to_numeric_array(matrices, range(3, 6), "matrices")

    def prepare_input(item: np.ndarray) -> PreparedInput:
        source = wrap_matrix_array(lambda: item, nodata, partial(get_selected_window, task))
        layout = MatrixLayout.from_array(item)._replace(shape=source.shape)
        return PreparedInput(build_scene(source, task), layout)

    return request.run(matrices, values, values.ndim - 4, prepare_input)

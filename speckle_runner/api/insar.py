"""Estimation of the interferometric phase and coherence of pairs and stacks."""

from collections.abc import Sequence
from dataclasses import replace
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
from speckle_runner.io.arrays.source import ArrayLayout, ArraySource
from speckle_runner.settings.insar import Insar
from speckle_runner.tasks.insar.task import build_scene


class InterferogramOptions(ExecutionOptions, total=False):
    """The keywords of `filter_interferogram` that do not affect its return type."""

    nodata: float | None
    window: Sequence[int] | None


@overload
def filter_interferogram[T: (Array, Tensor)](
    images: T | Sequence[Any], solver: Solver = ..., **options: Unpack[InterferogramOptions]
) -> T: ...
@overload
def filter_interferogram[T: (Array, Tensor)](
    images: T | Sequence[Any],
    solver: Solver = ...,
    *,
    full: Literal[True],
    **options: Unpack[InterferogramOptions],
) -> Result[T]: ...
@overload
def filter_interferogram(
    images: ArrayInput,
    solver: Solver = ...,
    *,
    full: bool = ...,
    **options: Unpack[InterferogramOptions],
) -> Output: ...
@validate_arguments
def filter_interferogram(
    images: ArrayInput,
    solver: Solver = "fringe",
    *,
    nodata: float | None = None,
    window: Sequence[int] | None = None,
    device: Device = "auto",
    seed: int = 0,
    full: bool = False,
) -> Output:
    """Estimate the phase and the coherence of co-registered complex images z.

    The complex coherence of z₀ with z_k is E[z₀ conj(z_k)] / √(E|z₀|² E|z_k|²). Its angle is the
    filtered phase. With more than two images, the phases are linked by using all pairs.

    Parameters
    ----------
    images : complex array or tensor of shape (N, height, width)
        From 2 to 64 single-look images, in time order. A fourth, leading axis is a batch axis. NaN,
        a mask or a run of zeros marks nodata.
    solver : str or SolverSettings, default "fringe"
        "fringe", "goldstein", "boxcar" or "emi", by name or as settings such as `Emi(window=11)`.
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
        Return a `Result`. Its `layers` have `coherence`, and the despeckled `amplitude` of a pair
        or the `temporal_coherence` of a stack.

    Returns
    -------
    array, tensor or Result
        The complex coherence in complex64, of shape (height, width) for a pair. For a stack it has
        the shape (N, height, width), and plane k relates z₀ to z_k.

    Raises
    ------
    InputError
        If `images` is real-valued or has no coherence anywhere, or a keyword is invalid.

    Examples
    --------
    >>> import numpy as np
    >>> import speckle_runner as sr
    >>> pair = sr.simulate(np.full((32, 32), 0.5), sr.Insar())
    >>> sr.filter_interferogram(pair, "boxcar").shape
    (32, 32)
    """
    settings = resolve_solver(solver, "insar", "filter_interferogram()")
    task = Insar(nodata=nodata, window=to_optional_list(window))
    values = to_numeric_array(images, range(3, 5), "images")

    def prepare_input(item: np.ndarray) -> PreparedInput:
        scene = build_scene({"": ArraySource(lambda: item, band_axis=0)}, task)
        return PreparedInput(scene, ArrayLayout(scene.shape))

    request = Request(settings, device, seed, full, False, None, ())
    output: Any = request.run(images, values, values.ndim - 3, prepare_input)
    planes, is_pair = output.estimate if full else output, values.shape[-3] == 2
    count = planes.shape[-3] // 2
    coherence = planes[..., :count, :, :] + 1j * planes[..., count:-1, :, :]
    coherence = coherence[..., 0, :, :] if is_pair else coherence
    if full:
        last_name = "amplitude" if is_pair else "temporal_coherence"
        layers = {"coherence": abs(coherence).clip(max=1), last_name: planes[..., -1, :, :] * 1}
        coherence = replace(output, estimate=coherence, layers={**output.layers, **layers})
    result: Output = coherence
    return result

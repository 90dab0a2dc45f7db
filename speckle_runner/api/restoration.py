"""Inpainting, deblurring and denoising under multiplicative Gamma noise."""

from collections.abc import Sequence
from typing import Any, Literal, Unpack, overload

import numpy as np
from torch import Tensor

from speckle_runner.api.call import PreparedInput, Request
from speckle_runner.api.result import Result
from speckle_runner.api.types import (
    Array,
    ArrayInput,
    Device,
    ExecutionOptions,
    Output,
    ResultOptions,
    Solver,
)
from speckle_runner.api.validation import (
    check_operator,
    get_batch_shape,
    reject_unused_keys,
    resolve_solver,
    squeeze_batch,
    to_numeric_array,
    validate_arguments,
)
from speckle_runner.errors import InputError
from speckle_runner.operators.adjoint import validate_real_operator
from speckle_runner.operators.base import Operator
from speckle_runner.operators.convolution import Convolution, make_gaussian_kernel
from speckle_runner.settings.tasks import Deblur, Inpainting
from speckle_runner.tasks.restoration import apply_mask, build_case, build_convolution


class RestoreOptions(ExecutionOptions, total=False):
    """The keywords of `restore` that do not affect its return type."""

    kernel: ArrayInput | None
    sigma: float | None
    operator: Operator | None
    mask: ArrayInput | None
    domain: str | None
    looks: float | None
    peak: float


class RestoreResultOptions(RestoreOptions, ResultOptions):
    """The same, for a call that returns a `Result`."""


@overload
def restore[T: (Array, Tensor)](
    measured: T | Sequence[Any], solver: Solver | None = ..., **options: Unpack[RestoreOptions]
) -> T: ...
@overload
def restore[T: (Array, Tensor)](
    measured: T | Sequence[Any],
    solver: Solver | None = ...,
    *,
    full: Literal[True],
    uncertainty: bool = ...,
    **options: Unpack[RestoreResultOptions],
) -> Result[T]: ...
@overload
def restore[T: (Array, Tensor)](
    measured: T | Sequence[Any],
    solver: Solver | None = ...,
    *,
    uncertainty: Literal[True],
    **options: Unpack[RestoreResultOptions],
) -> Result[T]: ...
@overload
def restore[T: (Array, Tensor)](
    measured: T | Sequence[Any],
    solver: Solver | None = ...,
    *,
    reference: ArrayInput,
    save_iterates: Sequence[int] = ...,
    **options: Unpack[RestoreOptions],
) -> Result[T]: ...
@overload
def restore(
    measured: ArrayInput,
    solver: Solver | None = ...,
    *,
    full: bool = ...,
    uncertainty: bool = ...,
    **options: Unpack[RestoreResultOptions],
) -> Output: ...
@validate_arguments
def restore(
    measured: ArrayInput,
    solver: Solver | None = None,
    *,
    kernel: ArrayInput | None = None,
    sigma: float | None = None,
    operator: Operator | None = None,
    mask: ArrayInput | None = None,
    domain: str | None = None,
    looks: float | None = None,
    peak: float = 1.0,
    device: Device = "auto",
    seed: int = 0,
    full: bool = False,
    uncertainty: bool = False,
    reference: ArrayInput | None = None,
    regions: ArrayInput | None = None,
    save_iterates: Sequence[int] = (),
) -> Output:
    """Restore a blurred or incomplete image, or a signal, under multiplicative noise.

    The model is f = (Au) ⊙ η, where u is the intensity and η is Gamma noise with mean 1 and
    variance 1/L. At most one of `kernel`, `sigma` and `operator` defines A, which is otherwise the
    identity.

    Parameters
    ----------
    measured : array or tensor of shape (..., height, width) or (samples,)
        The measurements f. NaN, or the mask of a masked array, marks a missing pixel. Up to two
        leading axes are batch axes.
    solver : str or SolverSettings, optional
        By default "bcd" with `operator`, "bcd_log" for a signal, and otherwise "learned".
    kernel : array or tensor, optional
        A blur kernel, applied with mirrored borders to every image of a batch.
    sigma : float, optional
        Standard deviation of a Gaussian blur, in pixels, in (0, 200].
    operator : Operator, optional
        Any linear operator with non-negative entries. Its adjoint is tested.
    mask : array or tensor of shape (..., height, width), optional
        Zero marks a missing pixel.
    domain : {"intensity", "amplitude", "db", "log"}, optional
        The radiometric domain of `measured` and of the estimate.
    looks : float, optional
        The number of looks L, at least 0.1. Estimated by default.
    peak : float, default 1.0
        The intensity that corresponds to 1 in `reference`.
    device : str or torch.device, default "auto"
        "cpu", "cuda" or "cuda:N". "auto" selects the GPU of a CUDA tensor, or else any available
        GPU, or else the CPU.
    seed : int, default 0
        Seed of the solver's random numbers, from 0 to 2³² - 1.
    full : bool, default False
        Return a `Result`.
    uncertainty : bool, default False
        Return a `Result` with pixelwise 90 % intervals.
    reference : array or tensor, optional
        Return a `Result` with scores against this ground-truth intensity in [0, 1].
    regions : array or tensor, optional
        Return a `Result` with the CNR, generalised CNR and ENL of these labels; see `despeckle`.
    save_iterates : sequence of int, default ()
        Return a `Result` with the iterates of these iterations.

    Returns
    -------
    array, tensor or Result
        The estimate of u in float32, in the domain of `measured`. Its shape is that of `measured`,
        or the input shape of `operator`.

    Raises
    ------
    InputError
        If an argument is invalid or has no effect, or `solver` does not support the problem.

    Warns
    -----
    RuntimeWarning
        If the solver reaches its iteration limit before its tolerance.

    Examples
    --------
    >>> import numpy as np
    >>> import speckle_runner as sr
    >>> incomplete = sr.simulate(np.full((32, 32), 0.5), sr.Inpainting(keep=0.5))
    >>> bool(np.isfinite(sr.restore(incomplete, looks=10)).all())
    True
    """
    values = to_numeric_array(measured, range(1, 5), "measured")
    task = Inpainting(looks, domain, peak)
    unused_keys = {"peak": "without reference"} if reference is None else {}
    reject_unused_keys(task.get_ignored_key_messages() | task.format_ignored_keys(unused_keys))
    batch_shape, is_signal = get_batch_shape(values, 2), values.ndim == 1
    check_operator(operator)
    default_solver = "bcd" if operator else "bcd_log" if is_signal else "learned"
    if kernel is not None or sigma is not None:
        if operator or (kernel is not None and sigma is not None):
            raise InputError("kernel, sigma and operator are mutually exclusive")
        if is_signal:
            raise InputError(f"kernel and sigma require an image, not shape {values.shape}")
        operator = _build_blur(kernel, sigma, values.shape[-2:])
    model = "signal" if is_signal else "inverse"
    settings = resolve_solver(solver or default_solver, model, "restore() on these data")
    request = Request(settings, device, seed, full, uncertainty, reference, save_iterates, regions)
    if operator and not isinstance(operator, Convolution):
        validate_real_operator(operator, request.resolve_device(measured))
    dtype = measured.dtype if isinstance(measured, np.ma.MaskedArray) else values.dtype
    if mask is not None:
        values = apply_mask(values, squeeze_batch(mask, range(1, 5), "mask"), "mask")

    def prepare_input(item: np.ndarray) -> PreparedInput:
        return PreparedInput.from_case(build_case(item, dtype, task, operator))

    return request.run(measured, values, len(batch_shape), prepare_input)


def _build_blur(
    kernel: ArrayInput | None, sigma: float | None, shape: tuple[int, ...]
) -> Convolution:
    if sigma is not None:
        # The settings class validates the range of sigma.
        return Convolution(make_gaussian_kernel(Deblur(sigma=sigma).sigma), shape)
    return build_convolution(squeeze_batch(kernel, range(1, 5), "kernel"), shape)

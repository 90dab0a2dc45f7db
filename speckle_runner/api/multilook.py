"""Reconstruction from multilook and holographic measurements."""

from collections.abc import Mapping, Sequence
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
    convert_measurements,
    resolve_solver,
    to_numeric_array,
    to_optional_list,
    validate_arguments,
)
from speckle_runner.errors import InputError, ParameterError
from speckle_runner.operators.base import Operator
from speckle_runner.settings.tasks import Holography
from speckle_runner.tasks.holography import build_camera_case
from speckle_runner.tasks.holography import build_case as build_holography_case
from speckle_runner.tasks.multilook.measurement_file import build_problem
from speckle_runner.tasks.multilook.task import case_of

type Measurements[T] = Mapping[str, T | Sequence[Any] | float]


class ReconstructOptions(ExecutionOptions, total=False):
    """The keywords of `reconstruct` that do not affect its return type."""

    operator: Operator | None
    sigma_z: float | None
    wavelength: float | None
    pixel_pitch: float | None
    distance: float | None
    phase_shifts: Sequence[float] | None


class ReconstructResultOptions(ReconstructOptions, ResultOptions):
    """The same, for a call that returns a `Result`."""


# The first overload gives dict literals with mixed values a concrete type to be checked against.
# It overlaps the second only for mappings of plain sequences, which do return an array.
@overload
def reconstruct(  # type: ignore[overload-overlap]
    measurements: Measurements[Array], solver: Solver = ..., **options: Unpack[ReconstructOptions]
) -> Array: ...
@overload
def reconstruct[T: (Array, Tensor)](
    measurements: Measurements[T], solver: Solver = ..., **options: Unpack[ReconstructOptions]
) -> T: ...
@overload
def reconstruct[T: (Array, Tensor)](
    measurements: Measurements[T],
    solver: Solver = ...,
    *,
    full: Literal[True],
    uncertainty: bool = ...,
    **options: Unpack[ReconstructResultOptions],
) -> Result[T]: ...
@overload
def reconstruct[T: (Array, Tensor)](
    measurements: Measurements[T],
    solver: Solver = ...,
    *,
    uncertainty: Literal[True],
    **options: Unpack[ReconstructResultOptions],
) -> Result[T]: ...
@overload
def reconstruct[T: (Array, Tensor)](
    measurements: Measurements[T],
    solver: Solver = ...,
    *,
    reference: ArrayInput,
    save_iterates: Sequence[int] = ...,
    **options: Unpack[ReconstructOptions],
) -> Result[T]: ...
@overload
def reconstruct(
    measurements: Mapping[str, object],
    solver: Solver = ...,
    *,
    full: bool = ...,
    uncertainty: bool = ...,
    **options: Unpack[ReconstructResultOptions],
) -> Output: ...
@validate_arguments
def reconstruct(
    measurements: Mapping[str, object],
    solver: Solver = "auto",
    *,
    operator: Operator | None = None,
    sigma_z: float | None = None,
    wavelength: float | None = None,
    pixel_pitch: float | None = None,
    distance: float | None = None,
    phase_shifts: Sequence[float] | None = None,
    device: Device = "auto",
    seed: int = 0,
    full: bool = False,
    uncertainty: bool = False,
    reference: ArrayInput | None = None,
    regions: ArrayInput | None = None,
    save_iterates: Sequence[int] = (),
) -> Output:
    """Reconstruct an amplitude image from multilook measurements.

    Look l of a block is y_l = A diag(x) w_l + z_l, where x is the amplitude, w_l is white Gaussian
    speckle and z_l is additive white Gaussian noise. Complex `y` implies circular complex speckle.

    Parameters
    ----------
    measurements : mapping of str to array or tensor
        The arrays of a multilook file: `y` of shape (blocks, m, L), `A` of shape (m, n) or
        (L, m, n), `image_shape` (height, width), and optionally `order`, `sigma_w` and `sigma_z`.
        A hologram has `y` of shape (L, height, width) and, if known, `aperture` of shape
        (height, width) or (L, height, width). Additional leading axes of `y` are batch axes, whose
        items share A.
    solver : str or SolverSettings, default "auto"
        A multilook solver, by name or as settings such as `DipM3(lam=0.06)`.
    operator : Operator, optional
        A linear operator on the field of the whole image, in place of `A`. `y` then holds its
        outputs, with the looks along the first axis, and has no batch axes.
    sigma_z : float, optional
        Standard deviation of z, in the units of `y`. Overrides the value in `measurements`.
    wavelength, pixel_pitch : float, optional
        In metres. With both, `y` holds a hologram's camera frames, or its complex field on the
        sensor, of shape (height, width) or (frames, height, width). They are focused first.
    distance : float, optional
        The distance of the object from the sensor, in metres. By default it is searched.
    phase_shifts : sequence of float, optional
        The reference's phase, in degrees, in each frame of a phase-shifted set.
    device : str or torch.device, default "auto"
        "cpu", "cuda" or "cuda:N". "auto" selects the GPU of a CUDA tensor, or else any available
        GPU, or else the CPU.
    seed : int, default 0
        Seed of the solver's random numbers, from 0 to 2³² - 1.
    full : bool, default False
        Return a `Result`.
    uncertainty : bool, default False
        Return a `Result` with pixelwise 90 % intervals.
    reference : array or tensor of shape (..., height, width), optional
        Return a `Result` with scores against this ground truth in [0, 1]: the amplitude, or the
        intensity for a hologram.
    regions : array or tensor, optional
        Return a `Result` with the CNR, generalised CNR and ENL of these labels; see `despeckle`.
    save_iterates : sequence of int, default ()
        Return a `Result` with the iterates of these iterations.

    Returns
    -------
    array, tensor or Result
        The amplitude x, of shape (..., height, width) in float32. A tensor if `y` is one.

    Raises
    ------
    InputError
        If an array is missing or invalid, or `solver` does not support these measurements.

    Warns
    -----
    RuntimeWarning
        If the solver reaches its iteration limit before its tolerance.

    Examples
    --------
    >>> import numpy as np
    >>> import speckle_runner as sr
    >>> measurements = sr.simulate(np.full((32, 32), 0.5), sr.Ormm(block=8))
    >>> sr.reconstruct(measurements, "average").shape
    (32, 32)
    """
    settings = resolve_solver(solver, "multilook", "reconstruct()")
    task = Holography(
        sigma_z=sigma_z,
        wavelength=wavelength,
        pixel_pitch=pixel_pitch,
        distance=distance,
        phase_shifts=to_optional_list(phase_shifts),
    )
    request = Request(settings, device, seed, full, uncertainty, reference, save_iterates, regions)
    arrays = convert_measurements(measurements)
    if task.sigma_z is not None:
        arrays["sigma_z"] = np.array(task.sigma_z)
    if "y" not in arrays:
        raise InputError("measurements: the array y is missing")
    check_operator(operator)
    if task.wavelength and operator is not None:
        raise ParameterError("wavelength", wavelength, "cannot be combined with operator")
    is_hologram = operator is None and not {"A", "A_rows"} & arrays.keys()
    build_case = build_holography_case if is_hologram else case_of

    def prepare_input(y: np.ndarray) -> PreparedInput:
        if task.wavelength:
            return PreparedInput.from_case(build_camera_case(arrays | {"y": y}, task))
        return PreparedInput.from_case(build_case(build_problem(arrays | {"y": y}, operator)))

    y = to_numeric_array(np.atleast_1d(arrays["y"]), range(1, 7), "y")
    return request.run(measurements["y"], y, 0 if operator else y.ndim - 3, prepare_input)

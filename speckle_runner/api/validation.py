"""Validation and conversion of the API's arguments: keywords, arrays, tensors and solvers."""

import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import wraps
from types import NoneType, UnionType
from typing import Any, TypeGuard, get_args, get_origin

import numpy as np
import torch

from speckle_runner.api.types import Solver, XarrayObject
from speckle_runner.errors import InputError, ParameterError
from speckle_runner.io.arrays.files import to_dense_array
from speckle_runner.runtime.devices import use_float32_defaults
from speckle_runner.settings.base import SolverSettings
from speckle_runner.settings.run import BUILT_IN_SOLVERS, check_solver_model

# For each scalar annotation: the accepted types, and their description in an error message.
SCALAR_TYPES = {
    bool: ((bool,), "True or False"),
    int: ((int,), "an integer"),
    float: ((int, float), "a number"),
}
KEYWORD_NAMES = {"task.L": "looks"} | {
    f"task.{keyword}": keyword
    for keyword in (
        *("domain", "scale", "nodata", "bands", "variables", "window", "band_axis", "regions"),
        *("check_registration", "kernel", "sigma", "mask", "peak", "sigma_z", "volume"),
        *("wavelength", "pixel_pitch", "distance", "phase_shifts"),
    )
}
"""The API's keyword for each command-line key."""


@contextmanager
def use_keyword_names() -> Iterator[None]:
    """Rewrite an `InputError` to name keywords (`looks`) instead of keys (`task.L`)."""
    try:
        yield
    except InputError as error:
        error.rename_parameters(KEYWORD_NAMES)
        raise


def validate_arguments[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Check each call against the signature of `function`, and name its keywords in errors."""
    signature = inspect.signature(function)
    # If the settings object is an argument, `task.L` is already the Python name.
    rename_errors = nullcontext if "task" in signature.parameters else use_keyword_names

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            names = [
                name + "=" * (parameter.kind is parameter.KEYWORD_ONLY)
                for name, parameter in signature.parameters.items()
            ]
            raise TypeError(
                f"{error}; expected {function.__name__}({', '.join(names)}). "
                "Pass solver parameters in the solver's settings, as in Learned(views=2)"
            ) from None
        for name, value in kwargs.items():
            kwargs[name] = _convert_keyword(name, value, signature.parameters[name].annotation)
        with rename_errors(), use_float32_defaults():
            return function(*args, **kwargs)

    return wrapper


def _convert_keyword(name: str, value: Any, annotation: object) -> object:
    """Convert NumPy and PyTorch scalars to the annotated Python type, and reject other types."""
    expected_type, *alternatives = (
        get_args(annotation) if isinstance(annotation, UnionType) else [annotation]
    )
    is_sequence = get_origin(expected_type) is Sequence
    scalar_type = get_args(expected_type)[0] if is_sequence else expected_type
    if scalar_type not in SCALAR_TYPES or (value is None and NoneType in alternatives):
        return value
    accepted_types, description = SCALAR_TYPES[scalar_type]

    def convert_scalar(item: Any) -> Any:
        item = item.item() if getattr(item, "shape", None) == () else item
        if type(item) not in accepted_types:
            subject = f"each element of {name}" if is_sequence else name
            actual = f"an array of shape {item.shape}" if hasattr(item, "shape") else repr(item)
            raise InputError(f"{subject} must be {description}, not {actual}")
        return item

    if is_sequence and np.iterable(value):
        return [convert_scalar(item) for item in value]
    value = convert_scalar(value)
    # A file's nodata tag is often NaN, which always marks nodata.
    return None if name == "nodata" and not math.isfinite(value) else value


def is_xarray_object(values: object) -> TypeGuard[XarrayObject]:
    """Test for a DataArray or a Dataset without importing xarray, which is optional."""
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(values, xarray.DataArray | xarray.Dataset)


def to_host_array(values: object) -> Any:
    """Convert tensors to arrays and stack lists of masked arrays; return other values as is."""
    if isinstance(values, list | tuple):
        items = [to_host_array(item) for item in values]
        return np.ma.stack(items) if any(map(np.ma.isMaskedArray, items)) else items
    if not isinstance(values, torch.Tensor):
        return values
    # NumPy has no reduced-precision type other than float16.
    if values.dtype == torch.complex32:
        values = values.to(torch.complex64)
    elif values.is_floating_point() and values.itemsize < 4 and values.dtype != torch.float16:
        values = values.float()
    return values.to_dense().numpy(force=True)


def to_numeric_array(values: object, ndim_range: range, name: str) -> np.ndarray:
    """Convert the argument `name` to a non-empty numeric array, with NaN for masked elements."""
    try:
        array = np.asanyarray(to_host_array(values))
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} must be one array or tensor: {error}") from error
    if array.dtype.kind in "SUO" and not array.ndim:
        hint = "; read files with speckle-run input=" * (array.dtype.kind == "U")
        raise InputError(f"{name} must be an array, not {type(values).__name__}{hint}")
    if array.dtype.kind not in "biufc" or array.ndim not in ndim_range or not array.size:
        raise InputError(
            f"{name}: expected numbers along {ndim_range[0]} to {ndim_range[-1]} axes, "
            f"not {array.dtype} of shape {array.shape}"
        )
    return np.asarray(_fill_masked(array))


def _fill_masked(array: Any) -> Any:
    if np.ma.is_masked(array):
        return np.ma.filled(array.astype(np.promote_types(array.dtype, np.float32)), np.nan)
    return array


def squeeze_batch(values: object, ndim_range: range, name: str) -> np.ndarray:
    """Convert to a numeric array, and drop singleton batch axes such as those of (1, 1, H, W)."""
    array = to_numeric_array(values, ndim_range, name)
    return array.reshape(array.shape[-2:]) if math.prod(array.shape[:-2]) == 1 else array


def get_batch_shape(values: np.ndarray, item_ndim: int) -> tuple[int, ...]:
    """Return the lengths of the axes before the last `item_ndim`, and reject colour images."""
    if values.ndim > item_ndim == 2 and values.shape[-1] <= 4:
        raise InputError(
            "expected a greyscale image, or a batch of shape (…, height, width), "
            f"not shape {values.shape}"
        )
    return values.shape[: max(0, values.ndim - item_ndim)]


def convert_scene(scene: object, name: str) -> tuple[np.ndarray, np.dtype]:
    """Return a scene as a numeric array, and its dtype before a mask was replaced with NaN."""
    values = to_numeric_array(scene, range(2, 5), name)
    original = to_host_array(scene) if isinstance(scene, list | tuple) else scene
    return values, original.dtype if isinstance(original, np.ma.MaskedArray) else values.dtype


def convert_measurements(measurements: object) -> dict[str, np.ndarray]:
    """Convert the values of a multilook file's mapping to dense arrays."""
    if not isinstance(measurements, Mapping):
        raise InputError(
            "measurements must be a mapping, such as {'y': y, 'A': A, 'image_shape': (H, W)}, "
            f"not {type(measurements).__name__}"
        )
    return {
        name: to_dense_array(_fill_masked(to_host_array(array)))
        for name, array in measurements.items()
    }


def to_optional_list[T](values: Sequence[T] | None) -> list[T] | None:
    """Convert a sequence or a scalar to the flat list that the settings classes store."""
    return None if values is None else np.asarray(values).ravel().tolist()


def resolve_solver(solver: Solver, model: str, subject: str) -> SolverSettings:
    """Return the settings of `solver`, which must support `model`. Errors name `subject`."""
    if isinstance(solver, str):
        if solver not in BUILT_IN_SOLVERS:
            raise ParameterError("solver", solver, f"must be one of {', '.join(BUILT_IN_SOLVERS)}")
        solver = BUILT_IN_SOLVERS[solver]()
    if not isinstance(solver, SolverSettings):
        raise InputError(
            "solver must be a name, such as 'learned', or settings, such as Learned(views=2) or "
            f"Auto(prior=my_denoiser), not {type(solver).__name__}"
        )
    check_solver_model(solver, model, subject)
    reject_unused_keys(solver.get_ignored_key_messages())
    return solver


def reject_unused_keys(messages: Mapping[str, str]) -> None:
    """Raise `InputError` with `messages`, one for each key that would have no effect."""
    if messages:
        raise InputError("; ".join(messages.values()))


def check_operator(operator: object) -> None:
    """Raise `InputError` unless `operator` is None or has `apply` and `adjoint`."""
    if operator is not None and not all(hasattr(operator, name) for name in ("apply", "adjoint")):
        raise InputError(
            "operator must have apply, adjoint and shape, like FunctionOperator(apply, adjoint, "
            f"shape); received {type(operator).__name__}"
        )

"""Despeckling of radar scenes and time series."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

import numpy as np
from torch import Tensor

from speckle_runner.api.call import PreparedInput, Request, emit_warning
from speckle_runner.api.dask import CubeJob
from speckle_runner.api.result import Result
from speckle_runner.api.types import (
    Array,
    ArrayInput,
    Device,
    ExecutionOptions,
    ResultOptions,
    SceneOutput,
    Solver,
    XarrayObject,
)
from speckle_runner.api.validation import (
    convert_scene,
    is_xarray_object,
    resolve_solver,
    to_optional_list,
    validate_arguments,
)
from speckle_runner.errors import InputError, ParameterError
from speckle_runner.io.arrays.source import MAX_BANDS, ArraySource
from speckle_runner.io.source import BandSelection, Window
from speckle_runner.settings.series import Series
from speckle_runner.settings.tasks import Sar
from speckle_runner.tasks.sar import build_scene
from speckle_runner.tasks.scene import Scene
from speckle_runner.tasks.series.task import build_scene as build_series_scene
from speckle_runner.tasks.series.task import resolve_time_axis
from speckle_runner.tasks.volume import resolve_slice_axis

if TYPE_CHECKING:
    import xarray as xr


class SceneOptions(ExecutionOptions, total=False):
    """The keywords that `despeckle` and `despeckle_series` share."""

    domain: str | None
    looks: float | None
    scale: float
    nodata: float | None
    bands: Sequence[int] | None
    variables: Sequence[str] | None
    window: Sequence[int] | None
    band_axis: int | None


class VolumeOptions(SceneOptions, total=False):
    """The keywords of `despeckle` that do not affect its return type."""

    volume: bool


class VolumeResultOptions(VolumeOptions, ResultOptions):
    """The same, for a call that returns a `Result`."""


class SeriesOptions(SceneOptions, total=False):
    """The keywords of `despeckle_series` that do not affect its return type."""

    check_registration: bool


@overload
def despeckle[T: (Array, Tensor, "xr.DataArray", "xr.Dataset")](
    scene: T | Sequence[Any], solver: Solver = ..., **options: Unpack[VolumeOptions]
) -> T: ...
@overload
def despeckle[T: (Array, Tensor)](
    scene: T | Sequence[Any],
    solver: Solver = ...,
    *,
    full: Literal[True],
    uncertainty: bool = ...,
    **options: Unpack[VolumeResultOptions],
) -> Result[T]: ...
@overload
def despeckle[T: (Array, Tensor, "xr.DataArray", "xr.Dataset")](
    scene: T | Sequence[Any],
    solver: Solver = ...,
    *,
    uncertainty: Literal[True],
    **options: Unpack[VolumeResultOptions],
) -> Result[T]: ...
@overload
def despeckle[T: (Array, Tensor)](
    scene: T | Sequence[Any],
    solver: Solver = ...,
    *,
    reference: ArrayInput,
    save_iterates: Sequence[int] = ...,
    **options: Unpack[VolumeOptions],
) -> Result[T]: ...
@overload
def despeckle(
    scene: ArrayInput | XarrayObject,
    solver: Solver = ...,
    *,
    full: bool = ...,
    uncertainty: bool = ...,
    **options: Unpack[VolumeResultOptions],
) -> SceneOutput: ...
@validate_arguments
def despeckle(
    scene: ArrayInput | XarrayObject,
    solver: Solver = "learned",
    *,
    domain: str | None = None,
    looks: float | None = None,
    scale: float = 1.0,
    nodata: float | None = None,
    bands: Sequence[int] | None = None,
    variables: Sequence[str] | None = None,
    window: Sequence[int] | None = None,
    band_axis: int | None = None,
    volume: bool = False,
    device: Device = "auto",
    seed: int = 0,
    full: bool = False,
    uncertainty: bool = False,
    reference: ArrayInput | None = None,
    regions: ArrayInput | None = None,
    save_iterates: Sequence[int] = (),
) -> SceneOutput:
    """Despeckle each backscatter band of a radar scene.

    The model is f = u ⊙ η, where f is the measured intensity, u is the reflectivity and η is Gamma
    noise with mean 1 and variance 1/L. Bands that are not backscatter pass through unchanged.

    Parameters
    ----------
    scene : array, tensor, xarray.DataArray or xarray.Dataset
        Of shape (height, width), (bands, height, width) or (height, width, bands). NaN, or the
        mask of a masked array, marks nodata. A 4-D tensor is a batch of scenes; all leading axes
        of an array are bands. An xarray object that is backed by dask stays lazy.
    solver : str or SolverSettings, default "learned"
        A solver for radar scenes, by name or as settings such as `Learned(views=2)`.
    domain : {"amplitude", "intensity", "db", "log"}, optional
        The radiometric domain of `scene`. By default it is inferred from the metadata and the
        values; an ambiguous scene is rejected.
    looks : float, optional
        The number of looks L, at least 0.1. Estimated by default.
    scale : float, default 1.0
        The factor that converts stored values to `domain`, such as 0.01 for dB × 100.
    nodata : float, optional
        A fill value that marks nodata.
    bands : sequence of int, optional
        The bands to despeckle and return, numbered from 1. Not for xarray input.
    variables : sequence of str, optional
        The variables of a Dataset to despeckle.
    window : sequence of int, optional
        The pixels to process and return: (column, row, width, height). Not for xarray input.
    band_axis : int, optional
        The axis of the bands, if the shape is ambiguous.
    volume : bool, default False
        Treat the bands as the slices of one volume, and despeckle each with its neighbours.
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
        Return a `Result` with scores against this ground-truth amplitude in [0, 1]: one image, or
        an array in the layout of the input or the estimate.
    regions : array or tensor, optional
        Return a `Result` with the CNR, generalised CNR and ENL of this integer mask of shape
        (height, width), or that of `scene`: 0 is unused, 1 is the background, and each higher label
        is a target.
    save_iterates : sequence of int, default ()
        Return a `Result` with the iterates of these iterations.

    Returns
    -------
    array, tensor, xarray object or Result
        The estimate in float32, with the type, axis order, domain and scale of `scene`.

    Raises
    ------
    InputError
        If `scene` or a keyword is invalid, the domain is ambiguous, or an xarray object is
        combined with `full`, `reference` or `save_iterates`.

    Warns
    -----
    RuntimeWarning
        If no band is backscatter, or the solver reaches its iteration limit before its tolerance.

    Examples
    --------
    >>> import numpy as np
    >>> import speckle_runner as sr
    >>> amplitude = sr.simulate(np.full((64, 64), 0.5), sr.Sar(L=4))
    >>> estimate = sr.despeckle(amplitude, domain="amplitude")
    >>> bool(estimate.std() < amplitude.std())
    True
    """
    settings = resolve_solver(solver, "sar", "despeckle()")
    task = Sar(looks, domain, scale, nodata, band_axis=band_axis, volume=volume)
    task = _apply_selection(task, bands, variables, window)
    request = Request(settings, device, seed, full, uncertainty, reference, save_iterates, regions)
    if is_xarray_object(scene):
        return _run_on_xarray(scene, task, request)
    values, dtype = _convert_plain_scene(scene, task, "scene")
    is_tensor = isinstance(scene, Tensor)
    batch_ndim = int(is_tensor and values.ndim == 4)
    if batch_ndim and band_axis in (0, -4):
        raise ParameterError("band_axis", band_axis, "is the batch axis of a 4-D tensor")
    if band_axis is not None and band_axis > 0:
        band_axis -= batch_ndim

    def prepare_input(item: np.ndarray) -> PreparedInput:
        axis = band_axis
        if axis is None:
            shape = item.shape
            axis = _infer_channel_axis(shape) if is_tensor else resolve_slice_axis(task, shape)
        source = ArraySource(lambda: item, dtype, axis)
        analyzed_scene = build_scene(source, task)
        if not analyzed_scene.groups:
            reasons = analyzed_scene.diagnostics["passed_through"]
            emit_warning(f"nothing was despeckled ({reasons}); see `bands`")
        return _attach_layouts(analyzed_scene, source, task)

    return request.run(scene, values, batch_ndim, prepare_input)


@overload
def despeckle_series[T: (Array, Tensor, "xr.DataArray", "xr.Dataset")](
    dates: T | Sequence[Any], solver: Solver = ..., **options: Unpack[SeriesOptions]
) -> T: ...
@overload
def despeckle_series[T: (Array, Tensor, "xr.DataArray", "xr.Dataset")](
    dates: T | Sequence[Any],
    solver: Solver = ...,
    *,
    full: Literal[True],
    uncertainty: bool = ...,
    reference: ArrayInput | None = ...,
    regions: ArrayInput | None = ...,
    **options: Unpack[SeriesOptions],
) -> Result[T]: ...
@overload
def despeckle_series[T: (Array, Tensor, "xr.DataArray", "xr.Dataset")](
    dates: T | Sequence[Any],
    solver: Solver = ...,
    *,
    uncertainty: Literal[True],
    reference: ArrayInput | None = ...,
    **options: Unpack[SeriesOptions],
) -> Result[T]: ...
@overload
def despeckle_series[T: (Array, Tensor)](
    dates: T | Sequence[Any],
    solver: Solver = ...,
    *,
    reference: ArrayInput,
    **options: Unpack[SeriesOptions],
) -> Result[T]: ...
@overload
def despeckle_series(
    dates: ArrayInput | XarrayObject,
    solver: Solver = ...,
    *,
    full: bool = ...,
    uncertainty: bool = ...,
    reference: ArrayInput | None = ...,
    regions: ArrayInput | None = ...,
    **options: Unpack[SeriesOptions],
) -> SceneOutput: ...
@validate_arguments
def despeckle_series(
    dates: ArrayInput | XarrayObject,
    solver: Solver = "temporal",
    *,
    domain: str | None = None,
    looks: float | None = None,
    scale: float = 1.0,
    nodata: float | None = None,
    bands: Sequence[int] | None = None,
    variables: Sequence[str] | None = None,
    window: Sequence[int] | None = None,
    band_axis: int | None = None,
    check_registration: bool = True,
    device: Device = "auto",
    seed: int = 0,
    full: bool = False,
    uncertainty: bool = False,
    reference: ArrayInput | None = None,
    regions: ArrayInput | None = None,
) -> SceneOutput:
    """Despeckle co-registered acquisitions of one area jointly.

    Acquisition t is f_t = u_t ⊙ η_t, where u_t is its reflectivity and η_t is Gamma noise with mean
    1 and variance 1/L.

    Parameters
    ----------
    dates : array, tensor, xarray.DataArray or xarray.Dataset
        The acquisitions, of shape (dates, height, width), (dates, bands, height, width) or
        (dates, height, width, bands). Each band is a separate series. NaN, or the mask of a masked
        array, marks nodata. An xarray object that is backed by dask stays lazy.
    solver : str or SolverSettings, default "temporal"
        "temporal" or "quegan", by name or as settings.
    domain, looks, scale, nodata, bands, variables, window
        As for `despeckle`. In a 3-D array, `bands` selects acquisitions.
    band_axis : int, optional
        The time axis of a 3-D array, if it is not the first.
    check_registration : bool, default True
        Despeckle separately the acquisitions that are shifted relative to the majority.
    device, seed
        As for `despeckle`.
    full : bool, default False
        Return a `Result`, whose `layers` are the change products, also for an xarray object.
    uncertainty
        As for `despeckle`.
    reference : array or tensor, optional
        Return a `Result` with scores against this ground-truth amplitude in [0, 1]: one image for
        all acquisitions, or an array in the layout of the input or the estimate.
    regions : array or tensor, optional
        Return a `Result` with the CNR, generalised CNR and ENL of this integer mask of shape
        (height, width): 0 is unused, 1 is the background, and each higher label is a target.

    Returns
    -------
    array, tensor, xarray object or Result
        The estimates in float32, with the type, axis order, domain and scale of `dates`.

    Raises
    ------
    InputError
        If no majority of the acquisitions is aligned, and in the cases that `despeckle` lists.

    Examples
    --------
    >>> import numpy as np
    >>> import speckle_runner as sr
    >>> intensities = np.random.default_rng(0).gamma(4, 1 / 4, (6, 64, 64))
    >>> sr.despeckle_series(intensities, "quegan", domain="intensity").shape
    (6, 64, 64)
    """
    settings = resolve_solver(solver, "series", "despeckle_series()")
    task = Series(
        looks, domain, scale, nodata, band_axis=band_axis, check_registration=check_registration
    )
    task = _apply_selection(task, bands, variables, window)
    request = Request(settings, device, seed, full, uncertainty, reference, (), regions)
    if is_xarray_object(dates):
        return _run_on_xarray(dates, task, request)
    values, dtype = _convert_plain_scene(dates, task, "dates")

    def prepare_input(item: np.ndarray) -> PreparedInput:
        source = ArraySource(lambda: item, dtype, resolve_time_axis(task, item.shape))
        return _attach_layouts(build_series_scene({"": source}, task), source, task)

    return request.run(dates, values, 0, prepare_input)


def _apply_selection[T: Sar](
    task: T,
    bands: Sequence[int] | None,
    variables: Sequence[str] | None,
    window: Sequence[int] | None,
) -> T:
    return replace(
        task,
        bands=to_optional_list(bands),
        variables=to_optional_list(variables),
        window=to_optional_list(window),
    )


def _infer_channel_axis(shape: tuple[int, ...]) -> int | None:
    """Assume that a tensor is channels-first, unless only its last axis is short enough."""
    if len(shape) < 3:
        return None
    return 2 if shape[2] <= MAX_BANDS < shape[0] else 0


def _convert_plain_scene(scene: object, task: Sar, name: str) -> tuple[np.ndarray, np.dtype]:
    if task.variables:
        raise ParameterError(
            "variables", task.variables, "requires an xarray Dataset; for an array, use bands"
        )
    return convert_scene(scene, name)


def _attach_layouts(scene: Scene, source: ArraySource, task: Sar) -> PreparedInput:
    """Give the result the layout of `source`, restricted to the bands and pixels of `scene`."""
    band_count = len(scene.groups) + len(scene.derived_bands)
    selection = BandSelection(range(band_count), Window.from_shape(scene.spatial_shape))
    has_all_bands = band_count == source.band_count and not task.bands
    bands = range(band_count) if has_all_bands else [number - 1 for number in task.bands or ()]
    input_layout = source.layout if len(bands) == band_count else None
    return PreparedInput(scene, source.layout.apply_selection(selection), input_layout, bands)


def _run_on_xarray(
    data: XarrayObject, task: Sar, request: Request
) -> XarrayObject | Result[XarrayObject]:
    from speckle_runner.api.xarray import despeckle_xarray

    if task.bands or task.window:
        raise InputError("bands and window require plain arrays; with xarray, use .sel()")
    with_change_layers = request.full and isinstance(task, Series)
    if replace(request, full=request.full and not with_change_layers).needs_record:
        raise InputError(
            "regions, reference, save_iterates and, for a single scene, full require plain "
            "arrays; pass the DataArray's .values"
        )
    job = CubeJob(
        replace(task, variables=None),
        request.solver,
        request.execution_settings,
        request.uncertainty,
        with_change_layers=with_change_layers,
    )
    result = despeckle_xarray(data, job, task.variables)
    return result if request.returns_result else result.estimate

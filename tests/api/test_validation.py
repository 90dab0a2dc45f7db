"""Errors name keywords in Python, and configuration keys on the command line."""

import inspect

import numpy as np
import pytest
import xarray as xr

import speckle_runner as sr
from speckle_runner.api.validation import KEYWORD_NAMES
from speckle_runner.operators import FunctionOperator
from speckle_runner.settings.tasks import Multilook
from tests.support.scenes import REFLECTIVITY, add_speckle

SOLVING_FUNCTIONS = (
    sr.despeckle,
    sr.despeckle_series,
    sr.despeckle_covariance,
    sr.restore,
    sr.reconstruct,
)


@pytest.mark.parametrize(
    ("function", "keyword", "value"),
    [
        (sr.despeckle, "looks", -1),
        (sr.despeckle, "domain", "power"),
        (sr.despeckle, "window", [0, 0, 0, 0]),
        (sr.despeckle_series, "scale", 0),
        (sr.despeckle_covariance, "looks", 0.5),
        (sr.restore, "sigma", 500),
        (sr.reconstruct, "sigma_z", -1),
    ],
)
def test_parameter_error_names_keyword_and_value(function, keyword, value):
    with pytest.raises(sr.ParameterError) as caught:
        function(REFLECTIVITY, **{keyword: value})
    assert (caught.value.parameter, caught.value.value) == (keyword, value)
    assert str(caught.value).startswith(f"{keyword}={value}: must be")


def test_cli_error_names_configuration_key(run_cli):
    assert run_cli("task=sar task.L=-1").stderr.startswith("error: task.L=-1")


@pytest.mark.parametrize("is_lazy", [False, True])
def test_advice_from_lower_layers_names_keyword(rng, is_lazy):
    decibels = xr.DataArray(10 * np.log10(add_speckle(rng)), dims=("y", "x"))
    with pytest.raises(sr.InputError, match=r"[ :]domain=db") as caught:
        sr.despeckle(decibels.chunk() if is_lazy else decibels, "lee", domain="intensity").compute()
    assert "task." not in str(caught.value)


def test_simulate_names_fields_of_its_task_argument():
    with pytest.raises(sr.InputError, match=r"task\.band_axis=0 has no effect"):
        sr.simulate(REFLECTIVITY, sr.Sar(band_axis=0))


def test_every_task_keyword_is_renamed():
    keywords = {name for f in SOLVING_FUNCTIONS for name in inspect.unwrap(f).__kwdefaults__}
    tasks = (Multilook, sr.Holography, sr.Series, sr.Polsar, sr.Insar, sr.Inpainting, sr.Deblur)
    keys = {name for task in tasks for name in vars(task())}
    assert {"task.L": "looks"} | {f"task.{key}": key for key in keys & keywords} == KEYWORD_NAMES


@pytest.mark.parametrize(
    ("adjoint", "message"),
    [
        (lambda y: y + y.roll(1, 0), "not the adjoint"),
        (lambda y: (y + y.roll(-1, 0)) / 2, "not the adjoint"),
        (lambda y: y.ravel(), "must return the shape"),
    ],
)
def test_restore_rejects_wrong_adjoint(image, adjoint, message):
    operator = FunctionOperator(lambda x: x + x.roll(1, 0), adjoint, image.shape)
    with pytest.raises(sr.InputError, match=message):
        sr.restore(image, operator=operator)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (sr.Series(dates=100_000), "task.dates=100000"),
        (sr.Series(dates=10_000), "task.dates=10000 for this image needs"),
        (sr.Polsar(L=100_000), "task.L=100000"),
        (sr.Ormm(block=10**6), "task.block=1000000"),
    ],
)
def test_oversized_simulation_is_rejected(task, message):
    with pytest.raises(sr.InputError, match=message):
        sr.simulate(np.full((2048, 2048), 0.5), task)

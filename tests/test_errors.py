"""The exception classes."""

import copy

import speckle_runner as sr
from speckle_runner import errors


def test_package_exports_every_exception_class():
    classes = {
        name: value
        for name, value in vars(errors).items()
        if isinstance(value, type) and issubclass(value, errors.InputError)
    }
    assert "ParameterError" in classes
    assert classes == {name: getattr(sr, name) for name in classes.keys() & set(sr.__all__)}


def test_rename_parameters_replaces_only_whole_keys():
    error = sr.InputError("task.band_axis=0 in scan.npy contradicts task.band. Set task.L")
    error.rename_parameters({"task.band": "band", "task.L": "looks"})
    assert str(error) == "task.band_axis=0 in scan.npy contradicts band. Set looks"


def test_parameter_error_survives_serialization_with_its_prefix():
    error = sr.ParameterError("task.L", -1, "must be positive").add_prefix("scene.tif")
    restored = copy.deepcopy(error)  # Uses `__reduce__`, as worker processes do.
    assert str(restored) == "scene.tif: task.L=-1: must be positive"
    assert (restored.parameter, restored.value) == ("task.L", -1)

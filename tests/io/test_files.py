from functools import partial
from pathlib import Path

import pytest

from speckle_runner.errors import FileFormatError, ParameterError, ResourceLimitError
from speckle_runner.io.files import find_files, prefix_errors, wrap_read_errors

PATH = Path("scene.tif")


@pytest.mark.parametrize("context", [prefix_errors, partial(wrap_read_errors, format_name="TIFF")])
def test_input_error_is_prefixed_once_and_keeps_its_type_and_attributes(context):
    with pytest.raises(ParameterError) as caught, context(PATH), context(PATH):
        raise ParameterError("task.L", -1, "must be positive")
    assert str(caught.value) == "scene.tif: task.L=-1: must be positive"
    assert (caught.value.parameter, caught.value.value) == ("task.L", -1)


def test_decoder_exception_becomes_file_format_error():
    cause = EOFError("no data")
    with pytest.raises(FileFormatError) as caught, wrap_read_errors(PATH, "TIFF"):
        raise cause
    assert str(caught.value) == "scene.tif: cannot be read as TIFF (no data)"
    assert caught.value.__cause__ is cause


def test_missing_file_error_names_the_parameter_and_its_value():
    with pytest.raises(ParameterError, match="no such file or directory") as caught:
        find_files("input", "scene.tif")
    assert (caught.value.parameter, caught.value.value) == ("input", "scene.tif")


def test_memory_error_is_not_a_format_error():
    with pytest.raises(ResourceLimitError, match="memory"), wrap_read_errors(PATH, "TIFF"):
        raise MemoryError

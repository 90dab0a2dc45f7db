"""The docstrings of the API."""

import doctest
import inspect
import re

import pytest

from speckle_runner import api

FUNCTIONS = [name for name in api.__all__ if inspect.isfunction(getattr(api, name))]


@pytest.mark.parametrize("name", [*FUNCTIONS, "Result"])
def test_docstring_example_runs(name):
    example = doctest.DocTestParser().get_doctest(getattr(api, name).__doc__, {}, name, None, None)
    result = doctest.DocTestRunner(verbose=False).run(example)
    assert result.attempted > 0
    assert result.failed == 0


@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstring_lists_every_parameter_in_order(name):
    function = getattr(api, name)
    section = inspect.getdoc(function).partition("Parameters\n")[2].partition("\nReturns\n")[0]
    documented = ", ".join(re.findall(r"^\w+(?:, \w+)*", section, re.M))
    assert documented == ", ".join(inspect.signature(function).parameters)

from dataclasses import dataclass

import pytest
import torch

from speckle_runner.errors import ParameterError
from speckle_runner.models.gamma import GammaProblem
from speckle_runner.settings.base import SolverSettings
from speckle_runner.solvers.registry import solve


def test_settings_without_solve_method_are_rejected():
    @dataclass
    class Incomplete(SolverSettings):
        name = "incomplete"
        models = ("sar",)

    with pytest.raises(ParameterError, match="solver=incomplete: Incomplete has no method solve"):
        solve(GammaProblem(torch.ones(4, 4), 1.0), Incomplete(), torch.Generator())

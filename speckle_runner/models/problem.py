"""The types that tasks, solvers and the runner exchange."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

Diagnostics = Mapping[str, float | int | str]
"""Scalar values by column name."""
Conversion = Callable[[np.ndarray], np.ndarray]
"""A conversion of an array, for example from a solver's domain to that of the output."""


class Problem(Protocol):
    """Measurements and their model. A problem never contains the ground truth."""

    def to(self, device: torch.device) -> Self:
        """Return the problem with its tensors on `device`."""


class Layer(NamedTuple):
    """An auxiliary per-pixel output of a solver, such as a variance map.

    Parameters
    ----------
    values : Tensor, shape (..., height, width)
        Values on the pixels of the estimate, with optional leading axes.
    is_like_estimate : bool
        Whether `values` has the unit of the estimate. If so, it is converted to the output's domain
        (intensity, amplitude or dB) as the estimate is.
    """

    values: Tensor
    is_like_estimate: bool = False


class FitTest(NamedTuple):
    """A goodness-of-fit test of an estimate against its measurements.

    Parameters
    ----------
    statistic : str
        The name of the test statistic, as the user reads it in `reason`.
    value : float
        Its value, which increases with the misfit. NaN fails the test.
    limit : float
        The largest value of a correct estimate, including the sampling error. It is positive.
    """

    statistic: str
    value: float
    limit: float

    @property
    def is_failed(self) -> bool:
        """Whether the estimate contradicts the measurements."""
        return not self.value <= self.limit

    def format_reason(self) -> str:
        """Return the `reason` of the status `poor_fit`."""
        return f"{self.statistic} is {self.value:.3g}, above the limit of {self.limit:.3g}"


class Step(NamedTuple):
    """The state that a solver yields after each outer iteration. The last step is the result.

    Parameters
    ----------
    iteration : int
        The number of completed outer iterations. 0 denotes the initial estimate.
    estimate : Tensor, shape (..., height, width) or (samples,)
        The current estimate. For a `GammaProblem` it is the intensity u, with the shape
        `problem.shape` and the unit of `problem.f`. For a `MultilookProblem` it is the amplitude x.
        Leading axes are channels.
    objective : float, optional
        The value of the solver's objective, which is recorded in `history.csv`.
    converged : bool
        False on the last step means that a tolerance was not met, and gives the status
        `max_iterations`.
    notes : mapping of str to float, int or str
        Diagnostics, such as selected parameters and counts. Those of the last step become columns
        of `metrics.csv`.
    layers : mapping of str to Layer
        Auxiliary outputs. Each one of the last step is stored in a directory named after its key.
    spread : Tensor, optional
        The expected absolute error of the natural logarithm of `estimate`, with the same shape. The
        90 % interval is `estimate · exp(±2.2 spread)`.
    fit_test : FitTest, optional
        A failed test on the last step gives the status `poor_fit`.
    lower_bound : Tensor, optional
        Replaces the lower bound that `spread` implies, which cannot reach zero below a noise floor.
    """

    iteration: int
    estimate: Tensor
    objective: float | None = None
    converged: bool = True
    notes: Diagnostics = MappingProxyType({})
    layers: Mapping[str, Layer] = MappingProxyType({})
    spread: Tensor | None = None
    fit_test: FitTest | None = None
    lower_bound: Tensor | None = None

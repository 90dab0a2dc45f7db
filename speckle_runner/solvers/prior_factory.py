"""Construction of a prior from the setting `solver.prior`."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any, cast

import torch
from torch import nn

from speckle_runner.errors import ParameterError
from speckle_runner.networks.loading import load_despeckler
from speckle_runner.priors.adapters import FunctionPrior, GaussianPrior
from speckle_runner.priors.base import Prior
from speckle_runner.priors.total_variation import TotalVariation
from speckle_runner.settings.priors import import_object


def build_prior(
    prior: str | Callable[..., Any], weights: str | None, device: torch.device
) -> Prior:
    """Build the prior for `learned`, `tv`, a callable, or the `module.name` of a callable.

    `learned` loads `weights`, or the bundled weights by default. A callable with a `halo` attribute
    is used as a `Prior`. Any other is called as `prior(s, noise)` on one image at a time.
    """
    if prior == "learned":
        return load_despeckler(weights, device)
    if prior == "tv":
        return TotalVariation()
    function = _move_denoiser(
        import_object("solver.prior", prior) if isinstance(prior, str) else prior, device
    )
    if hasattr(function, "halo"):
        return cast(Prior, function)
    if _has_sigma_parameter(getattr(function, "forward", function)):
        name = getattr(function, "__name__", type(function).__name__)
        raise ParameterError(
            "solver.prior",
            prior if isinstance(prior, str) else name,
            "has the signature (image, sigma) of a Gaussian denoiser; wrap it as "
            "speckle_runner.GaussianPrior(denoise)",
        )
    return FunctionPrior(function)


def _move_denoiser(denoiser: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """Return a module on `device`, as a copy if it is elsewhere. Other callables are unchanged."""
    if isinstance(denoiser, GaussianPrior) and denoiser.tensors is not False:
        return replace(denoiser, denoise=_move_denoiser(denoiser.denoise, device))
    if isinstance(denoiser, nn.Module) and any(
        tensor.device != device for tensor in (*denoiser.parameters(), *denoiser.buffers())
    ):
        return deepcopy(denoiser).to(device)
    return denoiser


def _has_sigma_parameter(function: Callable[..., object]) -> bool:
    try:
        return list(inspect.signature(function).parameters)[1:2] == ["sigma"]
    except ValueError:  # Compiled functions may have no signature.
        return False

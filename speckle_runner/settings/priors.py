"""Validation of the keys that all solvers with a prior share."""

from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from speckle_runner.errors import ParameterError
from speckle_runner.settings.base import SolverSettings

BUILT_IN_PRIORS = ("learned", "tv")
BUNDLED_WEIGHTS_DIRECTORY = Path(__file__).parents[1] / "weights"
BUNDLED_DESPECKLERS = {"base": BUNDLED_WEIGHTS_DIRECTORY / "despeckler.safetensors"}

if TYPE_CHECKING:
    PriorSpec = str | Callable[..., object]
else:
    # OmegaConf builds a schema from the field annotations, and rejects `Callable`.
    PriorSpec = Any


def check_prior(settings: SolverSettings, prior: PriorSpec, views: int) -> None:
    """Validate the keys `prior` and `views` of `settings`."""
    resolved = (
        import_object("solver.prior", prior) if isinstance(prior, str) and "." in prior else prior
    )
    is_valid = prior in BUILT_IN_PRIORS or callable(resolved)
    settings.require("prior", is_valid, "learned, tv, a callable, or its name as module.name")
    settings.require("views", views in range(1, 9), "from 1 to 8")


def get_unused_prior_keys(prior: PriorSpec) -> dict[str, str]:
    """Return the keys that have no effect with `prior`: only the trained prior has weights."""
    return {} if prior == "learned" else {"weights": "without solver.prior=learned"}


def import_object(key: str, name: str) -> Any:
    """Import and return the object that `name`, the `module.name` given as `key`, refers to."""
    try:
        return resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ParameterError(key, name, f"cannot be imported: {error}") from error

"""The values that the overrides assign to each key, and their Cartesian product."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from omegaconf import DictConfig

from speckle_runner.cli.config.compose import ConfigError, wrap_config_errors


class Axis(NamedTuple):
    """The parsed override of one key."""

    override: Override
    choices: list[str]
    """A `key=value` override for each value; for an interval, its midpoint and its endpoints."""

    @property
    def is_swept(self) -> bool:
        """Whether the override uses sweep syntax."""
        return self.override.is_sweep_override()


def parse_axes(
    overrides: Sequence[str], sweeper_params: DictConfig | None = None
) -> dict[str, Axis]:
    """Parse `hydra.sweeper.params`, then `overrides`. The last override of a key applies."""
    with wrap_config_errors():
        presets = [f"{key!s}={values}" for key, values in (sweeper_params or {}).items()]
        parser = OverridesParser.create(GlobalHydra.instance().config_loader())
        return {
            override.key_or_group: Axis(override, _list_choices(override))
            for override in parser.parse_overrides([*presets, *overrides])
        }


def expand_grid(axes: Iterable[Axis]) -> list[list[str]]:
    """Return the overrides of every combination of values."""
    choices = []
    for axis in axes:
        if axis.override.is_interval_sweep():
            raise ConfigError(
                f"{axis.override.input_line} has no grid: search it with hydra/sweeper=optuna, "
                "or list its values"
            )
        choices.append(axis.choices)
    return [list(overrides) for overrides in itertools.product(*choices)]


def _list_choices(override: Override) -> list[str]:
    if not override.is_sweep_override():
        return [str(override.input_line)]
    if override.key_or_group.startswith(("hydra", "output")):
        raise ConfigError(f"{override.input_line} cannot be swept")
    values: Iterable[object]
    if isinstance(interval := override.value(), IntervalSweep):
        low, high = interval.start or 0, interval.end or 0
        midpoint = type(interval.end or 0)((low + high) / 2)
        values = [midpoint, interval.start, interval.end] if low < high else []
    else:
        values = override.sweep_string_iterator()
    if not (choices := [f"{override.get_key_element()}={value}" for value in values]):
        raise ConfigError(f"{override.input_line} has no values")
    return choices

"""The keys under `hydra`. Most do not apply, since the commands manage their own runs."""

import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from speckle_runner.cli.config.compose import (
    Composer,
    ConfigError,
    make_resolvable,
    wrap_config_errors,
)
from speckle_runner.cli.config.overrides import escape_interpolation, get_override_keys
from speckle_runner.cli.logs import PACKAGE_LOGGER

# Hydra sets these itself.
INTERNAL_KEYS = ("runtime", "overrides", "searchpath", "job.override_dirname", "job.config_name")
SWEEP_KEYS = ("launcher", "sweeper.params", "sweep.subdir")
SEARCH_KEYS = tuple(
    f"sweeper.{key}" for key in ("n_trials", "n_jobs", "metric", "direction", "sampler")
)
# The config of a search omits these.
BASIC_SWEEPER_KEYS = ("sweeper._target_", "sweeper.max_batch_size")
DEFAULT_SUBDIR = "${hydra.job.num}"
JOB_INTERPOLATION = re.compile(r"\$\{hydra([.:]job\.|_override)")
# These values, and the disabled logging options, request what the commands do by default.
NO_OP_VALUES = {"job.chdir": False, "output_subdir": None}
LOGGING_GROUPS, DISABLED_LOGGING_OPTIONS = ("job_logging", "hydra_logging"), ("none", "disabled")


def apply_hydra_settings(
    compose: Composer, config: DictConfig, overrides: Sequence[str], is_sweep: bool
) -> None:
    """Apply the supported `hydra` keys, and reject those that would have no effect.

    `hydra.run.dir`, or `hydra.sweep.dir` in a sweep, sets `config.output`. `hydra.verbose` sets the
    level of the package logger.
    """
    override_keys = get_override_keys(overrides)
    if not compose.has_user_files and not any(key.startswith("hydra") for key in override_keys):
        return
    output_key, unused_key = ("sweep.dir", "run.dir") if is_sweep else ("run.dir", "sweep.dir")
    if "hydra.searchpath" in override_keys:
        raise ConfigError("hydra.searchpath has no effect here; use --config-dir")
    if f"hydra.{unused_key}" in override_keys:
        raise ConfigError(
            f"hydra.{unused_key} has no effect here; use hydra.{output_key} or output"
        )
    if is_sweep and config.hydra.mode == RunMode.RUN:
        raise ConfigError("hydra.mode=RUN contradicts -m, launcher= and a search")

    defaults = dict(_iter_leaves(compose.compose_hydra_defaults().hydra))
    values = dict(_iter_leaves(config.hydra))
    changed = {key for key in defaults | values if defaults.get(key) != values.get(key)}
    supported = [unused_key, *_list_supported_keys(config, values, output_key, is_sweep)]
    if ignored := sorted(key for key in changed if not _has_key_prefix(key, supported)):
        context = "without -m" if _has_key_prefix(ignored[0], SWEEP_KEYS) else "here"
        raise ConfigError(f"hydra.{ignored[0]} has no effect {context}; remove it")

    if {"output", f"hydra.{output_key}"} <= override_keys:
        raise ConfigError(
            f"output and hydra.{output_key} both name the output directory: give only one"
        )
    if output_key in changed and "output" not in override_keys:
        output_directory = _resolve_directory(config, output_key)
        with open_dict(config):
            config.output = escape_interpolation(output_directory)
    _apply_verbosity(config)


def _list_supported_keys(
    config: DictConfig, values: dict[str, object], output_key: str, is_sweep: bool
) -> list[str]:
    """List the keys under `hydra` that may differ from their defaults in this run."""
    keys = [*INTERNAL_KEYS, "mode", "verbose", output_key, *(SWEEP_KEYS if is_sweep else ())]
    if is_search(config):
        keys += [*SEARCH_KEYS, *(key for key in BASIC_SWEEPER_KEYS if key not in values)]
    keys += [
        group
        for group in LOGGING_GROUPS
        if config.hydra.runtime.choices[f"hydra/{group}"] in DISABLED_LOGGING_OPTIONS
    ]
    keys += [key for key, value in NO_OP_VALUES.items() if values.get(key) == value]
    # The job's name and override_dirname matter if a directory or the launcher interpolates them.
    consumers = [output_key, *(["launcher", "sweep.subdir"] if is_sweep else [])]
    consumed = (str(value) for key, value in values.items() if _has_key_prefix(key, consumers))
    if any(map(JOB_INTERPOLATION.search, consumed)):
        keys += ["job.name", "job.config"]
    return keys


def _apply_verbosity(config: DictConfig) -> None:
    with wrap_config_errors():
        is_verbose = config.hydra.verbose
    if not isinstance(is_verbose, bool):
        raise ConfigError(f"hydra.verbose={is_verbose}: must be true or false")
    if is_verbose:
        PACKAGE_LOGGER.setLevel(logging.DEBUG)


def is_search(config: DictConfig) -> bool:
    """Return whether Optuna proposes the jobs."""
    return bool(config.hydra.runtime.choices["hydra/sweeper"] == "optuna")


def get_subdir_template(config: DictConfig) -> str | None:
    """Return `hydra.sweep.subdir` unresolved, or None if it is the job number."""
    subdir = dict(_iter_leaves(config.hydra))["sweep.subdir"]
    return None if subdir == DEFAULT_SUBDIR else str(subdir)


def resolve_subdir(config: DictConfig, job_number: int) -> str:
    """Return the directory of a job, relative to the directory of its sweep."""
    with read_write(config.hydra):
        config.hydra.job.num, config.hydra.job.id = job_number, str(job_number)
    return _resolve_directory(config, "sweep.subdir")


def _resolve_directory(config: DictConfig, key: str) -> str:
    with wrap_config_errors():
        return str(OmegaConf.select(make_resolvable(config).hydra, key, throw_on_missing=True))


def _iter_leaves(node: object, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield the dotted key and the unresolved value of each leaf."""
    values: Any = OmegaConf.to_container(node) if OmegaConf.is_config(node) else node
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _iter_leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _has_key_prefix(key: str, prefixes: Sequence[str]) -> bool:
    return any(key == prefix or key.startswith(f"{prefix}.") for prefix in prefixes)

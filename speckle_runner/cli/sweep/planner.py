"""Conversion of a sweep's overrides to validated jobs, before any job runs."""

import logging
from argparse import Namespace
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from omegaconf import DictConfig, OmegaConf

from speckle_runner.cli.config.compose import (
    Composer,
    ConfigError,
    UnknownKeyError,
    build_run_settings,
    reject_unused_keys,
    resolve_config,
    wrap_config_errors,
)
from speckle_runner.cli.config.overrides import get_override_keys
from speckle_runner.errors import InputError
from speckle_runner.io.files import hash_file
from speckle_runner.io.output.directory import NOT_APPLICABLE, format_swept_value
from speckle_runner.io.output.schema import JobManifest, KeyValues
from speckle_runner.io.urls import redact_urls
from speckle_runner.runner.plan import Job, plan_job
from speckle_runner.settings.run import RunSettings

logger = logging.getLogger(__name__)

UnknownKeys = dict[str, UnknownKeyError]
"""The error for each key that a job's task or solver does not have."""


class PlannedJob(NamedTuple):
    """One job of a sweep. If a value is invalid, `job` is None and `manifest` holds the error."""

    job: Job | None
    manifest: JobManifest
    config: DictConfig
    unknown_keys: UnknownKeys

    @property
    def identity(self) -> str:
        """The swept values, which distinguish this job from the others."""
        return repr(self.manifest["swept"])


def compose_known_keys(
    compose: Composer, overrides: Sequence[str]
) -> tuple[DictConfig, UnknownKeys]:
    """Compose without the keys that this job's task or solver lacks; other jobs may use them."""
    unknown_keys: UnknownKeys = {}
    while True:
        known_overrides = [
            override
            for override in overrides
            if not get_override_keys([override]) & unknown_keys.keys()
        ]
        try:
            return compose(known_overrides), unknown_keys
        except UnknownKeyError as error:
            _record_unknown_key(error, unknown_keys)


class Planner:
    """A callable that plans the jobs of one sweep. `sweeper_params` is `hydra.sweeper.params`."""

    def __init__(
        self, compose: Composer, swept_keys: list[str], sweeper_params: DictConfig | None
    ) -> None:
        self.compose, self.swept_keys, self.sweeper_params = compose, swept_keys, sweeper_params
        self._hash_file = cache(hash_file)

    def __call__(self, overrides: Sequence[str]) -> PlannedJob:
        """Plan the job that `overrides` define."""
        config, unknown_keys = compose_known_keys(self.compose, overrides)
        if (config.hydra.sweeper.params or {}) != (self.sweeper_params or {}):
            raise ConfigError("these experiments sweep over different keys; run them separately")
        choices = config.hydra.runtime.choices
        manifest: JobManifest
        try:
            job = plan_job(_build_known_settings(config, unknown_keys), self._hash_file)
            manifest = job.manifest
        except ConfigError:
            raise
        except InputError as error:
            job, settings = None, {group: choices.get(group) for group in ("task", "solver")}
            manifest = {
                "images": [""],
                "settings": settings,
                "files": {},
                "error": redact_urls(str(error)),
            }
        with wrap_config_errors():
            swept_values: KeyValues = {
                key: NOT_APPLICABLE
                if key in unknown_keys
                else format_swept_value(choices.get(key, OmegaConf.select(config, key)))
                for key in self.swept_keys
            }
        return PlannedJob(job, {"swept": swept_values, **manifest}, config, unknown_keys)


def deduplicate_jobs(jobs: Iterable[PlannedJob]) -> list[PlannedJob]:
    """Keep one job per identity, so that a solver without a swept key runs only once."""
    return list({planned.identity: planned for planned in jobs}.values())


def validate_jobs(jobs: Sequence[PlannedJob], arguments: Namespace) -> None:
    """Reject a sweep in which no job can run, or in which a key affects no job."""
    for key, error in jobs[0].unknown_keys.items():
        if all(key in planned.unknown_keys for planned in jobs):
            raise error
    messages = [planned.manifest["error"] for planned in jobs if not planned.job]
    if len(messages) == len(jobs):
        raise InputError(messages[0])
    reject_unused_keys([planned.job.settings for planned in jobs if planned.job], arguments)
    for message in dict.fromkeys(messages):
        logger.warning("some jobs cannot run: %s", message)


def _build_known_settings(config: DictConfig, unknown_keys: UnknownKeys) -> RunSettings:
    """Build the settings, and move the keys that they lack to `unknown_keys`.

    Hydra merges the keys of an experiment file into every solver without checking them.
    """
    values = resolve_config(config)
    while True:
        try:
            return build_run_settings(values)
        except UnknownKeyError as error:
            _record_unknown_key(error, unknown_keys)
            group, _, name = error.key.partition(".")
            values[group].pop(name, None)


def _record_unknown_key(error: UnknownKeyError, unknown_keys: UnknownKeys) -> None:
    """Add `error` to `unknown_keys`, or raise it if its key cannot be dropped."""
    if not error.is_group_key or error.key in unknown_keys:
        raise error
    unknown_keys[error.key] = error

"""Composition of a config with Hydra, and its conversion to typed settings."""

import codecs
import copy
import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, fields, is_dataclass
from functools import cache, cached_property
from importlib import import_module
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, cast, override

import hydra
import yaml
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, OverrideParseException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import ConfigKeyError, OmegaConfBaseException

from speckle_runner.cli.config.overrides import escape_interpolation, get_override_keys
from speckle_runner.datasets.download import get_default_data_dir
from speckle_runner.errors import InputError, ParameterError
from speckle_runner.io.files import MANIFEST_NAME
from speckle_runner.io.subdatasets import map_file_path
from speckle_runner.io.urls import redact_urls
from speckle_runner.settings.base import Settings, SolverSettings, TaskSettings
from speckle_runner.settings.run import PATH_KEYS, RunSettings
from speckle_runner.settings.training import TrainingSettings

CONFIG_MODULE, JOB_NAME = "speckle_runner.conf", "speckle-run"
# These keys determine where a job runs, not its result.
DIRNAME_EXCLUDED_KEYS = {"output", "launcher"}
# `parse_arguments` quotes every path, including those that need no quotes.
REDUNDANT_QUOTES = re.compile(r"='([\w./ -]+)'$", re.ASCII)

type ConfigValues = dict[str, Any]
"""A resolved config as nested containers, before its types are validated."""


class ConfigError(InputError):
    """A key, an option or a type is wrong. Unlike an out-of-range value, this aborts a sweep."""


class UnknownKeyError(ConfigError):
    """The config has no key with the dotted name `key`."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key
        self.is_group_key = key.startswith(("task.", "solver."))


class Composer:
    """A callable that composes the primary config `name`."""

    def __init__(self, name: str, has_user_files: bool) -> None:
        self.name, self.has_user_files = name, has_user_files

    def __call__(self, overrides: Sequence[str]) -> DictConfig:
        """Compose the config with `overrides`, including its `hydra` node."""
        with wrap_config_errors():
            normalized = [self._replace_null_group(self.strip_group_plus(o)) for o in overrides]
            return hydra.compose(self.name, normalized, return_hydra_config=True)

    def strip_group_plus(self, argument: str) -> str:
        """Accept `+experiment=` from Hydra's guides, which Hydra rejects for a listed group."""
        group = re.match(r"\+(experiment|launcher)=", argument)
        return argument[1:] if group and group[1] in self._groups else argument

    def _replace_null_group(self, argument: str) -> str:
        """Rewrite `group=null` as `~group`; Hydra accepts the former only in files."""
        key, _, value = argument.partition("=")
        # Listing the groups costs a composition, which a dotted key does not need.
        may_be_group = value == "null" and "." not in key.partition("@")[0]
        return f"~{key}" if may_be_group and key in self._groups else argument

    @cached_property
    def _groups(self) -> list[str]:
        return list(self([]).hydra.runtime.choices)

    def compose_hydra_defaults(self) -> DictConfig:
        """Compose Hydra's defaults without a primary config."""
        return hydra.compose(None, return_hydra_config=True)


class _UserSearchPathPlugin(SearchPathPlugin):
    """Adds directories that, unlike those of `hydra.searchpath`, may hold the primary config."""

    paths: ClassVar[list[str]] = []

    @override
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for path in self.paths:
            search_path.append("speckle-runner", path)


@contextmanager
def open_composer(arguments: Namespace, default_name: str) -> Iterator[Composer]:
    """Initialise Hydra with the bundled YAML files and the directories that the flags name."""
    name = (arguments.config_name or default_name).removesuffix(".yaml")
    with ExitStack() as stack:
        user_directories = []
        if arguments.config_dir:
            config_dir = _require_directory("--config-dir", arguments.config_dir)
            overlay = stack.enter_context(TemporaryDirectory())
            _copy_without_bom(Path(config_dir), Path(overlay))
            user_directories = [overlay, config_dir]
            # User modules may be next to their YAML files. Cluster jobs inherit PYTHONPATH.
            sys.path.append(config_dir)
            paths = filter(None, [os.getenv("PYTHONPATH"), config_dir])
            os.environ["PYTHONPATH"] = os.pathsep.join(paths)
        primary_directory = None
        if arguments.config_path:
            primary_directory = _require_directory("--config-path", arguments.config_path)
        elif arguments.config_name and name == default_name:
            # The bundled file of this name would shadow the requested one.
            primary_directory = next(
                (path for path in user_directories if Path(path, f"{name}.yaml").exists()), None
            )
        _UserSearchPathPlugin.paths = [
            *([f"pkg://{CONFIG_MODULE}"] if primary_directory else []),
            *(f"file://{directory}" for directory in user_directories),
        ]
        stack.callback(_UserSearchPathPlugin.paths.clear)
        Plugins.instance().register(_UserSearchPathPlugin)
        if primary_directory:
            stack.enter_context(hydra.initialize_config_dir(primary_directory, JOB_NAME))
        else:
            stack.enter_context(hydra.initialize_config_module(CONFIG_MODULE, JOB_NAME))
        os.environ["SPECKLE_DATA"] = get_default_data_dir()
        yield Composer(name, has_user_files=bool(user_directories or primary_directory))


def _copy_without_bom(source: Path, destination: Path) -> None:
    """Copy YAML files without their byte order mark, which hides `# @package` from Hydra."""
    for path in chain.from_iterable(source.glob("*/" * depth + "*.yaml") for depth in range(3)):
        if path.is_file() and (content := path.read_bytes()).startswith(codecs.BOM_UTF8):
            target = destination / path.relative_to(source)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content.removeprefix(codecs.BOM_UTF8))


def _require_directory(flag: str, value: str) -> str:
    directory = Path(value).expanduser().absolute()
    if not directory.is_dir():
        raise ParameterError(flag, value, "no such directory")
    return str(directory)


@contextmanager
def wrap_config_errors() -> Iterator[None]:
    """Convert errors of Hydra, OmegaConf and YAML to `ConfigError`, without their search paths."""
    try:
        yield
    except OverrideParseException as error:
        raise ConfigError(f"cannot parse {error.override!r}") from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError) as error:
        message = str(error).partition("Config search path:")[0].partition("full_key:")[0]
        if unknown := re.match(r"Could not override '(.*?)'", message):
            message = f"{unknown[1]} is not a key of this task and solver; --help lists them"
            raise UnknownKeyError(unknown[1], message) from error
        if plugin := re.search(r"hydra/launcher/(joblib|submitit)", message):
            message = f"this launcher needs the extra '{plugin[1]}': pip install '.[{plugin[1]}]'"
        raise ConfigError(" ".join(message.split()) or str(error.__cause__)) from error


def get_overrides(config: DictConfig, *kinds: str) -> list[str]:
    """Return the unresolved overrides of `config` for each of `kinds`: "task" or "hydra"."""
    overrides: Any = OmegaConf.to_container(config.hydra.overrides, resolve=False)
    return [argument for kind in kinds for argument in overrides[kind]]


def make_resolvable(config: DictConfig) -> DictConfig:
    """Return a copy in which `${hydra:...}` resolves and the overrides form a directory name."""
    config = copy.deepcopy(config)
    overrides = [
        REDUNDANT_QUOTES.sub(r"=\1", redact_urls(argument))
        for argument in get_overrides(config, "task")
        if not get_override_keys([argument]) & DIRNAME_EXCLUDED_KEYS
    ]
    with read_write(config.hydra):
        config.hydra.overrides.task = overrides
    HydraConfig.instance().set_config(config)
    return config


def resolve_config(config: DictConfig) -> ConfigValues:
    """Resolve `config` without its `hydra` node, and expand `~` in paths."""
    config = make_resolvable(config)
    with wrap_config_errors():
        nodes = {str(key): config[key] for key in config if key != "hydra"}
        values = {
            key: OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
            if OmegaConf.is_config(node)
            else node
            for key, node in nodes.items()
        }
    return _map_paths(values, os.path.expanduser)


def _map_paths(values: ConfigValues, transform: Callable[[str], str]) -> ConfigValues:
    for key in PATH_KEYS:
        group, _, name = key.rpartition(".")
        node = values.get(group) or {} if group else values
        if isinstance(node.get(name), list):
            node[name] = [map_file_path(str(entry), transform) for entry in node[name]]
        elif (key, node.get(name)) == ("start", "default"):  # The bundled weights.
            continue
        elif node.get(name) and not str(node[name]).startswith("builtin:"):
            node[name] = map_file_path(str(node[name]), transform)
    return values


def build_settings[T: Settings](
    settings_class: type[T], values: ConfigValues, **groups: Settings | None
) -> T:
    """Validate the keys and types of `values`, and instantiate the class with them and `groups`."""
    prefix = f"{settings_class.group}." if settings_class.group else ""
    try:
        merged = OmegaConf.merge(_build_schema(cast(type, settings_class)), _escape_values(values))
    except ConfigKeyError as error:
        valid_keys = ", ".join(field.name for field in fields(settings_class)) or "none"
        key = f"{prefix}{error.key}"
        raise UnknownKeyError(key, f"{key} is not a key; the keys are: {valid_keys}") from error
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        if "is not a ListConfig" in reason:
            reason = f"must be a list, as in {prefix}{error.key}=[{values.get(error.key)}]"
        raise ConfigError(f"{prefix}{error.full_key}: {reason}") from error
    except TypeError as error:  # OmegaConf does not name the key.
        nested_keys = [prefix + key for key, value in values.items() if isinstance(value, dict)]
        raise ConfigError(f"{', '.join(nested_keys) or settings_class.group}: {error}") from error
    validated = cast(ConfigValues, OmegaConf.to_container(merged, resolve=True))
    return settings_class(**(validated | groups))


def build_run_settings(values: ConfigValues) -> RunSettings:
    """Build the settings of a run from the values of `conf/config.yaml`."""
    task, solver = _build_group(values, TaskSettings), _build_group(values, SolverSettings)
    top_level = {key: value for key, value in values.items() if key not in ("task", "solver")}
    return build_settings(RunSettings, top_level, task=task, solver=solver)


def build_training_settings(values: ConfigValues) -> TrainingSettings:
    """Build the settings of a training run from the values of `conf/train.yaml`."""
    task = _build_group(values, TaskSettings) if values.get("task") else None
    top_level = {key: value for key, value in values.items() if key != "task"}
    return build_settings(TrainingSettings, top_level, task=task)


def reject_unused_keys(jobs: Sequence[RunSettings], arguments: Namespace) -> None:
    """Raise `ConfigError` for a key that has no effect on any job.

    The keys of a stored run are exempt, since other jobs of its sweep may have used them.
    """
    is_stored_run = (
        arguments.config_path and Path(arguments.config_path, MANIFEST_NAME).expanduser().exists()
    )
    first, *others = (settings.get_ignored_key_messages() for settings in jobs)
    for key, message in first.items():
        is_explicit = not is_stored_run or key in get_override_keys(arguments.overrides)
        if is_explicit and all(key in messages for messages in others):
            raise ConfigError(message)


def to_yaml(settings: Settings) -> str:
    """Serialise `settings` as a config that repeats the run from any working directory."""
    values = asdict(settings)
    for key, value in vars(settings).items():
        if is_dataclass(value):
            target = f"{type(value).__module__}.{type(value).__qualname__}"
            values[key] = {"_target_": target, **values[key]}
    if isinstance(inputs := values.get("input"), list):
        values["input"] = list(map(redact_urls, inputs))
    elif inputs:
        values["input"] = redact_urls(inputs)
    return OmegaConf.to_yaml(_escape_values(_map_paths(values, os.path.abspath)))


def _build_group(values: ConfigValues, base: type[Settings]) -> Settings:
    """Instantiate the subclass of `base` that its group's `_target_` names."""
    node = dict(values.get(base.group) or {})
    target = node.pop("_target_", None)
    if target is None:
        raise ConfigError(
            f"the config selects no {base.group}: begin it with defaults: [config, _self_]"
        )
    try:
        module, _, name = str(target).rpartition(".")
        settings_class = getattr(import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"{base.group}._target_={target} cannot be imported: {error}") from error
    if not (isinstance(settings_class, type) and issubclass(settings_class, base)):
        raise ConfigError(f"{base.group}._target_={target} must derive from {base.__name__}")
    return build_settings(settings_class, node)


@cache
def _build_schema(settings_class: type) -> DictConfig:
    return cast(DictConfig, OmegaConf.structured(settings_class))


def _escape_values(value: Any) -> Any:
    """Escape the strings in resolved values, so that they are not interpolated again."""
    if isinstance(value, dict):
        return {key: _escape_values(item) for key, item in value.items()}
    return escape_interpolation(value) if isinstance(value, str) else value

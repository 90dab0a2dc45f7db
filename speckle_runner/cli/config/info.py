"""Flags that only print information: `--help`, `--version`, `--cfg`, `--info` and `-sc`."""

import logging
import os
import re
from argparse import Namespace
from contextlib import suppress
from importlib.resources import files
from pathlib import Path, PurePosixPath
from typing import Any

import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from speckle_runner.cli.config.compose import (
    CONFIG_MODULE,
    ConfigError,
    get_overrides,
    open_composer,
    wrap_config_errors,
)
from speckle_runner.errors import InputError
from speckle_runner.io.urls import redact_urls
from speckle_runner.version import VERSION

CONFIG_GROUPS = ("network", "task", "solver", "experiment", "launcher", "hydra/sweeper")


def handle_info_flags(arguments: Namespace, config: DictConfig, usage: str) -> bool:
    """Print the output of `--version`, `--help`, `--cfg` or `--info`; return whether one is set."""
    if arguments.version:
        print(f"speckle-runner {VERSION}")
    elif arguments.help:
        print(_format_help(config, usage, arguments.config_dir))
    elif arguments.cfg:
        with wrap_config_errors():
            text = _format_config(config, arguments.cfg, arguments.package, arguments.resolve)
        print(redact_urls(text))
    elif arguments.info:
        _show_info(config, arguments.info)
    else:
        return False
    return True


def run_shell_completion(arguments: Namespace, default_name: str) -> int:
    """Handle `-sc`: `install=SHELL` prints a hook that runs `query=SHELL` on each Tab press."""
    request = " ".join(arguments.overrides)
    if not re.fullmatch("(install|uninstall|query)=(bash|zsh|fish)", request):
        raise InputError("-sc takes install=SHELL or uninstall=SHELL, for bash, zsh or fish")
    # The hook passes the incomplete command line, whose flags locate its configs.
    line = os.getenv("COMP_LINE", "")
    for flag, short_flag in {"config-dir": "cd", "config-path": "cp", "config-name": "cn"}.items():
        if match := re.search(rf" (?:--{flag}|-{short_flag})[ =]+(\S+) ", line):
            setattr(arguments, flag.replace("-", "_"), match[1])
    # An incomplete line is often invalid, and an error message would corrupt the prompt.
    with (
        suppress(InputError, HydraException, OmegaConfBaseException),
        open_composer(arguments, default_name) as compose,
    ):
        *completed, current = line.split(" ")
        os.environ["COMP_LINE"] = " ".join([*map(compose.strip_group_plus, completed), current])
        _get_hydra().shell_completion(compose.name, [request])
    return 0


def _get_hydra() -> Any:
    """Return the active instance of Hydra's private `Hydra` class."""
    return GlobalHydra.instance().hydra


def _format_config(config: DictConfig, scope: str, package: str | None, resolve: bool) -> str:
    HydraConfig.instance().set_config(config)  # Needed to resolve ${hydra:...}.
    requested = {"job": set(config) - {"hydra"}, "hydra": {"hydra"}, "all": set(config)}[scope]
    if package in (None, "_global_"):
        values: Any = OmegaConf.to_container(config, resolve=False)
        for key in requested if resolve else ():
            values[key] = _to_container(config[key], resolve)
        return OmegaConf.to_yaml({key: values[key] for key in values if key in requested})
    missing = object()
    node = OmegaConf.select(config, str(package), default=missing)
    if node is missing or str(package).partition(".")[0] not in requested:
        raise ConfigError(f"--package {package} is not in the config of --cfg {scope}")
    if not OmegaConf.is_config(node):
        return "null" if node is None else str(node)
    return f"# @package {package}\n{OmegaConf.to_yaml(_to_container(node, resolve))}"


def _to_container(node: object, resolve: bool) -> object:
    return OmegaConf.to_container(node, resolve=resolve) if OmegaConf.is_config(node) else node


def _show_info(config: DictConfig, topic: str) -> None:
    """Run Hydra's `--info`, and restore the root logger that it reconfigures."""
    root = logging.getLogger()
    level, handlers = root.level, list(root.handlers)
    try:
        overrides = list(map(redact_urls, get_overrides(config, "hydra", "task")))
        _get_hydra().show_info(topic, config.hydra.job.config_name, overrides)
    finally:
        root.setLevel(level)
        root.handlers = handlers


def _format_help(config: DictConfig, usage: str, config_dir: str | None) -> str:
    """Return `usage` and the commented YAML of the selected options and the primary config."""
    roots = [Path(str(files(CONFIG_MODULE))), *([Path(config_dir)] if config_dir else [])]

    def read_commented_lines(name: PurePosixPath) -> list[str]:
        """Return the commented lines of a config, then the commented keys of its defaults."""
        paths = [path for root in roots if (path := root / f"{name}.yaml").exists()]
        text = paths[0].read_text("utf-8-sig") if paths else ""
        lines = [
            line.strip() for line in text.splitlines() if "#" in line and "@package" not in line
        ]
        for default in (yaml.safe_load(text) or {}).get("defaults", []):
            if isinstance(default, str) and default != "_self_":
                base = name.parent / default.partition("@")[0]
                lines += [line for line in read_commented_lines(base) if line[0] != "#"]
        return lines

    def format_keys(name: str) -> str:
        return "\n".join(f"  {line}" for line in read_commented_lines(PurePosixPath(name)))

    choices = config.hydra.runtime.choices
    primary_name = config.hydra.job.config_name.removesuffix(".yaml")
    sections = [usage.strip()]
    for group in CONFIG_GROUPS:
        if group not in choices or choices[group] == "basic":  # The basic sweeper has no keys.
            continue
        options = sorted(path.stem for root in roots for path in (root / group).glob("*.yaml"))
        sections.append(f"{group}= {', '.join(options)}")
        if option := choices[group]:
            sections[-1] += f"\nselected {option}:\n{format_keys(f'{group}/{option}')}"
    return "\n\n".join([*sections, f"Other keys:\n{format_keys(primary_name)}"])

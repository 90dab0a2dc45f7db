from dataclasses import asdict
from pathlib import Path

import pytest

from speckle_runner.cli.config.compose import (
    build_run_settings,
    build_training_settings,
    open_composer,
    resolve_config,
)
from speckle_runner.cli.config.overrides import parse_arguments
from speckle_runner.settings.run import BUILT_IN_SOLVERS

ROOT = Path(__file__).parents[2]


def list_options(group):
    return sorted(path.stem for path in (ROOT / "conf" / group).glob("*.yaml"))


def compose_values(overrides, name="config"):
    arguments = parse_arguments("test", overrides.split())
    with open_composer(arguments, name) as compose:
        return resolve_config(compose(arguments.overrides))


@pytest.mark.parametrize("name", BUILT_IN_SOLVERS)
def test_solver_yaml_matches_the_python_defaults(name):
    values = compose_values(f"solver={name}")["solver"]
    assert values.pop("_target_").endswith(BUILT_IN_SOLVERS[name].__name__)
    assert values == asdict(BUILT_IN_SOLVERS[name]())


@pytest.mark.parametrize("name", list_options("task"))
def test_task_yaml_matches_the_python_defaults(name):
    values = compose_values(f"task={name}" + " input=x" * (name == "multilook"))
    task = build_run_settings(values).task
    assert task == type(task)()
    assert values["task"].keys() - {"_target_"} == asdict(task).keys()


@pytest.mark.parametrize("name", list_options("experiment"))
def test_experiments_compose(name):
    settings = build_run_settings(compose_values(f"experiment={name}"))
    assert settings.solver.name.startswith("bcd" if "poster" in name else "auto")


@pytest.mark.parametrize("name", list_options("network"))
def test_networks_compose(name):
    overrides = f"network={name}" + " task=ormm" * (
        name not in ("despeckler", "small", "estimator")
    )
    assert build_training_settings(compose_values(overrides, "train")).trained_for.startswith(
        f"network={name}"
    )

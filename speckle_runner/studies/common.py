"""Options, subprocess handling and table output that all studies share."""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from speckle_runner.datasets.download import get_default_data_dir
from speckle_runner.errors import InputError
from speckle_runner.report.results import Results, load_results
from speckle_runner.report.tables import format_text, write_csv, write_tables
from speckle_runner.settings.run import RunSettings

COMMAND = [sys.executable, "-m", "speckle_runner"]


def build_study_parser(
    description: str | None, with_overrides: bool = True
) -> argparse.ArgumentParser:
    """Build a parser with the options that studies share; `with_overrides` adds `--set`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="a short run that shows the layout")
    parser.add_argument("--results", type=Path, default=Path("results"), help="default: results")
    parser.add_argument("--data-dir", type=Path, default=Path(get_default_data_dir()))
    if with_overrides:
        parser.add_argument(
            "--set",
            nargs="+",
            default=[],
            metavar="KEY=VALUE",
            help="overrides for every run, such as launcher=joblib",
        )
    return parser


def load_study_config(name: str) -> dict[str, Any]:
    """Load `conf/study/NAME.yaml`."""
    path = files("speckle_runner.conf") / "study" / f"{name}.yaml"
    return dict(yaml.safe_load(path.read_bytes()))


def run_command(argv: Sequence[str], output_directory: Path) -> Results:
    """Run or resume `speckle-run` in a subprocess, and raise an error if it fails."""
    if subprocess.run([*COMMAND, *argv, f"output={output_directory}"], check=False).returncode:
        raise InputError(f"the run in {output_directory} failed")
    return load_results(output_directory)


def compose_settings(overrides: Sequence[str]) -> RunSettings:
    """Return the settings that `speckle-run` composes from `overrides`."""
    # Imported here, so that the studies that compose nothing run without Hydra.
    from speckle_runner.cli.config.compose import build_run_settings, open_composer, resolve_config
    from speckle_runner.cli.config.overrides import parse_arguments

    arguments = parse_arguments("speckle-run", overrides)
    with open_composer(arguments, "config") as compose:
        return build_run_settings(resolve_config(compose(arguments.overrides)))


def mark_quick_table(table: pd.DataFrame, is_quick: bool) -> pd.DataFrame:
    """Mark a quick table with a column, so that the mark is copied with any of its rows."""
    return table.assign(Protocol="quick") if is_quick else table


def publish_table(output_directory: Path, stem: str, table: pd.DataFrame, is_quick: bool) -> str:
    """Write `table` as CSV, Markdown and LaTeX, and return it as plain text."""
    table = mark_quick_table(table, is_quick)
    write_csv(output_directory / f"{stem}.csv", table)
    write_tables(output_directory, stem, table)
    return format_text(table)


def require_data(paths: Sequence[Path]) -> None:
    """Raise an error that explains the download if any of `paths` is missing."""
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} is missing; run `make data`, or set SPECKLE_DATA")

"""Conversion of shell arguments to Hydra's override grammar."""

import argparse
import os
import re
from collections.abc import Sequence

from hydra.core.override_parser.types import Quote, QuotedString

from speckle_runner.errors import InputError
from speckle_runner.io.arrays.csv import DECIMAL_MARKS, SEPARATORS
from speckle_runner.io.files import find_files
from speckle_runner.settings.run import PATH_KEYS

OUTPUT_KEYS = ("output", "hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir")
INFO_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
LIST_PATTERN = r"""\[(?:'[^']*'|"[^"]*"|[^\[\]])*+\]"""
LIST_ENTRY_PATTERN = re.compile(r"""'[^']*'|"[^"]*"|[^\[\],\s](?:[^\[\],]*[^\[\],\s])?""")
PUNCTUATION_NAMES = {
    key: {character: name for name, character in characters.items()}
    for key, characters in {"task.separator": SEPARATORS, "task.decimal": DECIMAL_MARKS}.items()
}
"""Hydra's grammar does not accept an unquoted `;` or `,` as a value."""


def parse_arguments(program: str, argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse the flags and the overrides, and quote the paths in the overrides."""
    parser = argparse.ArgumentParser(program, add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("--version", action="store_true")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-c", "--cfg", choices=["job", "hydra", "all"])
    parser.add_argument("-p", "--package")
    parser.add_argument("-i", "--info", nargs="?", const="all", choices=INFO_TOPICS)
    parser.add_argument("-sc", "--shell-completion", action="store_true")
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("-cd", "--config-dir")
    parser.add_argument("-cp", "--config-path")
    parser.add_argument("-cn", "--config-name")
    arguments = parser.parse_intermixed_args(argv)
    if arguments.resolve and arguments.cfg != "job":
        raise InputError("--resolve requires --cfg job")
    if arguments.package and not arguments.cfg:
        raise InputError("--package requires --cfg, as in --cfg job")
    # These overrides imply a sweep, which changes how paths are parsed before Hydra sees them.
    arguments.multirun |= any(
        re.match(r"\+?(hydra/)?launcher=(?!null)|hydra/sweeper=optuna", override)
        for override in arguments.overrides
    )
    arguments.overrides = [
        _quote_paths(override, arguments.multirun) for override in arguments.overrides
    ]
    return arguments


def get_override_keys(overrides: Sequence[str]) -> set[str]:
    """Return the keys that `overrides` set, add or delete."""
    return {override.partition("=")[0].lstrip("+~") for override in overrides}


def quote_value(text: str) -> str:
    """Quote `text` so that Hydra reads it as a literal value."""
    return QuotedString(escape_interpolation(text), Quote.single).with_quotes()


def escape_interpolation(text: str) -> str:
    """Escape `${` so that OmegaConf reads it as text."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _quote_paths(override: str, is_sweep: bool) -> str:
    """Quote paths, since Hydra rejects or alters spaces, accents, brackets and `2024_01`."""
    key, separator, value = override.partition("=")
    if not separator and not override.startswith("~"):
        raise InputError(
            f"expected KEY=VALUE, not {override!r}; quote a glob: 'images=photos/*.png'"
        )
    name = key.lstrip("+")
    if (punctuation_name := PUNCTUATION_NAMES.get(name, {}).get(value)) is not None:
        return f"{key}={punctuation_name}"
    if name not in (*PATH_KEYS, *OUTPUT_KEYS):
        return override
    if os.path.exists(os.path.expanduser(value)) and value != "null":
        return f"{key}={quote_value(value)}"
    if re.fullmatch(r"""(['"]).*\1""", value):
        return override
    if name == "input" and re.fullmatch(rf"{LIST_PATTERN}(,{LIST_PATTERN})*", value):
        return f"{key}={LIST_ENTRY_PATTERN.sub(_quote_list_entry, value)}"
    if is_sweep and (pattern := re.fullmatch(r"glob\((.*)\)", value)):
        return f"{key}={','.join(quote_value(str(path)) for path in find_files(name, pattern[1]))}"
    paths = value.split(",") if is_sweep and name not in OUTPUT_KEYS else [value]
    quoted = (
        path if path == "null" else QuotedString(path, Quote.single).with_quotes() for path in paths
    )
    return f"{key}={','.join(quoted)}"


def _quote_list_entry(match: re.Match[str]) -> str:
    return match[0] if match[0][0] in "'\"" else QuotedString(match[0], Quote.single).with_quotes()

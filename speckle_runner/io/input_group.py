"""An input that consists of several files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple


class InputGroup(NamedTuple):
    """Files that a task loads as one scene, such as the acquisitions of a series."""

    name: str
    files: Mapping[str, Path]
    """The paths by output name: the path relative to the input directory, without its suffix."""
    skipped_files: Sequence[str] = ()
    """The names of files that `input=` matched but that belong to no group, such as masks."""

"""The files and directories that `input=` or `images=` covers, but that a job does not read."""

import glob
import os
from collections.abc import Collection, Sequence
from pathlib import Path

MAX_LISTED_NAMES = 12


def find_skipped_paths(pattern: str, read_paths: Collection[Path]) -> list[Path]:
    """List the visible entries of a directory, or matches of a glob, that are not read.

    A directory of which nothing is read is one entry. Sidecars that extend the name of a file that
    is read, such as `scene.tif.aux.xml`, are omitted.
    """
    root = os.path.expanduser(pattern)
    matches = [root] if os.path.exists(root) else glob.glob(root, recursive=True)
    used = {Path(os.path.abspath(path)) for path in read_paths}
    ancestors = {parent for path in used for parent in path.parents}
    pending, skipped = [Path(os.path.abspath(match)) for match in matches], set()
    while pending:
        path = pending.pop()
        sidecar_owners = path.parent / path.stem, path.parent / Path(path.stem).stem
        if not used.isdisjoint((path, *sidecar_owners)):
            continue
        if path in ancestors:
            pending += path.glob("[!.]*")
        else:
            skipped.add(path)
    return sorted(path for path in skipped if skipped.isdisjoint(path.parents))


def format_names(names: Sequence[str]) -> str:
    """Join the first names for a message, and count the others."""
    omitted_count = len(names) - MAX_LISTED_NAMES
    text = ", ".join(names[:MAX_LISTED_NAMES]) + f" and {omitted_count} more" * (omitted_count > 0)
    return text.encode(errors="backslashreplace").decode()

"""Grouping of the files that `input=` selects into pairs and stacks."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from speckle_runner.errors import InputError
from speckle_runner.io.arrays.files import read_npy
from speckle_runner.io.input_group import InputGroup
from speckle_runner.io.insar.bands import find_images
from speckle_runner.io.open import open_raster
from speckle_runner.io.series.discovery import DEFAULT_SERIES_NAME
from speckle_runner.io.source import Source

DEFAULT_NAME = "interferogram"


def group_stacks(channels: Sequence[InputGroup], variables: Sequence[str]) -> list[InputGroup]:
    """Return a group for each file with a whole pair or stack, and one for the other files.

    `channels` has a group of files for each polarisation, which stay separate.
    """
    groups = []
    for series in channels:
        names_by_path: dict[Path, str] = {}
        for name, path in series.files.items():
            # ISCE describes `date.slc` in `date.slc.vrt`, and a pattern may match either or both.
            vrt_path = path.with_name(f"{path.name}.vrt")
            names_by_path.setdefault(vrt_path if vrt_path.is_file() else path, name)
        files = {name: path for path, name in names_by_path.items()}
        for name, path in list(files.items()):
            if len(names_by_path) == 1 or _is_complete(path, variables):
                groups.append(InputGroup(name.replace("/", "_"), {name: files.pop(name)}))
        if files:
            name = DEFAULT_NAME if series.name == DEFAULT_SERIES_NAME else series.name
            groups.append(series._replace(name=name, files=files))
    return groups


def open_image_file(path: Path, variables: Sequence[str]) -> AbstractContextManager[Source]:
    """Open a raster. The images of a `.npy` array are along its first axis."""
    return open_raster(path, variables, 0 if _is_array_stack(path) else None)


def _is_array_stack(path: Path) -> bool:
    return path.suffix.lower() == ".npy" and read_npy(path).ndim > 2


def _is_complete(path: Path, variables: Sequence[str]) -> bool:
    try:
        with open_image_file(path, variables) as source:
            return _is_array_stack(path) or bool(find_images({path.stem: source}))
    except InputError:  # The group's run reports a file that cannot be read.
        return False

"""Finding and hashing the input files of a job, without importing PyTorch."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from speckle_runner.datasets.builtin import BUILTIN_IMAGES
from speckle_runner.errors import InputError, ParameterError
from speckle_runner.io.files import MANIFEST_NAME, find_files, hash_file
from speckle_runner.io.input_group import InputGroup
from speckle_runner.io.input_lists import expand_input_list, make_output_names
from speckle_runner.io.output.schema import Manifest
from speckle_runner.io.stac import is_stac_document
from speckle_runner.io.subdatasets import is_url, parse_subdataset_name
from speckle_runner.io.urls import redact_urls
from speckle_runner.runner.plugin_sources import find_plugin_sources
from speckle_runner.runner.skipped_inputs import find_skipped_paths
from speckle_runner.settings.base import IMAGE_SUFFIXES
from speckle_runner.settings.priors import BUNDLED_WEIGHTS_DIRECTORY
from speckle_runner.settings.run import AUXILIARY_FILE_KEYS, RunSettings

FileHasher = Callable[[Path], str]
# File systems allow 255 bytes, and the names of previews add a label and a suffix.
MAX_NAME_BYTES = 200


@dataclass(frozen=True)
class InputItem:
    """One input of a job, which produces one record."""

    name: str
    source: Path | InputGroup | str
    """A file, a group of files, or the name of a built-in image."""
    reference: Path | None = None


@dataclass(frozen=True)
class Job:
    """Validated settings and their input files."""

    settings: RunSettings
    items: list[InputItem]
    manifest: Manifest
    """Everything that determines the results."""
    skipped_paths: Sequence[Path] = ()
    """The entries of the input directory, or the matches of the glob, that are not read."""


def plan_job(settings: RunSettings, hasher: FileHasher = hash_file) -> Job:
    """Find the job's inputs, and hash every file that affects its results."""
    values, task = settings.to_flat_dict(), settings.task
    items = [part for item in _find_items(settings) for part in _split_item(item, settings)]
    if len({item.name for item in items}) < len(items):
        raise InputError("an input has the same output name as a subdataset of another; rename it")
    hashes: dict[str, str] = {}
    read_paths: list[Path] = []
    for item in items:
        hashes |= _hash_item(item, settings, hasher, read_paths)
    for module, paths in find_plugin_sources(settings).items():
        hashes[f"the source code of {module}"] = _hash_text("".join(map(hasher, paths)))
    for key in filter(values.get, AUXILIARY_FILE_KEYS):
        if not (path := Path(str(values[key]))).is_file():
            raise ParameterError(key, values[key], "no such file")
        paths = task.list_dependent_files(path) if key.startswith("task.") else [path]
        hashes |= _hash_files(key, paths, hasher)
    weight_paths = sorted(BUNDLED_WEIGHTS_DIRECTORY.glob("*.safetensors"))
    manifest: Manifest = {
        "kind": "run",
        "images": [item.name for item in items],
        "settings": settings.get_result_settings(),
        "chosen": settings.get_non_default_keys(),
        "files": hashes,
        "weights": {
            path.name: _hash_weights(path, path.stat().st_mtime_ns) for path in weight_paths
        },
    }
    groups = {item.name: item.source for item in items if isinstance(item.source, InputGroup)}
    if groups:
        manifest["groups"] = {name: list(group.files) for name, group in groups.items()}
    pattern = settings.input or settings.images
    patterns = [pattern] if isinstance(pattern, str) else pattern or []
    skipped_paths = [
        path
        for entry in patterns
        if not is_stac_document(entry)
        for path in find_skipped_paths(entry, read_paths)
    ]
    return Job(settings, items, manifest, skipped_paths)


def _hash_item(
    item: InputItem, settings: RunSettings, hasher: FileHasher, read_paths: list[Path]
) -> dict[str, str]:
    """Hash the files of `item`, and append them to `read_paths`."""
    if isinstance(item.source, str):
        return {f"images {item.name}": item.source}
    files = item.source.files if isinstance(item.source, InputGroup) else {item.name: item.source}
    hashes: dict[str, str] = {}
    for name, path in files.items():
        paths = [path]
        with suppress(UnicodeEncodeError):  # The reader reports the invalid file name.
            paths = settings.task.list_dependent_files(path) if settings.input else paths
        label = f"{'input' if settings.input else 'images'} {name}"
        hashes |= _hash_files(label, paths, hasher)
        read_paths += paths
        if is_url(str(path)):  # The query may be a signature that expires.
            hashes[f"{label}, source"] = _hash_text(redact_urls(str(path)))
        elif not path.exists() and any(selector := parse_subdataset_name(str(path))[1:]):
            hashes[f"{label}, source"] = _hash_text(repr(selector))
    if item.reference:
        hashes[f"reference {item.name}"] = hasher(item.reference)
    return hashes


def _hash_text(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()


@cache
def _hash_weights(path: Path, mtime: int) -> str:
    """Hash a bundled weight file once per process and modification time."""
    return hash_file(path)


def _hash_files(label: str, paths: list[Path], hasher: FileHasher) -> dict[str, str]:
    """Hash a file and its dependent files, omitting those whose hash is empty."""
    main_path, *dependent_paths = paths
    dependents = [
        (path.relative_to(main_path) if main_path in path.parents else path.name, digest)
        for path in dependent_paths
        if (digest := hasher(path))
    ]
    dependent_hashes = {
        f"{label}, part {number} ({name})": digest
        for number, (name, digest) in enumerate(dependents, 2)
    }
    return {label: hasher(main_path), **dependent_hashes}


def _find_items(settings: RunSettings) -> list[InputItem]:
    task = settings.task
    pattern = settings.input or settings.images or task.default_image
    if not isinstance(pattern, str):
        return _find_listed_items(settings, pattern)
    if settings.input and is_stac_document(pattern):
        return _find_listed_items(settings, [pattern])
    if pattern.startswith("builtin:") and not settings.input:
        if pattern not in BUILTIN_IMAGES:
            names = ", ".join(BUILTIN_IMAGES)
            raise ParameterError("images", pattern, f"the built-in images are {names}")
        return [InputItem(pattern.removeprefix("builtin:"), pattern)]
    try:
        if settings.input:
            task.check_input(Path(pattern))
            if groups := task.find_input_groups(pattern):
                return [_build_group_item(group, settings.reference) for group in groups]
            paths = task.find_inputs(pattern)
        else:
            paths = find_files("images", pattern, task.image_suffixes)
    except InputError as error:
        if Path(pattern).is_relative_to(settings.data_dir) and not Path(pattern).exists():
            raise InputError(f"{error}; `speckle-data` downloads the benchmark data") from error
        raise
    paths = _exclude_output_directory(paths, settings.output)
    return _build_file_items(dict(zip(make_output_names(paths), paths, strict=True)), settings)


def _find_listed_items(settings: RunSettings, entries: Sequence[str]) -> list[InputItem]:
    """Return the items of a list of files, patterns, URLs and STAC documents."""
    for entry in entries:
        settings.task.check_input(Path(entry))
    files = expand_input_list(entries, settings.task.find_inputs)
    if groups := settings.task.group_inputs(files):
        return [_build_group_item(group, settings.reference) for group in groups]
    return _build_file_items(files, settings)


def _build_file_items(files: dict[str, Path], settings: RunSettings) -> list[InputItem]:
    paths = list(files.values())
    references = _match_references(settings.reference, paths) if settings.reference else {}
    return [
        InputItem(_make_storable_name(name), path, references.get(path))
        for name, path in files.items()
    ]


def _split_item(item: InputItem, settings: RunSettings) -> list[InputItem]:
    """Return an item for each subdataset that the task separates, or else `item` alone."""
    source, split_input = item.source, settings.task.split_input
    parts: dict[str, Path | InputGroup] = {}
    if settings.input and isinstance(source, Path):
        parts |= split_input(source)
    elif isinstance(source, InputGroup):
        subdatasets = {name: split_input(path) for name, path in source.files.items()}
        if len({tuple(paths) for paths in subdatasets.values()}) == 1:
            for key in next(iter(subdatasets.values())):
                files = {f"{name}_{key}": paths[key] for name, paths in subdatasets.items()}
                parts[key] = source._replace(name=f"{source.name}_{key}", files=files)
    return [replace(item, name=f"{item.name}_{key}", source=parts[key]) for key in parts] or [item]


def _exclude_output_directory(paths: list[Path], output: str | None) -> list[Path]:
    """Remove the results that a glob matches when the run is resumed."""
    if not output or not Path(output, MANIFEST_NAME).exists():
        return paths
    directory = Path(output).resolve()
    if kept := [path for path in paths if not path.resolve().is_relative_to(directory)]:
        return kept
    raise ParameterError("output", output, "contains the inputs; choose another directory")


def _make_storable_name(name: str) -> str:
    """Return `name`, or a unique substitute if it is not valid UTF-8 or is too long."""
    text = os.fsencode(name)[:MAX_NAME_BYTES].decode(errors="ignore")
    return name if text == name else f"{text}-{_hash_text(name)[:8]}"


def _build_group_item(group: InputGroup, reference_pattern: str | None) -> InputItem:
    """Build the item of a group, whose reference is that of its first file."""
    names = ("/".join(map(_make_storable_name, name.split("/"))) for name in group.files)
    files = dict(zip(names, group.files.values(), strict=True))
    group = group._replace(name=_make_storable_name(group.name), files=files)
    if not reference_pattern:
        return InputItem(group.name, group)
    first_path = next(iter(group.files.values()))
    references = _match_references(reference_pattern, [first_path])
    return InputItem(group.name, group, references[first_path])


def _match_references(pattern: str, inputs: list[Path]) -> dict[Path, Path]:
    """Assign a single reference file to every input, or match several to the inputs by stem."""
    references = find_files("reference", pattern, (*IMAGE_SUFFIXES, ".csv"))
    if Path(pattern).is_file() or len(references) == len(inputs) == 1:
        return dict.fromkeys(inputs, references[0])
    references_by_stem: dict[str, list[Path]] = defaultdict(list)
    for reference in references:
        references_by_stem[reference.stem].append(reference)
    for path in inputs:
        if (match_count := len(references_by_stem[path.stem])) != 1:
            reason = f"matches {match_count} images named {path.stem}, expected 1"
            raise ParameterError("reference", pattern, reason)
    return {path: references_by_stem[path.stem][0] for path in inputs}

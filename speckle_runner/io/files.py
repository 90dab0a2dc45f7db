"""File system utilities: input discovery, atomic writes, hashing and error context."""

import glob
import hashlib
import os
import re
import shlex
import shutil
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

from speckle_runner.errors import FileFormatError, InputError, ParameterError, ResourceLimitError
from speckle_runner.runtime.memory import format_sizes

PARTIAL_PREFIX = ".partial-"
MANIFEST_NAME = "run.json"
"""The file that marks an output directory."""
SENTINEL1_DATA_PATTERN = re.compile(r"(\.SAFE/measurement/s1[^/]*\.tiff|/S1\w_[^/]*\.zip)$")
"""Files of gigabytes that are hashed by samples, since their product contains their checksums."""
HASHED_BLOCK_COUNT, HASHED_BLOCK_BYTES = 64, 2**16


@contextmanager
def atomic_write(path: Path, sidecar_suffix: str = "") -> Iterator[Path]:
    """Yield a hidden temporary path for a file or a directory, and rename it to `path` on success.

    If the writer creates a sidecar file by appending `sidecar_suffix`, that is renamed too.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = make_temporary_path(path)
    sidecar = Path(f"{temporary_path}{sidecar_suffix}")
    try:
        yield temporary_path
        for file in filter(Path.is_file, {temporary_path, sidecar, *temporary_path.rglob("*")}):
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
        if sidecar_suffix and sidecar.exists():
            sidecar.replace(f"{path}{sidecar_suffix}")
        elif sidecar_suffix:  # A stale sidecar would override the metadata of the new file.
            Path(f"{path}{sidecar_suffix}").unlink(missing_ok=True)
        if temporary_path.is_dir():
            remove_path(path)
        temporary_path.replace(path)
    finally:
        remove_path(temporary_path)
        remove_path(sidecar)


def make_temporary_path(path: Path) -> Path:
    """Return a unique hidden path beside `path`, with its suffix."""
    return path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex}{path.suffix}")


def remove_path(path: Path) -> None:
    """Delete a file or a directory tree, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def check_disk_space(path: Path, byte_count: int) -> None:
    """Raise `OSError` if `byte_count` bytes do not fit at `path`, before they are computed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if byte_count > (free_bytes := shutil.disk_usage(path.parent).free):
        required, available = format_sizes(byte_count, free_bytes)
        raise OSError(f"the result needs {required}, and {available} of disk space are free")


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically, in UTF-8."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="replace", newline="")


@contextmanager
def wrap_read_errors(path: Path, format_name: str) -> Iterator[None]:
    """Convert a decoder's exception, of any type, to a `FileFormatError` that names `path`.

    An `InputError` is only prefixed, and a `MemoryError` becomes a `ResourceLimitError`.
    """
    with prefix_errors(path):
        try:
            yield
        except InputError:
            raise
        except MemoryError as error:
            raise ResourceLimitError(f"does not fit in memory as {format_name}") from error
        except Exception as error:
            raise FileFormatError(f"{path}: cannot be read as {format_name} ({error})") from error


@contextmanager
def prefix_errors(path: Path) -> Iterator[None]:
    """Prefix the message of an `InputError` with `path`, once, keeping its type and attributes."""
    try:
        yield
    except InputError as error:
        if not str(error).startswith(str(path)):
            error.add_prefix(str(path))
        raise


def find_files(
    key: str,
    pattern: str,
    suffixes: Sequence[str] = (),
    include: Callable[[Path], bool] = lambda _: False,
) -> list[Path]:
    """List the files that `pattern`, the value of the setting `key`, refers to.

    `pattern` is a file, a directory or a glob. Directories and globs skip hidden files, and skip
    paths without one of `suffixes` unless `include` accepts them. `**` skips output directories.
    """
    path = Path(pattern).expanduser().absolute()
    if path.is_file():
        return [path]
    if path.is_dir():
        candidates = list(path.iterdir())
    else:
        matches = glob.glob(os.path.expanduser(pattern), recursive=True)
        candidates = [Path(match).absolute() for match in matches]
        if "**" in path.parts:
            depth = path.parts.index("**")
            parents = {p for file in candidates for p in file.parents if len(p.parts) > depth}
            outputs = {parent for parent in parents if (parent / MANIFEST_NAME).exists()}
            candidates = [file for file in candidates if outputs.isdisjoint(file.parents)]
    if not candidates and not path.exists():
        raise ParameterError(key, escape_unprintable(pattern), "no such file or directory")
    files = [
        file
        for file in candidates
        if not file.name.startswith(".")
        and (
            ((file.suffix.lower() in suffixes or not suffixes) and not file.is_dir())
            or include(file)
        )
    ]
    if not files:
        file_types = f" of type {', '.join(suffixes)}" if suffixes else ""
        raise ParameterError(key, pattern, f"contains no file{file_types}")
    return sorted(files, key=get_natural_sort_key)


def escape_unprintable(text: str) -> str:
    """Return `repr(text)` if a terminal would hide a part of it, such as a carriage return."""
    return text if text.isprintable() and text == text.strip() else repr(text)


def quote_override_value(text: str) -> str:
    """Quote `text` for Hydra and then for a shell, as the value of a key that an error suggests."""
    value = "'" + re.sub(r"'|\$\{", r"\\\g<0>", text) + "'"
    return shlex.quote(value) if re.search(r'[\\$`"!]', value) else f'"{value}"'


def get_natural_sort_key(path: Path) -> tuple[list[str], Path]:
    """Return a sort key that compares digit sequences numerically, so that 2 precedes 10."""
    tokens = re.split(r"([0-9]+)", str(path).casefold())
    return [token.zfill(20) if token.isdigit() else token for token in tokens], path


def make_unique_names(paths: Sequence[Path]) -> list[str]:
    """Name each file by its stem, adding the suffix and then parent directories on collision."""
    names = [path.stem for path in paths]
    for depth in range(1, max(len(path.parts) for path in paths)):
        # The file system of the output directory may be case-insensitive.
        casefolded_counts = Counter(name.casefold() for name in names)
        exact_counts = Counter(names)
        names = [
            "_".join(path.parts[1:][-depth:])
            if (casefolded_counts[name.casefold()] if depth == 1 else exact_counts[name]) > 1
            else name
            for name, path in zip(names, paths, strict=True)
        ]
    if len(set(names)) < len(names):
        duplicate = Counter(names).most_common(1)[0][0]
        raise InputError(f"two inputs would have the same output name, {duplicate}")
    return names


def hash_file(path: Path) -> str:
    """Return the SHA-256 digest of a file's content.

    The digest is empty for a GDAL sidecar that contains only a viewer's statistics. An unreadable
    file gives "unreadable", so that its reader reports the error.
    """
    try:
        if path.name.endswith(".aux.xml"):
            entries = list(_iter_sidecar_entries(ElementTree.parse(path).getroot()))
            return hashlib.sha256(repr(entries).encode()).hexdigest() if entries else ""
        if SENTINEL1_DATA_PATTERN.search(path.as_posix()):
            return _hash_samples(path)
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (OSError, ElementTree.ParseError):
        return "unreadable"


def _hash_samples(path: Path) -> str:
    """Hash the size of a file, and evenly spaced blocks that include its first and its last."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for index in range(HASHED_BLOCK_COUNT):
            file.seek(max(0, size - HASHED_BLOCK_BYTES) * index // (HASHED_BLOCK_COUNT - 1))
            digest.update(file.read(HASHED_BLOCK_BYTES))
    return digest.hexdigest()


def _iter_sidecar_entries(element: ElementTree.Element) -> Iterator[object]:
    """Yield the content of a GDAL sidecar, without the statistics that viewers add to it."""
    if element.tag == "Histograms" or element.get("key", "").startswith("STATISTICS_"):
        return
    children = [entry for child in element for entry in _iter_sidecar_entries(child)]
    text = (element.text or "").strip()
    if children or text or element.tag not in ("PAMDataset", "PAMRasterBand", "Metadata"):
        yield element.tag, sorted(element.items()), text, children

"""The files of a SAFE product, which are listed and read without unpacking an archive."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from speckle_runner.errors import FileFormatError
from speckle_runner.io.files import wrap_read_errors

MANIFEST = "manifest.safe"
MEASUREMENT_PATTERN = re.compile(
    r"measurement/(?P<stem>s1[a-z]-(?P<swath>\w+)-(?P<type>grd|slc)-(?P<polarisation>[hv]{2})"
    r"-[\w-]+)\.tiff?"
)
ARCHIVE_PATTERN = re.compile(r"S1[A-Z]_\w+_(GRD\w|SLC_)_.*\.zip", re.I)
MAX_XML_BYTES = 2**27
"""The largest annotation files have a few megabytes."""


class Measurement(NamedTuple):
    """The image of one polarisation in one swath. Paths are relative to the product's root."""

    path: str
    stem: str
    swath: str
    product_type: str
    polarisation: str

    @property
    def annotation_path(self) -> str:
        """The path of the annotation, which has the geometry."""
        return f"annotation/{self.stem}.xml"

    def get_table_path(self, table: str) -> str:
        """Return the path of the `calibration` or the `noise` table."""
        return f"annotation/calibration/{table}-{self.stem}.xml"


def is_product(path: Path) -> bool:
    """Return whether `path` is a SAFE directory, its manifest or a zip archive."""
    if path.is_dir():
        return path.suffix.upper() == ".SAFE" or (path / MANIFEST).is_file()
    return path.name == MANIFEST or path.suffix.lower() == ".zip"


def is_listed_product(path: Path) -> bool:
    """Return whether an entry of a directory, which may hold other archives, is a product."""
    return is_product(path) and (path.is_dir() or bool(ARCHIVE_PATTERN.fullmatch(path.name)))


class Product:
    """A SAFE product, given as any path that `is_product` accepts."""

    def __init__(self, path: Path) -> None:
        self.path = (path.parent if path.name == MANIFEST else path).absolute()
        self.is_archive = not self.path.is_dir()
        self.name = re.sub(r"(?i)(\.SAFE)?(\.zip)?$", "", self.path.name)

    @cached_property
    def measurements(self) -> list[Measurement]:
        """The images that are present, ordered by swath, with the co-polarised one first."""
        found = [
            Measurement(
                name, match["stem"], *map(str.upper, match.group("swath", "type", "polarisation"))
            )
            for name in self._members
            if (match := MEASUREMENT_PATTERN.fullmatch(name))
        ]
        if not found:
            raise FileFormatError(
                "contains no Sentinel-1 GRD or SLC image, measurement/s1*.tiff"
                + "; unzip any other archive" * self.is_archive
            )
        if found[0].swath.startswith("WV"):
            raise FileFormatError("is in wave mode; pass its vignettes, measurement/*.tiff")
        return sorted(found, key=lambda m: (m.swath, len(set(m.polarisation)), m.polarisation))

    @property
    def swaths(self) -> list[str]:
        """The swaths of an SLC product. A GRD product has none, because they are merged."""
        return sorted({m.swath for m in self.measurements if m.product_type == "SLC"})

    def list_files(self) -> list[Path]:
        """List the files on disk that determine a result."""
        return [self.path] if self.is_archive else [self.path / name for name in self._members]

    def has_file(self, name: str) -> bool:
        """Return whether the product contains the file `name`."""
        return name in self._members

    def get_gdal_path(self, name: str) -> str:
        """Return the path under which GDAL opens the file `name`."""
        member = self._members[name]
        return f"/vsizip/{{{self.path}}}/{member}" if self.is_archive else str(self.path / member)

    @contextmanager
    def open_xml(self, name: str) -> Iterator[Element]:
        """Parse the file `name`. Any error within the context is attributed to that file."""
        if not self.has_file(name):
            raise FileFormatError(f"the product lacks {name}")
        with wrap_read_errors(Path(name), "Sentinel-1 metadata"):
            if self.is_archive:
                with (
                    zipfile.ZipFile(self.path) as archive,
                    archive.open(self._members[name]) as file,
                ):
                    content = file.read(MAX_XML_BYTES)
            else:
                content = (self.path / name).read_bytes()
            yield ElementTree.fromstring(content)

    def read_processor_version(self) -> float | None:
        """Return the version of the processor (IPF) that the manifest states, if any."""
        if not self.has_file(MANIFEST):
            return None
        with self.open_xml(MANIFEST) as root:
            software = root.find(".//{*}software[@name='Sentinel-1 IPF']")
            return None if software is None else float(software.attrib["version"])

    @cached_property
    def _members(self) -> dict[str, str]:
        """Map each path relative to the product's root to its name in the archive or directory."""
        if not self.is_archive:
            patterns = (
                MANIFEST,
                "annotation/*.xml",
                "annotation/calibration/*.xml",
                "measurement/*",
            )
            files = (file for pattern in patterns for file in sorted(self.path.glob(pattern)))
            names = [file.relative_to(self.path).as_posix() for file in files]
            return {name: name for name in names if not name.endswith((".aux.xml", ".ovr"))}
        try:
            with zipfile.ZipFile(self.path) as archive:
                names = archive.namelist()
        except zipfile.BadZipFile as error:
            raise FileFormatError(
                f"is truncated or is not a zip archive; download it again ({error})"
            ) from error
        roots = [
            name.removesuffix(MANIFEST) for name in names if PurePosixPath(name).name == MANIFEST
        ]
        if len(roots) > 1:
            raise FileFormatError(f"contains {len(roots)} products; unzip it")
        return {name.removeprefix("".join(roots)): name for name in names}


def find_text(element: Element, path: str) -> str:
    """Return the text of the required descendant at `path`."""
    if not (text := element.findtext(path)):
        raise FileFormatError(f"the element {path.removeprefix('.//')} is missing or empty")
    return text.strip()

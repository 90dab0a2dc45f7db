"""Writer of matrix elements as a BEAM-DIMAP product with the structure of the input product."""

import math
import re
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from speckle_runner.io.files import atomic_write, check_disk_space
from speckle_runner.io.gdal.dimap import BAND_INFO_XPATH, find_header_files
from speckle_runner.io.gdal.open import find_data_file
from speckle_runner.io.polsar.bands import OutputBand
from speckle_runner.io.polsar.envi import RawBand, RawSink, create_band
from speckle_runner.io.source import Sink, Source, Window

UNSCALED_FLOAT_FIELDS = {
    "DATA_TYPE": "float32",
    "SCALING_FACTOR": "1.0",
    "SCALING_OFFSET": "0.0",
    "LOG10_SCALED": "false",
}


@contextmanager
def open_dimap_sink(
    path: Path,
    input_path: Path,
    source: Source,
    outputs: Sequence[OutputBand],
    input_bands: Collection[int],
) -> Iterator[Sink]:
    """Open a copy of the product `input_path` in which `outputs` replace `input_bands`.

    The other bands, the tie-point grids and the metadata are preserved.
    """
    root = ElementTree.parse(input_path).getroot()
    headers = find_header_files(root, input_path, "Data_File", "BAND_INDEX")
    data_path, full_window = path.with_suffix(".data"), Window.from_shape(source.shape)
    band_count = len(outputs) + source.band_count - len(input_bands)
    check_disk_space(path, 4 * band_count * math.prod(source.shape))
    # The document is renamed last, so that it never references missing files.
    with atomic_write(path) as document, atomic_write(data_path) as directory:
        directory.mkdir()
        raw_bands: dict[int, RawBand] = {}
        entries: list[tuple[Element, str | None]] = []
        infos = root.findall(BAND_INFO_XPATH)
        stored_infos = [info for info in infos if info.findtext("BAND_INDEX") in headers]
        removed_names = {source.get_band_info(band).name for band in input_bands}
        removed_names -= {output.name for output in outputs}
        for info in infos:
            if info not in stored_infos:  # A virtual band is kept if its operands are.
                if removed_names.isdisjoint(re.findall(r"\w+", info.findtext("EXPRESSION", ""))):
                    entries.append((info, None))
                continue
            band, header = stored_infos.index(info), headers[info.findtext("BAND_INDEX", "")]
            if band not in input_bands:
                _copy_band(header, directory)
                entries.append((info, header.name))
            for index, output in enumerate(outputs):
                if output.source_band == band:
                    stem = re.sub(r"[^\w-]", "_", output.name)
                    fill_values = source.get_band_info(band).encoding.fill_values
                    raw_bands[index] = create_band(
                        directory / f"{stem}.img", full_window, header, fill_values
                    )
                    entries.append((_build_band_info(info, output), f"{stem}.hdr"))
        _write_band_list(root, entries, data_path.name)
        _copy_ancillary_data(root, input_path, directory, data_path.name)
        root.set("name", path.name)
        for flag in root.iterfind(".//MDATTR[@name='polsar_data']"):
            flag.text = "1"
        ElementTree.ElementTree(root).write(document, "ISO-8859-1", xml_declaration=True)
        yield RawSink([raw_bands[index] for index in range(len(outputs))])


def _copy_band(header: Path, directory: Path) -> None:
    directory.mkdir(exist_ok=True)
    for file in (header, find_data_file(header)):
        shutil.copyfile(file, directory / file.name)


def _build_band_info(template: Element, output: OutputBand) -> Element:
    info = deepcopy(template)
    texts = {"BAND_NAME": output.name, "PHYSICAL_UNIT": output.unit, **UNSCALED_FLOAT_FIELDS}
    for child in info:
        child.text = texts.get(child.tag, child.text)
    if template.findtext("BAND_NAME") != output.name:
        info[:] = [child for child in info if child.tag != "VALID_MASK_TERM"]
    return info


def _write_band_list(
    root: Element, entries: Sequence[tuple[Element, str | None]], directory_name: str
) -> None:
    """Replace the bands of `root` with `entries`: band info and header name (None if virtual)."""
    (access,), (bands,) = root.findall("Data_Access"), root.findall("Image_Interpretation")
    access[:] = [child for child in access if child.tag != "Data_File"]
    bands[:] = [info for info, _ in entries]
    positions = [child for child in root.iterfind("Geoposition") if child.findtext("BAND_INDEX")]
    old_indices = {}
    for index, (info, header) in enumerate(entries):
        old_indices[index] = info.findtext("BAND_INDEX")
        _set_texts(info, "BAND_INDEX", str(index))
        if header:
            data_file = ElementTree.SubElement(access, "Data_File")
            ElementTree.SubElement(data_file, "DATA_FILE_PATH", href=f"{directory_name}/{header}")
            ElementTree.SubElement(data_file, "BAND_INDEX").text = str(index)
    _renumber_geocodings(root, positions, old_indices)
    _set_texts(root, "Raster_Dimensions/NBANDS", str(len(entries)))
    # The display ranges and statistics describe the input values.
    root[:] = [child for child in root if child.tag != "Image_Display"]


def _renumber_geocodings(
    root: Element, positions: list[Element], old_indices: dict[int, str | None]
) -> None:
    """Renumber per-band geocodings, each of which is a CRS element followed by a Geoposition."""
    if not positions:
        return
    children = list(root)
    systems = [children[children.index(position) - 1] for position in positions]
    geocodings = {
        position.findtext("BAND_INDEX"): (system, position)
        for system, position in zip(systems, positions, strict=True)
    }
    root[:] = [child for child in children if child not in (*systems, *positions)]
    for index, old_index in old_indices.items():
        if old_index in geocodings:
            system, position = map(deepcopy, geocodings[old_index])
            _set_texts(position, "BAND_INDEX", str(index))
            root.extend([system, position])


def _set_texts(parent: Element, xpath: str, text: str) -> None:
    for child in parent.iterfind(xpath):
        child.text = text


def _copy_ancillary_data(
    root: Element, input_path: Path, directory: Path, directory_name: str
) -> None:
    """Copy the tie-point grids and the vector data (pins and geometries) into `directory`."""
    grids = find_header_files(root, input_path, "Tie_Point_Grid_File", "TIE_POINT_GRID_INDEX")
    for entry in root.iterfind("Data_Access/Tie_Point_Grid_File"):
        header = grids[entry.findtext("TIE_POINT_GRID_INDEX", "")]
        _copy_band(header, directory / "tie_point_grids")
        for child in entry.iterfind("*[@href]"):
            child.set("href", f"{directory_name}/tie_point_grids/{header.name}")
    for file in input_path.with_suffix(".data").glob("vector_data/*.csv"):
        (directory / "vector_data").mkdir(exist_ok=True)
        shutil.copyfile(file, directory / "vector_data" / file.name)

"""SNAP products: BEAM-DIMAP, and the DIMAP document that SNAP embeds in its GeoTIFFs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.io import DatasetReader
from rasterio.transform import Affine

from speckle_runner.errors import FileFormatError
from speckle_runner.io.files import prefix_errors, wrap_read_errors
from speckle_runner.io.gdal.georeferencing import Georeferencing
from speckle_runner.io.gdal.open import find_data_file, open_dataset
from speckle_runner.io.gdal.source import GdalBand, GdalSource, list_bands
from speckle_runner.io.source import BandInfo, Encoding, Window
from speckle_runner.io.valid_pixels import evaluate_expression, is_supported_expression

BAND_INFO_XPATH = "Image_Interpretation/Spectral_Band_Info"


@contextmanager
def open_dimap(path: Path) -> Iterator[GdalSource]:
    """Open the stored bands of a `.dim` file. Virtual bands are expressions, and are omitted."""
    with ExitStack() as stack:

        def open_header(header: Path) -> DatasetReader:
            with prefix_errors(header):
                return stack.enter_context(open_dataset(header, ["ENVI"]))

        with wrap_read_errors(path, "a SNAP product"):
            root = ElementTree.parse(path).getroot()
            headers = find_header_files(root, path, "Data_File", "BAND_INDEX")
            elements = [e for e in root.iterfind(BAND_INFO_XPATH) if _get_index(e) in headers]
            bands = _apply_metadata(
                [_get_first_band(open_header(headers[_get_index(e)])) for e in elements], elements
            )
            if len({band.get_dataset().shape for band in bands}) != 1:
                raise FileFormatError(
                    "has no bands, or bands of different shapes; "
                    "pass an .img file from its .data directory"
                )
            grids = find_header_files(root, path, "Tie_Point_Grid_File", "TIE_POINT_GRID_INDEX")
            georeferencing = _read_geotransform(root) or _read_tie_points(
                root, {index: open_header(header) for index, header in grids.items()}
            )
        tags = {child.tag: child.text for child in root.iterfind("Production/*") if child.text}
        georeferencing = georeferencing or Georeferencing.from_dataset(bands[0].get_dataset())
        yield GdalSource(bands, georeferencing, tags)


def _get_index(element: Element) -> str:
    return element.findtext("BAND_INDEX", "")


def _get_first_band(dataset: DatasetReader) -> GdalBand:
    return list_bands(lambda: dataset)[0]


def list_dimap_files(path: Path) -> list[Path]:
    """List the header files and the data files that a `.dim` file references."""
    with wrap_read_errors(path, "a SNAP product"):
        root = ElementTree.parse(path).getroot()
        headers = [
            *find_header_files(root, path, "Data_File", "BAND_INDEX").values(),
            *find_header_files(root, path, "Tie_Point_Grid_File", "TIE_POINT_GRID_INDEX").values(),
        ]
    return [file for header in headers for file in (header, find_data_file(header))]


def apply_snap_metadata(bands: Sequence[GdalBand], document: str) -> Sequence[GdalBand]:
    """Return a GeoTIFF's bands with the names, units and nodata of its DIMAP `document`."""
    try:
        elements = ElementTree.fromstring(document.strip()).findall(BAND_INFO_XPATH)
    except ElementTree.ParseError:
        return bands  # Other programs use the same private TIFF tag.
    if len(elements) != len(bands):
        elements = [element for element in elements if element.findtext("VIRTUAL_BAND") != "true"]
    return _apply_metadata(bands, elements) if len(elements) == len(bands) else bands


def find_header_files(root: Element, path: Path, tag: str, index_tag: str) -> dict[str, Path]:
    """Map the `index_tag` of each `tag` element of the `.dim` file `path` to its ENVI header."""
    headers = {}
    for element in root.iterfind(f"Data_Access/{tag}"):
        href = next(child.attrib["href"] for child in element if "href" in child.attrib)
        relative_path = Path(href.replace("\\", "/"))
        if relative_path.is_absolute() or ".." in relative_path.parts:
            raise FileFormatError(f"references {href}, which is outside the product")
        if not (path.parent / relative_path).is_file():
            raise FileFormatError(f"{href} is missing; a .dim file requires its .data directory")
        headers[element.findtext(index_tag, "")] = path.parent / relative_path
    return headers


def _apply_metadata(bands: Sequence[GdalBand], elements: Sequence[Element]) -> list[GdalBand]:
    """Apply each band's `Spectral_Band_Info`, whose valid-pixel expression may read other bands."""
    bands = list(map(_apply_band_metadata, bands, elements))
    by_name = {band.info.name: band for band in bands}

    def read_valid_mask(expression: str, window: Window) -> np.ndarray:
        def read_band(name: str) -> tuple[np.ndarray, Encoding]:
            band = by_name[name]
            return replace(band, info=BandInfo()).read(window), band.info.encoding

        return np.asarray(evaluate_expression(expression, read_band), bool)

    return [
        replace(band, read_valid_mask=partial(read_valid_mask, expression))
        if is_supported_expression(expression := element.findtext("VALID_MASK_TERM", ""), by_name)
        else band
        for band, element in zip(bands, elements, strict=True)
    ]


def _apply_band_metadata(band: GdalBand, element: Element) -> GdalBand:
    fill_values = band.info.encoding.fill_values
    if element.findtext("NO_DATA_VALUE_USED") == "true":
        fill_values = (float(element.findtext("NO_DATA_VALUE", "0")),)
    encoding = Encoding(
        fill_values,
        float(element.findtext("SCALING_FACTOR", "1")),
        float(element.findtext("SCALING_OFFSET", "0")),
        element.findtext("LOG10_SCALED") == "true",
    )
    name, unit = element.findtext("BAND_NAME", ""), element.findtext("PHYSICAL_UNIT", "")
    is_int8 = band.dtype == np.uint8 and element.findtext("DATA_TYPE") == "int8"
    info = band.info._replace(name=name, unit=unit, encoding=encoding)
    return replace(band, info=info, dtype=np.dtype(np.int8) if is_int8 else band.dtype)


def _read_geotransform(root: Element) -> Georeferencing:
    """Read the document's CRS and transform. Those of the ENVI headers assume square pixels."""
    wkt = root.findtext("Coordinate_Reference_System/WKT")
    matrix = root.findtext("Geoposition/IMAGE_TO_MODEL_TRANSFORM")
    if not (wkt and matrix):
        return Georeferencing()
    a, d, b, e, c, f = map(float, matrix.split(","))  # Java stores it in column-major order.
    return Georeferencing(CRS.from_wkt(wkt.strip()), Affine(a, b, c, d, e, f))


def _read_tie_points(root: Element, datasets: dict[str, DatasetReader]) -> Georeferencing:
    """Convert the tie-point grids of latitude and longitude to control points."""
    grids = {
        element.findtext("TIE_POINT_GRID_NAME", "").lower(): element
        for element in root.iterfind("Tie_Point_Grids/Tie_Point_Grid_Info")
    }
    if not {"latitude", "longitude"} <= grids.keys():
        return Georeferencing()
    latitude, longitude = (
        datasets[grids[name].findtext("TIE_POINT_GRID_INDEX", "")].read(1)
        for name in ("latitude", "longitude")
    )
    top, left, row_step, column_step = (
        float(grids["latitude"].findtext(key, ""))
        for key in ("OFFSET_Y", "OFFSET_X", "STEP_Y", "STEP_X")
    )
    points = [
        GroundControlPoint(
            top + i * row_step, left + j * column_step, float(longitude[i, j]), float(y), 0.0
        )
        for (i, j), y in np.ndenumerate(latitude)
    ]
    return Georeferencing(CRS.from_epsg(4326), control_points=points)

"""Division of an SLC product into its swaths, each of which is a separate input."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from speckle_runner.errors import InputError
from speckle_runner.io.sentinel1.product import Product


def split_swaths(
    product: Product,
    swaths: Sequence[str] | None,
    bbox: Sequence[float] | None,
    bbox_crs: str | None,
) -> dict[str, Path]:
    """Map each of `swaths` to its subdataset name. By default, those that intersect `bbox`.

    The result is empty for a GRD product. Errors are left to the reader, so that they fail only
    this input.
    """
    selected = [swath.upper() for swath in swaths or ()]
    with suppress(InputError, OSError):
        selected = selected or product.swaths
        if bbox and not swaths:
            selected = [s for s in selected if _intersects(product, s, bbox, bbox_crs)] or selected
    return {swath: Path(f'SAFE:"{product.path}":{swath}') for swath in selected}


def _intersects(product: Product, swath: str, bbox: Sequence[float], bbox_crs: str | None) -> bool:
    from speckle_runner.io.gdal.map_coordinates import PixelGrid
    from speckle_runner.io.sentinel1.geometry import Geometry

    measurement = next(m for m in product.measurements if m.swath == swath)
    with product.open_xml(measurement.annotation_path) as root:
        geometry = Geometry(root)
    return (
        PixelGrid(geometry.georeferencing, geometry.shape).find_window(bbox, bbox_crs) is not None
    )

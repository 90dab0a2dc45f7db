"""Conversion of an input's GeoTIFF results to the grid, dtype and layout that the run requests."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from speckle_runner.io.metadata import LOOKS_TAG, SOLVER_TAG, VERSION_TAG
from speckle_runner.io.output.schema import Row
from speckle_runner.settings.run import RunSettings
from speckle_runner.settings.tasks import Sar
from speckle_runner.version import VERSION


def export_results(
    result_paths: Sequence[Path], layer_paths: Sequence[Path], settings: RunSettings, row: Row
) -> None:
    """Export the GeoTIFFs among the paths. Layers, which are not in dB, keep their dtype."""
    paths = [path for path in (*result_paths, *layer_paths) if _is_tiled_tiff(path)]
    if not paths:
        return
    from speckle_runner.io.gdal.export import ExportOptions, export_geotiff

    options, task = ExportOptions(settings.cog), settings.task
    if isinstance(task, Sar):
        options = ExportOptions(
            settings.cog, task.output_crs, task.output_pixel_size, task.output_dtype
        )
    tags = {VERSION_TAG: VERSION, SOLVER_TAG: settings.solver.name}
    if isinstance(looks := row.get("looks"), int | float):
        tags[LOOKS_TAG] = f"{looks:.4g}"
    for path in paths:
        is_layer = path in layer_paths
        export_geotiff(path, replace(options, dtype="float32") if is_layer else options, tags)


def _is_tiled_tiff(path: Path) -> bool:
    """Distinguish the GeoTIFF sink's files from multi-page stacks, which keep their layout."""
    if path.suffix != ".tif" or not path.is_file():
        return False
    import tifffile

    with tifffile.TiffFile(path) as file:
        return bool(file.pages.first.is_tiled)

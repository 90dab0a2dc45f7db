"""The band analysis of the files of a series, and their extents on the common grid."""

import logging
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from speckle_runner.errors import InputError, NoValidDataError
from speckle_runner.io.files import prefix_errors
from speckle_runner.io.series.grid import compute_extents, intersect_windows
from speckle_runner.io.source import Source, Window
from speckle_runner.models.gamma import NO_VALID_DATA_MESSAGE
from speckle_runner.preprocessing.band_analysis import (
    BandAnalysis,
    BandProperties,
    DomainCache,
    analyze_bands,
)
from speckle_runner.preprocessing.band_reader import BandReader, get_selected_window
from speckle_runner.preprocessing.classification.roles import BandRoles
from speckle_runner.settings.series import Series
from speckle_runner.settings.tasks import Sar

logger = logging.getLogger(__name__)


class SeriesFile(NamedTuple):
    """One source of a series, with the analysis of its bands."""

    name: str
    """The name of its result, or "" for an array in memory."""
    reader: BandReader
    analysis: BandAnalysis
    extent: Window
    """Its window on the common grid."""


def analyze_files(
    sources: Mapping[str, Source], settings: Sar
) -> tuple[list[SeriesFile], Window, tuple[int, int]]:
    """Analyse the sources that intersect `task.window`.

    Returns the analysed files, that window, and the shape of the common grid.
    """
    extents = compute_extents(sources)
    height, width = (max(extent[axis].stop for extent in extents.values()) for axis in (0, 1))
    first_name, (rows, columns) = next(iter(extents.items()))
    origin, files, domains = (rows.start, columns.start), [], DomainCache()
    window = get_selected_window(settings, (height, width), sources[first_name], origin)
    for name, source in sources.items():
        if overlap := intersect_windows(extents[name], window):
            rows, columns = local_window = overlap.relative_to(extents[name])
            box = [columns.start, rows.start, *local_window.shape[::-1]]
            with prefix_errors(Path(name)) if name else nullcontext():
                reader = BandReader(source, replace(settings, window=box, bbox=None))
                analysis = _analyze_file(reader, domains)
                files.append(SeriesFile(name, reader, analysis, overlap.relative_to(window)))
        else:
            logger.warning("skipped %s: outside task.window", name)
    if not any(file.analysis.bands for file in files):
        reasons = {
            reason for file in files for reason in file.analysis.roles.passed_through.values()
        } - {"empty"}
        if not reasons:
            raise NoValidDataError(NO_VALID_DATA_MESSAGE)
        raise InputError(
            f"no band is classified as backscatter ({'; '.join(sorted(reasons))}); set "
            "task.bands=[1] to despeckle band 1 anyway"
        )
    template = next(band for file in files for band in file.analysis.bands.values())
    files = [
        file._replace(analysis=_include_empty_bands(file.analysis, template)) for file in files
    ]
    return files, window, (height, width)


def _analyze_file(reader: BandReader, domains: DomainCache) -> BandAnalysis:
    """Analyse the bands of one file, which may have no valid pixel."""
    try:
        analysis = analyze_bands(reader, domains)
    except NoValidDataError:
        return BandAnalysis({}, BandRoles(dict.fromkeys(reader.selection.bands, "empty")))
    return analysis.drop_samples() if isinstance(reader.settings, Series) else analysis


def _include_empty_bands(analysis: BandAnalysis, template: BandProperties) -> BandAnalysis:
    """Treat empty bands as acquisitions with the properties `template`, so each has a table row."""
    bands, roles = analysis
    reasons = roles.passed_through
    empty_bands = {band: template for band, reason in reasons.items() if reason == "empty"}
    passed_through = {band: reason for band, reason in reasons.items() if band not in empty_bands}
    return BandAnalysis(bands | empty_bands, replace(roles, passed_through=passed_through))

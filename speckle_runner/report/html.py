"""Rendering the self-contained `report.html`."""

import base64
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import jinja2
import pandas as pd

from speckle_runner.report.charts import Chart
from speckle_runner.report.results import Entry, Results
from speckle_runner.report.summary import BEST_MARK, Comparison, build_summary_table, format_caption
from speckle_runner.report.tables import format_cells, transpose_if_wide

# A larger page is slow to open in a browser. The output directory has every image and row.
MAX_GALLERY_ENTRIES, MAX_ROWS = 24, 200
MAX_PREVIEW_BYTES = 20e6


class EmbeddedPreview(NamedTuple):
    """A preview image as a data URI."""

    label: str
    uri: str
    psnr: float | None


def render_page(
    results: Results,
    metrics: pd.DataFrame,
    comparison: Comparison,
    charts: Sequence[tuple[Chart, bytes]],
) -> str:
    """Render the page, embedding the previews and `charts`, each of which comes with its SVG."""
    entries = _rank_gallery_entries(comparison)
    gallery_rows = list(_embed_previews(entries[:MAX_GALLERY_ENTRIES]))
    shared_settings = {
        key: value
        for key, value in results.entries[0].settings.items()
        if all(entry.settings.get(key) == value for entry in results.entries)
    }
    # A scene is assessed visually, so its previews precede the tables unless a sweep is scored.
    is_scene = comparison.metric != "psnr" or any("ratio" in e.record["previews"] for e in entries)
    return _load_template().render(
        caption=format_caption(comparison, metrics),
        summary=transpose_if_wide(format_cells(build_summary_table(comparison, metrics))),
        rows=format_cells(metrics[:MAX_ROWS]) if results.swept_keys else None,
        omitted_row_count=max(0, len(metrics) - MAX_ROWS),
        best_mark=BEST_MARK,
        failures=results.list_reasons("failed"),
        poor_fits=results.list_reasons("poor_fit"),
        charts=[(f"{c.y_label} by {c.x_label}", _to_data_uri("svg+xml", svg)) for c, svg in charts],
        gallery_rows=gallery_rows,
        gallery_first=is_scene and (comparison.metric != "psnr" or not results.swept_keys),
        omitted_entry_count=len(entries) - len(gallery_rows),
        details=shared_settings | results.environment,
    )


def _rank_gallery_entries(comparison: Comparison) -> list[Entry]:
    """Order the entries with previews round-robin over the configurations, the best ones first."""
    configurations = sorted(comparison.configurations, key=lambda c: not c.is_best)
    rounds = zip_longest(*(configuration.entries for configuration in configurations))
    return [entry for group in rounds for entry in group if entry and entry.record.get("previews")]


def _embed_previews(entries: Sequence[Entry]) -> Iterator[tuple[str, list[EmbeddedPreview]]]:
    """Yield each entry's title and previews until they exceed `MAX_PREVIEW_BYTES` in total."""
    byte_count = 0
    for entry in entries:
        paths = {label: entry.directory / path for label, path in entry.record["previews"].items()}
        previews = [
            EmbeddedPreview(
                label, _to_data_uri("png", path.read_bytes()), entry.get_preview_psnr(label)
            )
            for label, path in paths.items()
            if path.exists()
        ]
        yield entry.title, previews
        byte_count += sum(len(preview.uri) for preview in previews)
        if byte_count > MAX_PREVIEW_BYTES:
            return


def _to_data_uri(subtype: str, content: bytes) -> str:
    return f"data:image/{subtype};base64,{base64.b64encode(content).decode()}"


@cache
def _load_template() -> jinja2.Template:
    source = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    return jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source)

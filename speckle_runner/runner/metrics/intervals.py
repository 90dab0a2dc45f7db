"""The width and the coverage of a band's uncertainty intervals."""

import numpy as np

from speckle_runner.runner.overview import OVERVIEW_SIZE, Overview
from speckle_runner.runner.pipeline import Tile

# The widest intervals saturate, so that they do not darken the rest of the preview.
WHITE_PERCENTILE = 99
# Without a preview, an overview of this size is enough for the median.
SAMPLE_SIZE = 64


class IntervalSummary:
    """Accumulates the relative width (upper - lower) / (upper - black) on the display scale."""

    def __init__(self, shape: tuple[int, int], has_preview: bool) -> None:
        self._widths = Overview(shape, 1, OVERVIEW_SIZE if has_preview else SAMPLE_SIZE)
        self._covered_count = self._scored_count = 0

    def add_tile(self, tile: Tile, bounds: np.ndarray, ground_truth: np.ndarray | None) -> None:
        """Add a tile: `bounds` have the estimate's unit, and `ground_truth` covers the core."""
        case, window = tile.case, tile.window
        lower, upper = (window.crop_to_core(case.convert_for_display(bound)) for bound in bounds)
        black_level = case.compute_black_level(bounds.dtype)
        with np.errstate(divide="ignore", invalid="ignore"):
            widths = ((upper - lower) / (upper - black_level)).reshape(-1, *window.core.shape)
        self._widths.write_tile(widths[:1], *window.origin)
        if ground_truth is not None:
            self._covered_count += int(((lower <= ground_truth) & (ground_truth <= upper)).sum())
            self._scored_count += int((~np.isnan(lower)).sum())

    def compute_columns(self) -> dict[str, float]:
        """Return the median `interval_width` and, given a ground truth, the `coverage`."""
        widths = self._get_valid_widths()
        columns = {"interval_width": float(np.median(widths))} if widths.size else {}
        if self._scored_count:
            columns["coverage"] = self._covered_count / self._scored_count
        return columns

    def render_preview(self) -> np.ndarray:
        """Return an image that is brightest where the intervals are widest."""
        widths = self._get_valid_widths()
        white_level = np.percentile(widths, WHITE_PERCENTILE) if widths.size else 0
        preview: np.ndarray = self._widths.planes[0] / (white_level or 1)
        return preview

    def _get_valid_widths(self) -> np.ndarray:
        planes = self._widths.planes
        return planes[~np.isnan(planes)]

"""The recorder that adds Pauli RGB previews of a polarimetric scene."""

from functools import cached_property
from typing import override

import numpy as np

from speckle_runner.io.output.schema import Record, to_row
from speckle_runner.runner.overview import DETAIL_SIZE, Overview
from speckle_runner.runner.pipeline import SolveSummary, Tile
from speckle_runner.runner.recording.previews import Previews
from speckle_runner.runner.recording.recorder import Recorder
from speckle_runner.runner.solver_loop import TimedStep

# A channel's white level relative to its mean amplitude, so that only bright targets saturate.
WHITE_LEVEL_FACTOR = 2.5


class PolsarRecorder(Recorder):
    """Records the span in grey, and the first band group with valid data in colour."""

    @cached_property
    def _overview(self) -> Overview:
        return Overview(self.scene.spatial_shape, 6)

    @cached_property
    def _colour_group_index(self) -> int:
        return next(index for index, group in enumerate(self.scene.groups) if group.noise)

    @override
    def on_tile_end(self, tile: Tile, last_step: TimedStep) -> None:
        if tile.group_index == self._colour_group_index:
            self._add_colours(tile, last_step.estimate)
        super().on_tile_end(tile, last_step)

    @override
    def build_record(self, summaries: list[SolveSummary]) -> Record:
        record = super().build_record(summaries)
        colour_paths = self.store.write_previews(self._render_colours(), is_colour=True)
        record["previews"] = colour_paths | record["previews"]
        # `ratio_structure` needs the looks of the span, which vary with the normalised covariance.
        record["row"] = to_row(
            {
                key: cell
                for key, cell in record["row"].items()
                if not key.startswith("ratio_structure")
            }
        )
        return record

    def _add_colours(self, tile: Tile, estimate: np.ndarray) -> None:
        """Add a tile to the overview. A decimated scene also keeps its brightest detail."""
        if (powers := tile.case.compute_colour_powers(estimate)) is None:
            return
        powers = tile.window.crop_to_core(powers)
        self._overview.write_tile(powers, *tile.window.origin)
        detail = powers[:, :DETAIL_SIZE, :DETAIL_SIZE]
        if self._overview.step > 1 and (total_power := float(np.nansum(detail))) > 0:
            self._overview.update_detail(detail, total_power)

    def _render_colours(self) -> Previews:
        """Return amplitude images of shape (height, width, 3), with a common contrast stretch."""
        views = self._overview.get_views()
        amplitudes = {prefix: np.sqrt(view.clip(0, None)) for prefix, view in views.items()}
        estimates = np.concatenate([view[3:].reshape(3, -1) for view in amplitudes.values()], 1)
        means = np.nanmean(estimates, 1).clip(np.finfo(np.float32).tiny, None)
        white_levels = WHITE_LEVEL_FACTOR * means
        # Nodata is black instead of the usual red, which here means double-bounce scattering.
        return {
            f"{prefix}pauli-{label}": np.nan_to_num(np.moveaxis(channels, 0, -1) / white_levels)
            for prefix, view in amplitudes.items()
            for label, channels in (("input", view[:3]), ("estimate", view[3:]))
        }

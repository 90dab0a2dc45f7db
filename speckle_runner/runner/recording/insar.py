"""The recorder of an interferometric scene: residue counts, and phase and coherence previews."""

from collections import Counter
from collections.abc import Collection
from contextlib import ExitStack
from typing import override

import numpy as np
import torch

from speckle_runner.io.arrays.images import MISSING_PIXEL_COLOUR
from speckle_runner.io.output.schema import Record, to_row
from speckle_runner.numerics.phase import find_residues
from speckle_runner.runner.overview import DETAIL_SIZE, Overview
from speckle_runner.runner.pipeline import SolveSummary, Tile
from speckle_runner.runner.recording.previews import WHITE_PERCENTILE, Previews
from speckle_runner.runner.recording.recorder import Recorder
from speckle_runner.runner.recording.store import ArtifactStore
from speckle_runner.runner.solver_loop import TimedStep
from speckle_runner.settings.base import SolverSettings
from speckle_runner.tasks.scene import Scene


class InsarRecorder(Recorder):
    """Describes the interferogram of the first image with the last.

    The task scores a simulation, since its ground truth is complex.
    """

    def __init__(
        self,
        scene: Scene,
        ground_truth: np.ndarray | None,
        solver: SolverSettings,
        save_iterates: Collection[int],
        store: ArtifactStore,
        exit_stack: ExitStack,
    ) -> None:
        if ground_truth is not None:
            scene.crop_reference(ground_truth)  # A measured scene rejects a reference.
        super().__init__(scene, None, solver, save_iterates, store, exit_stack)
        self._overview = Overview(scene.spatial_shape, 4)
        self._sums: Counter[str] = Counter()
        self._is_pair = scene.shape[0] == 3

    @override
    def on_tile_end(self, tile: Tile, last_step: TimedStep) -> None:
        estimate, measured = tile.case.mask_nodata(last_step.estimate), tile.case.show_input()
        coherence = estimate[len(estimate) // 2 - 1] + 1j * estimate[-2]
        for key, image in (("residues_before", measured), ("residues", coherence)):
            residue_mask = find_residues(torch.from_numpy(image)).numpy()
            self._sums[key] += int(tile.window.crop_to_core(residue_mask).sum())
        planes = np.stack([np.angle(measured), np.angle(coherence), abs(coherence), estimate[-1]])
        planes = tile.window.crop_to_core(planes)
        self._overview.write_tile(planes, *tile.window.origin)
        if self._overview.step > 1:
            detail = planes[:, :DETAIL_SIZE, :DETAIL_SIZE]
            self._overview.update_detail(detail, float(np.nansum(detail[2])))
        self._finish_tile(tile, last_step, None, has_preview=False)

    @override
    def build_record(self, summaries: list[SolveSummary]) -> Record:
        record = super().build_record(summaries)
        means = np.ma.masked_invalid(self._overview.planes[2:]).mean((1, 2)).filled(np.nan)
        keys = ("coherence",) if self._is_pair else ("coherence", "temporal_coherence")
        columns = dict(zip(keys, means.tolist(), strict=False))
        record["row"] = to_row({**record["row"], **self._sums, **columns})
        colours: Previews = {}
        greys: Previews = {}
        for prefix, (measured, phase, coherence, last) in self._overview.get_views().items():
            colours[f"{prefix}phase-input"] = _to_cyclic_colours(measured)
            colours[f"{prefix}phase-estimate"] = _to_cyclic_colours(phase)
            greys[f"{prefix}coherence"] = coherence
            if not self._is_pair:
                greys[f"{prefix}temporal-coherence"] = last
            elif np.isfinite(last).any():
                greys[f"{prefix}amplitude"] = last / np.nanpercentile(last, WHITE_PERCENTILE)
        record["previews"] = self.store.write_previews(colours, is_colour=True)
        record["previews"] |= self.store.write_previews(greys)
        return record


def _to_cyclic_colours(phase: np.ndarray) -> np.ndarray:
    from matplotlib import colormaps  # Slow to import.

    red, green, blue = (level / 255 for level in MISSING_PIXEL_COLOUR)
    colormap = colormaps["twilight"].with_extremes(bad=(red, green, blue))
    return np.asarray(colormap(phase / (2 * np.pi) + 0.5))[..., :3]

"""Writing the layers of a solver's last step to `LAYER/STEM.npy`."""

import math

import numpy as np

from speckle_runner.io.arrays.source import ArrayLayout
from speckle_runner.io.source import Patch, Sink, Window
from speckle_runner.models.problem import Layer
from speckle_runner.runner.pipeline import Tile
from speckle_runner.runner.recording.store import ArtifactStore
from speckle_runner.tasks.scene import Scene

RESERVED_NAMES = (
    "arrays",
    "changes",
    "images",
    "iterates",
    "measurements",
    "records",
    "uncertainty",
)
# A new layer is filled with NaN in strips of 16 MB.
FILL_STRIP_PIXELS = 2**22


class LayerWriter:
    """Writes layers of shape (*leading axes, groups, *scene.shape); one group has no axis."""

    def __init__(self, scene: Scene, store: ArtifactStore) -> None:
        self.scene, self.store = scene, store
        self._sinks: dict[str, Sink] = {}

    def write_tile(self, name: str, layer: Layer, tile: Tile) -> None:
        """Write one tile of the layer `name`."""
        case, scene, core = tile.case, self.scene, tile.window.core
        values = case.upsample_values(layer.values.detach().cpu().numpy())
        if values.shape[-len(case.shape) :] != tuple(case.shape):
            raise RuntimeError(
                f"the layer {name!r} has shape {values.shape}, which must end with {case.shape}"
            )
        if name not in self._sinks:
            self._sinks[name] = self._open_sink(name, values.shape[: -len(case.shape)])
        convert = case.convert_for_storage if layer.is_like_estimate else case.mask_nodata
        channel_count = math.prod(scene.shape[:-2])
        planes = tile.window.crop_to_core(convert(values)).reshape(-1, channel_count, *core.shape)
        for leading_index, channel in np.ndindex(planes.shape[:2]):
            band = (leading_index * len(scene.groups) + tile.group_index) * channel_count + channel
            self._sinks[name].write(band, core, Patch(planes[leading_index, channel]))

    def _open_sink(self, name: str, leading_shape: tuple[int, ...]) -> Sink:
        if not name.isidentifier() or name.casefold() in RESERVED_NAMES:
            raise RuntimeError(
                f"the layer name {name!r} must be an identifier other than {RESERVED_NAMES}"
            )
        group_count, (height, width) = len(self.scene.groups), self.scene.spatial_shape
        shape = (*leading_shape, *([group_count] if group_count > 1 else []), *self.scene.shape)
        sink = self.store.open_layer_sink(name, ArrayLayout(shape))
        fill_with_nan(sink, math.prod(shape) // (height * width), (height, width))
        return sink


def fill_with_nan(sink: Sink, band_count: int, shape: tuple[int, int]) -> None:
    """Initialise every band, because tiles that are entirely nodata are never written."""
    height, width = shape
    strip_height = max(1, FILL_STRIP_PIXELS // width)
    for band in range(band_count):
        for row in range(0, height, strip_height):
            strip = Window(slice(row, min(row + strip_height, height)), slice(0, width))
            sink.write(band, strip, Patch(np.full(strip.shape, np.nan, np.float32)))

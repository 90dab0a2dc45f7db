"""The metadata and the texture statistics from which band roles are assigned."""

from functools import cached_property

import numpy as np

from speckle_runner.io.band_names import BandType, classify_band_name, classify_file_name
from speckle_runner.preprocessing.band_reader import BandReader
from speckle_runner.preprocessing.classification.backscatter import (
    classify_auxiliary_band,
    is_categorical,
)
from speckle_runner.preprocessing.classification.texture import Texture
from speckle_runner.preprocessing.radiometry.domains import is_calibrated_db
from speckle_runner.preprocessing.sampling import Sampler

COMPARED_PIXEL_COUNT = 512
"""A formula that holds on this many pixels does not hold by chance."""


class BandFeatures:
    """The features of the selected bands, keyed by band index."""

    def __init__(self, reader: BandReader, sampler: Sampler) -> None:
        self.reader, self.sampler = reader, sampler
        self.domain = reader.settings.domain
        self.infos = {band: reader.source.get_band_info(band) for band in reader.selection.bands}
        self.types = {band: classify_band_name(info) for band, info in self.infos.items()}
        self.file_type = classify_file_name(reader.source.file_stem)
        if reader.source.band_count > 1 and self.file_type is not BandType.AUXILIARY:
            self.file_type = BandType.UNKNOWN
        unnamed = [band for band in self.types if self.types[band] is BandType.UNKNOWN]
        if reader.settings.volume or reader.settings.expects_scans:
            self.types |= dict.fromkeys(unnamed, BandType.BACKSCATTER)
        elif self.file_type not in (BandType.UNKNOWN, BandType.BACKSCATTER):
            self.types |= dict.fromkeys(unnamed, self.file_type)
        self.textures: dict[int, Texture] = {}
        """The textures of the real-valued bands that have no role yet."""

    def classify_by_values(self, band: int) -> str | None:
        """Return the reason why the values of `band` are not backscatter, or None."""
        texture = self.textures[band]
        if self.file_type is BandType.BACKSCATTER and not is_categorical(texture):
            return None
        # Angles have the range of uncalibrated dB, which is not stored beside calibrated dB.
        return classify_auxiliary_band(texture, None if self._has_calibrated_db else self.domain)

    @cached_property
    def _has_calibrated_db(self) -> bool:
        return any(is_calibrated_db(texture.values) for texture in self.textures.values())

    def read_common_pixels(self, bands: list[int]) -> dict[int, np.ndarray]:
        """Read unprocessed values of `bands` at a subset of the first band's valid pixels."""
        window, values = self.sampler(bands[0])[0]
        valid_indices = np.flatnonzero(~np.isnan(values))
        indices = valid_indices[:: -(-len(valid_indices) // COMPARED_PIXEL_COUNT)]
        return {
            band: self.reader.read_unprocessed(band, window).flat[indices].astype(float)
            for band in bands
        }

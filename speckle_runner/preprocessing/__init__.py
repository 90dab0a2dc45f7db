"""Per-band decisions that precede any solver: role, nodata, radiometric domain and noise."""

from speckle_runner.preprocessing.band_analysis import BandAnalysis, BandProperties, analyze_bands
from speckle_runner.preprocessing.band_reader import BandReader
from speckle_runner.preprocessing.noise_estimation import BandNoise, estimate_band_noise
from speckle_runner.preprocessing.oversampling import Oversampling

__all__ = [
    "BandAnalysis",
    "BandNoise",
    "BandProperties",
    "BandReader",
    "Oversampling",
    "analyze_bands",
    "estimate_band_noise",
]

"""CNR, generalised CNR and ENL over the user's regions, computed tile by tile."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from speckle_runner.models.noise import MAX_LOOKS
from speckle_runner.preprocessing.region_mask import BACKGROUND_LABEL, count_region_pixels
from speckle_runner.runner.pipeline import Tile
from speckle_runner.tasks.scene import Scene

# The histograms of the generalised CNR use about this many pixels of a larger region.
MAX_SAMPLE_COUNT = 2**14


@dataclass
class RegionStatistics:
    """The moments of one region of one image, and a bounded sample of its values."""

    sample_stride: int
    sums: np.ndarray = field(default_factory=lambda: np.zeros((2, 3)))
    """The sums of the powers 0, 1 and 2, of the stored values and of the intensities."""
    samples: list[np.ndarray] = field(default_factory=list)

    def add_pixels(self, values: np.ndarray, intensities: np.ndarray) -> None:
        """Add valid pixels, as stored values and as intensities."""
        pair = np.stack([values, intensities], dtype=np.float64)
        self.sums += np.stack([(pair**power).sum(1) for power in range(3)], 1)
        self.samples.append(values[:: self.sample_stride].copy())

    def compute_moments(self, of_intensity: bool = False) -> tuple[float, float]:
        """Return the mean and the variance."""
        count, total, square_total = self.sums[int(of_intensity)]
        return total / count, max(square_total / count - (total / count) ** 2, 0)

    def compute_enl(self) -> float:
        """Return mean² / variance of the intensity."""
        mean, variance = self.compute_moments(of_intensity=True)
        return min(mean**2 / variance, MAX_LOOKS) if variance else MAX_LOOKS


def compute_cnr(target: RegionStatistics, background: RegionStatistics) -> float:
    """Return |μ₁ - μ₂| / √(σ₁² + σ₂²), or NaN if both regions are constant."""
    (mean, variance), (other_mean, other_variance) = (
        region.compute_moments() for region in (target, background)
    )
    return abs(mean - other_mean) / (math.sqrt(variance + other_variance) or math.nan)


def compute_generalized_cnr(target: RegionStatistics, background: RegionStatistics) -> float:
    """Return 1 minus the overlap of the two histograms (Rodriguez-Molares et al., 2020).

    The bins have equal probability under the mean of the two distributions, so no monotonic
    mapping of the values changes the result. Their number follows Rice's rule.
    """
    samples = [np.concatenate(region.samples) for region in (target, background)]
    bin_count = 2 * math.ceil(min(map(len, samples)) ** (1 / 3))
    weights = np.concatenate([np.full(len(sample), 1 / len(sample)) for sample in samples])
    edges = np.quantile(
        np.concatenate(samples),
        np.arange(1, bin_count) / bin_count,
        weights=weights,
        method="inverted_cdf",
    )
    histograms = [
        np.bincount(np.searchsorted(edges, sample), minlength=bin_count) / len(sample)
        for sample in samples
    ]
    return float(1 - np.min(histograms, 0).sum())


class RegionMetrics:
    """Accumulates the statistics of each band group's input and result over a mask of labels.

    A 3-D mask has a slice for each band. Its regions span the bands, and are reported as those of
    the first group.
    """

    def __init__(self, labels: np.ndarray, scene: Scene) -> None:
        shape: tuple[int, ...] = scene.spatial_shape
        if labels.ndim == 3 and scene.recorder_type == "bands":
            shape = (len(scene.groups) + len(scene.derived_bands), *shape)
        self._labels, self._pixel_counts = labels, count_region_pixels(labels, shape)
        self._groups = scene.groups
        # By group index and column suffix, then by label.
        self._regions: dict[tuple[int, str], dict[int, RegionStatistics]] = defaultdict(dict)

    def add_tile(self, tile: Tile, estimate: np.ndarray) -> None:
        """Add the core of a tile, given its upsampled `estimate`."""
        case, group_index = tile.case, tile.group_index
        labels = self._labels[(..., *tile.window.core)]
        if labels.ndim == 3:
            labels, group_index = labels[self._groups[group_index].bands[0]], 0
        if not labels.any():
            return
        if case.speckled is None:  # The estimate of a hologram is an amplitude.
            images = {"": (estimate, np.square(estimate))}
        else:
            f, u = case.compute_intensities(estimate)
            images = {"": (estimate, u), "_before": (f, f)}
        for suffix, (image, intensity) in images.items():
            values, intensity = map(
                tile.window.crop_to_core, (case.convert_for_storage(image), intensity)
            )
            regions, is_valid = self._regions[group_index, suffix], np.isfinite(values)
            for label, pixel_count in self._pixel_counts.items():
                if (mask := is_valid & (labels == label)).any():
                    stride = math.ceil(pixel_count / MAX_SAMPLE_COUNT)
                    region = regions.setdefault(label, RegionStatistics(stride))
                    region.add_pixels(values[mask], intensity[mask])

    def compute_columns(self, group_index: int) -> dict[str, float]:
        """Return a group's table columns. Regions without a valid pixel are omitted."""
        columns: dict[str, float] = {}
        for suffix in ("_before", ""):
            targets = dict(sorted(self._regions[group_index, suffix].items()))
            if not (background := targets.pop(BACKGROUND_LABEL, None)):
                continue
            columns[f"background_enl{suffix}"] = background.compute_enl()
            for name, compute in (("cnr", compute_cnr), ("gcnr", compute_generalized_cnr)):
                scores = {label: compute(target, background) for label, target in targets.items()}
                if scores:
                    columns[name + suffix] = fmean(scores.values())
                if len(scores) > 1 and not suffix:
                    columns |= {f"{name}_{label}": score for label, score in scores.items()}
            if not suffix:
                columns |= {f"enl_{label}": area.compute_enl() for label, area in targets.items()}
        return columns

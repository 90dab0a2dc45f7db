"""Estimation of a band's noise, shared by all Gamma tasks on simulated and measured data."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from speckle_runner.models.gamma import GammaProblem, clamp_positive
from speckle_runner.models.noise import MAX_LOOKS, Noise, threshold_correlation
from speckle_runner.models.problem import Diagnostics
from speckle_runner.networks.noise_maps import CellCache, NoiseMapper, estimate_cell_noise
from speckle_runner.operators.base import Operator
from speckle_runner.preprocessing.oversampling import Oversampling, Upsampler

# An image narrower than one cell of the noise estimator is analysed as a 1-D signal.
MIN_IMAGE_SIZE = 8
# A smooth scene with more looks than this is inherently smooth, not oversampled speckle.
MAX_OVERSAMPLED_LOOKS = 50.0
# A cell with more looks than this has no speckle.
MAX_SPECKLED_LOOKS = MAX_LOOKS / 20
# The estimated noise floor is never exactly 0. Below this fraction of the level, it is set to 0.
MIN_FLOOR_FRACTION = 0.05
# A black cell has almost no looks beside its noise floor, and would dominate the mean of 1 / looks.
MIN_POOLED_LOOKS = 0.1
# The quantiles over the scene that are reported as `looks_low`, `looks` and `looks_high`.
LOOKS_QUANTILES = (0.1, 0.5, 0.9)


@dataclass(frozen=True)
class BandNoise:
    """The noise of a band, from which the problem of each window is built."""

    summary: Noise
    """Scalars for solvers that take no noise maps. The noise floor reduces these looks."""
    mean: float
    """The mean intensity."""
    given_looks: float | None = None
    has_maps: bool = False
    oversampling: Oversampling = field(default_factory=Oversampling)
    extra_diagnostics: Diagnostics = field(default_factory=dict)
    variance_factor: float = 1.0
    """The mean of 1 / looks over the scene, divided by 1 / `summary.looks`."""
    cell_cache: CellCache = field(default_factory=dict, compare=False, repr=False)
    """The noise of each cell, if the band is so small that its only sample is the whole band."""

    def get_diagnostics(self) -> Diagnostics:
        """Return the noise columns of the metrics table."""
        return {**self.summary.get_diagnostics(), **self.extra_diagnostics}

    def compute_block_mean_variance(self, block_size: int) -> float:
        """Return the variance of the speckle's mean over a square block of a problem's pixels.

        The autocorrelation is assumed to be Gaussian.
        """
        variance = self.variance_factor / float(self.summary.looks)
        for correlation in self.summary.correlation:
            covariance_sum = sum(
                (block_size - lag) * float(correlation) ** lag**2 for lag in range(1, block_size)
            )
            variance *= (block_size + 2 * covariance_sum) / block_size**2
        return variance

    def build_problem(
        self, intensity: Tensor, operator: Operator | None = None
    ) -> tuple[GammaProblem, Upsampler]:
        """Return the problem on the decimated grid, and the upsampler to that of `intensity`."""
        decimated, upsample = self.oversampling.decimate(intensity)
        mapper = NoiseMapper(self.given_looks, self.cell_cache) if self.has_maps else None
        problem = GammaProblem(clamp_positive(decimated, self.mean), self.summary, operator, mapper)
        return problem, upsample


def estimate_band_noise(
    samples: Sequence[Tensor], looks: float | None, allow_decimation: bool
) -> BandNoise:
    """Estimate the looks, the correlation, the noise floor and the oversampling of a band.

    Parameters
    ----------
    samples : sequence of Tensor
        Intensity windows of shape (height, width), or 1-D signals, with NaN for nodata.
    looks : float or None
        The number of looks, if known. It replaces the estimate.
    allow_decimation : bool
        Whether to detect oversampling. False with an operator, which acts on the original grid.
    """
    all_values = torch.cat([sample.flatten() for sample in samples])
    mean = float(all_values.clamp_min(0).nanmean(dtype=torch.float64))
    if samples[0].ndim == 1 or min(samples[0].shape) < MIN_IMAGE_SIZE:
        images = [clamp_positive(sample, mean).reshape(-1, sample.shape[-1]) for sample in samples]
        return BandNoise(_estimate_narrow_image_noise(images, looks), mean)
    oversampling = Oversampling.from_samples(samples) if allow_decimation else Oversampling()
    noise = _summarize_noise(samples, mean, oversampling)
    if (
        oversampling.strides != (1, 1)
        and max(looks or 0, noise.summary.looks) > MAX_OVERSAMPLED_LOOKS
    ):
        noise = _summarize_noise(samples, mean, Oversampling.from_samples(samples, is_clean=True))
    if looks is None:
        return noise
    diagnostics = {
        key: value for key, value in noise.extra_diagnostics.items() if "looks" not in key
    }
    summary = noise.summary._replace(looks=looks)
    return replace(noise, summary=summary, given_looks=looks, extra_diagnostics=diagnostics)


def _summarize_noise(
    samples: Sequence[Tensor], mean: float, oversampling: Oversampling
) -> BandNoise:
    """Reduce the per-cell estimates of the noise estimator to quantiles over all samples."""
    decimated = (clamp_positive(oversampling.decimate(sample)[0], mean) for sample in samples)
    cache: CellCache | None = {} if len(samples) == 1 else None
    cells = torch.cat([estimate_cell_noise(image, cache) for image in decimated], 1)
    # Fill and saturated areas have no speckle, and would bias the quantiles.
    speckled_mask = cells[1] < MAX_SPECKLED_LOOKS
    cells = cells[:, speckled_mask] if speckled_mask.any() else cells
    level, looks, row_correlation, column_correlation, noise_floor = cells
    noise_floor = torch.where(noise_floor > MIN_FLOOR_FRACTION * level, noise_floor, 0)
    looks = (looks * (level / (level + noise_floor)).square()).clamp_max(MAX_LOOKS)
    low, median, high = looks.quantile(looks.new_tensor(LOOKS_QUANTILES)).tolist()
    correlation = (
        threshold_correlation(float(row_correlation.median())),
        threshold_correlation(float(column_correlation.median())),
    )
    diagnostics = {"looks_low": low, "looks_high": high, "noise_floor": float(noise_floor.median())}
    if oversampling != Oversampling():
        diagnostics["oversampling"] = oversampling.factor
    return BandNoise(
        Noise(median, correlation),
        mean,
        has_maps=True,
        oversampling=oversampling,
        extra_diagnostics=diagnostics,
        variance_factor=float((median / looks.clamp_min(min(median, MIN_POOLED_LOOKS))).mean()),
        cell_cache=cache or {},
    )


def _estimate_narrow_image_noise(images: Sequence[Tensor], looks: float | None) -> Noise:
    """Concatenate the lines along the longer axis, and estimate the noise of that signal."""
    from speckle_runner.preprocessing.signal_noise import estimate_signal_noise

    signal = torch.cat([(f.T if len(f) > f.shape[1] else f).flatten() for f in images])
    noise = estimate_signal_noise(signal.double().numpy(), looks)
    # The correlation along the longer axis is the best available estimate for the shorter one.
    row_correlation, column_correlation = (
        noise.correlation[1] if length > 1 else 0.0 for length in images[0].shape
    )
    return Noise(noise.looks, (row_correlation, column_correlation))

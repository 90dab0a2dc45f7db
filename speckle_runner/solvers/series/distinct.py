"""The distinct acquisitions of one tile, with the weight of each in a temporal mean.

The noise is measured between acquisitions: static texture cancels in the difference of two log
intensities, and a 2 x 2 high-pass filter removes most of the change.
"""

from collections.abc import Hashable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.numerics.filters import compute_local_mean
from speckle_runner.runtime.tensor_store import SpooledTensorStore

# Two images are one acquisition if their high-passed logs differ by less than this RMS value. It
# is above the rounding error of integer formats, and below the speckle of 2,000 looks.
MAX_DUPLICATE_DIFFERENCE = 0.03
# Independent speckle agrees this closely in few pixels, even with 2,000 looks.
MAX_IDENTICAL_DIFFERENCE = 1e-3
# Candidates for duplicates are found from at least this many evenly spaced pixels.
FINGERPRINT_SIZE = 1024
# The windows of all statistics in this package: 15 x 15, 31 x 31 and 63 x 63 pixels.
LOCAL_SCALE_COUNT, MEDIUM_SCALE_COUNT, WIDE_SCALE_COUNT = 3, 4, 5
REWEIGHTING_ITERATIONS = 3
MIN_VARIANCE = 1e-6


def apply_highpass(intensity: Tensor) -> Tensor:
    """Return the 2 x 2 high-pass of the log intensity, with unit gain for white noise."""
    padded = functional.pad(intensity.log(), (0, 1, 0, 1), value=torch.nan)
    return padded.diff(dim=0).diff(dim=1).div_(2)


class DistinctAcquisitions:
    """Spooled intensities with the shape of `like`, in which duplicates are merged."""

    def __init__(self, like: Tensor) -> None:
        self.keys: list[Hashable] = []
        """The keys of the distinct acquisitions, in temporal order."""
        self.originals: dict[Hashable, Hashable] = {}
        """The member of `keys` that represents each added acquisition."""
        self.intensities, self.weights = SpooledTensorStore(like), SpooledTensorStore(like)
        self._like = like
        self._fingerprints: list[Tensor] = []

    def add_acquisition(self, key: Hashable, f: Tensor) -> None:
        """Add `f`. A duplicate, such as another calibration, only fills its original's nodata."""
        detail = apply_highpass(f)
        # A stride that is odd samples all columns of a tile, whose width is usually even.
        fingerprint = detail.flatten()[:: max(1, f.numel() // FINGERPRINT_SIZE) | 1].clone()
        self.originals[key] = original = self._find_original(fingerprint, detail) or key
        if original == key:
            self.keys.append(key)
            self._fingerprints.append(fingerprint)
        else:
            first = self.intensities[original]
            f = torch.where(first.isnan(), f * (first / f).nanmedian(), first)
        self.intensities[original] = f

    def iter_weighted(self) -> Iterator[tuple[Hashable, Tensor, Tensor]]:
        """Yield the key, the intensity and the weight of each distinct acquisition."""
        return ((key, self.intensities[key], self.weights[key]) for key in self.keys)

    def detect_identical_speckle(self) -> Tensor:
        """Return a mask of the regions where all acquisitions have the same speckle."""
        minimum, maximum, count = self._like.new_zeros(3, *self._like.shape).unbind()
        minimum, maximum = minimum + torch.inf, maximum - torch.inf
        for key in self.keys:
            detail = apply_highpass(self.intensities[key])
            minimum, maximum = minimum.fmin(detail), maximum.fmax(detail)
            count += ~detail.isnan()
        is_identical = (maximum - minimum < MAX_IDENTICAL_DIFFERENCE) & (count > 1)
        return _average_widely(is_identical.to(count.dtype)) > 0.5

    def estimate_weights(self) -> None:
        """Set `weights` to approximate looks, with 0 for nodata. Only their ratios are accurate.

        An acquisition with the fraction p of all weight deviates from the weighted mean with 1 - p
        times its variance. This is iterated from the variance within each acquisition.
        """
        details, variances = SpooledTensorStore(self._like), self.weights
        for key in self.keys:
            details[key] = detail = apply_highpass(self.intensities[key])
            variances[key] = _average_widely(detail.square()).clamp_min_(MIN_VARIANCE)
        for _ in range(REWEIGHTING_ITERATIONS):
            total, precision = self._like.new_zeros(2, *self._like.shape).unbind()
            for key in self.keys:
                detail = details[key]
                weight = ~detail.isnan() / variances[key]
                total.addcmul_(weight, detail.nan_to_num_())
                precision += weight
            mean = total.div_(precision)
            for key in self.keys:
                variance = variances[key]
                remainder = 1 - 1 / (variance * precision)
                squares = details[key].sub_(mean).square_().div_(remainder)
                measured = _average_widely(squares.masked_fill_(remainder < 1e-4, torch.nan))
                variances[key] = torch.where(measured > 0, measured, variance).clamp_min_(
                    MIN_VARIANCE
                )
        for key in self.keys:  # The variance of log speckle is about 1 / (looks - 1/2).
            looks = variances[key].reciprocal_().add_(0.5)
            self.weights[key] = looks.masked_fill_(self.intensities[key].isnan(), 0)

    def _find_original(self, fingerprint: Tensor, detail: Tensor) -> Hashable | None:
        if not self.keys:
            return None
        is_candidate = _is_negligible(torch.stack(self._fingerprints) - fingerprint)
        for index in is_candidate.nonzero().flatten().tolist():
            key: Hashable = self.keys[index]
            if _is_negligible((apply_highpass(self.intensities[key]) - detail).flatten()):
                return key
        return None


def _is_negligible(differences: Tensor) -> Tensor:
    return differences.square().nanmean(-1).lt(MAX_DUPLICATE_DIFFERENCE**2)


def _average_widely(values: Tensor) -> Tensor:
    return compute_local_mean(values, WIDE_SCALE_COUNT)

"""Pairs of images with one reflectivity and independent speckle, from measured data."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from speckle_runner.errors import ModelMismatchError
from speckle_runner.models.gamma import GammaProblem
from speckle_runner.models.noise import Noise
from speckle_runner.networks.loading import load_despeckler
from speckle_runner.networks.noise_maps import estimate_noise_maps
from speckle_runner.numerics.dense import compute_squared_magnitude
from speckle_runner.priors.base import DenoiserInput
from speckle_runner.priors.self_ensemble import apply_prior
from speckle_runner.training.data.complex_parts import symmetrize_spectrum

# The square of one part of a circular Gaussian is Gamma distributed with this many looks.
PART_LOOKS = 0.5
# Complex values whose intensity has more estimated looks than this are an average.
MAX_SINGLE_LOOK_ESTIMATE = 2.5
# Two dates share their speckle if their log ratio has less than this fraction of the variance that
# their looks predict. For single looks, this is an interferometric coherence above 0.8.
MIN_DIFFERENCE_FRACTION = 0.5
# The lower bound on an intensity, relative to the mean of its tile.
MIN_INTENSITY = 1e-9


class Pair(NamedTuple):
    """Two images and the noise of the first. All fields have one shape, with NaN for nodata."""

    first: Tensor
    """The intensity of a date, or the real part of a complex image."""
    second: Tensor
    """The target intensity from the other dates, or the imaginary part."""
    looks: Tensor
    row_correlation: Tensor
    column_correlation: Tensor
    noise_floor: Tensor

    @property
    def noise(self) -> Noise:
        """The noise model of `first`, or of its square if it is a real part."""
        return Noise(self.looks, (self.row_correlation, self.column_correlation), self.noise_floor)

    def to_denoiser_input(self) -> DenoiserInput:
        """Return the network's input, for a pair of intensities."""
        return DenoiserInput(self.first + self.noise_floor, self.noise)


def pair_complex_parts(field: Tensor) -> Tensor:
    """Return the planes of a `Pair`, of shape (6, height, width), for a complex tile."""
    field = field / field.abs().nanmean()
    intensity = compute_squared_magnitude(field).clamp_min(MIN_INTENSITY)
    # These are the correlation maps that the network receives in a run.
    looks, correlation, _ = estimate_noise_maps(intensity[None, None])
    median_looks = float(torch.as_tensor(looks)[0, 0][~field.isnan()].median())
    if median_looks > MAX_SINGLE_LOOK_ESTIMATE:
        raise ModelMismatchError(
            f"the intensity has {median_looks:.1f} looks, so the values are not single-look complex"
        )
    field = symmetrize_spectrum(field)
    # An estimated noise floor would reveal the local mean of the target.
    return _stack_planes(field.real, field.imag, Noise(PART_LOOKS, correlation))


def pair_dates(problems: Sequence[GammaProblem]) -> list[Tensor]:
    """Return the planes of a `Pair` for each date of one tile that has its own speckle.

    With s the despeckled temporal mean, the changes of date t are r_t = D(f_t / s), and its target
    is r_t · mean_(k≠t) f_k / r_k. So the network does not learn to remove changes. The ratios have
    no texture, so their despeckling carries little of the speckle of f_t into its target.
    """
    f = torch.stack([problem.f / problem.f.nanmean() for problem in problems]).float()[:, None]
    noises = [
        problem.noise_mapper(image[None]) if problem.noise_mapper else problem.noise
        for problem, image in zip(problems, f, strict=True)
    ]
    planes = torch.stack(
        [_stack_planes(image, image, noise) for image, noise in zip(f, noises, strict=True)]
    )
    dates = Pair(*torch.split(planes, 1, 1))
    temporal_mean = f.nanmean(0, keepdim=True)
    s = _despeckle_images(temporal_mean, estimate_noise_maps(temporal_mean))
    changes = _despeckle_images(f / s, dates.noise._replace(floor=dates.noise_floor / s))
    log_speckle = ((f + dates.noise_floor) / (changes * s + dates.noise_floor)).log()
    indices = _select_independent_dates(log_speckle, dates.looks)
    if len(indices) < 2:
        raise ModelMismatchError(
            "the dates differ less than their looks predict, so they share their speckle. If "
            "fine texture has lowered the estimate of the looks, set task.L"
        )
    compensated = f / changes
    for index in indices:
        others = compensated[[other for other in indices if other != index]]
        planes[index, 1:2] = changes[index] * others.nanmean(0)
    return list(planes[indices])


def _select_independent_dates(log_speckle: Tensor, looks: Tensor) -> list[int]:
    """List the dates that share no speckle with an earlier date of the list."""
    variances = torch.polygamma(1, looks)
    indices: list[int] = []
    for index, values in enumerate(log_speckle):
        squares = (log_speckle[indices] - values).square() / (variances[indices] + variances[index])
        if not (squares.flatten(1).nanmean(1) < MIN_DIFFERENCE_FRACTION).any():
            indices.append(index)
    return indices


def _despeckle_images(f: Tensor, noise: Noise) -> Tensor:
    """Apply the bundled despeckler to a batch of intensities, whose noise floor is subtracted."""
    inputs = DenoiserInput(f + noise.floor, noise)
    return apply_prior(load_despeckler(None, f.device), inputs).estimate


def _stack_planes(first: Tensor, second: Tensor, noise: Noise) -> Tensor:
    fields = (first, second, noise.looks, *noise.correlation, noise.floor)
    planes = torch.broadcast_tensors(*map(torch.as_tensor, fields))  # type: ignore[no-untyped-call]
    return torch.stack(planes).reshape(len(fields), *first.shape[-2:])

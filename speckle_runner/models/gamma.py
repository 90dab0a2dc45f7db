"""The Gamma model f = (Au) ⊙ η, with η ~ Gamma(L, rate=L)."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from speckle_runner.errors import InputError, NoValidDataError
from speckle_runner.models.noise import Noise, ScalarOrMap
from speckle_runner.numerics.filters import compute_multiscale_means
from speckle_runner.operators.base import Operator

# Non-positive values are replaced with this fraction of the local mean, which is -20 dB.
ZERO_FILL_FRACTION = 0.01
# The lower bound on intensity as a fraction of the scene's mean, below any sensor's dynamic range.
MIN_RELATIVE_INTENSITY = 1e-9
# The lower bound for an all-zero scene. It is representable in float32.
MIN_ABSOLUTE_INTENSITY = 1e-30
# Noise-floor subtraction can make nearly half of a dark area negative, but only slightly. These
# limit the negative values' fraction of the pixel count and of the summed magnitude.
MAX_NEGATIVE_FRACTION, MAX_NEGATIVE_WEIGHT = 0.45, 0.15
NO_VALID_DATA_MESSAGE = "no valid data: every value is NaN, nodata or masked"


@dataclass(frozen=True, init=False)
class GammaProblem:
    """Intensities with multiplicative Gamma speckle, and the operator that produced them.

    A solver estimates the intensity u from::

        f = (Au + noise.floor) ⊙ η,    η ~ Gamma(L, rate=L)

    Without a noise floor, the negative log-likelihood is Σ L (log Au + f / Au) plus a constant.

    Parameters
    ----------
    f : Tensor, shape (..., height, width) or (samples,)
        Positive linear intensities, not amplitudes or dB, in any unit. NaN marks an unobserved
        pixel. Leading axes are channels. With an operator, the shape is that of Au.
    noise : Noise, float or Tensor
        The noise model, with scalars or with maps on the pixels of `f`. A number or a tensor is the
        number of looks L of white speckle. The attribute `noise` is always a `Noise`.
    operator : Operator, optional
        A, with non-negative entries. The default is the identity.
    noise_mapper : callable, optional
        Estimates per-pixel noise maps from intensities of shape (batch, 1, height, width). It is
        given when `noise` holds only the summary of a scene.
    core : (slice, slice), optional
        The rows and columns of a tile's core. The estimate outside it is discarded.
    default_views : int
        The self-ensemble size to use unless `solver.views` is set. It is 1 for scenes of unbounded
        size.
    thermal_noise : Tensor, shape of `f`, optional
        A known noise floor that `f` still contains, f = (u + thermal_noise) ⊙ η. The solver
        registry removes it, so a solver receives None.
    """

    f: Tensor
    noise: Noise
    operator: Operator | None
    noise_mapper: Callable[[Tensor], Noise] | None
    core: tuple[slice, slice] | None = field(default=None, kw_only=True)
    default_views: int = field(default=1, kw_only=True)
    thermal_noise: Tensor | None = field(default=None, kw_only=True)

    def __init__(
        self,
        f: Tensor,
        noise: Noise | ScalarOrMap,
        operator: Operator | None = None,
        noise_mapper: Callable[[Tensor], Noise] | None = None,
        core: tuple[slice, slice] | None = None,
        default_views: int = 1,
        thermal_noise: Tensor | None = None,
    ) -> None:
        noise = noise if isinstance(noise, Noise) else Noise(noise)
        vars(self).update(f=f, noise=noise, operator=operator, noise_mapper=noise_mapper)
        vars(self).update(core=core, default_views=default_views, thermal_noise=thermal_noise)

    @cached_property
    def looks(self) -> float:
        """The number of looks L as a scalar: the median, if it is a map."""
        return float(self.noise.to_scalars().looks)

    @cached_property
    def correlation(self) -> tuple[float, float]:
        """The speckle's correlation between adjacent rows and adjacent columns, as scalars."""
        row_correlation, column_correlation = self.noise.to_scalars().correlation
        return float(row_correlation), float(column_correlation)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of u."""
        return tuple(self.operator.shape if self.operator else self.f.shape)

    def to(self, device: torch.device) -> Self:
        """Return the problem with its intensities, noise maps and operator on `device`."""
        f, noise = self.f.to(device), self.noise.map(lambda values: values.to(device))
        thermal_noise = None if self.thermal_noise is None else self.thermal_noise.to(device)
        operator = self.operator and self.operator.to(f)
        return replace(self, f=f, noise=noise, operator=operator, thermal_noise=thermal_noise)


def validate_intensities(f: Tensor) -> None:
    """Reject empty or infinite data, and more negative values than noise subtraction explains."""
    observed = f[~f.isnan()]
    if not len(observed):
        raise NoValidDataError(NO_VALID_DATA_MESSAGE)
    if observed.isinf().any():
        raise InputError("contains infinite values")
    negative = observed[observed < 0]
    fraction, weight = len(negative) / len(observed), -negative.sum() / observed.abs().sum()
    if fraction > MAX_NEGATIVE_FRACTION or weight > MAX_NEGATIVE_WEIGHT:
        raise InputError(
            f"{fraction:.0%} of the values are negative, down to {float(negative.min()):.4g}, but "
            "intensities and amplitudes are non-negative. For dB, set task.domain=db; mark a fill "
            "value as nodata"
        )


def clamp_positive(f: Tensor, scene_mean: float | None = None) -> Tensor:
    """Replace non-positive values, which occur in real data and make the likelihood unbounded."""
    if scene_mean is None:
        scene_mean = float(f.detach().clamp_min(0).nanmean())
    if (is_nonpositive := f <= 0).any():
        local_mean = compute_multiscale_means(f.clamp_min(0), ~f.isnan(), 2, f.ndim)[-1]
        f = torch.where(is_nonpositive, ZERO_FILL_FRACTION * local_mean, f)
    if scene_mean > 0:
        return f.clamp_min(max(MIN_RELATIVE_INTENSITY * scene_mean, torch.finfo(f.dtype).tiny))
    return f.clamp_min(MIN_ABSOLUTE_INTENSITY)


class GammaTerm:
    """The data term φ(t) = L (log t + f/t) of the intensity model. It is zero where f is NaN."""

    def __init__(self, f: Tensor, looks: ScalarOrMap) -> None:
        self.f, self.looks = f.nan_to_num(1.0), looks * (~f.isnan()).to(f.dtype)

    def value(self, t: Tensor) -> Tensor:
        """Return φ(t)."""
        t = self._mask_unobserved(t)
        return t.log().addcdiv_(self.f, t).mul_(self.looks)

    def derivatives(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """Return φ′, and the Fisher information L/t² in place of φ″, which can be negative."""
        t = self._mask_unobserved(t)
        curvature = self.looks / t.square()
        return curvature * (t - self.f), curvature

    def _mask_unobserved(self, t: Tensor) -> Tensor:
        return torch.where(self.looks > 0, t, 1)


class LogGammaTerm:
    """The data term φ(t) = L (t - y + exp(y - t)) of the log model, with y = log f."""

    def __init__(self, f: Tensor, looks: float) -> None:
        self.y, self.looks = f.nan_to_num(1.0).log(), looks * (~f.isnan()).to(f.dtype)

    def value(self, t: Tensor) -> Tensor:
        """Return φ(t)."""
        residual = self.y - t
        return residual.exp().sub_(residual).mul_(self.looks)

    def derivatives(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """Return φ′ and φ″."""
        curvature = (self.y - t).exp_().mul_(self.looks)
        return self.looks - curvature, curvature

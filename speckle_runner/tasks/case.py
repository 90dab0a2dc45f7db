"""The problem of one tile, with the conversions that apply to its estimate."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from torch import Tensor

from speckle_runner.models.gamma import GammaProblem
from speckle_runner.models.problem import Conversion, Diagnostics, Problem

Measurements = np.ndarray | dict[str, np.ndarray]
"""The contents of a measurement file: one array, or several by name."""


def identity(values: np.ndarray) -> np.ndarray:
    """Return `values` unchanged."""
    return values


@dataclass
class Case:
    """A problem instance, and the conversions that display and store its estimate.

    A task supplies the conversions as callbacks. The runner applies them only through the methods
    of this class, so that estimates, iterates, layers and interval bounds are treated alike:
    first `upsample_values`, then one of the `convert_*` or `compute_*` methods.

    Parameters
    ----------
    problem : Problem
        The measurements and their model, without the ground truth.
    shape : tuple of int
        The shape of the estimate: (length,), (height, width) or (channels, height, width).
    show_input : callable
        Returns the measurements as an image for the preview, on the scale of `to_picture`.
    to_picture : callable, optional
        Converts an estimate to the image that is scored and displayed, with peak value 1.
    to_array : callable, optional
        Converts an estimate to the values that are stored, such as dB.
    measurements : callable, optional
        In a simulation, returns the contents of the equivalent `input=` file. It is required for
        `save_measurements=true`.
    notes : mapping, optional
        Additional columns of the results table.
    speckled : Tensor of shape (height, width), optional
        The measured intensity, if the estimate is this same image despeckled. Its NaN pixels are
        nodata in every output, and its ratio to the estimate gives the no-reference metrics.
    enlarge : callable, optional
        Upsamples an estimate to `shape`, if `problem` is defined on a decimated grid.
    to_speckled : callable, optional
        Converts an estimate to the intensity that `speckled` measures.
    colours : callable, optional
        Converts an estimate to powers of shape (6, height, width): red, green and blue of the
        measurements, then of the estimate.
    auxiliary_arrays : mapping of str to ndarray, optional
        Arrays of any shape that the task derived from its input, such as an estimated aperture.
        Each is stored unchanged as `KEY/STEM.npy`. The case must be the only one of its scene.
    """

    problem: Problem
    shape: tuple[int, ...]
    show_input: Callable[[], np.ndarray]
    to_picture: Conversion = identity
    to_array: Conversion = identity
    measurements: Callable[[], Measurements] | None = None
    notes: Diagnostics = field(default_factory=dict)
    speckled: Tensor | None = None
    enlarge: Conversion = identity
    to_speckled: Conversion = identity
    colours: Conversion | None = None
    auxiliary_arrays: Mapping[str, np.ndarray] = field(default_factory=dict)

    def restrict_to_core(self, core: tuple[slice, slice]) -> Self:
        """Return a case whose solver may treat the pixels outside `core` as context only.

        This applies only to a plain `GammaProblem` on the grid of the estimate.
        """
        if type(self.problem) is not GammaProblem or self.problem.f.shape != tuple(self.shape):
            return self
        return replace(self, problem=replace(self.problem, core=core))

    def upsample_values(self, values: np.ndarray) -> np.ndarray:
        """Resample `values` from the problem's grid to `shape`, keeping any leading axes."""
        leading_shape = values.shape[: -len(self.shape)]
        if not leading_shape:
            return self.enlarge(values)
        upsampled = np.stack([self.enlarge(values[index]) for index in np.ndindex(leading_shape)])
        return upsampled.reshape(*leading_shape, *upsampled.shape[1:])

    def mask_nodata(self, values: np.ndarray) -> np.ndarray:
        """Return `values`, which are on the grid of `shape`, with NaN at the nodata pixels."""
        if self.speckled is None or not (nodata_mask := np.isnan(self.speckled.numpy())).any():
            return values
        return np.where(nodata_mask, np.nan, values)

    def convert_for_storage(self, values: np.ndarray, check_as: str | None = None) -> np.ndarray:
        """Convert `values` from the estimate's unit to the stored one, in float32.

        Parameters
        ----------
        values : ndarray of shape (..., *shape)
            An upsampled estimate, iterate, bound or layer.
        check_as : str, optional
            If given, a non-finite result raises `FloatingPointError`, with this as its subject.

        Returns
        -------
        ndarray of shape (..., *shape)
            The converted values, with NaN at the nodata pixels.
        """
        with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
            converted = self.to_array(values).astype(np.float32, copy=False)
        if check_as and not np.isfinite(converted).all():
            raise FloatingPointError(f"{check_as} is not finite in the output domain, as float32")
        return self.mask_nodata(converted)

    def convert_for_display(self, values: np.ndarray) -> np.ndarray:
        """Convert upsampled `values` to the scale that is scored and shown, with NaN at nodata."""
        return self.mask_nodata(self.to_picture(values))

    def compute_black_level(self, dtype: np.dtype) -> np.floating:
        """Return the displayed value of a zero estimate, which log compression makes nonzero."""
        black_level: np.floating = self.to_picture(np.zeros(self.shape, dtype)).min()
        return black_level

    def compute_intensities(self, estimate: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the measured and the estimated intensity, both with NaN at nodata."""
        assert self.speckled is not None
        return self.speckled.numpy(), self.mask_nodata(self.to_speckled(estimate))

    def compute_colour_powers(self, estimate: np.ndarray) -> np.ndarray | None:
        """Return the six planes of `colours` with NaN at nodata, or None if it is not set."""
        return self.mask_nodata(self.colours(estimate)) if self.colours else None

"""The protocol of a prior, which is a despeckler with a halo, and its input and output."""

from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.models.noise import Noise

# The equivalent looks of a deblurring iterate are this times √L, which is also how the proximal
# weight scales. Tuned on the validation images.
SPLITTING_LOOKS = 7.0


class DenoiserInput(NamedTuple):
    """A batch of speckled images s = (v + noise.floor) · η, with their noise model.

    Attributes
    ----------
    intensity : Tensor, shape (batch, 1, height, width)
        The positive linear intensities s. NaN marks a missing pixel.
    noise : Noise
        The distribution of η and the noise floor. Each map broadcasts to the shape of `intensity`.
    update : Tensor or None
        During deblurring, the logarithm of the factor by which the data fidelity step multiplied
        the previous estimate. It broadcasts to the shape of `intensity`.
    """

    intensity: Tensor
    noise: Noise
    update: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "DenoiserInput":
        """Apply `function` to every tensor, after broadcasting it to the shape of `intensity`."""

        def apply_expanded(values: Tensor) -> Tensor:
            return function(values.expand_as(self.intensity))

        update = None if self.update is None else apply_expanded(self.update)
        return DenoiserInput(function(self.intensity), self.noise.map(apply_expanded), update)

    def pad_to_multiple(self, multiple: int) -> "DenoiserInput":
        """Pad the bottom and right with missing pixels, until `multiple` divides both sides."""
        height, width = self.intensity.shape[-2:]
        padding = (0, -width % multiple, 0, -height % multiple)
        if not any(padding):
            return self
        padded = self.map(lambda values: functional.pad(values, padding, mode="replicate"))
        return padded._replace(intensity=functional.pad(self.intensity, padding, value=torch.nan))

    def denoise_each(self, denoise: Callable[[Tensor, Noise], Tensor]) -> "DenoiserOutput":
        """Call `denoise(s, noise)` on each 2-D image, for a prior that does not use `update`.

        During deblurring, `noise` describes the measurements, which only a network trained in that
        loop can use. `denoise` instead receives the white noise of half-quadratic splitting.
        """
        noise = self.noise
        if self.update is not None:
            noise = Noise(SPLITTING_LOOKS * noise.looks**0.5)
        batch = DenoiserInput(self.intensity, noise)
        images = (batch.map(itemgetter((index, 0))) for index in range(len(self.intensity)))
        return DenoiserOutput(torch.stack([denoise(s, noise) for s, noise, _ in images])[:, None])


class DenoiserOutput(NamedTuple):
    """The result of a prior.

    Attributes
    ----------
    estimate : Tensor, shape (batch, 1, height, width)
        The positive estimate of v, in the unit of the input intensity, at every pixel.
    spread : Tensor, shape (batch, 1, height, width), or None
        The expected absolute error of the natural logarithm of `estimate`. A prior that returns it
        supports `uncertainty=true`.
    """

    estimate: Tensor
    spread: Tensor | None = None


class Prior(Protocol):
    """An image prior in the form of a despeckler, for plug-and-play solvers.

    It estimates the intensity v from::

        s = (v + floor) · η,    η ~ Gamma(looks, rate=looks)

    Any callable with a `halo` attribute is treated as a `Prior`. Solvers call it through
    `speckle_runner.priors.self_ensemble.apply_prior`, which splits large images into tiles and may
    flip or transpose them. The intensities have no fixed scale.

    Attributes
    ----------
    halo : int
        The radius of the receptive field, in pixels. Each tile has this margin on every side.
    """

    @property
    def halo(self) -> int:
        """The radius of the receptive field, in pixels."""

    def __call__(self, inputs: DenoiserInput, /) -> DenoiserOutput:
        """Despeckle a batch of images.

        Parameters
        ----------
        inputs : DenoiserInput
            The intensities s, of shape (batch, 1, height, width) with NaN at missing pixels, and
            their noise model.

        Returns
        -------
        DenoiserOutput
            The estimate of v and, optionally, its `spread`, with the shape and device of s.
        """

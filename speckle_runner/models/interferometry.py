"""The interferometric model: co-registered complex images with correlated circular speckle.

An estimate consists of real planes: the real parts of K complex coherences, their imaginary parts,
and one more plane. For a pair, K = 1 and that plane is the amplitude. For a stack of N images,
K = N and it is the temporal coherence.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from speckle_runner.models.noise import Noise


@dataclass(frozen=True)
class InsarProblem:
    """Complex images z, from which a solver estimates the coherence of z₀ with the others."""

    fields: Tensor
    """z, complex with shape (N, height, width). NaN marks nodata, separately for each image."""
    noise: Noise
    """The speckle of one image, as scalars."""
    sample_coherence: Tensor | None = None
    """For a multilooked pair, the modulus of its interferogram divided by |z₀ z₁|."""

    def to(self, device: torch.device) -> Self:
        """Return the problem with its tensors on `device`."""
        coherence = None if self.sample_coherence is None else self.sample_coherence.to(device)
        return replace(self, fields=self.fields.to(device), sample_coherence=coherence)

    @property
    def is_pair(self) -> bool:
        """Whether there are exactly two images."""
        return len(self.fields) == 2

    def compute_interferograms(self) -> Tensor:
        """Return z₀ conj(z_k), for k = 1 in a pair and for every k in a stack."""
        products = self.fields[0] * self.fields[1 if self.is_pair else 0 :].conj()
        return products if self.sample_coherence is None else products * self.sample_coherence

    def compute_intensities(self) -> Tensor:
        """Return |z|². It is NaN in every image where no interferogram is valid."""
        valid_mask = ~self.fields.isnan()
        return self.fields.abs().square().where(valid_mask[0] & valid_mask[1:].any(0), torch.nan)


def pack_estimate(coherences: Tensor, last_plane: Tensor) -> Tensor:
    """Stack complex `coherences` of shape (K, height, width) and a real plane, with 0 for NaN."""
    return torch.cat([coherences.real, coherences.imag, last_plane[None]]).nan_to_num(0, 0, 0)

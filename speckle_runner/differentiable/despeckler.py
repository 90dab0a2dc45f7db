"""The despeckler as a layer of a user's model."""

from copy import deepcopy
from os import PathLike, fspath
from typing import override

import torch
from torch import Tensor, nn

from speckle_runner.differentiable.arguments import to_looks_tensor, to_real_tensor
from speckle_runner.errors import InputError
from speckle_runner.models.gamma import clamp_positive
from speckle_runner.models.noise import Noise, ScalarOrMap
from speckle_runner.networks.loading import load_despeckler
from speckle_runner.priors.base import DenoiserInput


class DespecklerModule(nn.Module):
    """The pretrained despeckler: one pass of the network of `solver=learned`.

    The module is created on the CPU in evaluation mode, with its own trainable float32 copy of the
    weights. Its output is differentiable in the intensity, the noise parameters and the weights.

    Parameters
    ----------
    weights : str or path, optional
        A file that `speckle-train` wrote. The default is the bundled despeckler.

    Attributes
    ----------
    network : torch.nn.Module
        Its `state_dict()`, saved as a safetensors file, is valid for `solver.weights`.

    Examples
    --------
    >>> DespecklerModule()(torch.rand(2, 1, 20, 30) + 1, looks=4).shape
    torch.Size([2, 1, 20, 30])
    """

    def __init__(self, weights: str | PathLike[str] | None = None) -> None:
        super().__init__()
        cached = load_despeckler(None if weights is None else fspath(weights), torch.device("cpu"))
        self.network = deepcopy(cached).requires_grad_()
        self.eval()

    @override
    def forward(
        self,
        intensity: Tensor,
        looks: ScalarOrMap,
        correlation: tuple[ScalarOrMap, ScalarOrMap] = (0.0, 0.0),
    ) -> Tensor:
        """Estimate u from f = u η, for each image and channel independently.

        Parameters
        ----------
        intensity : Tensor, shape (..., height, width)
            The linear intensities f, in any unit. NaN marks a missing pixel. A value that is not
            positive is replaced with 1 % of its local mean.
        looks : float or Tensor
            The number of looks of η. A tensor broadcasts to the shape of `intensity`.
        correlation : (float or Tensor, float or Tensor), default (0, 0)
            The correlation coefficient of η between adjacent rows and between adjacent columns.

        Returns
        -------
        Tensor, shape of `intensity`
            The estimate of u, in the unit of f and in the dtype of the weights.
        """
        f = to_real_tensor("intensity", intensity).to(next(self.parameters()).dtype)
        if f.ndim < 2:
            raise InputError(
                f"intensity must have shape (..., height, width), not {tuple(f.shape)}"
            )

        def flatten_batch(values: Tensor) -> Tensor:
            return values.to(f).expand_as(f).reshape(-1, 1, *f.shape[-2:])

        images = flatten_batch(f)
        if (images <= 0).any():
            images = torch.stack([clamp_positive(image) for image in images[:, 0]])[:, None]
        noise = Noise(to_looks_tensor(looks, f), correlation).map(flatten_batch)
        estimate: Tensor = self.network(DenoiserInput(images, noise)).estimate
        return estimate.reshape(f.shape)

"""Application of a prior to an image of any size, with tiling and a geometric self-ensemble."""

from typing import NamedTuple

import torch
from torch import Tensor

from speckle_runner.numerics.tiling import NETWORK_STRIDE, apply_tiled
from speckle_runner.priors.base import DenoiserInput, DenoiserOutput, Prior

# Single-look speckle exceeds this multiple of its mean once in 500 million pixels.
MAX_SPECKLE_RATIO = 20.0


class DihedralTransform(NamedTuple):
    """One of the eight symmetries of a square: flips, followed by an optional transposition."""

    flip_axes: tuple[int, ...]
    is_transposed: bool

    def transform_input(self, inputs: DenoiserInput) -> DenoiserInput:
        """Transform the images and their noise maps."""
        if self.flip_axes:
            inputs = inputs.map(lambda values: values.flip(self.flip_axes))
        if not self.is_transposed:
            return inputs
        inputs = inputs.map(lambda values: values.mT)
        row_correlation, column_correlation = inputs.noise.correlation
        noise = inputs.noise._replace(correlation=(column_correlation, row_correlation))
        return inputs._replace(noise=noise)

    def invert_output(self, image: Tensor) -> Tensor:
        """Apply the inverse transform to a result."""
        image = image.mT if self.is_transposed else image
        return image.flip(self.flip_axes) if self.flip_axes else image


ROWS, COLUMNS = -2, -1
# Consecutive transforms differ as much as possible, and each half contains all four flips.
DIHEDRAL_TRANSFORMS = (
    DihedralTransform((), False),
    DihedralTransform((ROWS, COLUMNS), True),
    DihedralTransform((ROWS,), False),
    DihedralTransform((COLUMNS,), True),
    DihedralTransform((), True),
    DihedralTransform((ROWS, COLUMNS), False),
    DihedralTransform((ROWS,), True),
    DihedralTransform((COLUMNS,), False),
)


def apply_prior(
    prior: Prior, inputs: DenoiserInput, views: int = 1, first_view: int = 0
) -> DenoiserOutput:
    """Average the prior's output over `views` dihedral transforms, from index `first_view`."""
    height, width = inputs.intensity.shape[-2:]
    if views > 1 or first_view:
        # Without padding, a flip would shift the network's stride grid by an offset that depends on
        # the image size, so a tile would disagree with the whole image.
        inputs = inputs.pad_to_multiple(NETWORK_STRIDE)
    total = torch.zeros((), device=inputs.intensity.device)
    for index in range(first_view, first_view + views):
        transform = DIHEDRAL_TRANSFORMS[index % len(DIHEDRAL_TRANSFORMS)]
        outputs = _apply_prior_tiled(prior, transform.transform_input(inputs))
        total = total + transform.invert_output(outputs)
    return DenoiserOutput(*total.div_(views)[..., :height, :width])


def restore_point_targets(estimate: Tensor, intensity: Tensor, looks: float = 1.0) -> Tensor:
    """Restore the pixels of `intensity` that exceed `estimate` by more than speckle can explain.

    A despeckler treats a point target narrower than the correlation length as an outlier. If it
    were removed, the solver's next step would distribute its flux over other pixels.
    """
    is_point_target = intensity * min(looks, 1) > MAX_SPECKLE_RATIO * estimate
    return torch.where(is_point_target, intensity, estimate)


def _apply_prior_tiled(prior: Prior, inputs: DenoiserInput) -> Tensor:
    """Run the prior in bounded memory, and stack the fields of its output."""
    maps: list[Tensor] = []

    def collect_map(values: Tensor) -> Tensor:
        maps.append(values)
        return values

    def denoise_tile(*tile_maps: Tensor) -> Tensor:
        # `map` visits the tensors in the order in which they were collected.
        remaining = iter(tile_maps)
        output = prior(inputs.map(lambda _: next(remaining)))
        return torch.stack([values for values in output if values is not None])

    inputs.map(collect_map)
    return apply_tiled(denoise_tile, maps, prior.halo)

"""DIP-M³, the paper's Algorithm 1. DIP-M² is the case λ = 1."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.errors import ParameterError
from speckle_runner.models.multilook.backprojection import (
    compute_mean_backprojection,
    estimate_peak,
)
from speckle_runner.models.multilook.likelihood import Likelihood, triangularize_rows
from speckle_runner.models.multilook.problem import MultilookProblem
from speckle_runner.models.probed_likelihood import ProbedLikelihood
from speckle_runner.models.problem import Step
from speckle_runner.networks.deep_decoder import DeepDecoder
from speckle_runner.operators.sensing.blocks import BlockGrid
from speckle_runner.operators.sensing.fourier import Aperture
from speckle_runner.settings.solvers import DipM2

# The gradient is unbounded at x = 0. This is a quarter of an 8-bit quantisation step.
MIN_AMPLITUDE = 1e-3
# The paper fits one decoder to the blocks of an image of 256 × 256 pixels.
BLOCKS_PER_DECODER = 64
# An aperture acts on the whole image, which the decoder receives in the paper's blocks.
APERTURE_BLOCK_SIDE = 32
# The paper's λ for its blur and for its random matrices.
FULL_RANK_LAM, COMPRESSIVE_LAM = 0.22, 0.12


def solve(problem: MultilookProblem, settings: DipM2, generator: torch.Generator) -> Iterator[Step]:
    """Run projected gradient descent with a deep decoder g_θ as the prior.

    With x in [0, 1] as a fraction of the peak amplitude, each iteration computes

        x_G = clip(x - ρ ∇f(x))
        θ = the result of T' Adam steps on ‖g_θ(z) - x_G‖²
        x = (1 - λ_t) x_G + λ_t g_θ(z)
    """
    reduced, grid = problem.reduced, problem.grid
    has_aperture = isinstance(problem.operator, Aperture)
    if grid.width and not has_aperture:
        reason = f"requires square blocks, not blocks of shape {grid.block_shape}; use solver=auto"
        raise ParameterError("solver", settings.name, reason)
    likelihood = (
        ProbedLikelihood(problem, generator)
        if has_aperture
        else Likelihood(triangularize_rows(reduced))
    )
    knots = settings.get_memory_weights(FULL_RANK_LAM if reduced.has_full_rank else COMPRESSIVE_LAM)
    lams = np.interp(np.linspace(0, len(knots) - 1, settings.T), range(len(knots)), knots).tolist()
    peak = settings.peak / (reduced.unit or 1.0) if settings.peak else estimate_peak(problem)
    diagnostics = {"lam": lams[-1], "peak": peak * reduced.unit, "sigma_z": reduced.sigma_z}

    x = (compute_mean_backprojection(problem) / peak).clamp(MIN_AMPLITUDE, 1)
    decoder_grid = BlockGrid(grid.shape, APERTURE_BLOCK_SIDE) if has_aperture else grid
    projection = _DecoderProjection(x, grid, decoder_grid, settings, generator)
    for t in range(settings.T + 1):
        d, q, *cost = likelihood.terms((peak * x).square())
        # Under an aperture, B is not factorised, so its determinant is unknown.
        objective = float(cost[0].mean()) / grid.side**2 if cost else None
        yield Step(t, grid.picture(x * (peak * reduced.unit)), objective, notes=diagnostics)
        if t == settings.T:
            return
        x = (x - settings.rho * 2 * x * peak**2 * (d - q)).clamp_(MIN_AMPLITUDE, 1)
        if any(lams):
            x = x.lerp(projection.project(x), lams[t]).clamp_min_(MIN_AMPLITUDE)


class _DecoderProjection:
    """The decoders of an image, each of which fits a group of the blocks of `decoder_grid`."""

    def __init__(
        self,
        x: Tensor,
        grid: BlockGrid,
        decoder_grid: BlockGrid,
        settings: DipM2,
        generator: torch.Generator,
    ) -> None:
        self._grid, self._decoder_grid, self._step_count = grid, decoder_grid, settings.T_inner
        arguments = (generator, settings.learning_rate, settings.weight_decay, settings.channels)
        self._decoders = [DeepDecoder(blocks, *arguments) for blocks in self._split_groups(x)]

    def project(self, x: Tensor) -> Tensor:
        """Continue fitting the decoders to `x`, and return their output in the same shape."""
        for decoder, target in zip(self._decoders, self._split_groups(x), strict=True):
            decoder.fit(target, self._step_count)
        blocks = torch.cat([decoder() for decoder in self._decoders]).flatten(1)
        if self._decoder_grid == self._grid:
            return blocks
        return self._decoder_grid.picture(blocks).reshape_as(x)

    def _split_groups(self, x: Tensor) -> tuple[Tensor, ...]:
        grid, (height, width) = self._decoder_grid, self._grid.shape
        if grid != self._grid:
            padding = (0, -width % grid.side, 0, -height % grid.side)
            x = grid.split(functional.pad(x.view(1, height, width), padding, "replicate"))
        group_count = max(1, round(grid.count / BLOCKS_PER_DECODER))
        return x.view(-1, grid.side, grid.side).tensor_split(group_count)

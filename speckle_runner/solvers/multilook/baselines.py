"""The paper's trained baselines: DnCNN, ISTANet-M² and ISTANet-M²+.

They operate in the unit of the reduced problem, so they are equivariant to the scale of y.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from speckle_runner.errors import ParameterError
from speckle_runner.models.multilook.backprojection import compute_mean_backprojection
from speckle_runner.models.multilook.likelihood import Likelihood
from speckle_runner.models.multilook.problem import MultilookProblem
from speckle_runner.models.problem import Step
from speckle_runner.networks.dncnn import BLOCK_COUNT, DnCnn
from speckle_runner.networks.istanet import IstaNet
from speckle_runner.networks.loading import load_weights
from speckle_runner.numerics.dense import compute_squared_magnitude
from speckle_runner.numerics.tiling import apply_tiled
from speckle_runner.operators.sensing.matrix import is_brmm_blur
from speckle_runner.operators.sensing.mixing import Mixing
from speckle_runner.settings.baselines import Baseline
from speckle_runner.settings.tasks import Brmm, Ormm, SimulatedMultilook

# The gradient is unbounded near x = 0. Both limits are relative to the block's RMS amplitude.
MIN_AMPLITUDE, MAX_GRADIENT = 0.03, 6.0


def solve(
    problem: MultilookProblem, settings: Baseline, generator: torch.Generator
) -> Iterator[Step]:
    """Run the network that was trained for this type of problem, and yield a step per stage."""
    weights = settings.find_weights(_infer_training_task(problem, settings.name))
    network = build_network(settings.name, problem.y.device, weights).requires_grad_(False).eval()
    height, width = problem.grid.shape
    for t, x in enumerate(generate_estimates(network, problem), 1):
        yield Step(t, x[0, 0, :height, :width].clamp_min(0) * problem.reduced.unit)


def build_network(name: str, device: torch.device, weights: Path | None) -> DnCnn | IstaNet:
    """Build the baseline `name`. It is randomly initialised if `weights` is None."""
    with device:
        network = DnCnn() if name == "dncnn" else IstaNet()
    if weights:
        load_weights(network, weights)
    return network


def generate_estimates(network: DnCnn | IstaNet, problem: MultilookProblem) -> Iterator[Tensor]:
    """Yield the estimate of each stage, of shape (1, 1, height, width), padded to whole blocks."""
    initial_estimate = problem.grid.canvas(compute_mean_backprojection(problem))[None, None]
    if isinstance(network, DnCnn):
        yield apply_tiled(network, [initial_estimate], BLOCK_COUNT)
        return
    stages = network.iter_stages(initial_estimate, build_scaled_gradient(problem))
    yield from (alpha * x for alpha, (_, x) in zip(network.alphas, stages, strict=True))


def build_scaled_gradient(problem: MultilookProblem) -> Callable[[Tensor], Tensor]:
    """Build a function for ∇f times each block's power, so that one step size fits all blocks.

    Its backward pass uses the diagonal of the Jacobian, which is exact by the Sherman-Morrison
    formula. It omits the off-diagonal terms, which would need the factorisation.
    """
    grid, likelihood = problem.grid, Likelihood(problem.reduced)
    power = compute_squared_magnitude(problem.reduced.y).mean((1, 2))[:, None]
    amplitude = power.sqrt().clamp_min(1e-4)

    def compute_gradient(images: Tensor) -> Tensor:
        x = grid.split(images).maximum(MIN_AMPLITUDE * amplitude)
        v = x.square()
        d, q, _ = likelihood.terms(v.detach())
        # The Sherman-Morrison denominator has the value 1, and the derivative d with respect to v.
        denominator = 1 + d * (v - v.detach())
        gradient = amplitude * 2 * x * (d / denominator - q / denominator.square())
        return grid.canvas(amplitude * gradient.clamp(-MAX_GRADIENT, MAX_GRADIENT)).view_as(images)

    return compute_gradient


def _infer_training_task(problem: MultilookProblem, solver_name: str) -> SimulatedMultilook:
    """Return the simulated task that generates problems of this type."""
    reduced, operator = problem.reduced, problem.operator
    look_count, side, is_complex = problem.y.shape[1], problem.grid.side, problem.y.is_complex()
    if is_brmm_blur(operator):
        return Brmm(look_count, side, is_complex, reduced.sigma_z)
    is_supported = len(reduced.noise) == 1 and not operator.dtype.is_complex
    is_supported &= reduced.gains is None and not problem.grid.width
    # Every invertible A reduces to the same problem as a square random matrix.
    if is_supported and (reduced.rows is None or reduced.mixing is Mixing.EVEN):
        return Ormm(look_count, side, is_complex, reduced.sigma_z, reduced.y.shape[-1] / operator.n)
    raise ParameterError(
        "solver",
        solver_name,
        "can be trained only for a single real random A or for the BRMM blur; use solver=auto",
    )

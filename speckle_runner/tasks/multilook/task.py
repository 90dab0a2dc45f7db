"""The multilook tasks: the paper's three simulations, and measurements read from a file."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from speckle_runner.io.files import wrap_read_errors
from speckle_runner.models.multilook.backprojection import compute_mean_backprojection
from speckle_runner.models.multilook.problem import MultilookProblem
from speckle_runner.models.speckle import correlate_looks_
from speckle_runner.operators.sensing.base import SensingOperator
from speckle_runner.operators.sensing.blocks import BlockGrid
from speckle_runner.operators.sensing.fourier import Aperture
from speckle_runner.operators.sensing.matrix import MatrixOperator
from speckle_runner.runtime.devices import get_chunk_elements
from speckle_runner.runtime.memory import require_memory
from speckle_runner.settings.tasks import Multilook, SimulatedMultilook
from speckle_runner.tasks.case import Case
from speckle_runner.tasks.multilook.measurement_file import export_arrays, read_problem
from speckle_runner.tasks.multilook.operators import build_operator


def simulate(
    settings: SimulatedMultilook, image: np.ndarray, rng: np.random.Generator, seed: int
) -> Case:
    """Simulate y_l = A X w_l + z_l for each block. A is drawn from `seed`, w and z from `rng`."""
    grid = BlockGrid((image.shape[0], image.shape[1]), settings.block)
    operator = build_operator(settings, seed)
    component_count = 2 if settings.complex else 1
    bytes_per_row = grid.count * settings.L * component_count * operator.dtype.itemsize
    required_bytes = bytes_per_row * (operator.m * 3 + operator.n)
    require_memory(required_bytes, f"task.L={settings.L} for this image")
    padding = [(0, -length % grid.side) for length in image.shape]
    blocks = grid.split(torch.from_numpy(np.pad(image, padding, "symmetric"))).to(operator.dtype)

    # A problem's speckle has unit variance, so it holds y / σ_w.
    sigma_z = settings.sigma_z / settings.sigma_w
    y = simulate_looks(operator, blocks, rng, settings.L, settings.complex, sigma_z, settings.alpha)
    problem = MultilookProblem(y, operator, grid, sigma_z)
    return replace(case_of(problem), measurements=partial(_export_measurements, problem, settings))


def _export_measurements(
    problem: MultilookProblem, settings: SimulatedMultilook
) -> dict[str, np.ndarray]:
    if settings.sigma_w == 1:
        return export_arrays(problem)
    measured = replace(problem, y=problem.y * settings.sigma_w, sigma_z=settings.sigma_z)
    return export_arrays(measured) | {"sigma_w": np.asarray(settings.sigma_w)}


def simulate_looks(
    operator: SensingOperator,
    blocks: Tensor,
    rng: np.random.Generator,
    look_count: int,
    is_complex: bool,
    sigma_z: float,
    alpha: float,
) -> Tensor:
    """Draw y, of shape (blocks, look_count, m), for the amplitudes `blocks`.

    The speckle is the Markov chain w_l = α w_(l-1) + √(1 - α²) ε_l, with independent normal ε_l.
    """
    component_count = 2 if is_complex else 1

    def draw_normal(count: int, length: int, interleaved: bool = False) -> Tensor:
        shape = (length, component_count) if interleaved else (component_count, length)
        samples = torch.from_numpy(rng.standard_normal((count, *shape), np.float32))
        samples = samples / math.sqrt(component_count)
        samples = samples.mT if interleaved else samples
        return torch.complex(samples[:, 0], samples[:, 1]) if is_complex else samples[:, 0]

    dtype = torch.promote_types(blocks.dtype, torch.complex64 if is_complex else torch.float32)
    y = blocks.new_empty(len(blocks), look_count, operator.m, dtype=dtype)
    chunk_size = max(1, get_chunk_elements(blocks.device) // operator.n)
    if isinstance(operator, MatrixOperator) and len(operator.matrix) > 1:
        # One product for all blocks reads each matrix once.
        speckle = torch.stack([draw_normal(look_count, operator.n) for _ in blocks])
        correlate_looks_(speckle, alpha)
        y.copy_(operator.apply(blocks[:, None] * speckle))
    else:
        for block, block_looks in zip(blocks, y, strict=True):
            for chunk in block_looks.split(chunk_size):
                chunk.copy_(operator.apply((block * draw_normal(len(chunk), operator.n))[None])[0])
        # All looks share the linear A, so the recursion can be applied to y instead of w.
        correlate_looks_(y, alpha)
    # The noise is drawn last, so that the speckle does not depend on σ_z.
    if sigma_z:
        for block_looks in y:
            block_looks.add_(draw_normal(look_count, operator.m, interleaved=True), alpha=sigma_z)
    return y


def load(settings: Multilook, path: Path) -> Case:
    """Read a multilook file."""
    with wrap_read_errors(path, "a multilook file"):
        return case_of(read_problem(path, settings.sigma_z))


def case_of(problem: MultilookProblem) -> Case:
    """Build the case that a multilook task's `simulate` or `load` returns.

    Parameters
    ----------
    problem : MultilookProblem
        The measurements and their model.

    Returns
    -------
    Case
        Its estimate is the amplitude x, of shape `problem.grid.shape`, which is scored and stored
        without conversion. Its input preview is the mean back-projection.
    """

    def render_input_preview() -> np.ndarray:
        # A blur or a low rate attenuates the back-projection, so it is scaled to the scene's RMS.
        backprojection = problem.grid.picture(compute_mean_backprojection(problem))
        rms = float(backprojection.square().mean().sqrt()) or 1.0
        preview: np.ndarray = backprojection.numpy() * (problem.reduced.unit / rms)
        return preview

    case = Case(problem, problem.grid.shape, render_input_preview)
    if isinstance(problem.operator, Aperture) and problem.operator.is_estimated:
        case.auxiliary_arrays = {"aperture": export_arrays(problem)["aperture"]}
    return case

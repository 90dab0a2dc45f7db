"""Check the posterior sampler of `bcd` and `bcd_log`: against quadrature, and for coverage."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, ndimage, special, stats

import speckle_runner as sr
from speckle_runner.cli.command import Argv, wrap_command
from speckle_runner.datasets.builtin import load_camera, make_steps
from speckle_runner.operators.sparse import SparseMatrix
from speckle_runner.studies.common import build_study_parser, publish_table

REFERENCE_LOOKS = 8
REFERENCE_DATA = np.array([0.6, 1.1, 2.4])
# The quadrature nodes of each sample's log u.
LOG_GRID = np.linspace(-5, 3, 161)
BLUR_KERNEL = np.outer([1, 2, 1], [1, 2, 1]) / 16
PRIOR_SWEEP_COUNT = 60

Row = dict[str, object]


class ModelCase(NamedTuple):
    """A setting in which the ground truth is drawn from the prior of `solver`."""

    solver: sr.Bcd
    shape: tuple[int, ...]
    looks: float
    is_blurred: bool = False


MODEL_CASES = {
    "signal, bcd_log": ModelCase(sr.BcdLog(vartheta=0.005), (1000,), 10),
    "signal, bcd_log, r = −1": ModelCase(sr.BcdLog(r=-1, beta=1, vartheta=0.001), (1000,), 10),
    "signal, bcd": ModelCase(sr.Bcd(vartheta=0.005), (1000,), 10),
    "image, bcd_log": ModelCase(sr.BcdLog(vartheta=0.3), (32, 32), 1),
    "blurred image, bcd": ModelCase(sr.Bcd(vartheta=0.1), (32, 32), 50, is_blurred=True),
}


@wrap_command
def main(argv: Argv) -> int:
    """Write and print both tables, and return the exit status."""
    options = build_study_parser(__doc__, with_overrides=False).parse_args(argv)
    output_directory = options.results / ("posterior-quick" if options.quick else "posterior")
    sample_count, seed_count = (200, 1) if options.quick else (1000, 2)
    solvers = {
        "bcd_log": sr.BcdLog(vartheta=0.1),
        "bcd_log, r = −1": sr.BcdLog(r=-1, beta=1, vartheta=0.05),
        "bcd": sr.Bcd(vartheta=0.1),
    }
    tables = {
        "reference": [
            {"solver": label, **compare_with_quadrature(replace(solver, samples=sample_count))}
            for label, solver in solvers.items()
        ],
        "coverage": list(_measure_coverages(seed_count)),
    }
    for stem, rows in tables.items():
        print(publish_table(output_directory, stem, pd.DataFrame(rows), options.quick), end="\n\n")
    return 0


def compute_log_prior(z: np.ndarray, solver: sr.Bcd) -> np.ndarray:
    """Return the log-density of a coefficient up to a constant, in closed form for r = ±1."""
    beta, vartheta = solver.effective_beta, float(solver.vartheta)
    if solver.r == -1:
        return np.asarray(stats.t.logpdf(z, 2 * beta, scale=np.sqrt(vartheta / beta)))
    t = np.abs(z) * np.sqrt(2 / vartheta) + 1e-9
    return np.asarray((beta - 0.5) * np.log(t) + np.log(special.kve(beta - 0.5, t)) - t)


def compare_with_quadrature(solver: sr.Bcd, a: np.ndarray | None = None) -> dict[str, float]:
    """Return the sampler's largest errors on three samples, measured through the matrix `a`."""
    nodes = np.meshgrid(*[LOG_GRID] * 3, indexing="ij", sparse=True)
    u = [np.exp(x) for x in nodes]
    variable = nodes if solver.in_log_domain else u
    first, second = (compute_log_prior(variable[i + 1] - variable[i], solver) for i in range(2))
    log_density = first + second
    predictions = u if a is None else [sum(map(np.multiply, row, u)) for row in a]
    for f, predicted, x in zip(REFERENCE_DATA, predictions, nodes, strict=True):
        log_density = log_density - REFERENCE_LOOKS * (np.log(predicted) + f / predicted)
        log_density += 0 if solver.in_log_domain else x  # The prior of `bcd` is a density in u.
    weights = special.softmax(log_density)
    mean, mean_square = (np.array([(weights * each**p).sum() for each in u]) for p in (1, 2))
    variance = mean_square - mean**2

    operator = None if a is None else SparseMatrix(a, (3,))
    layers = sr.restore(
        REFERENCE_DATA, solver, operator=operator, looks=REFERENCE_LOOKS, full=True
    ).layers
    sampled_mean = layers["posterior_mean"]
    sampled_variance = (sampled_mean * layers["posterior_relative_std"]) ** 2
    return {
        "relative error of the mean": float(np.abs(sampled_mean / mean - 1).max()),
        "relative error of the variance": float(np.abs(sampled_variance / variance - 1).max()),
    }


def draw_from_prior(case: ModelCase, rng: np.random.Generator) -> np.ndarray:
    """Draw u. A signal has independent increments; an image takes Gibbs sweeps over x and θ."""
    solver, shape = case.solver, case.shape
    index = np.arange(np.prod(shape)).reshape(shape)
    current, following = (
        np.concatenate([np.delete(index, end, axis).ravel() for axis in range(index.ndim)])
        for end in (-1, 0)
    )
    r, beta, vartheta = solver.r, solver.effective_beta, float(solver.vartheta)
    theta = vartheta * rng.gamma(beta, size=len(current)) ** (1 / r)
    x = np.cumsum([0, *rng.normal(0, np.sqrt(theta))])
    for _ in range(PRIOR_SWEEP_COUNT if len(shape) > 1 else 0):
        # The upper bands of the precision, whose first pixel is anchored to fix the level.
        bands = np.zeros((shape[1] + 1, index.size))
        bands[-1, 0], bands[-1 - (following - current), following] = 1, -1 / theta
        bands[-1] += np.bincount(np.r_[current, following], np.tile(1 / theta, 2))
        factor = linalg.cholesky_banded(bands)
        x = linalg.solve_banded((0, shape[1]), factor, rng.standard_normal(index.size))
        half_squares = (x[following] - x[current]) ** 2 / 2
        for _ in range(8):  # Metropolis steps in log θ.
            pair = np.stack([theta * np.exp(rng.normal(0, 1.5, len(theta))), theta])
            logs = (r * beta - 0.5) * np.log(pair) - (pair / vartheta) ** r - half_squares / pair
            theta = np.where(-rng.exponential(size=len(theta)) < logs[0] - logs[1], *pair)
    # The prior of the level is flat.
    u = np.exp(x - x.mean()) if solver.in_log_domain else x - x.min() + 1
    return np.asarray(u.reshape(shape))


def measure_coverage(
    u: np.ndarray, solver: sr.Bcd, looks: float, rng: np.random.Generator, is_blurred: bool = False
) -> dict[str, float]:
    """Speckle `u`, and return the coverage of its intervals and the sampler's diagnostics."""
    kernel: Any = BLUR_KERNEL if is_blurred else None
    f = (ndimage.convolve(u, kernel) if is_blurred else u) * rng.gamma(looks, 1 / looks, u.shape)
    if u.ndim > 1 and solver.in_log_domain:
        result = sr.despeckle(f, solver, domain="intensity", looks=looks, uncertainty=True)
    else:
        result = sr.restore(f, solver, kernel=kernel, looks=looks, uncertainty=True)
    assert result.intervals is not None
    lower, upper = result.intervals
    columns = result.table.filter(["interval_width", "r_hat", "posterior_vartheta"]).iloc[0]
    return {"coverage": float(((lower <= u) & (u <= upper)).mean()), **columns}


def _measure_coverages(seed_count: int) -> Iterator[Row]:
    def summarize(label: str, solver: sr.Bcd, runs: list[dict[str, float]]) -> Row:
        table = pd.DataFrame(runs)
        return {
            "case": label,
            "vartheta": solver.vartheta,
            **table.mean(),
            "r_hat": table.r_hat.max(),
        }

    for label, case in MODEL_CASES.items():
        for solver in (case.solver, replace(case.solver, vartheta="auto")):
            runs = [
                measure_coverage(
                    draw_from_prior(case, rng), solver, case.looks, rng, case.is_blurred
                )
                for rng in map(np.random.default_rng, range(seed_count))
            ]
            yield summarize(label, solver, runs)
    # These scenes are not drawn from the prior.
    for label, u, looks in (
        ("builtin:steps, bcd_log", make_steps(), 10),
        ("builtin:camera (64 × 64), bcd_log", load_camera()[48:112, 96:160] ** 2, 1),
    ):
        run = measure_coverage(u, sr.BcdLog(), looks, np.random.default_rng(0))
        yield summarize(label, sr.BcdLog(), [run])

"""Score the default solvers on seeded families of random problems.

On multilook problems, `auto` is compared with `vamp` and `em`. On the other families, the default
is compared with the best plain filter. The exit status is 1 if a default rejects a problem, or is
worse by over 0.5 dB or 10 % respectively.
"""

import argparse
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy import fft, linalg
from skimage import data
from skimage.util import view_as_blocks

from speckle_runner.api import reconstruct
from speckle_runner.cli.command import Argv, wrap_command
from speckle_runner.errors import InputError
from speckle_runner.runner.metrics.full_reference import compute_psnr
from speckle_runner.studies.filter_comparison import format_summary, score_family, select_failures
from speckle_runner.studies.random_problems import PROBLEM_GENERATORS

FAMILIES = ("multilook", *PROBLEM_GENERATORS)
IMAGE_SIZE = 64
MAX_LOSS_DB = 0.5
RANDOM_MATRICES = ("orthonormal", "gaussian", "complex", "binary", "sparse", "per look")
LOCAL_MATRICES = ("aperture", "blur", "mask")


class ProblemSpec(NamedTuple):
    """The parameters of one random problem."""

    matrix: str
    side: int
    rate: float
    gains: str
    looks: int
    look_correlation: str
    noise: str
    scene: str


def draw_problem_spec(rng: Generator) -> ProblemSpec:
    """Draw each parameter at random. The most common values are listed twice."""
    choices = (
        (*RANDOM_MATRICES, *RANDOM_MATRICES, *LOCAL_MATRICES),
        (16, 16, 32),
        (0.1, 0.25, 0.5, 0.75),
        ("equal", "equal", "beam", "rough", "dead"),
        (1, 4, 16, 50),
        ("independent", "independent", "markov", "unequal", "repeated"),
        ("none", "none", "stated", "unstated"),
        ("photograph", "photograph", "texture", "scatterers", "night", "flat"),
    )
    spec = ProblemSpec._make(options[rng.integers(len(options))] for options in choices)
    # With large blocks, these two matrix types would dominate the run time.
    return spec._replace(side=16) if spec.matrix in ("per look", "blur") else spec


def simulate_measurements(
    spec: ProblemSpec, rng: Generator
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the ground truth and the arrays of its multilook file."""
    x = _draw_scene(spec.scene, rng)
    a, side = _draw_matrix(spec, rng) * _draw_gains(spec.gains, spec.side, rng), spec.side
    blocks = view_as_blocks(x, (side, side)).reshape(-1, side**2, 1)  # type: ignore[no-untyped-call]
    w = _draw_normal((len(blocks), side**2, spec.looks), rng, np.iscomplexobj(a))
    field = blocks * _correlate_looks(w, spec.look_correlation, rng)
    y = a @ field if a.ndim == 2 else (a @ field.T).T
    sigma_z = 0.0 if spec.noise == "none" else rng.uniform(0.1, 0.6) * y.std()
    arrays = {"y": y + sigma_z * _draw_normal(y.shape, rng, np.iscomplexobj(a)), "A": a}
    arrays |= {"image_shape": np.array(x.shape)}
    return x, arrays | ({"sigma_z": np.array(sigma_z)} if spec.noise == "stated" else {})


def _draw_normal(shape: tuple[int, ...], rng: Generator, is_complex: bool = False) -> np.ndarray:
    real = rng.standard_normal(shape)
    return (real + 1j * rng.standard_normal(shape)) / np.sqrt(2) if is_complex else real


def _draw_scene(kind: str, rng: Generator) -> np.ndarray:
    if kind == "flat":
        return np.full((IMAGE_SIZE, IMAGE_SIZE), rng.uniform(0.05, 0.9))
    if kind == "scatterers":
        x = np.full((IMAGE_SIZE, IMAGE_SIZE), rng.uniform(0.01, 0.1))
        x.flat[rng.choice(x.size, rng.integers(5, 100))] = 1
        return x
    pixels: np.ndarray = data.grass() if kind == "texture" else data.camera()  # type: ignore[no-untyped-call]
    image = pixels[::2, ::2] / 255
    top, left = rng.integers(len(image) - IMAGE_SIZE, size=2)
    x = np.maximum(image[top : top + IMAGE_SIZE, left : left + IMAGE_SIZE], 0.02)
    return np.asarray(np.maximum((x / x.max()) ** 4, 0.02) if kind == "night" else x)


def _draw_matrix(spec: ProblemSpec, rng: Generator) -> np.ndarray:
    side, pixel_count = spec.side, spec.side**2
    row_count = round(spec.rate * pixel_count)
    gaussian = _draw_normal((row_count, pixel_count), rng, spec.matrix == "complex")
    match spec.matrix:
        case "orthonormal":
            return np.asarray(linalg.orth(gaussian.T)).T
        case "binary":
            return (gaussian > 0) * 1.0
        case "sparse":
            return np.asarray(gaussian * (rng.random(gaussian.shape) < 0.2))
        case "per look":
            return _draw_normal((spec.looks, row_count, pixel_count), rng)
        case "aperture":
            cosines = fft.dct(np.eye(side), norm="ortho", axis=0)
            frequency = np.add.outer(np.arange(side) ** 2, np.arange(side) ** 2).ravel()
            return np.kron(cosines, cosines)[np.argsort(frequency, kind="stable")[:row_count]]
        case "blur":
            factor = linalg.toeplitz(np.exp(-spec.rate * np.arange(side) ** 2))
            return np.kron(factor, factor)
        case "mask":
            return np.eye(pixel_count)[rng.choice(pixel_count, row_count, replace=False)]
    return gaussian


def _draw_gains(kind: str, side: int, rng: Generator) -> np.ndarray:
    pixel_count = side**2
    squared_radius = np.add.outer(*2 * [np.linspace(-1, 1, side) ** 2]).ravel() / 2
    gains: dict[str, np.ndarray] = {
        "equal": np.ones(pixel_count),
        "beam": rng.uniform(0.1, 0.6) ** squared_radius,
        "rough": np.exp(rng.uniform(0.1, 0.6) * rng.standard_normal(pixel_count)),
        "dead": (rng.random(pixel_count) > 0.05) * 1.0,
    }
    return gains[kind]


def _correlate_looks(w: np.ndarray, look_correlation: str, rng: Generator) -> np.ndarray:
    looks = w.shape[-1]
    if look_correlation == "markov":
        covariance = linalg.toeplitz(rng.uniform(0.3, 0.95) ** np.arange(looks))
        return np.asarray(w @ linalg.cholesky(covariance))
    if look_correlation == "unequal":
        powers = 0.2 + 1.8 * rng.random(size=(int(looks),))
        return np.asarray(w * np.sqrt(powers / powers.mean()))
    return w[..., np.arange(looks) // 2] if look_correlation == "repeated" else w


def score_problem(seed: int, index: int) -> dict[str, object]:
    """Return a problem's parameters and each solver's PSNR, which is NaN if it rejects the data."""
    rng = np.random.default_rng([seed, index])
    spec = draw_problem_spec(rng)
    x, arrays = simulate_measurements(spec, rng)
    row = spec._asdict()
    for solver in ("vamp", "em", "auto"):
        try:
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                row[solver] = compute_psnr(reconstruct(arrays, solver), x)
        except InputError:
            row[solver] = np.nan
    return row


@wrap_command
def main(argv: Argv) -> int:
    """Score the problems, print the tables, and return the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", choices=FAMILIES, help="default: all")
    parser.add_argument("--problems", type=int, default=100, help="in each family")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    failure_count = 0
    for family in options.families or FAMILIES:
        if family == "multilook":
            failure_count += _report_multilook_family(options.seed, options.problems)
            continue
        table = score_family(family, options.seed, range(options.problems))
        print(f"{table.round(2).to_string()}\n\n{format_summary(family, table)}\n", flush=True)
        failure_count += len(select_failures(table))
    return int(failure_count > 0)


def _report_multilook_family(seed: int, problem_count: int) -> int:
    """Print the table of the multilook problems, and return the number that fail."""
    table = pd.DataFrame(score_problem(seed, index) for index in range(problem_count))
    table["loss"] = table[["vamp", "em"]].max(axis=1) - table["auto"]
    print(table.round(2).to_string())
    rejected_count, worse_count = table["auto"].isna().sum(), (table["loss"] > MAX_LOSS_DB).sum()
    print(
        f"\nOf {len(table)} problems, auto rejected {rejected_count}, and was over "
        f"{MAX_LOSS_DB} dB below the better of vamp and em on {worse_count}. "
        f"Its largest loss was {table['loss'].max():.2f} dB.\n"
    )
    return int(rejected_count + worse_count)

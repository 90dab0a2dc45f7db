"""The reduction and the likelihood, compared with float64 autograd of the paper's equation 2."""

import numpy as np
import pytest
import torch
from scipy import linalg

from speckle_runner.errors import InputError
from speckle_runner.models.multilook import likelihood
from speckle_runner.models.multilook.likelihood import Likelihood
from speckle_runner.models.multilook.problem import MultilookProblem
from speckle_runner.numerics.dense import compute_inverse_cholesky
from speckle_runner.operators.sensing.blocks import BlockGrid
from speckle_runner.operators.sensing.matrix import MatrixOperator
from speckle_runner.studies.literal import compute_reference_gradient
from tests.support.multilook import draw_normal


def simulate_problem(a, x, rng, look_count=6, sigma_z=0.0, is_complex=False):
    side, operator = int(x.shape[1] ** 0.5), MatrixOperator(torch.tensor(a))
    w = torch.tensor(draw_normal(rng, len(x), look_count, x.shape[1], is_complex=is_complex))
    y = operator.apply(x[:, None] * w)
    y = y + sigma_z * torch.tensor(draw_normal(rng, *y.shape, is_complex=is_complex))
    return MultilookProblem(y, operator, BlockGrid((side, side * len(x)), side), sigma_z)


def compute_reference_cost(x, problem):
    a = problem.operator.matrix.to(problem.y.dtype)
    b = (a * x[:, None, None] ** 2) @ a.mH + problem.sigma_z**2 * torch.eye(a.shape[1])
    y = problem.y[..., None]
    quadratic_form = (y.mH @ torch.linalg.solve(b, y)).real.mean((1, 2, 3))
    return torch.linalg.slogdet(b)[1].mean(1) + quadratic_form


def compute_gradient_and_cost(x, problem):
    unit = problem.reduced.unit
    d, q, cost = Likelihood(problem.reduced).terms((x / unit).square().float())
    return 2 * x / unit**2 * (d - q), cost


def assert_gradient_matches(x, problem, reference_problem=None, tolerance=2e-4):
    leaf = x.clone().requires_grad_()
    compute_reference_cost(leaf, reference_problem or problem).sum().backward()
    error = (compute_gradient_and_cost(x, problem)[0] - leaf.grad).norm() / leaf.grad.norm()
    assert error < tolerance


MATRICES = {
    "orthogonal": lambda rng: linalg.orth(draw_normal(rng, 64, 24)).T,
    "gaussian": lambda rng: 1e3 * draw_normal(rng, 24, 64),
    "square": lambda rng: np.eye(64) + 0.05 * draw_normal(rng, 64, 64),
    "identity": lambda rng: 2 * np.eye(64),
    "complex": lambda rng: draw_normal(rng, 24, 64, is_complex=True),
    "per_look": lambda rng: draw_normal(rng, 6, 24, 64),
    "several_panels": lambda rng: draw_normal(rng, 301, 400),
}


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("sigma_z", [0.0, 0.3])
@pytest.mark.parametrize("kind", MATRICES)
def test_gradient_and_cost_match_equation_2(kind, sigma_z, is_complex, rng):
    a = MATRICES[kind](rng)
    ground_truth, x = torch.tensor(rng.uniform(0.1, 1, (2, 3, a.shape[-1])))
    problem = simulate_problem(
        a, ground_truth, rng, sigma_z=sigma_z, is_complex=is_complex or kind == "complex"
    )
    assert_gradient_matches(x, problem)
    cost_difference = (
        compute_gradient_and_cost(x, problem)[1]
        - compute_gradient_and_cost(ground_truth, problem)[1]
    )
    expected = compute_reference_cost(x, problem) - compute_reference_cost(ground_truth, problem)
    torch.testing.assert_close(cost_difference.double(), expected, rtol=1e-3, atol=5e-3)


def test_gradient_at_block_size_32_matches_equation_3(rng):
    ground_truth, x = torch.tensor(rng.uniform(0.05, 1, (2, 2, 1024)))
    problem = simulate_problem(
        linalg.orth(draw_normal(rng, 1024, 512)).T, ground_truth, rng, look_count=50
    )
    assert_gradient_matches(x, problem, tolerance=1e-5)
    reference_gradient = compute_reference_gradient(x, problem.operator.matrix[0], problem.y.mT)
    torch.testing.assert_close(
        compute_gradient_and_cost(x, problem)[0], reference_gradient, rtol=1e-3, atol=1e-3
    )


def test_reduction_removes_duplicate_rows(rng):
    a, x = draw_normal(rng, 20, 64), torch.tensor(rng.uniform(0.1, 1, (2, 64)))
    repeated = simulate_problem(np.vstack([a, a[:7], 0 * a[:1]]), x, rng)
    independent = MultilookProblem(
        repeated.y[..., :20], MatrixOperator(torch.tensor(a)), repeated.grid
    )
    assert repeated.reduced.y.shape[-1] == 20
    assert_gradient_matches(x, repeated, independent)


def test_reduction_rejects_zero_matrix(rng):
    with pytest.raises(InputError, match="all zeros"):
        _ = simulate_problem(np.zeros((8, 16)), torch.ones(1, 16), rng).reduced


@pytest.mark.parametrize("min_amplitude", [1e-2, 1e-3, 1e-5])
def test_gradient_is_accurate_for_mostly_black_blocks(min_amplitude, rng):
    x = torch.tensor(np.where(rng.random((3, 256)) < 0.7, min_amplitude, 1.0))
    problem = simulate_problem(linalg.orth(draw_normal(rng, 256, 128)).T, x, rng, look_count=1)
    assert_gradient_matches(x, problem, tolerance=0.05)


@pytest.mark.parametrize("sigma_z", [0.0, 0.003])
def test_reduction_fits_sigma_z_for_ill_conditioned_matrix(sigma_z, rng):
    factor = linalg.toeplitz(np.exp(-(np.arange(16.0) ** 2) / 4))
    x = torch.tensor(rng.uniform(0.1, 1, (8, 256)))
    problem = simulate_problem(np.kron(factor, factor), x, rng, look_count=50, sigma_z=sigma_z)
    reduced = MultilookProblem(problem.y, problem.operator, problem.grid, None).reduced
    assert reduced.sigma_z == pytest.approx(sigma_z, rel=0.05)
    assert (reduced.rows is None) == (sigma_z == 0)


def test_reduction_fits_sigma_z_for_tall_matrix(rng):
    x = torch.tensor(rng.uniform(0.1, 1, (8, 16)))
    problem = simulate_problem(draw_normal(rng, 40, 16), x, rng, look_count=50, sigma_z=0.5)
    reduced = MultilookProblem(problem.y, problem.operator, problem.grid, None).reduced
    assert reduced.sigma_z == pytest.approx(0.5, rel=0.05)


@pytest.mark.parametrize("is_complex", [False, True])
def test_low_snr_approximation_preserves_gradient_and_fixed_point(rng, monkeypatch, is_complex):
    a = np.geomspace(1, 1e-3, 64)[:, None] * linalg.orth(draw_normal(rng, 64, 64))
    ground_truth = torch.tensor(rng.uniform(0.3, 1, 64)).expand(400, -1)
    reduced = simulate_problem(
        a, ground_truth, rng, look_count=50, sigma_z=0.1, is_complex=is_complex
    ).reduced
    factorized_sizes = []
    monkeypatch.setattr(
        likelihood,
        "compute_inverse_cholesky",
        lambda b: factorized_sizes.append(b.shape[1]) or compute_inverse_cholesky(b),
    )
    v = (ground_truth / reduced.unit).square().float()
    d, q, _ = Likelihood(reduced, approximate_low_snr_rows=True).terms(v)
    assert max(factorized_sizes) <= 32
    torch.testing.assert_close((q / d).mean(0), torch.ones(64), atol=0.04, rtol=0)
    exact, approximate = (
        Likelihood(reduced, is_approximate).terms(v.flip(1)) for is_approximate in (False, True)
    )
    torch.testing.assert_close(
        *((t.q / t.d).mean(0) for t in (approximate, exact)), atol=0, rtol=0.03
    )


def test_broadcast_v_matches_contiguous_v(rng):
    ground_truth = torch.tensor(rng.uniform(0.1, 1, (3, 64)))
    model = Likelihood(simulate_problem(draw_normal(rng, 24, 64), ground_truth, rng).reduced)
    v = ground_truth[0].float().expand(3, -1)
    torch.testing.assert_close(model.terms(v), model.terms(v.contiguous()))


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("rows", [24, 301])
def test_triangularized_rows_preserve_likelihood(rng, rows, is_complex):
    ground_truth, v = torch.tensor(rng.uniform(0.1, 1, (2, 2, 400)))
    a = draw_normal(rng, rows, 400, is_complex=is_complex) * np.linspace(1, 3, 400)
    reduced = simulate_problem(a, ground_truth, rng, is_complex=is_complex).reduced
    rotated = likelihood.triangularize_rows(reduced)
    assert not rotated.to_dense().triu(400 - rows + 1).any()
    actual, expected = (Likelihood(problem).terms(v.float()) for problem in (rotated, reduced))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)

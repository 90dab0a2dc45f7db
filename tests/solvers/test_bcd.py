from itertools import islice

import numpy as np
import pytest
import torch
from scipy import optimize

import speckle_runner as sr
from speckle_runner.datasets.builtin import make_shapes, make_steps
from speckle_runner.models.gamma import GammaProblem
from speckle_runner.numerics.descent import DESCENT_METHODS, minimise
from speckle_runner.operators.base import FunctionOperator
from speckle_runner.operators.convolution import Convolution, make_gaussian_kernel
from speckle_runner.operators.gradient import Gradient
from speckle_runner.priors.hyperprior import Hyperprior
from speckle_runner.runner.metrics.full_reference import compute_psnr
from speckle_runner.runner.solver_loop import make_generator
from speckle_runner.solvers.gamma.bcd_model import HierarchicalModel
from speckle_runner.solvers.gamma.cross_validation import select_hyperprior


@pytest.mark.parametrize(
    ("r", "beta"), [(1, 1.51), (2, 1), (0.5, 3.2), (-0.5, 2), (-1, 1), (-3, 0.1)]
)
def test_theta_step_agrees_with_brute_force(r, beta):
    hyperprior, ru = Hyperprior(r, beta, 0.3), torch.tensor([0, 1e-3, 0.5, 40.0]).double()
    grid = torch.logspace(-8, 6, 400_001).double()[:, None]
    cost = ru**2 / (2 * grid) + (grid / 0.3) ** r - hyperprior.eta * grid.log()
    torch.testing.assert_close(
        hyperprior.compute_theta(ru), grid[cost.argmin(0), 0], rtol=2e-4, atol=0
    )


@pytest.mark.parametrize("u_step", DESCENT_METHODS)
@pytest.mark.parametrize(
    "overrides",
    [
        "task=sar solver=bcd_log solver.vartheta=1",
        "task=sar solver=bcd_log solver.vartheta=0.1 solver.r=0.5 solver.beta=3.1",
        "task=inpainting solver=bcd solver.vartheta=0.1",
        "task=deblur solver=bcd solver.r=-1 solver.beta=1 solver.vartheta=0.01",
        "task=signal solver=bcd solver.vartheta=0.1 solver.R=wavelet",
    ],
)
def test_objective_is_non_increasing(run_cli, save_png, image, overrides, u_step):
    save_png("small.png", image[::2, ::2])
    result = run_cli(f"{overrides} images=small.png solver.u_step={u_step} solver.T=12")
    objective = result.history.objective.to_numpy()
    assert (np.diff(objective) <= 1e-6 * abs(objective[0])).all()
    assert objective[-1] < objective[0]


@pytest.mark.parametrize("u_step", DESCENT_METHODS)
@pytest.mark.parametrize("shape", [(12,), (4, 5)])
def test_convex_minimiser_agrees_with_scipy(rng, u_step, shape):
    f, looks, eta, vartheta = 7 * rng.gamma(3, 1, shape), 3, 0.5, 0.2

    def compute_differences(x):
        return np.concatenate(
            [np.diff(x.reshape(shape), axis=a).ravel() for a in range(len(shape))]
        )

    def compute_poster_objective(z):
        x, log_xi = z[: f.size], z[f.size :]
        misfit = looks * (x + f.ravel() * np.exp(-x)).sum()
        coupling = compute_differences(x) ** 2 / (2 * vartheta * np.exp(log_xi))
        return misfit + (coupling + np.exp(log_xi) - eta * log_xi).sum()

    start = np.concatenate([np.log(f).ravel(), np.zeros_like(compute_differences(f))])
    expected = np.exp(optimize.minimize(compute_poster_objective, start, method="BFGS").x[: f.size])
    solver = sr.BcdLog(beta=2, vartheta=vartheta, u_step=u_step, tol=1e-7, keep_mean=False)
    if len(shape) == 1:
        actual = sr.restore(f, solver, looks=looks)
    else:
        actual = sr.despeckle(f, solver, looks=looks, domain="intensity")
    np.testing.assert_allclose(actual.ravel(), expected, rtol=2e-4)


def test_general_model_interprets_vartheta_in_data_units(rng):
    f, vartheta = 30 * rng.gamma(20, 1 / 20, 10), 40.0

    def compute_poster_objective(z):
        u, log_xi = np.exp(z[:10]), z[10:]
        coupling = np.diff(u) ** 2 / (2 * vartheta * np.exp(log_xi))
        return 20 * (np.log(u) + f / u).sum() + (coupling + np.exp(log_xi) - 0.5 * log_xi).sum()

    expected = np.exp(
        optimize.minimize(compute_poster_objective, np.r_[np.log(f), np.zeros(9)]).x[:10]
    )
    solver = sr.Bcd(beta=2, vartheta=vartheta, tol=1e-7, keep_mean=False)
    np.testing.assert_allclose(sr.restore(f, solver, looks=20), expected, rtol=2e-4)


@pytest.mark.parametrize("method", DESCENT_METHODS)
def test_minimise_supports_poisson_likelihood(rng, method):
    counts = torch.from_numpy(rng.poisson(30, (6, 7)).astype(float))

    class Poisson:
        def value(self, t):
            return t - counts * t.log()

        def derivatives(self, t):
            return 1 - counts / t, counts / t**2

    a, r = Convolution(make_gaussian_kernel(0.8), (6, 7)), Gradient((6, 7))
    actual = minimise(Poisson(), a, r, torch.full_like(counts, 10), method=method, tol=1e-8)
    x = actual.x.numpy().ravel()
    a_matrix, r_matrix = (
        np.stack([m.apply(e.view(6, 7)).ravel() for e in torch.eye(42).double()], 1) for m in (a, r)
    )
    gradient = (
        a_matrix.T @ (1 - counts.numpy().ravel() / (a_matrix @ x)) + r_matrix.T @ r_matrix @ x
    )
    assert actual.converged
    assert abs(gradient).max() < 1e-5


@pytest.mark.parametrize("solver", ["bcd", "bcd_log"])
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_defaults_preserve_mean_and_are_scale_invariant(image, solver, scale):
    f = sr.simulate(image, sr.Sar(L=2, domain="intensity"))
    u = sr.despeckle(f, solver, domain="intensity", looks=2)
    scaled = sr.despeckle(scale * f, solver, domain="intensity", looks=2)
    np.testing.assert_allclose(scaled / scale, u, rtol=0.02)
    assert u.mean() == pytest.approx(f.mean(), rel=0.02)


def test_automatic_vartheta_is_near_optimal(image):
    f = sr.simulate(image, sr.Sar(L=4))

    def compute_deviance(vartheta):
        solver = sr.BcdLog(vartheta=vartheta)
        ratio = (image / sr.despeckle(f, solver, domain="amplitude", looks=4)) ** 2
        return np.mean(ratio - np.log(ratio) - 1)

    assert compute_deviance("auto") < 1.1 * min(map(compute_deviance, 2.0 ** np.arange(-3, 5)))


def test_hybrid_schedule_improves_on_the_convex_prior_for_steps():
    f = sr.simulate(make_steps(), sr.Signal())
    convex, hybrid = (
        compute_psnr(sr.restore(f, solver, looks=10), make_steps())
        for solver in (sr.BcdLog(), sr.BcdLog(r=-1, beta=1, hybrid=True))
    )
    assert hybrid > convex > 27


def test_wavelet_prior_improves_psnr(image):
    f = sr.simulate(image, sr.Sar(L=4))
    u = sr.despeckle(f, sr.BcdLog(R="wavelet"), domain="amplitude", looks=4)
    assert compute_psnr(u, image) > compute_psnr(f, image) + 3


def test_restore_supports_arbitrary_non_negative_operator(rng):
    ground_truth = make_shapes()[::16, ::16]
    matrix = torch.from_numpy(rng.random((512, 256)) * (rng.random((512, 256)) < 0.01))
    matrix[:256] += torch.eye(256)
    assert (matrix.sum(1) == 0).any()
    a = FunctionOperator(
        lambda x: matrix @ x.ravel(), lambda y: (y @ matrix).view(16, 16), (16, 16)
    )
    f = a.apply(torch.from_numpy(ground_truth)).numpy() * rng.gamma(100, 0.01, 512)
    assert compute_psnr(sr.restore(f, operator=a, looks=100), ground_truth) > 25


def test_iteration_limit_is_reported(run_cli, image_path, image):
    assert (
        run_cli(f"task=sar solver=bcd solver.T=1 images={image_path}").metrics.status[0]
        == "max_iterations"
    )
    with pytest.warns(RuntimeWarning, match="tolerance"):
        sr.restore(sr.simulate(image, sr.Inpainting()), sr.Bcd(T=1))


@pytest.mark.parametrize("shape", [(1,), (40,), (6, 7)])
def test_batched_solution_equals_individual_solutions(rng, shape):
    f, hyperprior = torch.from_numpy(rng.gamma(5, 0.2, (3, *shape))), Hyperprior(1, 2, 0.1)
    f.view(3, -1)[1, 3:6] = torch.nan

    def solve_problem(values, settings, is_batched=False):
        model = HierarchicalModel(GammaProblem(values, 5), settings, is_batched)
        *_, last = islice(model.run_descent(hyperprior, model.compute_initial_point(), 1e-8), 500)
        return model.compute_estimate(last.x, keep_mean=True)

    expected = torch.stack(
        [solve_problem(member, sr.BcdLog(tol=1e-8, tol_inner=0.01)) for member in f]
    )
    torch.testing.assert_close(
        solve_problem(f, sr.BcdLog(tol=1e-8), True), expected, rtol=1e-5, atol=0
    )


def test_automatic_vartheta_of_short_signal_is_stable_across_seeds(rng):
    f = np.repeat(rng.uniform(0.1, 1, 8), 32) * rng.gamma(10, 0.1, 256)
    problems = [GammaProblem(torch.from_numpy(f), 10)]
    varthetas = [
        select_hyperprior(problems, sr.BcdLog(), make_generator(seed)).vartheta for seed in range(8)
    ]
    assert np.log2(varthetas).std() < 0.4

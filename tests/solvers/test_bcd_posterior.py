"""Posterior sampling for `bcd` and `bcd_log`."""

import numpy as np
import pytest
import torch

import speckle_runner as sr
from speckle_runner.numerics.chain_statistics import ChainStatistics
from speckle_runner.priors.hyperprior import Hyperprior
from speckle_runner.priors.marginal_penalty import MarginalPenalty
from speckle_runner.studies import posterior

pytestmark = pytest.mark.filterwarnings("ignore:.*iteration limit")


@pytest.mark.parametrize(("r", "beta"), [(1, 1.51), (1, 4), (-1, 1), (-1, 0.1)])
def test_marginal_penalty_matches_closed_form(r, beta):
    z = torch.logspace(-4, 2, 50, dtype=torch.float64)
    penalty = MarginalPenalty(Hyperprior(r, beta, 0.3), z)
    expected = -posterior.compute_log_prior(z.numpy(), sr.Bcd(r, beta, 0.3))
    np.testing.assert_allclose(penalty.compute_value(z), expected - expected[0], 1e-3, 1e-3)
    slopes = (penalty.compute_value(z * (1 + 1e-6)) - penalty.compute_value(z)) / (1e-6 * z)
    np.testing.assert_allclose(penalty.compute_weights(z) * z, slopes, rtol=1e-3)


def test_chain_statistics_match_stored_draws_and_detect_offset_chain(rng):
    draws = torch.from_numpy(rng.standard_normal((100, 4, 2)))
    draws[:, 0, 1] += 3
    statistics = ChainStatistics(draws[0], 100, 0.05)
    for draw in draws:
        statistics.add(draw)
    ordered = draws.flatten(0, 1).sort(0).values
    torch.testing.assert_close(statistics.compute_quantiles(), (ordered[19], ordered[-20]))
    mixed, offset = statistics.compute_split_r_hat()
    assert mixed < 1.03 < 1.5 < offset


@pytest.mark.parametrize(
    ("solver", "a"),
    [
        (sr.BcdLog(r=-1, beta=1, vartheta=0.05, samples=150), None),
        (sr.Bcd(vartheta=0.1, samples=100), np.array([[0.8, 0.2, 0], [0, 1, 0], [0, 0.3, 0.7]])),
    ],
)
def test_sampled_moments_match_quadrature(monkeypatch, solver, a):
    monkeypatch.setattr(posterior, "LOG_GRID", np.linspace(-3, 2, 61))
    mean_error, variance_error = posterior.compare_with_quadrature(solver, a).values()
    assert mean_error < 0.06
    assert variance_error < 0.35


def test_automatic_vartheta_covers_data_from_model(rng):
    case = posterior.ModelCase(sr.BcdLog(vartheta=0.3), (24, 24), 8)
    u = posterior.draw_from_prior(case, rng)
    row = posterior.measure_coverage(u, sr.BcdLog(samples=48), case.looks, rng)
    assert 0.85 < row["coverage"] < 0.95
    assert 0.2 < row["posterior_vartheta"] < 0.45


def test_intervals_keep_map_estimate_and_unconverged_chains_set_status(run_cli):
    np.save("signal.npy", np.random.default_rng(0).gamma(8, np.repeat([1, 4], 20) / 8))
    keys = "task=signal input=signal.npy task.L=8 solver.r=-1 solver.eta=-2.5 solver.vartheta=1e-6"
    plain, sampled = run_cli(keys), run_cli(f"{keys} uncertainty=true solver.samples=20")
    estimate = sampled.load_array("signal")
    np.testing.assert_array_equal(estimate, plain.load_array("signal"))
    lower, upper = np.load(sampled.output_directory / "uncertainty/signal.npy")
    assert ((lower <= estimate) & (estimate <= upper) & (lower < upper)).all()
    assert (plain.metrics.status[0], sampled.metrics.status[0]) == ("ok", "max_iterations")
    assert sampled.metrics.r_hat[0] > 1.1
    assert "solver.samples" in sampled.stderr

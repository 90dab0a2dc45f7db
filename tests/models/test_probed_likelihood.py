"""`ProbedLikelihood`, and the solver in docs/extending.md that uses it."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import speckle_runner as sr
from speckle_runner.models.multilook.aperture_likelihood import ApertureLikelihood
from speckle_runner.models.multilook.covariance import Covariance
from speckle_runner.models.probed_likelihood import ProbedLikelihood
from speckle_runner.runner.metrics.full_reference import compute_psnr
from speckle_runner.tasks.multilook.measurement_file import build_problem
from tests.support.multilook import draw_normal, simulate_measurements


@pytest.fixture
def example_command(monkeypatch):
    """Write the files of the manual's multilook example, and return its command line."""
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text("utf-8")
    section = page[page.index("## A multilook operator") :]
    for name, content in re.findall(r"`(mine/\S+)`:\n\n```\w+\n(.*?)```", section, re.S):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content, "utf-8")
    monkeypatch.setattr(sys, "path", list(sys.path))
    return re.search(r"^speckle-run (.*)", section, re.M)[1]


@pytest.fixture
def box_em(example_command):
    # The default of 3 iterations has not converged for a noisy blur.
    return runpy.run_path("mine/screen.py")["BoxEm"](T=6)


def test_documented_multilook_example_runs(run_cli, image_path, example_command):
    result = run_cli(example_command, f"images={image_path}")
    assert result.metrics.solver.tolist() == ["box_em", "auto"]
    assert result.metrics.method[1] == "vamp"
    assert 18 < result.metrics.psnr[0] < result.metrics.psnr[1]


@pytest.mark.usefixtures("example_command")
def test_documented_solver_runs_on_default_brmm(run_cli, image_path):
    result = run_cli(f"--config-dir mine task=brmm solver=box_em images={image_path}")
    assert result.exit_code == 0, result.stderr
    assert result.metrics.psnr[0] > 18


def assert_recovers_scene(estimate, amplitude):
    """Require a lower error than the best constant image, and a nearly unbiased mean."""
    constant = np.full_like(amplitude, amplitude.mean())
    assert compute_psnr(estimate, amplitude) > compute_psnr(constant, amplitude)
    # With additive noise, v in a black region decays only as σ_z² / t, so it is excluded.
    is_nonzero = amplitude > 0
    assert estimate[is_nonzero].mean() == pytest.approx(amplitude[is_nonzero].mean(), rel=0.15)


@pytest.mark.parametrize("has_black_blocks", [False, True])
@pytest.mark.parametrize(
    "task",
    [
        sr.Brmm(block=8),
        sr.Brmm(block=8, complex=True, sigma_z=0.02),
        sr.Grmm(block=8),
        sr.Ormm(block=8),
        sr.Ormm(block=8, rate=1, sigma_z=0.1),
        sr.Ormm(block=16, operator="fast"),
        sr.Holography(L=16, aperture=0.4),
        sr.Holography(L=16, aperture=2),
    ],
    ids=lambda task: task.name,
)
def test_documented_solver_recovers_each_simulated_task(box_em, image, task, has_black_blocks):
    scene = image[::2, ::2].copy()
    if has_black_blocks:
        scene[:16] = 0
    estimate = sr.reconstruct(sr.simulate(scene, task), box_em)
    assert_recovers_scene(estimate, np.sqrt(scene) if task.name == "holography" else scene)


MATRICES = {
    "per look": lambda rng: draw_normal(rng, 30, 32, 64),
    "column gains": lambda rng: draw_normal(rng, 128, 256) * np.geomspace(0.2, 1, 256),
    "dead pixels": lambda rng: draw_normal(rng, 128, 256) * (rng.random(256) > 0.1),
    "mask": lambda rng: np.eye(64)[rng.random(64) < 0.7],
}


@pytest.mark.parametrize("kind", MATRICES)
def test_documented_solver_recovers_each_stored_matrix_type(box_em, image, rng, kind):
    scene = image[::2, ::2]
    estimate = sr.reconstruct(simulate_measurements(scene, MATRICES[kind](rng), rng), box_em)
    assert_recovers_scene(estimate, scene)


@pytest.mark.parametrize("kind", [*MATRICES, "invertible"])
def test_terms_match_their_definition(rng, kind):
    a = draw_normal(rng, 64, 64) if kind == "invertible" else MATRICES[kind](rng)
    side = int(a.shape[-1] ** 0.5)
    x = rng.uniform(0.3, 1, (side, side))
    measurements = simulate_measurements(x, a, rng) | {"sigma_z": 0}
    problem = build_problem(measurements)
    v, unit = torch.from_numpy(x).view(1, -1).square(), problem.reduced.unit
    d, q = ProbedLikelihood(problem, torch.Generator()).terms((v / unit**2).float())

    a = torch.from_numpy(a).expand(30, -1, -1)
    solution = torch.linalg.solve((a * v) @ a.mT, a)
    expected_d = (a * solution).sum(1).mean(0)
    expected_q = (problem.y[0, :, :, None] * solution).sum(1).square().mean(0)
    for actual, expected in ((d, expected_d), (q, expected_q)):
        torch.testing.assert_close(actual[0].double() / unit**2, expected, rtol=1e-3, atol=1e-6)
    assert (q / d)[0, expected_d == 0].eq(1).all()


@pytest.mark.parametrize(
    "use_rows",
    [
        lambda reduced: reduced.to_dense(),
        lambda reduced: Covariance(reduced, torch.ones(1, 16)),
        ApertureLikelihood,
    ],
)
def test_rows_of_inverted_operator_raise_input_error(use_rows):
    reduced = build_problem(sr.simulate(np.ones((4, 4)), sr.Ormm(block=4, rate=1))).reduced
    with pytest.raises(sr.InputError, match=r"problem\.reduced\.rows.*None"):
        use_rows(reduced)

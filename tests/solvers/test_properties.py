"""Property tests: seeded random shapes, scales and settings must give finite results."""

import numpy as np
import pytest

import speckle_runner as sr

pytestmark = pytest.mark.filterwarnings("ignore:the solver reached its iteration limit")


def draw_choice(rng, *choices):
    return choices[rng.integers(len(choices))]


def draw_image(rng):
    shape = (draw_choice(rng, 1, 2, 7, 33), draw_choice(rng, 1, 3, 9, 40))
    noise = rng.random(shape)
    return draw_choice(rng, noise, noise**8, np.ones(shape), np.zeros(shape), (noise > 0.8) * 1.0)


@pytest.mark.parametrize("seed", range(80))
def test_multilook_estimate_is_finite_and_non_negative(seed):
    rng = np.random.default_rng(seed)
    image, scale = draw_image(rng), 10.0 ** rng.integers(-12, 13)
    common = (
        draw_choice(rng, 1, 2, 30),
        draw_choice(rng, 2, 3, 8, 11),
        draw_choice(rng, True, False),
        draw_choice(rng, 0, 0, 1e-3, 3),
    )
    rate = draw_choice(rng, 0.02, 0.5, 0.95, 1)
    task = draw_choice(
        rng, sr.Brmm(*common), sr.Grmm(*common, rate), sr.Ormm(*common, rate, "fast")
    )
    dip = sr.DipM3(T=2, T_inner=2, lam=rng.random(), rho=10 ** rng.uniform(-4, 1))
    solver = draw_choice(rng, sr.Auto(), sr.Auto("tv"), sr.Em(), sr.Average(), dip)
    measured = sr.simulate(image, task, seed=seed)
    measured |= {name: measured[name] * scale for name in ("y", "sigma_z")}
    estimate = sr.reconstruct(measured, solver)
    assert estimate.shape == image.shape
    assert 0 <= estimate.min() <= estimate.max() < 1e3 * scale


@pytest.mark.parametrize("seed", range(120))
def test_gamma_estimate_is_finite_and_non_negative(seed):
    rng = np.random.default_rng(seed)
    image, scale, looks = (
        draw_image(rng),
        10.0 ** rng.integers(-12, 13),
        draw_choice(rng, 0.3, 1, 1e4),
    )
    f = scale * image * rng.gamma(looks, 1 / looks, image.shape)
    f.flat[1:] = np.where(rng.random(f.size - 1) < draw_choice(rng, 0, 0.5), np.nan, f.flat[1:])
    r, beta = draw_choice(rng, (1, 1.51), (-1, 1), (0.5, 3.5), (2, 5), (-0.3, 0.2))
    prior = {"r": r, "beta": beta, "vartheta": draw_choice(rng, "auto", 1e-6, 1e3), "T": 5}
    prior |= {"u_step": draw_choice(rng, "newton", "gradient", "priorconditioned"), "hybrid": r < 0}
    looks = draw_choice(rng, looks, None)
    if rng.random() < 0.5:
        solver = draw_choice(rng, "learned", "lee", sr.BcdLog(**prior), sr.Bcd(**prior))
        u = sr.despeckle(f, solver, domain="intensity", looks=looks)
        u[np.isnan(f)] = 0
    else:
        kernel = draw_choice(
            rng, None, rng.random((draw_choice(rng, 1, 4), draw_choice(rng, 2, 9)))
        )
        u = sr.restore(f, draw_choice(rng, "learned", sr.Bcd(**prior)), kernel=kernel, looks=looks)
    assert u.shape == image.shape
    assert 0 <= u.min() <= u.max() < np.inf

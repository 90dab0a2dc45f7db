"""A custom sparsifying transform R, and the key η."""

from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

import speckle_runner as sr
from speckle_runner.operators import FunctionOperator, Gradient

PLUGIN_SOURCE = """
import numpy as np
def build_differences(shape):
    return np.diff(np.eye(shape[0]), {order}, axis=0)
"""


def build_gradient_functions(shape):
    gradient = Gradient(shape)
    return FunctionOperator(gradient.apply, gradient.adjoint, shape)


def build_gradient_matrix(shape):
    rows, columns = (np.diff(np.eye(side), axis=0) for side in shape)
    blocks = [np.kron(rows, np.eye(shape[1])), np.kron(np.eye(shape[0]), columns)]
    return sparse.csr_array(np.vstack(blocks))


@pytest.mark.parametrize("factory", [build_gradient_functions, build_gradient_matrix])
def test_custom_gradient_equals_built_in_gradient(image, rng, factory):
    f = (image[:12, :16] + 0.1) * rng.gamma(4, 1 / 4, (12, 16))
    built_in, custom = (
        sr.restore(f, sr.Bcd(R=transform, vartheta=0.5, beta=1.6, tol=1e-5), looks=4)
        for transform in ("gradient", factory)
    )
    np.testing.assert_allclose(custom, built_in, rtol=2e-3)


def test_named_transform_is_used_and_its_source_is_compared_on_resuming(run_cli, monkeypatch, rng):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("transforms.py").write_text(PLUGIN_SOURCE.format(order=2))
    u = np.exp(np.linspace(0, 3, 60))
    np.save("ramp.npy", u * rng.gamma(20, 1 / 20, u.shape))
    keys = "task=signal input=ramp.npy task.L=20 solver.vartheta=1e-4"
    custom_keys = f"{keys} solver.R=transforms.build_differences"
    custom, built_in = run_cli(custom_keys, output="custom"), run_cli(keys)
    errors = [np.abs(np.log(run.load_array("ramp") / u)).mean() for run in (custom, built_in)]
    assert errors[0] < errors[1] / 3
    Path("transforms.py").write_text(PLUGIN_SOURCE.format(order=3))
    assert "source code of transforms" in run_cli(custom_keys, output="custom").stderr


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"R": "missing.function"}, "cannot be imported"),
        ({"R": np.eye(8)}, "a function of the shape"),
        ({"R": lambda shape: np.eye(3)}, "8 columns"),
        ({"R": lambda shape: None}, "not an Operator"),
        ({"R": lambda shape: Gradient((3,))}, "shape"),
        ({"R": lambda shape: FunctionOperator(abs, abs, shape)}, "not the adjoint"),
        ({"R": lambda shape: np.eye(8), "u_step": "priorconditioned"}, "compute_null_space"),
        ({"eta": 0}, "solver.eta"),
        ({"r": -1, "eta": -1}, "solver.eta"),
        ({"eta": 0.1, "beta": 2}, "no effect"),
        ({"samples": 5}, "solver.samples"),
    ],
)
def test_invalid_keys_are_rejected(keys, message):
    with pytest.raises(sr.InputError, match=message):
        sr.restore(np.arange(1.0, 9), sr.BcdLog(vartheta=1, **keys), looks=4)


@pytest.mark.parametrize(("r", "eta", "beta"), [(1, 0.5, 2), (-1, -2.5, 1), (0.5, 0.25, 3.5)])
def test_eta_is_equivalent_to_beta(rng, r, eta, beta):
    f = rng.gamma(4, np.repeat([1, 3], 10))
    by_eta, by_beta = (
        sr.restore(f, sr.BcdLog(r=r, vartheta=0.05, **keys), looks=4)
        for keys in ({"eta": eta}, {"beta": beta})
    )
    np.testing.assert_array_equal(by_eta, by_beta)

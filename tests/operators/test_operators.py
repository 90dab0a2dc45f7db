import numpy as np
import pytest
import torch
from scipy import ndimage

import speckle_runner as sr
from speckle_runner.operators.convolution import Convolution, make_gaussian_kernel
from speckle_runner.operators.gradient import Gradient
from speckle_runner.operators.wavelets import WaveletDetails
from speckle_runner.tasks.multilook.measurement_file import build_problem

FLOAT64_SCALAR = torch.zeros((), dtype=torch.float64)


@pytest.mark.parametrize(
    "operator",
    [
        Gradient((9,)),
        Gradient((7, 9)),
        Convolution(make_gaussian_kernel(3), (7, 9)),
        Convolution(torch.arange(12.0).view(4, 3).double(), (7, 9)),
        WaveletDetails((13,), "db2", 2, FLOAT64_SCALAR),
        WaveletDetails((7, 9), "haar", 2, FLOAT64_SCALAR),
    ],
)
def test_adjoint_satisfies_inner_product_identity(operator, rng):
    x = torch.from_numpy(rng.standard_normal(operator.shape))
    y = torch.from_numpy(rng.standard_normal(operator.apply(x).shape))
    torch.testing.assert_close((operator.apply(x) * y).sum(), (x * operator.adjoint(y)).sum())


@pytest.mark.parametrize("size", [(3, 3), (4, 5), (1, 6), (11, 2)])
def test_convolution_matches_scipy(rng, size):
    x, kernel = rng.random((8, 10)), rng.random(size)
    actual = Convolution(torch.from_numpy(kernel), x.shape).apply(torch.from_numpy(x))
    np.testing.assert_allclose(actual, ndimage.convolve(x, kernel, mode="reflect"))


@pytest.mark.parametrize("operator", ["dense", "fast"])
@pytest.mark.parametrize(("block", "rate"), [(8, 0.5), (7, 0.3), (6, 1.0)])
def test_ormm_rows_are_orthonormal(image, operator, block, rate):
    task = sr.Ormm(block=block, rate=rate, operator=operator)
    a = build_problem(sr.simulate(image, task)).operator
    torch.testing.assert_close(
        a.apply(a.to_dense())[0], torch.eye(task.row_count), atol=1e-5, rtol=0
    )
    torch.testing.assert_close(a.adjoint(torch.eye(task.row_count)[None]), a.to_dense())


@pytest.mark.parametrize("is_complex", [False, True])
def test_multilook_simulation_has_expected_power(is_complex):
    y = sr.simulate(np.full((64, 64), 0.5), sr.Ormm(complex=is_complex, sigma_z=0.3))["y"]
    assert np.mean(abs(y) ** 2) == pytest.approx(0.5**2 + 0.3**2, rel=0.02)
    assert np.iscomplexobj(y) == is_complex

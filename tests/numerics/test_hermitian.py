"""Algebra on Hermitian matrices that are stored as real planes."""

import numpy as np
import pytest
import torch

from speckle_runner.numerics import hermitian
from speckle_runner.numerics.hermitian_layout import compute_quadratic_forms, to_matrices, to_planes
from speckle_runner.tasks.polsar.simulation import draw_looks


@pytest.mark.parametrize("size", [2, 3, 4])
def test_plane_algebra_agrees_with_lapack(size, rng):
    first, second = draw_looks(np.broadcast_to(np.eye(size), (2, 5, 6, size, size)), 9, rng)
    inverse, log_determinant = hermitian.invert_hermitian(torch.from_numpy(to_planes(first)))
    product = hermitian.compute_plane_dot(inverse, torch.from_numpy(to_planes(second)))
    np.testing.assert_allclose(
        product, np.linalg.trace(np.linalg.solve(first, second)).real, rtol=1e-4
    )
    np.testing.assert_allclose(log_determinant, np.linalg.slogdet(first)[1], atol=1e-4)
    np.testing.assert_allclose(to_matrices(to_planes(first)), first, atol=1e-6)
    vector = rng.standard_normal((size, 2)).view(complex)[:, 0]
    expected = (vector.conj() @ first @ vector).real
    np.testing.assert_allclose(
        compute_quadratic_forms(to_planes(first), vector[None])[0], expected, rtol=1e-4
    )

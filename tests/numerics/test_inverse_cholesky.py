"""The batched inverse Cholesky factor."""

import pytest
import torch

from speckle_runner.numerics import dense
from speckle_runner.numerics.dense import compute_inverse_cholesky_
from tests.support.multilook import draw_normal


def test_inverse_cholesky_returns_nan_only_for_indefinite_matrix():
    matrices = torch.eye(150).repeat(2, 1, 1) * 4
    matrices[1, 100, 100] = -1
    inverse = compute_inverse_cholesky_(matrices)
    torch.testing.assert_close(inverse[0], torch.eye(150) / 2)
    assert inverse[1].isnan().any()


@pytest.mark.parametrize("has_fast_mkl", [False, True])
def test_inverse_cholesky_whitens_large_matrices(rng, monkeypatch, has_fast_mkl):
    monkeypatch.setattr(dense, "has_fast_mkl", lambda: has_fast_mkl)
    factor = torch.tensor(draw_normal(rng, 2, 401, 900)).float()
    c = compute_inverse_cholesky_(factor @ factor.mT) @ factor
    torch.testing.assert_close(c @ c.mT, torch.eye(401).expand(2, -1, -1), atol=1e-4, rtol=0)

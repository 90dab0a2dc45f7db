import pytest
import torch

import speckle_runner as sr
from speckle_runner.models.gamma import GammaProblem
from speckle_runner.models.noise import Noise
from speckle_runner.solvers.registry import solve

CPU = torch.device("cpu")


@pytest.mark.parametrize("solver", [sr.Learned(), sr.Lee(), sr.BcdLog(), sr.Bcd()])
def test_gamma_solver_treats_constant_noise_maps_as_scalars(image, rng, solver):
    f = torch.from_numpy((0.1 + image) * rng.gamma(4, 0.25, image.shape))
    noise_maps = Noise(torch.full_like(f, 4), (torch.zeros_like(f), 0.0))
    with_maps, with_scalars = (
        list(solve(GammaProblem(f, noise).to(CPU), solver, torch.Generator()))[-1].estimate
        for noise in (noise_maps, 4)
    )
    torch.testing.assert_close(with_maps, with_scalars, rtol=1e-4, atol=0)

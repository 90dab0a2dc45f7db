"""The history, iterates and layers that a run stores besides its estimate."""

import numpy as np
import pytest
import torch

from speckle_runner.models.problem import Layer
from speckle_runner.solvers.gamma import lee

LEE_INPUT = "task=sar solver=lee task.domain=amplitude input=s.npy"


@pytest.fixture
def use_small_tiles(set_tile_size):
    set_tile_size(48, tiles_per_window=2)


@pytest.fixture
def add_layers_to_lee(monkeypatch):
    original_solve = lee.solve

    def solve_with_layers(*arguments):
        (step,) = original_solve(*arguments)
        u = step.estimate
        bounds = Layer(torch.stack([u / 4, 4 * u]), is_like_estimate=True)
        yield step._replace(layers={"bounds": bounds, "power": Layer(u)})

    monkeypatch.setattr(lee, "solve", solve_with_layers)


def assert_layers_match_estimate(result):
    amplitude = result.load_array("s")
    bounds = np.load(result.output_directory / "bounds/s.npy")
    power = np.load(result.output_directory / "power/s.npy")
    np.testing.assert_allclose(bounds, [amplitude / 2, 2 * amplitude], rtol=1e-5)
    np.testing.assert_allclose(power, amplitude**2, rtol=1e-5)


@pytest.mark.usefixtures("use_small_tiles")
def test_tiled_simulation_records_history_and_iterates(run_cli):
    command_line = "task=sar solver=bcd_log solver.vartheta=2 crop=[0,0,200,120]"
    tiled, untiled = run_cli(command_line), run_cli(f"{command_line} save_iterates=[2]")
    assert len(tiled.history) > 2
    assert tiled.history.psnr.iloc[-1] == pytest.approx(tiled.metrics.psnr[0], abs=1e-4)
    assert tiled.metrics.psnr[0] == pytest.approx(untiled.metrics.psnr[0], abs=0.05)
    assert np.load(untiled.output_directory / "iterates/camera_t2.npy").shape == (120, 200)


@pytest.mark.usefixtures("use_small_tiles", "add_layers_to_lee")
def test_layers_are_stored_for_every_band_and_tile(run_cli, rng):
    amplitude = np.sqrt(rng.gamma(4, 0.25, (2, 40, 240)))
    amplitude[..., :100] = np.nan
    np.save("s.npy", amplitude)
    assert_layers_match_estimate(run_cli(LEE_INPUT))


@pytest.mark.usefixtures("add_layers_to_lee", "disable_charts")
def test_layers_of_oversampled_scene_are_upsampled(run_cli, rng):
    np.save("s.npy", np.kron(np.sqrt(rng.gamma(4, 0.25, (48, 48))), np.ones((2, 2))))
    result = run_cli(LEE_INPUT)
    assert result.metrics.oversampling[0] == 2
    assert_layers_match_estimate(result)

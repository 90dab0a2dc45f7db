"""Simulations, files and arrays run through the same pipeline."""

from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from speckle_runner.io.arrays.source import ArrayLayout, ArraySink
from speckle_runner.io.source import Patch
from speckle_runner.models.gamma import GammaProblem
from speckle_runner.models.problem import Step
from speckle_runner.runner.pipeline import Pipeline
from speckle_runner.settings.base import SolverSettings
from speckle_runner.tasks.case import Case
from speckle_runner.tasks.scene import BandGroup, DerivedBand, Scene


@pytest.mark.parametrize(
    ("simulation_overrides", "input_overrides"),
    [
        ("task=ormm task.block=16", "task=multilook"),
        ("task=ormm task.block=64 task.complex=true", "task=multilook"),
        ("task=grmm task.block=8 task.sigma_z=0.1", "task=multilook"),
        ("task=brmm task.block=16", "task=multilook"),
        ("task=holography task.aperture=0.8 task.L=4", "task=holography"),
        ("task=sar", "task=sar task.L=1 task.domain=amplitude"),
        ("task=sar task.L=2 task.bandwidth=0.5", "task=sar task.L=2 task.domain=amplitude"),
        ("task=sar task.L=4 task.domain=db task.scale=0.1 task.window=[4,4,40,50]", None),
        ("task=sar task.L=4 task.domain=intensity solver=bcd_log", None),
        ("task=inpainting task.L=3 task.peak=9 task.domain=amplitude", None),
        ("task=deblur task.L=10", None),
        ("task=signal task.L=10", None),
    ],
)
def test_saved_measurements_reproduce_simulation_scores(
    run_cli, image, save_png, simulation_overrides, input_overrides
):
    image[:, 20:30] = 0
    save_png("banded.png", image)
    simulated = run_cli(f"{simulation_overrides} images=banded.png save_measurements=true")
    paths = f"input={simulated.output_directory}/measurements reference=banded.png"
    measured = run_cli(f"{input_overrides or simulation_overrides} {paths}")
    assert (simulated.exit_code, measured.exit_code) == (0, 0)
    for metric in ("psnr", "ssim"):
        assert measured.metrics[metric][0] == pytest.approx(simulated.metrics[metric][0], abs=1e-4)


@dataclass
class SwapChannels(SolverSettings):
    halo = 2

    def solve(self, problem, generator):
        yield Step(1, problem.f.flip(0))


def test_pipeline_solves_channels_jointly_and_computes_derived_bands(rng, set_tile_size):
    set_tile_size(8, tiles_per_window=4)
    f, result, read_widths = rng.uniform(1, 2, (2, 30, 100)), np.zeros((3, 30, 100)), []

    def read_window(window):
        read_widths.append(window.shape[1])
        return Patch(f[(..., *window)])

    def build_case(values):
        return Case(GammaProblem(torch.from_numpy(values), 1), values.shape, lambda: values)

    ratio = DerivedBand(2, lambda _, first, second: first / second, input_bands=[0, 1])
    group = BandGroup([0, 1], read_window, build_case)
    scene = Scene(f.shape, [group], nullcontext, derived_bands=[ratio], is_tiled=True)
    sink = ArraySink(ArrayLayout(result.shape), lambda: result)
    Pipeline(scene, SwapChannels(), torch.device("cpu"), 0).run(sink)
    np.testing.assert_allclose(result, [f[1], f[0], f[1] / f[0]], rtol=1e-6)
    assert max(read_widths) == 2 * 8 + 2 * SwapChannels.halo

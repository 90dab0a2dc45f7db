"""The problems of the GPU check: every task and solver, and each device-specific code path."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, override

import numpy as np
import torch
from torch import Tensor, nn

import speckle_runner as sr
from speckle_runner.settings.base import SolverSettings, TaskSettings
from speckle_runner.settings.run import BUILT_IN_SOLVERS
from speckle_runner.studies.api_calls import simulate_measurements

SIDE = 256
# Large enough for several tiles on a GPU.
SCENE_SIDE = 4608
INTERVALS = MappingProxyType({"uncertainty": True})
# The plain method of each model, which is timed beside the other solvers.
BASELINE_SOLVERS = {
    "multilook": "average",
    "sar": "lee",
    "series": "quegan",
    "polsar": "boxcar",
    "insar": "boxcar",
}


class CheckCase(NamedTuple):
    """One row of the GPU check."""

    task: TaskSettings
    solver: SolverSettings
    variant: str = ""
    """What distinguishes this case from the task and the solver with their defaults."""
    side: int = SIDE
    options: Mapping[str, object] = MappingProxyType({})
    """Keywords of the API function."""
    simulate: Callable[[TaskSettings, int], Any] = simulate_measurements
    has_tensor_input: bool = False
    """Whether the measurements are passed as a tensor on the device."""

    @property
    def name(self) -> str:
        """The task, the solver and the variant, which `--only` matches."""
        return f"{self.task.name} {self.solver.name} {self.variant}".strip()


class _BoxDenoiser(nn.Module):
    """A user's Gaussian denoiser, whose weights are on the CPU."""

    def __init__(self) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(1, 1, 5, padding=2, padding_mode="reflect", bias=False)
        nn.init.constant_(self.convolution.weight, 1 / 25)

    @override
    def forward(self, image: Tensor, sigma: float) -> Tensor:
        return torch.lerp(image, self.convolution(image), 0.9)


def list_cases() -> list[CheckCase]:
    """Return all cases. DIP is last, because a failed CUDA graph could affect later ones."""
    ormm, sar, series = sr.Ormm(), sr.Sar(), sr.Series(dates=6)
    fixed_bcd: dict[str, Any] = {"T": 5, "vartheta": 1}
    dip_tasks = {"25 %": sr.Ormm(rate=0.25), "50 %": ormm, "": sr.Brmm()}
    return [
        *_list_solver_cases(ormm, excluded=("rms", "dipm2", "dipm3")),
        CheckCase(sr.Ormm(rate=1, block=16), sr.Rms(), "100 %"),
        CheckCase(sr.Ormm(complex=True), sr.Auto(), "complex, intervals", options=INTERVALS),
        CheckCase(sr.Ormm(block=128), sr.Auto(), "matrix-free"),
        CheckCase(ormm, sr.Auto(prior="tv"), "TV prior"),
        CheckCase(sr.Grmm(rate=0.25), sr.Auto()),
        CheckCase(sr.Grmm(block=8, complex=True, sigma_z=0.1), sr.Em(), "additive noise"),
        CheckCase(sr.Brmm(), sr.Auto()),
        CheckCase(sr.Holography(), sr.Auto(), "intervals", options=INTERVALS),
        CheckCase(sr.Holography(aperture=0.7, sigma_z=0.05), sr.Auto(), "additive noise"),
        *_list_solver_cases(sar, excluded=("bcd",)),
        CheckCase(sar, sr.Bcd(**fixed_bcd), "T = 5"),
        CheckCase(sar, sr.BcdLog(samples=20, **fixed_bcd), "T = 5, sampled", 64),
        CheckCase(sr.Sar(bandwidth=0.4), sr.Learned(), "oversampled, intervals", options=INTERVALS),
        CheckCase(sar, sr.Learned(), "tensor input", has_tensor_input=True),
        CheckCase(sar, sr.Learned(prior=sr.GaussianPrior(_BoxDenoiser())), "user's network"),
        CheckCase(sar, sr.Learned(), "volume", options={"volume": True}, simulate=_simulate_volume),
        *_list_solver_cases(series),
        CheckCase(series, sr.Temporal(), "intervals", options=INTERVALS),
        *_list_solver_cases(sr.Polsar()),
        *_list_solver_cases(sr.Insar()),
        CheckCase(sr.Insar(dates=6), sr.Fringe(), "stack"),
        CheckCase(sr.Inpainting(), sr.Learned()),
        CheckCase(sr.Inpainting(), sr.Bcd(u_step="priorconditioned", **fixed_bcd), "T = 5", 64),
        CheckCase(sr.Deblur(), sr.Learned()),
        CheckCase(sr.Deblur(), sr.Bcd(u_step="gradient", **fixed_bcd), "T = 5", 64),
        CheckCase(sr.Signal(), sr.BcdLog()),
        CheckCase(ormm, sr.Auto(), "large", 1024),
        CheckCase(sr.Sar(L=4), sr.Learned(), "large", SCENE_SIDE),
        CheckCase(series, sr.Temporal(), "large", 768),
        CheckCase(ormm, sr.DipM2(T=3), "T = 3"),
        CheckCase(sr.Holography(), sr.DipM3(T=2), "T = 2"),
        *(
            CheckCase(task, sr.DipM3(T=5), ", ".join(filter(None, [label, "T = 5"])))
            for label, task in dip_tasks.items()
        ),
    ]


def _list_solver_cases(task: TaskSettings, excluded: tuple[str, ...] = ()) -> list[CheckCase]:
    return [
        CheckCase(task, solver_class())
        for name, solver_class in BUILT_IN_SOLVERS.items()
        if task.model in solver_class.models and name not in excluded
    ]


def _simulate_volume(task: TaskSettings, side: int) -> np.ndarray:
    return np.asarray(simulate_measurements(sr.Series(dates=6), side))

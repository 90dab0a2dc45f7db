"""Local minima of the poster's deblurring objective, reached from two initial points.

The descent from the ground truth is a diagnostic, not a reconstruction. It shows whether a
minimum with sharp edges exists, and whether its objective is lower than the smooth minimum's.
"""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import cast

import torch

from speckle_runner.datasets.builtin import load_phantom
from speckle_runner.models.gamma import GammaProblem
from speckle_runner.priors.hyperprior import Hyperprior
from speckle_runner.runner.metrics.full_reference import compute_psnr
from speckle_runner.settings.run import RunSettings
from speckle_runner.settings.solvers import Bcd
from speckle_runner.settings.tasks import Intensity
from speckle_runner.solvers.gamma.bcd_model import HierarchicalModel
from speckle_runner.tasks.registry import simulate

# The poster's ϑ is misprinted. The first of these values smooths all edges; the last keeps them.
VARTHETAS = (1.0, 0.1, 0.01, 0.001)


def compare_initializations(settings: RunSettings) -> Iterator[dict[str, object]]:
    """Yield a row for each ϑ and initial point, on simulated measurements of the phantom."""
    solver, peak = cast(Bcd, settings.solver), cast(Intensity, settings.task).peak
    ground_truth = load_phantom()
    problem = (
        simulate(settings.task, ground_truth, settings.seed).build_scene().build_full_case().problem
    )
    model = HierarchicalModel(cast(GammaProblem, problem), solver)
    starts = {
        "data": model.compute_initial_point(),
        "truth": torch.from_numpy(peak * ground_truth / model.scale).double(),
    }
    for vartheta in VARTHETAS:
        prior = Hyperprior(solver.r, solver.effective_beta, vartheta)
        for name, start in starts.items():
            (last,) = deque(islice(model.run_descent(prior, start, solver.tol), solver.T), 1)
            estimate = model.compute_estimate(last.x, keep_mean=False).numpy() / peak
            yield {
                "solver.vartheta": vartheta,
                "start": name,
                "objective at the start": model.evaluate_objective(prior, start),
                "at the end": float(last.objective),
                "psnr": compute_psnr(estimate, ground_truth),
            }

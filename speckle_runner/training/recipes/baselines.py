"""Training of the paper's baselines on simulated measurements, over random draws of A."""

from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from speckle_runner.models.multilook.backprojection import compute_mean_backprojection
from speckle_runner.models.multilook.problem import MultilookProblem
from speckle_runner.networks.dncnn import DnCnn
from speckle_runner.networks.istanet import Stage
from speckle_runner.settings.tasks import SimulatedMultilook
from speckle_runner.settings.training import TrainingSettings
from speckle_runner.solvers.multilook.baselines import (
    build_network,
    build_scaled_gradient,
    generate_estimates,
)
from speckle_runner.tasks.multilook.task import simulate
from speckle_runner.training.data.corpus import sample_positive_crops
from speckle_runner.training.data.crop_sampler import RandomCropSampler

BATCHES_PER_MATRIX = 25
SYMMETRY_WEIGHT = 0.01
VALIDATION_SIZE, VALIDATION_COUNT = 128, 6


class Batch(NamedTuple):
    """Tensors have shape (batch, 1, crop, crop), in the unit of the reduced problem."""

    problem: MultilookProblem
    """The measurements of all crops, stacked vertically into one image."""
    initial_estimate: Tensor
    ground_truth: Tensor


class BaselineRecipe:
    """Trains DnCNN or an ISTANet for one setting of a simulated multilook task."""

    def __init__(
        self,
        images: list[Tensor],
        validation: list[Tensor],
        task: SimulatedMultilook,
        settings: TrainingSettings,
    ) -> None:
        self.task, self.settings, self.device = task, settings, images[0].device
        self.network = build_network(settings.network, self.device, None)
        # Solvers normalise each image to a mean power of 1.
        self.sampler = RandomCropSampler(
            [image / image.square().mean().sqrt().clamp_min(1e-3) for image in images]
        )
        size = max(VALIDATION_SIZE, task.block)
        self.validation = [image[:size, :size] for image in validation[:VALIDATION_COUNT]]

    def iter_batches(self) -> Iterator[Batch]:
        """Yield batches indefinitely, with a new A every `BATCHES_PER_MATRIX`."""
        while True:
            seed = int(torch.randint(2**31, ()))
            rng = np.random.default_rng([seed, 1])
            for _ in range(BATCHES_PER_MATRIX):
                crops = sample_positive_crops(
                    self.sampler, self.settings.batch_size, self.settings.crop
                )
                problem = self._simulate_problem(crops.flatten(0, 2), rng, seed)
                initial = problem.grid.canvas(compute_mean_backprojection(problem)).view_as(crops)
                yield Batch(problem, initial, crops / problem.reduced.unit)

    def compute_loss(self, batch: Batch) -> Tensor:
        """Compute the squared error of the output or, for ISTANet-M²+, of α_t x_t at each stage."""
        problem, initial, ground_truth = batch
        if isinstance(self.network, DnCnn):
            return mse_loss(self.network(initial), ground_truth)
        stages = self.network.iter_stages(initial, build_scaled_gradient(problem))
        stage_inputs, stage_outputs = zip(*stages, strict=True)
        error = mse_loss(stage_outputs[-1], ground_truth)
        if self.settings.network == "istanet_plus":
            pairs = zip(self.network.alphas, stage_outputs, strict=True)
            error = torch.stack([mse_loss(alpha * x, ground_truth) for alpha, x in pairs]).mean()
        # One random stage estimates the sum of all symmetry losses, at a ninth of the cost.
        index = int(torch.randint(len(stage_inputs), ()))
        stage, r = cast(Stage, self.network.stages[index]), stage_inputs[index].detach()
        asymmetry = len(stage_inputs) * mse_loss(
            stage.invert_transform(stage.apply_transform(r)), r
        )
        return error + SYMMETRY_WEIGHT * asymmetry

    def compute_validation_scores(self) -> dict[str, float]:
        """Compute the mean PSNR on the validation images."""
        errors, rng = [], np.random.default_rng(0)
        for image in self.validation:
            problem = self._simulate_problem(image, rng, seed=0)
            *_, x = generate_estimates(self.network, problem)
            x = x[0, 0, : image.shape[0], : image.shape[1]] * problem.reduced.unit
            errors.append(mse_loss(x.clamp(0, 1), image))
        return {"psnr": float(-10 * torch.stack(errors).log10().mean())}

    def _simulate_problem(
        self, image: Tensor, rng: np.random.Generator, seed: int
    ) -> MultilookProblem:
        case = simulate(self.task, image.cpu().numpy(), rng, seed)
        return cast(MultilookProblem, case.problem).to(self.device)

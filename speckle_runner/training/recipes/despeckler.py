"""The despeckler's training examples, loss and validation."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.models.intervals import INTERVAL_FACTOR
from speckle_runner.models.noise import Noise
from speckle_runner.models.speckle import draw_gamma_noise
from speckle_runner.networks.despeckler import Despeckler
from speckle_runner.networks.loading import read_despeckler
from speckle_runner.networks.noise_maps import estimate_noise_maps
from speckle_runner.numerics.filters import apply_binomial_filter
from speckle_runner.priors.base import DenoiserInput
from speckle_runner.settings.training import TrainingSettings
from speckle_runner.training.data.blur import draw_deblurring_examples
from speckle_runner.training.data.corpus import MIN_GREY_LEVEL, Corpus
from speckle_runner.training.data.degradations import (
    Examples,
    add_nodata_regions,
    apply_speckle,
    simulate_holograms,
    simulate_message_passing,
)
from speckle_runner.training.data.mixture import (
    BATCHES_PER_POOL,
    MixtureComponent,
    concatenate_examples,
    draw_pool,
    iter_shuffled_batches,
    list_sensor_components,
)
from speckle_runner.training.data.random_fields import compute_spatial_mean, draw_bernoulli
from speckle_runner.training.data.scenes import (
    RADAR_EXPONENT,
    add_dark_background,
    draw_fine_grained_scenes,
    draw_photographs,
    draw_piecewise_constant_scenes,
    draw_sea_scenes,
    draw_textured_scenes,
)
from speckle_runner.training.data.speckle import (
    draw_coherent_speckle,
    draw_pixelwise_speckle,
    draw_resampled_speckle,
    draw_white_speckle,
)

SENSOR_WEIGHT = 0.56
# The probabilities that a sensor example has exact noise maps, or exact looks (as with `task.L`).
EXACT_NOISE_PROBABILITY, EXACT_LOOKS_PROBABILITY = 0.15, 0.25
# The weight of the divergence; the deviance gets the remainder.
PHOTOGRAPH_WEIGHT, RADAR_WEIGHT = 0.92, 0.15
# The auxiliary terms have small weights, so that the main terms determine the quality.
BIAS_WEIGHT, RADAR_BIAS_WEIGHT, SPREAD_WEIGHT = 0.008, 0.02, 0.05
INTERVAL_COVERAGE = 0.9
# Without this limit, one missed bright target would dominate the gradient of its batch.
MAX_RELATIVE_GRADIENT_NORM = 4.0
# The mean of a gradient over blocks of this size has the largest effect on the weights.
GRADIENT_BLOCK_SIZE = 16
# Point targets are too rare to affect a mean, so pixels above this contrast get an extra weight.
POINT_TARGET_CONTRAST, POINT_DEVIANCE_WEIGHT, POINT_INTERVAL_WEIGHT = 50.0, 10.0, 150.0
# For each validation score: the looks, the noise floor over the mean, and the valid fraction.
VALIDATION_CASES = {
    "psnr_one_look": (1.0, 0, 1),
    "psnr_four_looks": (4.0, 0, 1),
    "psnr_floor": (25.0, 1, 1),
    "psnr_holes": (40.0, 0, 0.7),
}


class DespecklerRecipe:
    """Draws pools of examples, one component at a time, and shuffles them into batches."""

    def __init__(
        self,
        network: Despeckler,
        corpus: Corpus,
        validation: list[Tensor],
        settings: TrainingSettings,
    ) -> None:
        self.network, self.corpus, self.validation = network, corpus, validation
        self.batch_size, self.crop = settings.batch_size, settings.crop
        device = corpus.photographs.device
        self._autocast = partial(torch.autocast, device.type, torch.bfloat16, settings.bfloat16)
        # The teacher stays in training mode, where its output does not depend on the batch.
        path = settings.teacher_path
        self.teacher = read_despeckler(path).to(device).requires_grad_(False) if path else None

    def iter_batches(self) -> Iterator[Examples]:
        """Yield batches indefinitely."""
        pool_size = BATCHES_PER_POOL * self.batch_size
        sensor_components = list_sensor_components(self.corpus, self.crop)
        other_components = self._list_solver_components() + self._list_scene_components()
        while True:
            with torch.no_grad():
                sensor_pool = draw_pool(sensor_components, round(SENSOR_WEIGHT * pool_size))
                sensor_pool = self._use_estimated_noise(add_nodata_regions(sensor_pool))
                pool = concatenate_examples([sensor_pool, draw_pool(other_components, pool_size)])
            yield from iter_shuffled_batches(pool, self.batch_size)

    def compute_loss(self, batch: Examples) -> Tensor:
        """Sum the logs of two divergences that are minimal at the posterior mean.

        The logarithm weights easy and hard examples equally. A small constant inside it, which
        decreases with the looks, keeps a flat crop from dominating.
        """
        is_radar = batch.exponent[..., :1, :1] == RADAR_EXPONENT
        intensity = (batch.measured + batch.noise_floor).clamp_min(1e-20)
        inputs = DenoiserInput(intensity, batch.noise, batch.update)
        estimate, spread = self.network(inputs)
        target = batch.ground_truth
        is_supported = (
            apply_binomial_filter(apply_binomial_filter((~intensity.isnan()).float()), 2) > 0
        )
        estimate = torch.where(is_supported, estimate, target).clamp_min(1e-20)
        estimate = _clip_example_gradients(estimate.log()).exp()
        noise_level = compute_spatial_mean(batch.looks**-0.55)
        is_point = is_radar & _detect_point_targets(target)

        errors = _compute_divergences(estimate, target, batch, is_radar, is_point)
        if self.teacher:
            # The teacher approximates the posterior mean, so the gradient towards it has the same
            # expectation as that towards the ground truth, and far less variance.
            posterior_mean = self.teacher(inputs).estimate.clamp_min(1e-20)
            posterior_mean = torch.where(is_supported, posterior_mean, target)
            surrogate = _compute_divergences(estimate, posterior_mean, batch, is_radar, is_point)
            errors = errors.detach() + (surrogate - surrogate.detach())
        divergence, deviance = errors.unbind()

        weight = torch.where(is_radar, RADAR_WEIGHT, PHOTOGRAPH_WEIGHT)
        loss = weight * (divergence + 1e-3 * noise_level).log()
        loss += (1 - weight) * (deviance + 3.5e-3 * noise_level).log()
        loss += _compute_bias_penalty(estimate, batch, is_radar)
        if spread is not None:
            # The reference of a real acquisition is too noisy to calibrate intervals.
            weights = (1 + POINT_INTERVAL_WEIGHT * is_point) * is_supported * (1 - batch.is_real)
            interval_loss = _compute_interval_loss(estimate.detach(), spread, batch.ground_truth)
            loss += SPREAD_WEIGHT * compute_spatial_mean(weights * interval_loss)
        return loss.mean()

    def compute_validation_scores(self) -> dict[str, float]:
        """Compute the mean PSNR on the validation images for each of `VALIDATION_CASES`."""
        scores = {}
        for name, (looks, floor_ratio, valid_fraction) in VALIDATION_CASES.items():
            errors = []
            for image in self.validation:
                clean = image[None, None].clamp_min(MIN_GREY_LEVEL).square()
                noise_floor = floor_ratio * clean.mean()
                noisy = (clean + noise_floor) * draw_gamma_noise(clean.new_tensor(looks), clean)
                noisy[torch.rand_like(clean) > valid_fraction] = torch.nan
                estimate, _ = self.network(DenoiserInput(noisy, Noise(looks, floor=noise_floor)))
                errors.append((estimate.sqrt().clamp_max(1) - image).square().mean())
            scores[name] = float(-10 * torch.stack(errors).log10().mean())
        return scores

    def _list_solver_components(self) -> list[MixtureComponent]:
        """List the inputs that solvers pass to their prior, with exact noise maps."""
        photographs = partial(draw_photographs, self.corpus, size=self.crop)
        textured = partial(draw_textured_scenes, self.corpus, size=self.crop)
        fine_grained = partial(draw_fine_grained_scenes, self.corpus, size=self.crop)
        deblurring = partial(draw_deblurring_examples, self.corpus, self._despeckle, size=self.crop)
        multilook = partial(draw_white_speckle, looks_range=(4, 60))
        # The speckle of a series' temporal mean.
        white_mean = partial(draw_white_speckle, looks_range=(12, 300))
        resampled_mean = partial(draw_resampled_speckle, looks_range=(12, 300))
        return [
            MixtureComponent(0.16, lambda n: simulate_message_passing(photographs(n))),
            MixtureComponent(
                0.02, lambda n: simulate_message_passing(add_dark_background(textured(n)))
            ),
            MixtureComponent(0.04, lambda n: apply_speckle(photographs(n), multilook)),
            MixtureComponent(
                0.05, lambda n: simulate_holograms(photographs(n, amplitude_probability=0.25))
            ),
            MixtureComponent(0.02, lambda n: simulate_holograms(add_dark_background(textured(n)))),
            MixtureComponent(0.09, deblurring),
            MixtureComponent(0.025, lambda n: apply_speckle(fine_grained(n), white_mean)),
            MixtureComponent(0.015, lambda n: apply_speckle(fine_grained(n), resampled_mean)),
        ]

    def _list_scene_components(self) -> list[MixtureComponent]:
        """List the extremes: piecewise constant scenes, sea, and white texture with exact looks."""
        sea = partial(draw_sea_scenes, size=self.crop)
        constant = partial(draw_piecewise_constant_scenes, size=self.crop)
        estimate_noise = self._use_estimated_noise
        textured = partial(draw_textured_scenes, self.corpus, size=self.crop, are_looks_known=True)
        white = partial(draw_white_speckle, looks_range=(1, 200))
        pixelwise = partial(draw_pixelwise_speckle, looks_range=(1, 200))
        return [
            MixtureComponent(
                0.04, lambda n: estimate_noise(apply_speckle(constant(n), draw_pixelwise_speckle))
            ),
            MixtureComponent(0.02, lambda n: estimate_noise(apply_speckle(constant(n), pixelwise))),
            MixtureComponent(
                0.02, lambda n: estimate_noise(apply_speckle(constant(n), draw_coherent_speckle))
            ),
            MixtureComponent(
                0.07,
                lambda n: estimate_noise(
                    apply_speckle(textured(n), white), exact_looks_probability=1
                ),
            ),
            MixtureComponent(0.03, lambda n: apply_speckle(textured(n), pixelwise)),
            MixtureComponent(
                0.08, lambda n: estimate_noise(apply_speckle(sea(n), draw_coherent_speckle))
            ),
        ]

    def _use_estimated_noise(
        self, examples: Examples, exact_looks_probability: float = EXACT_LOOKS_PROBABILITY
    ) -> Examples:
        """Replace most noise maps with the estimator's, so that training includes its errors."""
        count, is_simulated = len(examples.measured), examples.is_real == 0
        with self._autocast():
            looks, (rows, columns), noise_floor = estimate_noise_maps(examples.measured)
        is_exact = draw_bernoulli(count, EXACT_NOISE_PROBABILITY) & is_simulated
        has_exact_looks = is_exact | draw_bernoulli(count, exact_looks_probability) & is_simulated
        return examples._replace(
            looks=torch.where(has_exact_looks, examples.looks, looks),
            row_correlation=torch.where(is_exact, examples.row_correlation, rows),
            column_correlation=torch.where(is_exact, examples.column_correlation, columns),
            noise_floor=torch.where(is_exact, examples.noise_floor, noise_floor),
        )

    def _despeckle(self, inputs: DenoiserInput) -> Tensor:
        with self._autocast():
            estimate: Tensor = self.network(inputs).estimate
        return estimate


def _compute_divergences(
    estimate: Tensor, target: Tensor, batch: Examples, is_radar: Tensor, is_point: Tensor
) -> Tensor:
    """Stack each example's mean divergence and mean Gamma deviance from `target`."""
    # The generalised Kullback-Leibler divergence approximates the amplitude's squared error.
    kullback_leibler = (target * (target / estimate).log() - target + estimate) / 2
    divergence = torch.where(batch.exponent == 1, (target - estimate).square(), kullback_leibler)
    scale = torch.where(is_radar, compute_spatial_mean(batch.ground_truth), 1)

    offset = torch.where(is_radar, 0.1 * batch.noise_floor, batch.noise_floor + 1e-3)
    log_ratio = ((target + offset) / (estimate + offset)).log().clamp_max(12)
    deviance = (1 + POINT_DEVIANCE_WEIGHT * is_point) * (log_ratio.exp() - log_ratio - 1)
    return torch.stack([compute_spatial_mean(divergence) / scale, compute_spatial_mean(deviance)])


def _detect_point_targets(target: Tensor) -> Tensor:
    background = functional.avg_pool2d(target.log(), 8, ceil_mode=True)
    background = functional.interpolate(background, target.shape[-2:], mode="bilinear").exp()
    return target > POINT_TARGET_CONTRAST * background


def _compute_interval_loss(estimate: Tensor, spread: Tensor, ground_truth: Tensor) -> Tensor:
    """Compute the pinball loss, minimal where the interval's coverage is `INTERVAL_COVERAGE`.

    Unlike a Laplace likelihood, it stays calibrated for heavy-tailed errors, as at point targets.
    """
    log_error = (ground_truth / estimate).log().abs() + 1e-5
    excess = (log_error / (INTERVAL_FACTOR * spread)).log()
    return torch.maximum(INTERVAL_COVERAGE * excess, (INTERVAL_COVERAGE - 1) * excess)


def _compute_bias_penalty(estimate: Tensor, batch: Examples, is_radar: Tensor) -> Tensor:
    """Penalise an error in a crop's mean, which the logarithmic loss discounts at high contrast.

    A radar scene must keep its measured mean, which a few bright targets can dominate.
    """
    valid_mask = ~batch.measured.isnan()
    expected, actual = (
        compute_spatial_mean(torch.where(valid_mask, values + batch.noise_floor, 0)) + 1e-20
        for values in (torch.where(is_radar, batch.measured, batch.ground_truth), estimate)
    )
    penalty = torch.log1p(((actual / expected).log() / 0.03).square())
    return torch.where(is_radar, RADAR_BIAS_WEIGHT, BIAS_WEIGHT) * penalty


def _clip_example_gradients(images: Tensor) -> Tensor:
    """Limit each image's gradient norm to `MAX_RELATIVE_GRADIENT_NORM` times the batch's median."""

    def clip_gradient(gradient: Tensor) -> Tensor:
        block_means = functional.avg_pool2d(gradient, GRADIENT_BLOCK_SIZE, ceil_mode=True)
        energy = compute_spatial_mean(gradient.square()) + 4 * compute_spatial_mean(
            block_means.square()
        )
        norms = energy.sqrt().clamp_min(1e-20)
        return gradient * (MAX_RELATIVE_GRADIENT_NORM * norms.median() / norms).clamp_max(1)

    images.register_hook(clip_gradient)  # type: ignore[no-untyped-call]
    return images

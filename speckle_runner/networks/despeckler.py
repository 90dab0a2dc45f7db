"""The learned despeckler, which maps an intensity and its noise parameters to a reflectivity."""

from typing import NamedTuple, override

import torch
from torch import Tensor, nn
from torch.nn import functional

from speckle_runner.models.intervals import INTERVAL_FACTOR
from speckle_runner.models.noise import Noise, ScalarOrMap
from speckle_runner.networks.pixel_shuffle import shuffle_channels, unshuffle_planes
from speckle_runner.networks.unet import UNet
from speckle_runner.numerics.filters import compute_multiscale_means
from speckle_runner.numerics.tiling import DESPECKLER_HALO, NETWORK_STRIDE
from speckle_runner.priors.base import DenoiserInput, DenoiserOutput
from speckle_runner.runtime.devices import MIXED_PRECISION_MIN_PIXELS, use_mixed_precision

SCALE_COUNT = 4
# The network does not extrapolate beyond the looks that it was trained for.
MIN_TRAINED_LOOKS, MAX_TRAINED_LOOKS = 0.4, 2000.0
# Where s / v exceeds this ratio the noise floor is reduced, while the noise stays near Gaussian.
MAX_TOTAL_TO_SIGNAL_RATIO, MIN_GAUSSIAN_LOOKS = 5.0, 50.0
# Below a noise floor, v can be any small fraction of its estimate, so the log error is unbounded.
# The upper bound of an interval is limited to this multiple of the estimate, plus the floor.
MAX_INTERVAL_RATIO = 12.0
# The U-Net runs at half resolution, where each full-resolution channel becomes four.
INPUT_CHANNELS, OUTPUT_CHANNELS = 4 * (SCALE_COUNT + 5) + 4, 4 * (SCALE_COUNT + 4)


class DespecklerConfig(NamedTuple):
    """The architecture parameters that differ between weight files."""

    widths: tuple[int, ...] = (48, 96, 160)
    """The channels at a half, a quarter and an eighth of the resolution."""
    middle_blocks: int = 3
    floor_sharpening: float = 4.0
    """More looks resolve a fainter scene above the noise floor, and so need a sharper softplus."""
    predicts_spread: bool = True


class Despeckler(nn.Module):
    """Blends local means of the log intensity at five scales, and adds a correction.

    The U-Net that predicts the blend receives only differences of logs. The result is therefore
    exactly scale-equivariant and positive, and a bright scatterer barely affects its neighbours.
    """

    halo = DESPECKLER_HALO

    def __init__(self, config: DespecklerConfig | None = None) -> None:
        super().__init__()
        self.config = config or DespecklerConfig()
        self.unet = UNet(
            INPUT_CHANNELS, OUTPUT_CHANNELS, self.config.widths, self.config.middle_blocks
        )

    @override
    def forward(self, inputs: DenoiserInput) -> DenoiserOutput:
        s = inputs.intensity
        height, width = s.shape[-2:]
        if height % NETWORK_STRIDE or width % NETWORK_STRIDE:
            padded = self(inputs.pad_to_multiple(NETWORK_STRIDE))
            return DenoiserOutput(*(x[..., :height, :width] for x in padded if x is not None))
        if not self.training:
            inputs = _reduce_noise_floor(inputs)
            s = inputs.intensity
        looks = _to_4d_tensor(inputs.noise.looks, s).clamp(MIN_TRAINED_LOOKS, MAX_TRAINED_LOOKS)
        log_floor = _to_4d_tensor(inputs.noise.floor, s).clamp_min(torch.finfo(s.dtype).tiny).log()
        # Noise scales as looks ** -1/2 and scenes do not; this gain keeps both in a usable range.
        gain = looks.log().div_(3).exp_()
        # The fill value is masked later. NaN would spread to the gradients of valid pixels.
        missing_mask = s.isnan()
        s = s.masked_fill(missing_mask, 1)
        levels = _compute_log_levels(s, ~missing_mask, looks)
        inputs = inputs._replace(intensity=s, noise=inputs.noise._replace(looks=looks))
        features = _build_features(inputs, missing_mask, levels, log_floor, gain)
        is_large = s.numel() >= MIXED_PRECISION_MIN_PIXELS
        with use_mixed_precision(s.device, not self.training and is_large):
            predicted = shuffle_channels(self.unet(features)).to(s.dtype)
        correction, logits, log_spread = predicted[:, :1], predicted[:, 1:-1], predicted[:, -1:]

        log_total = _blend_levels(levels, log_floor, logits).addcdiv_(correction, gain)
        signal_fraction = 1 - (log_floor - log_total).clamp(-30, 1).exp_()
        sharpness = (self.config.floor_sharpening * looks).add_(100).sqrt_()
        # The clamp only prevents underflow to zero.
        rectified = functional.softplus((sharpness * signal_fraction).clamp_min(-20), threshold=9)
        estimate = log_total.exp() * rectified / sharpness
        if not self.config.predicts_spread:
            return DenoiserOutput(estimate)
        spread = (log_spread.clamp(-8, 8).exp_() / gain).mul_(0.3)
        if not self.training:
            max_ratio = MAX_INTERVAL_RATIO + log_floor.exp() / estimate
            spread = spread.minimum(max_ratio.log() / INTERVAL_FACTOR)
        return DenoiserOutput(estimate, spread)


def _reduce_noise_floor(inputs: DenoiserInput) -> DenoiserInput:
    """Express the same noise variance as fewer looks on a lower floor, if there are many looks.

    A faint scene on a high floor is a small difference of large numbers, where an error of 1 % in
    their sum would be most of the result.
    """
    s, (looks, correlation, noise_floor), update = inputs
    min_scale = (MIN_GAUSSIAN_LOOKS / _to_4d_tensor(looks, s).mean().item()) ** 0.5
    if min_scale >= 1:
        return inputs
    floor_fraction = (_to_4d_tensor(noise_floor, s).mean() / s.nanmean()).item()
    scale = max(MAX_TOTAL_TO_SIGNAL_RATIO * (1 - floor_fraction), min_scale)
    if not scale < 1:
        return inputs
    offset = noise_floor * min(1, (1 - scale) / floor_fraction)
    noise = Noise(looks * scale**2, correlation, noise_floor - offset)
    return DenoiserInput((s - offset).maximum(0.01 * s), noise, update)


def _build_features(
    inputs: DenoiserInput,
    missing_mask: Tensor,
    levels: list[Tensor],
    log_floor: Tensor,
    gain: Tensor,
) -> Tensor:
    """Build the U-Net's input at half resolution. The channels of format 1 come first."""
    s, (looks, correlation, noise_floor), update = inputs
    update = _to_4d_tensor(0.0 if update is None else update, s)
    log_features = [
        *(_compress_range((levels[0] - mean).mul_(gain)) for mean in levels[1:]),
        missing_mask.to(s.dtype),
        (log_floor - levels[-2]).clamp(-30, 1).exp_(),
        _compress_range(2 * update * gain).expand_as(s),
    ]
    is_deblurring = (update != 0).any((-2, -1), keepdim=True).to(s.dtype)
    rows, columns = (_decimate_map(_to_4d_tensor(rho, s)).clamp(0, 0.98) for rho in correlation)
    noise_features = [
        _decimate_map(_to_4d_tensor(looks, s)).log() / 2 - 1,
        -torch.log1p(-rows),
        -torch.log1p(-columns),
        is_deblurring,
    ]
    # Speckle has unit mean in intensity but not in log; a value clipped at the floor is biased.
    relative = (s * levels[2].neg().exp_()).clamp_max(8).sub_(1)
    clipping_indicator = (noise_floor / s).sub_(1).square().mul_(400).add_(1).reciprocal_()
    linear_features = [_compress_range(relative.mul_(gain)), clipping_indicator]
    # The four noise features become the 2 x 2 cells of one plane, and so four channels again.
    half_shape = (len(s), 1, s.shape[-2] // 2, s.shape[-1] // 2)
    noise_cells = torch.cat([feature.expand(half_shape) for feature in noise_features], 1)
    return unshuffle_planes(
        [
            *log_features,
            functional.pixel_shuffle(noise_cells, 2),
            *(feature.masked_fill(missing_mask, 0) for feature in linear_features),
        ]
    )


def _blend_levels(levels: list[Tensor], log_floor: Tensor, logits: Tensor) -> Tensor:
    """Average `levels` and the noise floor, with the softmax of `logits` as their weights."""
    *finer_levels, coarsest = levels
    *finer_weights, _, floor_weight = logits.softmax(1).chunk(len(levels) + 1, 1)
    # Where v is far below the noise floor, the floor is the best estimate of v + floor.
    offset = floor_weight * (log_floor - coarsest).clamp_min(-1)
    for weight, level in zip(finer_weights, finer_levels, strict=True):
        offset.addcmul_(weight, level - coarsest)
    return offset.add_(coarsest)


def _to_4d_tensor(value: ScalarOrMap, like: Tensor) -> Tensor:
    tensor = torch.as_tensor(value, dtype=like.dtype, device=like.device)
    return tensor[(None,) * (4 - tensor.ndim)]


def _decimate_map(values: Tensor) -> Tensor:
    return values[..., ::2, ::2]


def _compress_range(x: Tensor) -> Tensor:
    return x * x.abs().mul_(0.5).add_(1).rsqrt_()


def _compute_log_levels(intensity: Tensor, valid_mask: Tensor, looks: Tensor) -> list[Tensor]:
    """List the log intensity and its multiscale means, with missing pixels filled."""
    local_mean = compute_multiscale_means(intensity.log(), valid_mask, 1)[0].exp()
    # With few looks the logarithm has a long, uninformative lower tail, which the offset shortens.
    log_intensity = intensity.addcdiv(local_mean, looks.square().add_(1), value=0.5).log()
    means = compute_multiscale_means(log_intensity, valid_mask, SCALE_COUNT)
    return [torch.where(valid_mask, log_intensity, means[0]), *means]

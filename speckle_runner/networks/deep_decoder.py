"""The deep decoder of DIP-M³, with an explicit backward pass.

The paper's layer is: 1 x 1 convolution, ReLU, batch norm, bilinear upsampling. Batch norm is
affine and a 1 x 1 convolution commutes with upsampling, so here each batch norm is folded into the
next layer's weights, which then act on a quarter of the pixels. The network is so small that
autograd would cost more than its arithmetic.

Activations have the layout (channel, row, column, block), in which the convolution and the
upsampling of either axis are each one matrix product without a transposition.

A step allocates no memory, never synchronises with the device, and always runs the same kernels on
the same buffers, as a CUDA graph requires. The backward pass overwrites each activation with its
gradient.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from speckle_runner.numerics.adam import Adam
from speckle_runner.runtime.cuda_graph import StepRepeater
from speckle_runner.settings.solvers import DECODER_CHANNELS

CHANNELS = (*DECODER_CHANNELS, 1)
LATENT_SCALE = 0.1
BATCH_NORM_EPS = 1e-5
# Extra columns. One cache line keeps the rows aligned.
PADDING = 16


class _Upsampling:
    """Bilinear upsampling from the buffer `low` to `high`, both (channel, row, column, block)."""

    def __init__(self, low: Tensor, high: Tensor) -> None:
        (channel_count, low_side, _, block_count), high_side = low.shape, high.shape[1]
        identity = torch.eye(low_side, dtype=low.dtype, device=low.device)[None]
        matrix = functional.interpolate(identity, high_side, mode="linear", align_corners=True)[0].T
        wide = low.new_empty(channel_count, low_side, high_side, block_count)
        views = [(low.flatten(0, 1), wide.flatten(0, 1)), (wide.flatten(2), high.flatten(2))]
        self._forward_products = [(matrix.expand(len(x), -1, -1), x, y) for x, y in views]
        self._backward_products = [
            (matrices.mT, y, x) for matrices, x, y in reversed(self._forward_products)
        ]

    def forward(self) -> None:
        self._run_products(self._forward_products)

    def backward(self) -> None:
        self._run_products(self._backward_products)

    @staticmethod
    def _run_products(products: list[tuple[Tensor, Tensor, Tensor]]) -> None:
        for matrices, source, result in products:
            torch.bmm(matrices, source, out=result)


class _Layer:
    """ReLU, batch norm, 1 x 1 convolution and upsampling, from the buffer `x` to `y`.

    With c = relu(x) minus its mean over the P pixels, and norm² = Σ c² + P ε::

        gain = √P scale / norm        y = upsample(weight · [diag(gain), shift] · [c; 1])
    """

    def __init__(self, x: Tensor, y: Tensor, weight: Tensor) -> None:
        self._x, self._zero = x.flatten(1), x.new_zeros(())
        (inputs, pixels), outputs = self._x.shape, len(y)
        self._sqrt_pixels = pixels**0.5
        self._mean, self._norm = x.new_empty(inputs, 1), x.new_empty(inputs)

        # Constant rows let the products add the biases, and a constant column lets the norm add ε.
        padded = x.new_zeros(inputs + 1, pixels + PADDING)
        padded[inputs], padded[:, pixels] = 1, (pixels * BATCH_NORM_EPS) ** 0.5
        self._centred, self._with_ones = padded[:inputs, :pixels], padded[:, :pixels]
        self._with_eps = padded[:inputs]
        self._mixed_and_constant = x.new_full((outputs + 1, pixels), -1 / pixels)
        self._mixed = self._mixed_and_constant[:outputs]
        self._upsampling = _Upsampling(self._mixed.view(outputs, *x.shape[1:]), y)

        self._affine = x.new_zeros(inputs + 1, inputs)
        self._gain, shift, scale = self._affine.diagonal(), self._affine[inputs], x.new_ones(inputs)
        self.parameters = (weight, scale, shift)

        # Two extra rows of these matrices hold the gradients through the batch mean and norm.
        affine_grads, folded = x.new_empty(inputs + 2, inputs), x.new_empty(outputs + 2, inputs + 1)
        self._affine_grad, self._gain_grad = affine_grads[: inputs + 1], affine_grads.diagonal()
        self._batch_grads, self._norm_grad = affine_grads[inputs:], affine_grads[-1]
        self._folded, self._folded_grad = folded[:outputs], x.new_empty(outputs, inputs + 1)
        self._batch_terms, self._factor = folded[outputs:, :inputs], folded[-1, :inputs, None]
        self._folded_and_offset = folded[: outputs + 1, :inputs].T
        self.gradients = (torch.empty_like(weight), torch.empty_like(scale), affine_grads[inputs])

    def forward(self) -> None:
        weight, scale, _ = self.parameters
        torch.mean(self._x.relu_(), 1, keepdim=True, out=self._mean)
        torch.sub(self._x, self._mean, out=self._centred)
        torch.linalg.vector_norm(self._with_eps, dim=1, out=self._norm)
        torch.addcdiv(self._zero, scale, self._norm, value=self._sqrt_pixels, out=self._gain)
        torch.mm(weight, self._affine.T, out=self._folded)
        torch.mm(self._folded, self._with_ones, out=self._mixed)
        self._upsampling.forward()

    def backward(self) -> None:
        """Backpropagate the gradient in `y` to `gradients` and to the buffer `x`.

        With g the gradient after batch norm, that of x is gain (g - mean g - c Σ g c / norm²)
        where x > 0, and zero elsewhere.
        """
        weight, (weight_grad, scale_grad, _) = self.parameters[0], self.gradients
        self._upsampling.backward()
        torch.mm(self._mixed, self._with_ones.T, out=self._folded_grad)
        torch.mm(self._folded_grad, self._affine, out=weight_grad)
        torch.mm(self._folded_grad.T, weight, out=self._affine_grad)
        zero, norm, sqrt_pixels = self._zero, self._norm, self._sqrt_pixels
        torch.addcdiv(zero, self._gain_grad, norm, value=sqrt_pixels, out=scale_grad)
        torch.addcdiv(zero, scale_grad, norm, value=-1 / sqrt_pixels, out=self._norm_grad)
        torch.mul(self._batch_grads, self._gain, out=self._batch_terms)
        grad = self._centred.mul_(self._factor)
        grad.addmm_(self._folded_and_offset, self._mixed_and_constant)
        torch.ops.aten.threshold_backward.grad_input(grad, self._x, 0, grad_input=self._x)


class DeepDecoder:
    """The decoder g_θ(z) for a batch of square blocks, with its Adam optimiser.

    `like` has the shape (blocks, side, side), dtype and device of the targets. `parameters` and
    `gradients` hold the first weight, followed by each later layer's weight, scale and shift.
    `channels` lists the input channels of each layer.
    """

    def __init__(
        self,
        like: Tensor,
        generator: torch.Generator,
        learning_rate: float,
        weight_decay: float,
        channels: Sequence[int] = DECODER_CHANNELS,
    ) -> None:
        block_count, side = len(like), like.shape[-1]
        factors = [2**level for level in range(len(channels) - 1, 0, -1)]
        sides = [*(max(2, -(-side // factor)) for factor in factors), side]
        channels = [*channels, 1]
        # Drawn on the CPU, so that a seed gives the same values on every device.
        weights = []
        for input_count, output_count in pairwise(channels):
            uniform = torch.rand(output_count, input_count, generator=generator, device="cpu")
            weights.append(((2 * uniform - 1) / input_count**0.5).to(like))
        latent = torch.randn(
            channels[0], block_count * sides[0] ** 2, generator=generator, device="cpu"
        )
        self.latent = LATENT_SCALE * latent.to(like)
        # MKL is several times slower on a transposed view of this shape.
        self._transposed_latent = self.latent.T.contiguous()

        activations = [
            like.new_empty(c, s, s, block_count) for c, s in zip(channels[1:], sides, strict=True)
        ]
        self._first_activation, self._output = activations[0].flatten(1), activations[-1][0]
        self._target = torch.empty_like(self._output)
        self._output_grad = torch.empty_like(self._output)
        self._layers = list(map(_Layer, activations, activations[1:], weights[1:]))
        self.parameters, self.gradients = [weights[0]], [torch.empty_like(weights[0])]
        for layer in self._layers:
            self.parameters += layer.parameters
            self.gradients += layer.gradients
        self._adam = Adam(self.parameters, self.gradients, learning_rate, weight_decay)
        self._repeater = StepRepeater(self._adam.list_state())

    def __call__(self) -> Tensor:
        """Return the current output, of shape (blocks, side, side)."""
        return self._compute_output().permute(2, 0, 1).clone(memory_format=torch.contiguous_format)

    def fit(self, blocks: Tensor, steps: int) -> None:
        """Take `steps` Adam steps on the mean squared error from the target `blocks`."""
        torch.mul(blocks.permute(1, 2, 0), -2 / blocks.numel(), out=self._target)
        self._repeater.repeat_step(self.step, steps)

    @torch.inference_mode()
    def step(self) -> None:
        """Take one Adam step towards the target of the last call of `fit`."""
        output = self._compute_output()
        torch.add(self._target, output, alpha=2 / output.numel(), out=self._output_grad)
        torch.ops.aten.sigmoid_backward.grad_input(self._output_grad, output, grad_input=output)
        for layer in reversed(self._layers):
            layer.backward()
        torch.mm(self._first_activation, self._transposed_latent, out=self.gradients[0])
        self._adam.step()

    def _compute_output(self) -> Tensor:
        torch.mm(self.parameters[0], self.latent, out=self._first_activation)
        for layer in self._layers:
            layer.forward()
        return self._output.sigmoid_()

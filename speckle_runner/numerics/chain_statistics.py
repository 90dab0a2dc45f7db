"""Moments, quantiles and the split R-hat of Markov chains, without storing every draw."""

import torch
from torch import Tensor

# The number of iterations whose draws are buffered before the order statistics are updated.
BUFFER_LENGTH = 8


class RunningMoments:
    """The elementwise mean and variance of a sequence of tensors, by Welford's algorithm."""

    def __init__(self, like: Tensor) -> None:
        self.count, self.mean, self._squares = 0, torch.zeros_like(like), torch.zeros_like(like)

    def add(self, values: Tensor) -> None:
        """Include `values` in the moments."""
        self.count += 1
        deviation = values - self.mean
        self.mean.add_(deviation, alpha=1 / self.count)
        self._squares.addcmul_(deviation, values - self.mean)

    @property
    def variance(self) -> Tensor:
        """The unbiased sample variance."""
        return self._squares / (self.count - 1)


class ChainStatistics:
    """Statistics of `iteration_count` draws, each of the shape of `like`: (chains, ...)."""

    def __init__(self, like: Tensor, iteration_count: int, tail_probability: float) -> None:
        self._halves = (RunningMoments(like), RunningMoments(like))
        self._half_length = iteration_count // 2
        # A further draw falls below the k-th smallest of N with the probability k / (N + 1).
        self._tail_count = max(1, round(tail_probability * (len(like) * iteration_count + 1)))
        self._smallest = self._largest = like[:0].movedim(0, -1)
        self._buffer: list[Tensor] = []

    def add(self, draws: Tensor) -> None:
        """Include one draw of each chain."""
        self._halves[self._halves[0].count >= self._half_length].add(draws)
        self._buffer.append(draws.movedim(0, -1))
        if len(self._buffer) == BUFFER_LENGTH:
            self._flush_buffer()

    def compute_quantiles(self) -> tuple[Tensor, Tensor]:
        """Return the quantiles at `tail_probability` and at its complement."""
        self._flush_buffer()
        return self._smallest.amax(-1), self._largest.amin(-1)

    def compute_split_r_hat(self) -> Tensor:
        """Return the ratio of the pooled standard deviation to that within half of a chain."""
        within = torch.cat([half.variance for half in self._halves]).mean(0)
        between = torch.cat([half.mean for half in self._halves]).var(0)
        return (1 - 1 / self._half_length + between / within).sqrt().nan_to_num(torch.inf)

    def _flush_buffer(self) -> None:
        def select_tail(tail: Tensor, largest: bool) -> Tensor:
            values = torch.cat([tail, *self._buffer], -1)
            count = min(self._tail_count, values.shape[-1])
            return values.topk(count, largest=largest, sorted=False).values

        self._smallest = select_tail(self._smallest, largest=False)
        self._largest = select_tail(self._largest, largest=True)
        self._buffer.clear()

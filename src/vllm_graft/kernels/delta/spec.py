"""What every form of the delta rule is told."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

Tensor = torch.Tensor
Form = Callable[[int, Tensor, Tensor], None]
FIXED_SNAPSHOTS = 5  # the most, in a step whose launches are fixed for a graph
UNIT_EPS = 1e-6  # under the root of a query's or a key's length


class Walk(NamedTuple):
    """A sequence's few tokens of a decode. Its state starts from `source`, and is kept after each token."""

    source: int
    targets: Sequence[int]


class Run(NamedTuple):
    """A chunk of a prompt. Its state is read from `slot` and written back there."""

    tokens: int
    slot: int
    snapshots: Sequence[tuple[int, int]] = ()  # (tokens so far, slot), in order


class Caches(NamedTuple):
    histories: Tensor  # [layers, slots, conv_width - 1, channels], the last rows before the convolution
    states: Tensor  # [layers, slots, heads, key_size, value_size]


class Layers:
    """The shapes and small weights of all layers.

    The gates count as further channels, which the convolution passes through, so that one op serves both. Then
    `softplus(time, -beta) * rates` are the logarithms of the decay and of beta.
    """

    def __init__(self, taps: Tensor, time_bias: Tensor, log_rate: Tensor, key_size: int, value_size: int, eps: float):
        """`taps` is [layers, conv_width, channels]; `time_bias` and `log_rate` are [layers, heads]."""
        self.count, self.conv_width, self.channels = taps.shape
        self.heads, self.key_size, self.value_size, self.eps = time_bias.shape[1], key_size, value_size, eps
        self.key_heads = (self.channels - self.heads * value_size) // (2 * key_size)
        self.sizes = [2 * self.key_heads * key_size, self.heads * value_size, self.heads * value_size, 2 * self.heads]
        self.width = sum(self.sizes)

        self.taps = F.pad(taps, (0, self.width - self.channels))
        self.taps[:, -1, self.channels :] = 1
        self.taps[:, -1, -self.heads :] = -1
        self.bias = F.pad(time_bias, (self.width - 2 * self.heads, self.heads))
        self.rates = F.pad(-log_rate.exp(), (0, self.heads), value=-1)
        self.channel_taps = [each.unbind() for each in self.taps[..., : self.channels]]
        self.time_signs = self.taps[0, -1, -2 * self.heads :].view(2, -1)
        self.time_bias = self.bias[:, -2 * self.heads :].view(self.count, 2, -1).unbind()
        self.each = [(taps.unbind(), rates.view(2, -1)) for taps, rates in zip(self.taps, self.rates)]

    @property
    def read_out_eps(self) -> float:
        """For the squared length of a read-out whose query was not scaled down by the root of its size."""
        return self.eps * self.value_size * self.key_size

    def cache_shapes(self, dtype: torch.dtype) -> list[tuple[tuple[int, ...], torch.dtype]]:
        state = self.heads, self.key_size, self.value_size
        return [((self.conv_width - 1, self.channels), dtype), (state, torch.float32)]

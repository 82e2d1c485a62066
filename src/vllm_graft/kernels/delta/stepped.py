"""The delta rule for a decode, in torch: a token at a time, in few launches.

All layers' histories are read in one go before the first layer, and written after the last. The layers share their
scratch tensors and the views of them, which cost the host nearly as much as a launch.
"""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from vllm_graft.kernels.delta.spec import UNIT_EPS, Caches, Layers, Tensor, Walk
from vllm_graft.kernels.pointwise import Measured, gated_norm_, length
from vllm_graft.kernels.upload import Upload


class Stepped:
    def __init__(self, walks: Sequence[Walk], layers: Layers, caches: Caches, upload: Upload) -> None:
        self.layers, self.caches = layers, caches
        self.sources, self.targets = upload([walk.source for walk in walks], [walk.targets for walk in walks])
        (sequences, tokens), heads = self.targets.shape, layers.heads

        def scratch(*shape: int) -> Tensor:
            return torch.empty(shape, dtype=torch.float32, device=upload.device)

        self.convolved = scratch(sequences, tokens, layers.width)
        self.activated = self.convolved[..., : -2 * heads]
        self.later = [self.convolved[:, back:] for back in range(1, min(tokens, layers.conv_width))]
        qk, v, gate, times = self.convolved.split_with_sizes(layers.sizes, -1)
        self.gate, self.times = gate.view(sequences, tokens, heads, -1), times.view(sequences, tokens, 2, heads)
        self.raw = qk.view(sequences, tokens, 2, layers.key_heads, 1, -1).permute(2, 1, 0, 3, 4, 5)
        self.repeated = self.raw.expand(-1, -1, -1, -1, heads // layers.key_heads, -1)
        self.units, rates = scratch(*self.repeated.shape), scratch(2, tokens, sequences, heads)
        self.rates, self.values = rates.permute(2, 1, 0, 3), v.view(sequences, tokens, heads, -1).transpose(0, 1)
        self.corrections = self.values if sequences == 1 else scratch(*self.values.shape)
        self.read = Measured((tokens, sequences, heads, layers.value_size), layers.read_out_eps, upload.device)
        self.in_order = self.read.rows.transpose(0, 1), self.read.lengths.transpose(0, 1)

        # For each token, these are batches of matrices with one for each sequence and head.
        q, k = self.units.view(2, tokens, -1, 1, layers.key_size)
        decay, beta = rates.view(2, tokens, -1, 1, 1)
        rows = (each.view(tokens, -1, 1, layers.value_size) for each in (self.corrections, self.read.rows))
        self.tokens = list(zip(q, k, k.mT, decay, beta, *rows))
        if sequences == 1:  # then its states are views
            slots = walks[0].source, *walks[0].targets
            views = {slot: caches.states[:, slot].unbind() for slot in set(slots)}
            self.states = list(zip(*(views[slot] for slot in slots)))

    def __call__(self, layer: int, projected: Tensor, out: Tensor) -> None:
        (taps, rates), rows = self.layers.each[layer], projected.view_as(self.convolved)
        if layer == 0:
            self._read_histories()
        self.seen.append(rows)
        torch.addcmul(self.carried[layer], rows, taps[-1], out=self.convolved)
        for back, later in enumerate(self.later, 1):
            later.addcmul_(rows[:, :-back], taps[-1 - back])
        F.silu(self.activated, inplace=True)
        torch.mul(F.softplus(self.times), rates, out=self.rates).exp_()
        torch.div(self.repeated, length(self.raw, UNIT_EPS), out=self.units)

        if self.corrections is self.values:
            for number, (before, after) in enumerate(itertools.pairwise(self.states[layer])):
                self._advance(number, before, after)
        else:
            self.corrections.copy_(self.values)
            memory = (states := self.caches.states[layer]).index_select(0, self.sources)
            for number, targets in enumerate(self.targets.T):
                self._advance(number, flat := memory.flatten(0, 1), flat)
                states.index_copy_(0, targets, memory)
        self.read.measure()
        gated_norm_(*self.in_order, self.gate, out.view_as(self.gate))
        if layer == self.layers.count - 1:
            self._write_histories()

    def _advance(self, token: int, before: Tensor, after: Tensor) -> None:
        q, k, k_column, decay, beta, correction, read = self.tokens[token]
        correction.baddbmm_(k, torch.mul(before, decay, out=after), alpha=-1).mul_(beta)
        torch.bmm(q, after.addcmul_(k_column, correction), out=read)

    def _read_histories(self) -> None:
        """What the tokens before this step add to each layer's convolution."""
        layers, channels = self.layers, self.layers.channels
        self.past, self.seen = self.caches.histories.index_select(1, self.sources), list[Tensor]()
        carried = layers.bias[:, None, None].expand(-1, *self.convolved.shape).clone()
        for back in range(1, layers.conv_width):
            rows = self.past[:, :, -back:][:, :, : len(self.tokens)]
            carried[:, :, :back, :channels].addcmul_(rows, layers.taps[:, -1 - back, None, None, :channels])
        self.carried = carried.unbind()

    def _write_histories(self) -> None:
        rows = torch.cat([self.past, torch.stack(self.seen)[..., : self.layers.channels]], 2)
        self.caches.histories[:, self.targets] = rows[:, :, 1:].unfold(2, self.layers.conv_width - 1, 1).mT

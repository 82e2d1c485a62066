"""The delta rule for a decode, in torch: a token at a time, in few launches.

All layers' histories are read in one go before the first layer, and written after the last. The layers share their
scratch tensors and the views of them, which cost the host nearly as much as a launch.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from vllm_graft.kernels.delta.spec import UNIT_EPS, Caches, Layers, Tensor, Walk
from vllm_graft.kernels.pointwise import gated_norm_, length
from vllm_graft.kernels.upload import Upload


class Stepped:
    def __init__(self, walks: Sequence[Walk], layers: Layers, caches: Caches, upload: Upload) -> None:
        self.layers, self.caches = layers, caches
        self.alone = walks[0] if len(walks) == 1 else None  # then its states are views
        self.sources, self.targets = upload([walk.source for walk in walks], [walk.targets for walk in walks])
        (sequences, tokens), heads = self.targets.shape, layers.heads

        def scratch(*shape: int) -> Tensor:
            return torch.empty(shape, dtype=torch.float32, device=upload.device)

        self.convolved = scratch(sequences, tokens, layers.width)
        self.activated = self.convolved[..., : -2 * heads]
        qk, v, gate, self.times = self.convolved.split(layers.sizes, -1)
        self.gate = gate.unflatten(-1, (heads, -1))
        self.raw = qk.unflatten(-1, (2, layers.key_heads, 1, -1)).permute(2, 1, 0, 3, 4, 5)
        self.repeated = self.raw.expand(-1, -1, -1, -1, heads // layers.key_heads, -1)
        self.units, self.rates = scratch(*self.repeated.shape), scratch(sequences, tokens, 2 * heads)
        read = scratch(tokens, sequences * heads, 1, layers.value_size)
        self.read = read.view(tokens, sequences, heads, -1).transpose(0, 1)

        q, k = self.units.view(2, tokens, -1, 1, layers.key_size)
        decay, beta = self.rates.view(sequences, tokens, 2, heads, 1, 1).permute(2, 1, 0, 3, 4, 5)
        values = v.unflatten(-1, (heads, 1, -1)).transpose(0, 1)
        self.tokens = list(zip(q, k, k.mT, values, decay, beta, read))

    def __call__(self, layer: int, projected: Tensor, out: Tensor) -> None:
        (taps, rates), rows = self.layers.each[layer], projected.view(self.convolved.shape)
        if layer == 0:
            self._read_histories()
        self.seen.append(rows)
        torch.addcmul(self.carried[layer], rows, taps[-1], out=self.convolved)
        for back in range(1, min(len(self.tokens), len(taps))):
            self.convolved[:, back:].addcmul_(rows[:, :-back], taps[-1 - back])
        F.silu(self.activated, inplace=True)
        torch.mul(F.softplus(self.times), rates, out=self.rates).exp_()
        torch.div(self.repeated, length(self.raw, UNIT_EPS), out=self.units)

        self._advance(self.caches.states[layer])
        gated_norm_(self.read, self.gate, self.layers.read_out_eps, out.view(self.gate.shape))
        if layer == self.layers.count - 1:
            self._write_histories()

    def _advance(self, states: Tensor) -> None:
        alone = self.alone
        memory = states[alone.source, None] if alone else states.index_select(0, self.sources)
        for number, (q, k, k_column, v, decay, beta, read) in enumerate(self.tokens):
            memory = torch.mul(memory, decay, out=states[alone.targets[number], None] if alone else memory)
            flat, correction = memory.flatten(0, 1), v.flatten(0, 1)
            correction.baddbmm_(k, flat, alpha=-1).view_as(v).mul_(beta)
            torch.bmm(q, flat.addcmul_(k_column, correction), out=read)
            if not alone:
                states.index_copy_(0, self.targets[:, number], memory)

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

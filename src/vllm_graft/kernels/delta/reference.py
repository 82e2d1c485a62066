"""The delta rule as its definition reads, a token at a time."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from vllm_graft.kernels.delta.spec import UNIT_EPS, Caches, Layers, Run, Tensor, Walk


def reference(
    walks: Sequence[Walk], runs: Sequence[Run], layers: Layers, caches: Caches, layer: int, projected: Tensor
) -> Tensor:
    paths = [(walk.source, len(walk.targets), list(enumerate(walk.targets, 1))) for walk in walks]
    paths += [(run.slot, run.tokens, [*run.snapshots, (run.tokens, run.slot)]) for run in runs]
    heads, channels, out = layers.heads, layers.channels, []
    rows = iter(projected.float())
    for source, tokens, saves in paths:
        history, state = (cache[layer, source].float() for cache in caches)
        for done in range(1, tokens + 1):
            mixed, gate, time, beta = next(rows).split([channels, heads * layers.value_size, heads, heads])
            window = torch.cat([history, mixed[None]])
            qk, v = F.silu((window * layers.taps[layer, :, :channels]).sum(0)).split(layers.sizes[:2])
            qk = qk.view(2, layers.key_heads, -1).repeat_interleave(heads // layers.key_heads, 1)
            q, k = qk * (qk.square().sum(-1, keepdim=True) + UNIT_EPS).rsqrt()

            log_decay = layers.rates[layer, :heads] * F.softplus(time + layers.bias[layer, -2 * heads : -heads])
            history, state = window[1:], state * log_decay.exp()[:, None, None]
            correction = beta.sigmoid()[:, None] * (v.view(heads, -1) - torch.einsum("hk,hkv->hv", k, state))
            state = state + torch.einsum("hk,hv->hkv", k, correction)
            read = torch.einsum("hk,hkv->hv", q * layers.key_size**-0.5, state)
            read = read * (read.square().mean(-1, keepdim=True) + layers.eps).rsqrt() * layers.value_size**-0.5
            out.append(read.flatten() * F.silu(gate))
            for slot in (slot for at, slot in saves if at == done):
                caches.histories[layer, slot], caches.states[layer, slot] = history, state
    return torch.stack(out)

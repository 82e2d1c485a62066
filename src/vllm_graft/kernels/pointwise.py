"""Norms, gates and rotary embeddings in few launches. They compute in float32, since squares overflow float16.

A norm gives rows a length of 1, not an RMS of 1, which saves a launch. So its weight includes the root of its size.
Qwen folds that weight into the matrix that follows.
"""

import functools

import torch
import torch.nn.functional as F

Tensor = torch.Tensor
Rotary = tuple[Tensor, Tensor]


@functools.cache
def _constant(value: float, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=torch.float32, device=device)


def length(x: Tensor, eps: float) -> Tensor:
    """The root of `eps` plus each row's sum of squares."""
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).hypot_(_constant(eps**0.5, x.device))


def _divided(x: Tensor, lengths: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.div(x, lengths, out=x.new_empty(x.shape, dtype=dtype))


def normed(x: Tensor, eps: float, addend: Tensor | None = None, weight: Tensor | None = None) -> Tensor:
    """`addend` is first added to `x`, in place."""
    out = _divided(x, length(x if addend is None else x.add_(addend), eps * x.shape[-1]), x.dtype)
    return out if weight is None else out.mul_(weight)


def gated_norm_(x: Tensor, gate: Tensor, eps: float, out: Tensor) -> None:
    """`eps` is added to the sum of squares. Uses `x` as scratch space."""
    torch.mul(x.div_(length(x, eps)), gate, out=out)


class Residual:
    """The residual stream, in float32. Eight more columns hold the norm's epsilon, which saves a launch."""

    def __init__(self, start: Tensor, eps: float) -> None:
        (tokens, size), self.dtype = start.shape, start.dtype
        self._padded = start.new_full((tokens, size + 8), (eps * size / 8) ** 0.5, dtype=torch.float32)
        self._sum = self._padded[:, :size].copy_(start)

    def normed(self, addend: Tensor | None = None) -> Tensor:
        """The stream after adding to it, in the type that it started from."""
        if addend is not None:
            self._sum.add_(addend)
        return _divided(self._sum, torch.linalg.vector_norm(self._padded, dim=-1, keepdim=True), self.dtype)


def gated(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate).mul_(up)


def sigmoid_gate_(x: Tensor, gate: Tensor) -> Tensor:
    return x.mul_(gate.sigmoid())


def rotary_table(cos: Tensor, sin: Tensor) -> Rotary:
    """From [tokens, pairs], what `rotate_` needs. Made once a step."""
    return torch.cat([cos, cos], -1)[:, None], torch.cat([-sin, sin], -1)[:, None]


def rotate_(x: Tensor, table: Rotary) -> Tensor:
    """Turns the leading dimensions of [tokens, heads, head_size]. Dimension i pairs with i + pairs."""
    cos, sin = table
    turned = x[..., : cos.shape[-1]]
    partners = torch.cat(turned.chunk(2, -1)[::-1], -1)
    turned.mul_(cos).addcmul_(partners, sin)
    return x


def turn_and_store_(heads: Tensor, scales: Tensor, eps: float, rotary: Rotary, cache: Tensor, slots: Tensor) -> None:
    """Norms and rotates queries and keys in place, and writes keys and values to their slots.

    heads:  [tokens, queries + keys + values + any others, head_size]
    scales: [queries + keys, head_size], for rows of length 1
    cache:  [2, blocks, block_size, kv_heads, head_size]
    """
    turned, kv_heads = heads[:, : len(scales)], cache.shape[3]
    turned.copy_(rotate_(torch.div(turned, length(turned, eps * heads.shape[2])).mul_(scales), rotary))
    pairs = heads[:, len(scales) - kv_heads : len(scales) + kv_heads].unflatten(1, (2, kv_heads))
    cache.flatten(1, 2).index_copy_(1, slots, pairs.transpose(0, 1))

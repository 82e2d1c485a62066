"""Norms, gates and rotary embeddings in few launches. They compute in float32, since squares overflow float16.

A norm gives rows a length of 1, not an RMS of 1, which saves a launch. So its weight includes the root of its size.
Qwen folds that weight into the matrix that follows.
"""

import functools
from collections.abc import Callable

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


def normed(x: Tensor, eps: float, addend: Tensor | None = None, weight: Tensor | None = None) -> Tensor:
    """`addend` is first added to `x`, in place."""
    lengths = length(x if addend is None else x.add_(addend), eps * x.shape[-1])
    out = torch.div(x, lengths, out=x.new_empty(x.shape))
    return out if weight is None else out.mul_(weight)


def gated_norm_(x: Tensor, lengths: Tensor, gate: Tensor, out: Tensor) -> None:
    """Uses `x` as scratch space."""
    torch.mul(x.div_(lengths), gate, out=out)


class Measured:
    """Scratch rows in float32. Eight more columns hold the `eps` of `length`, which saves a launch."""

    def __init__(self, shape: tuple[int, ...], eps: float, device: torch.device) -> None:
        *outer, size = shape
        self._padded = torch.full((*outer, size + 8), (eps / 8) ** 0.5, dtype=torch.float32, device=device)
        self.rows, self.lengths = self._padded[..., :size], self._padded.new_empty((*outer, 1))

    def measure(self) -> Tensor:
        return torch.linalg.vector_norm(self._padded, 2, -1, True, out=self.lengths)


class Residual:
    """The residual stream, in float32."""

    def __init__(self, start: Tensor, eps: float, linear: Callable[[Tensor, Tensor], Tensor]) -> None:
        self._sum, self._linear = Measured(start.shape, eps * start.shape[1], start.device), linear
        self._sum.rows.copy_(start)
        self._normed = torch.empty_like(start)

    def normed(self, addend: Tensor | None) -> Tensor:
        """The stream after adding to it, in the type that it started from. It lasts until the next call."""
        if addend is not None:
            self._sum.rows.add_(addend)
        return torch.div(self._sum.rows, self._sum.measure(), out=self._normed)

    def projected(self, addend: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The same, and its product with the matrix that follows every norm."""
        return (x := self.normed(addend)), self._linear(x, weight)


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
    count, kv_heads = scales.shape[0], cache.shape[3]
    turned = heads[:, :count]
    turned.copy_(rotate_(torch.div(turned, length(turned, eps * heads.shape[2])).mul_(scales), rotary))
    pairs = heads[:, count - kv_heads : count + kv_heads].view(-1, 2, *cache.shape[3:])
    cache.flatten(1, 2).index_copy_(1, slots, pairs.transpose(0, 1))

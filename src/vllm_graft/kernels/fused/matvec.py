"""Matrices times a few rows, at the speed of memory: many small programs, each with its loads in flight at once."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from vllm_graft.devices.tiles import padded
from vllm_graft.kernels.fused.rowwise import normed
from vllm_graft.kernels.language import CHAIN, T, cdiv, let_next_start, put, silu, wait, wide

Tensor = torch.Tensor
MOST_TOKENS = 4  # for more, the arithmetic needs the matrix units
_MOST_DEPTH = 4096  # of a row that a program reads in one piece


@triton.jit
def _lanes(weights: T, x: T) -> T:
    """The products, summed as far as one thread can alone."""
    products = weights.to(tl.float32) * x
    return tl.sum(tl.reshape(products, (x.shape[0], weights.shape[1], x.shape[2] // 8, 8)), 3)


@triton.jit
def _multiply(
    x: T, weights: T, chosen: T, out: T, PAIRS_A_ROW: tl.constexpr, GATED: tl.constexpr, TOKENS: tl.constexpr,
    COUNT: tl.constexpr, SIZE: tl.constexpr, PLACES: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
    EVICTION: tl.constexpr,
) -> None:  # fmt: skip
    """ROWS outputs, for all tokens or for one pair's expert. Neighbouring programs often share an expert."""
    if GATED:  # it needs the routing. Since it starts the next kernel only then, that one may read the routing early
        wait()
    let_next_start()
    part = tl.program_id(0)
    if chosen is not None:
        pair, part = tl.program_id(0), tl.program_id(1)
        weights += tl.load(chosen + pair, cache_modifier=".cg").to(tl.int64) * ((1 + GATED) * COUNT * SIZE)
        x, out = x + pair // PAIRS_A_ROW * SIZE, out + pair * COUNT
    tokens, rows, at = tl.arange(0, PLACES)[:, None], part * ROWS + tl.arange(0, ROWS)[None, :], tl.arange(0, DEPTH)
    own = weights + (rows % COUNT).to(tl.int64)[:, :, None] * SIZE + at[None, None, :]
    given = x + tl.minimum(tokens, TOKENS - 1)[:, :, None] * SIZE + at[None, None, :]
    total, up = 0.0, 0.0
    for first in tl.static_range(0, SIZE, DEPTH):
        inside = at[None, None, :] < SIZE - first
        some = tl.load(own + first, inside, 0.0, eviction_policy=EVICTION)
        if GATED:
            others = tl.load(own + COUNT * SIZE + first, inside, 0.0, eviction_policy=EVICTION)
        elif first == 0:
            wait()
        values = wide(given + first, inside)
        total += _lanes(some, values)
        if GATED:
            up += _lanes(others, values)
    total = tl.sum(total, 2)
    if GATED:
        total = silu(total) * tl.sum(up, 2)
    put(out + tokens * COUNT + rows, total, (tokens < TOKENS) & (rows < COUNT))


@triton.jit
def _add_norm_and_multiply(
    stream: T, addend: T, weights: T, total: T, unit: T, out: T, eps: T, TOKENS: tl.constexpr, COUNT: tl.constexpr,
    SIZE: tl.constexpr, PLACES: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Every program adds and norms for itself, which takes less time than waiting for another kernel."""
    let_next_start()
    tokens, rows = tl.arange(0, PLACES)[:, None], tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    at = tl.arange(0, DEPTH)[None, None, :]
    some = tl.load(
        weights + (rows % COUNT).to(tl.int64)[:, :, None] * SIZE + at, at < SIZE, 0.0, eviction_policy="evict_first"
    )
    wait()
    own = tl.minimum(tokens, TOKENS - 1)[:, :, None] * SIZE + at
    x = wide(stream + own, at < SIZE) + wide(addend + own, at < SIZE)
    factor = 1 / tl.sqrt(tl.sum(x * x, 2) + eps * SIZE)
    put(out + tokens * COUNT + rows, tl.sum(_lanes(some, x), 2) * factor, (tokens < TOKENS) & (rows < COUNT))
    if tl.program_id(0) == 0:
        put(total + own, x, at < SIZE)
        put(unit + own, x * factor[:, :, None], at < SIZE)


def _tile(size: int, gated: bool = False) -> tuple[int, int, int]:
    """Rows, depth and warps. On an H100, half or twice of any of them is as fast."""
    depth = padded(size) if size <= _MOST_DEPTH else 2048
    return max(4, 2048 // depth) // (1 + gated), depth, max(1, depth // 512)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    tokens, (count, size) = x.numel() // x.shape[-1], weight.shape
    if not 0 < tokens <= MOST_TOKENS or bias is not None:
        return F.linear(x, weight, bias)
    out, (rows, depth, warps) = x.new_empty((*x.shape[:-1], count)), _tile(size)
    shape = tokens, count, size, triton.next_power_of_2(tokens), rows, depth, "evict_first"
    _multiply[(cdiv(count, rows),)](x.contiguous(), weight, None, out, 1, False, *shape, num_warps=warps, **CHAIN)
    return out


def by_pairs(x: Tensor, weights: Tensor, gated: bool, chosen: Tensor) -> Tensor:
    """A row for each pair. Only what follows a gated product is ever not gated."""
    pairs, count, size = chosen.numel(), weights.shape[1] // (1 + gated), weights.shape[2]
    out, (rows, depth, warps) = x.new_empty((pairs, count)), _tile(size, gated)
    shape = pairs // len(x), gated, 1, count, size, 1, rows, depth, "evict_first" if chosen.shape[0] == 1 else ""
    _multiply[pairs, cdiv(count, rows)](x, weights, chosen, out, *shape, num_warps=warps, **CHAIN)
    return out


class Residual:
    """As `pointwise.Residual`. For a few rows, the sum moves between two buffers, since all programs read it."""

    def __init__(self, start: Tensor, eps: float, _linear: object) -> None:
        self._start, self._sum, self._eps = start, start.new_zeros(start.shape, dtype=torch.float32), eps
        is_small = start.shape[0] <= MOST_TOKENS and start.shape[1] <= _MOST_DEPTH
        self._spare = torch.empty_like(self._sum) if is_small else None

    def normed(self, addend: Tensor | None) -> Tensor:
        """The first call has no addend, and every later one has."""
        return normed(self._sum, self._eps, self._start if addend is None else addend)

    def projected(self, addend: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
        if self._spare is None:
            return (x := self.normed(addend)), linear(x, weight)
        (tokens, size), count, addend = self._sum.shape, weight.shape[0], self._start if addend is None else addend
        x, out = torch.empty_like(addend), addend.new_empty((tokens, count))
        rows, depth, warps = _tile(size)
        _add_norm_and_multiply[(cdiv(count, rows),)](
            self._sum, addend, weight, self._spare, x, out, self._eps, tokens, count, size,
            triton.next_power_of_2(tokens), rows, depth, num_warps=warps, **CHAIN,
        )  # fmt: skip
        self._sum, self._spare = self._spare, self._sum
        return x, out

"""Routing, and experts as grouped matmuls that read weights and rows in place. `kernels/experts.py` has the shapes.

A pair is one pick of one token. Each expert lists its pairs, and a program finds its tile of them from the lists'
lengths. The grid covers the worst routing; programs past the last tile do nothing.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from vllm_graft.devices import Device
from vllm_graft.devices.tiles import MatmulTile, expert_tiles, padded
from vllm_graft.kernels.experts import Experts
from vllm_graft.kernels.fused.matvec import by_pairs
from vllm_graft.kernels.language import CHAIN, T, cdiv, follow, put, silu, wide

Tensor = torch.Tensor
_UNGROUPED_PAIRS = 0.2  # for each expert; so few seldom meet, and then share their weights in the L2 cache


@triton.jit
def _route(
    scores: T, chosen: T, shares: T, STRIDE: tl.constexpr, ROUTED: tl.constexpr, PICKS: tl.constexpr,
    SHARED: tl.constexpr, EXPERTS: tl.constexpr, PLACES: tl.constexpr,
) -> None:  # fmt: skip
    follow()
    token, experts, places = tl.program_id(0), tl.arange(0, EXPERTS), tl.arange(0, PLACES)
    score = wide(scores + token * STRIDE + experts, experts < ROUTED)
    shared = tl.sigmoid(wide(scores + token * STRIDE + ROUTED + places, places < SHARED))
    # Whatever the scores are, NaN too, the picks must be experts that exist, each once.
    score = tl.where(experts < ROUTED, tl.where(score > -1e38, score, -1e38), float("-inf"))
    bits, never = score.to(tl.int32, bitcast=True), -(2**31) + 1
    left = bits ^ (bits >> 31 & 0x7FFFFFFF)  # in the same order, and a warp compares integers in one instruction
    place = tl.full((EXPERTS,), PICKS, tl.int32)
    for pick in tl.static_range(PICKS):
        taken = experts == tl.min(tl.where(left == tl.max(left, 0), experts, EXPERTS), 0)
        place, left = tl.where(taken, pick, place), tl.where(taken, never, left)
    weights, first = tl.where(place < PICKS, tl.exp(score - tl.max(score, 0)), 0.0), token * (PICKS + SHARED)
    tl.store(chosen + first + place, experts, place < PICKS)
    tl.store(shares + first + place, weights / tl.sum(weights, 0), place < PICKS)
    tl.store(chosen + first + PICKS + places, ROUTED + places, places < SHARED)
    tl.store(shares + first + PICKS + places, shared, places < SHARED)


@triton.jit(do_not_specialize=["tokens"])
def _list_pairs(chosen: T, lists: T, counts: T, tokens: T, PICKS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """In any order, on which no pair's result depends."""
    follow()
    pairs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = pairs < tokens * PICKS
    experts = tl.load(chosen + pairs, inside, 0)
    tl.store(lists + experts * tokens + tl.atomic_add(counts + experts, 1, inside, sem="relaxed"), pairs, inside)


@triton.jit
def _tile(
    x: T, weights: T, out: T, listed: T, count: T, part: T, PAIRS_A_ROW: tl.constexpr, COUNT: tl.constexpr,
    SIZE: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Some columns for the first ROWS of `count` listed pairs."""
    places, depth = tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)
    pairs = tl.load(listed + places, places < count, 0).to(tl.int64)
    columns = part * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rows, weight = x + pairs // PAIRS_A_ROW * SIZE + depth[None, :], weights + columns % COUNT * SIZE + depth[:, None]
    total, up = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, SIZE, DEPTH):
        inside = depth < (DEPTH if SIZE % DEPTH == 0 else SIZE - first)
        some = tl.load(rows + first, (places < count) & inside[None, :], 0.0)
        total = tl.dot(some, tl.load(weight + first, inside[:, None], 0.0), total, allow_tf32=False)
        if GATED:
            up = tl.dot(some, tl.load(weight + COUNT * SIZE + first, inside[:, None], 0.0), up, allow_tf32=False)
    if GATED:
        total = silu(total) * up
    put(out + pairs * COUNT + columns, total, (places < count) & (columns < COUNT))


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    x: T, weights: T, out: T, lists: T, counts: T, tokens: T, EXPERTS: tl.constexpr, PADDED: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """A row of `out` for each pair. Neighbouring programs share their rows of `x`."""
    follow()
    tile, part = tl.program_id(0) // tl.cdiv(COUNT, COLUMNS), tl.program_id(0) % tl.cdiv(COUNT, COLUMNS)
    experts = tl.arange(0, PADDED)
    tiles = tl.cdiv(tl.load(counts + experts, experts < EXPERTS, 0), ROWS)
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32), 0)
    if expert < EXPERTS:
        done = (tile - tl.sum(tl.where(before, tiles, 0), 0)) * ROWS
        listed, left = lists + expert * tokens + done, tl.load(counts + expert) - done
        weights += expert.to(tl.int64) * ((1 + GATED) * COUNT * SIZE)
        if ROWS > 64 and left <= ROWS // 2:
            _tile(x, weights, out, listed, left, part, PAIRS_A_ROW, COUNT, SIZE, GATED, ROWS // 2, COLUMNS, DEPTH)
        else:
            _tile(x, weights, out, listed, left, part, PAIRS_A_ROW, COUNT, SIZE, GATED, ROWS, COLUMNS, DEPTH)


@triton.jit
def _combine(results: T, shares: T, out: T, PICKS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    follow()
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for pick in tl.static_range(PICKS):
        pair = token * PICKS + pick
        total += wide(results + pair * SIZE + columns, columns < SIZE) * tl.load(shares + pair)
    put(out + token * SIZE + columns, total, columns < SIZE)


def mixed(x: Tensor, scores: Tensor, experts: Experts, routed: Callable[..., Tensor]) -> Tensor:
    tokens, places = x.shape[0], experts.picks + experts.shared
    chosen, shares = (x.new_empty((tokens, places), dtype=dtype) for dtype in (torch.int32, torch.float32))
    counts = experts.routed, experts.picks, experts.shared
    shape = scores.shape[1], *counts, padded(experts.routed), padded(experts.shared)
    _route[(tokens,)](scores, chosen, shares, *shape, num_warps=1, **CHAIN)
    return routed(x, chosen, shares, experts.gate_up, experts.down)


def routed_experts(x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor, device: Device) -> Tensor:
    (tokens, picks), (experts, hidden, _) = chosen.shape, down.shape
    x, chosen, shares = x.contiguous(), chosen.contiguous(), shares.contiguous()
    if tokens == 1 or tokens * picks <= _UNGROUPED_PAIRS * experts:
        results = by_pairs(by_pairs(x, gate_up, True, chosen), down, False, chosen)
    else:
        results = _grouped(x, chosen, gate_up, down, device)
    out = torch.empty_like(x)
    _combine[tokens, cdiv(hidden, 1024)](results, shares, out, picks, hidden, 1024, **CHAIN)
    return out


def _grouped(x: Tensor, chosen: Tensor, gate_up: Tensor, down: Tensor, device: Device) -> Tensor:
    (tokens, picks), (experts, hidden, width), pairs = chosen.shape, down.shape, chosen.numel()
    first, second = expert_tiles(device, pairs / experts, x.itemsize)
    lists, counts = x.new_empty(experts * tokens, dtype=torch.int32), x.new_zeros(experts, dtype=torch.int32)
    _list_pairs[(cdiv(pairs, 256),)](chosen, lists, counts, tokens, picks, 256, **CHAIN)

    def multiply(rows: Tensor, weights: Tensor, count: int, gated: bool, tile: MatmulTile) -> Tensor:
        out = x.new_empty((pairs, count))
        programs = min(pairs, pairs // tile.rows + experts) * cdiv(count, tile.columns)
        _multiply[(programs,)](
            rows, weights, out, lists, counts, tokens, experts, padded(experts), pairs // rows.shape[0], count,
            rows.shape[1], gated, tile.rows, tile.columns, min(tile.depth, padded(rows.shape[1])),
            num_warps=tile.warps, num_stages=tile.stages, **CHAIN,
        )  # fmt: skip
        return out

    return multiply(multiply(x, gate_up, width, True, first), down, hidden, False, second)

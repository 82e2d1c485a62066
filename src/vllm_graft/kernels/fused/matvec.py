"""Matrices times one row, at the speed of memory: many small programs, each with all of its loads in flight at once."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from vllm_graft.devices.tiles import padded
from vllm_graft.kernels.fused.language import T, put, silu, wide

Tensor = torch.Tensor
_ROWS, _DEPTH = 4, 2048  # of weights that a program reads at a time


@triton.jit
def _products(x: T, weight: T, rows: T, inside: T, SIZE: tl.constexpr, DEPTH: tl.constexpr) -> T:
    """Still to be summed along the depth."""
    total = tl.zeros((rows.shape[0], DEPTH), tl.float32)
    for first in tl.static_range(0, SIZE, DEPTH):
        at = first + tl.arange(0, DEPTH)[None, :]
        total += wide(weight + rows[:, None] * SIZE + at, inside[:, None] & (at < SIZE)) * wide(x + at, at < SIZE)
    return total


@triton.jit
def _linear(
    x: T, weight: T, out: T, COUNT: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    put(out + rows, tl.sum(_products(x, weight, rows, rows < COUNT, SIZE, DEPTH), 1), rows < COUNT)


@triton.jit
def _gate_and_up(
    x: T, weights: T, chosen: T, out: T, COUNT: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    pick, rows = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    weight = weights + tl.load(chosen + pick).to(tl.int64) * (2 * COUNT * SIZE)
    gate = _products(x, weight, rows, rows < COUNT, SIZE, DEPTH)
    up = _products(x, weight, rows + COUNT, rows < COUNT, SIZE, DEPTH)
    put(out + pick * COUNT + rows, silu(tl.sum(gate, 1)) * tl.sum(up, 1), rows < COUNT)


@triton.jit
def _down(
    x: T, weights: T, chosen: T, shares: T, out: T, PICKS: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr,
    ROWS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    rows, total = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.zeros((ROWS, DEPTH), tl.float32)
    for pick in tl.static_range(PICKS):
        weight = weights + tl.load(chosen + pick).to(tl.int64) * (COUNT * SIZE)
        total += _products(x + pick * SIZE, weight, rows, rows < COUNT, SIZE, DEPTH) * tl.load(shares + pick)
    put(out + rows, tl.sum(total, 1), rows < COUNT)


def _shape(count: int, size: int, rows: int = _ROWS) -> tuple[int, int, int, int]:
    depth = min(padded(size), _DEPTH)
    return count, size, max(rows, _DEPTH // depth), depth


def linear(x: Tensor, weight: Tensor) -> Tensor:
    if x.numel() != x.shape[-1] or not weight.is_contiguous():
        return F.linear(x, weight)
    out, shape = x.new_empty((*x.shape[:-1], len(weight))), _shape(*weight.shape)
    _linear[(triton.cdiv(len(weight), shape[2]),)](x.contiguous(), weight, out, *shape)
    return out


def one_tokens_experts(x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    picks, (_, hidden, width) = chosen.shape[1], down.shape
    inner, out = x.new_empty((picks, width)), torch.empty_like(x)
    first, second = _shape(width, hidden, _ROWS // 2), _shape(hidden, width)
    _gate_and_up[triton.cdiv(width, first[2]), picks](x, gate_up, chosen, inner, *first)
    _down[(triton.cdiv(hidden, second[2]),)](inner, down, chosen, shares, out, picks, *second)
    return out

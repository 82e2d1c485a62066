"""Norms, gates and rotary embeddings, a launch each. `pointwise.py` defines them."""

import torch
import triton
import triton.language as tl

from vllm_graft.devices.tiles import padded
from vllm_graft.kernels.language import CHAIN, T, cdiv, follow, put, silu, wide
from vllm_graft.kernels.pointwise import Rotary

Tensor = torch.Tensor
_BLOCK = 1024


@triton.jit
def _add_and_norm(stream: T, addend: T, weight: T, out: T, eps: T, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    follow()
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE
    x = wide(stream + at, inside)
    if addend is not None:
        x += wide(addend + at, inside)
    factor = 1 / tl.sqrt(tl.sum(x * x, 0) + eps * SIZE)
    if addend is not None:
        put(stream + at, x, inside)
    if weight is not None:
        x *= wide(weight + columns, inside)
    put(out + at, x * factor, inside)


def normed(x: Tensor, eps: float, addend: Tensor | None = None, weight: Tensor | None = None) -> Tensor:
    """`addend` is first added to `x`, in place, and gives the result its type."""
    assert addend is None or x.is_contiguous()
    x, addend, size = x.contiguous(), None if addend is None else addend.contiguous(), x.shape[-1]
    out, warps = torch.empty_like(x if addend is None else addend), min(8, max(1, padded(size) // 256))
    _add_and_norm[(x.numel() // size,)](x, addend, weight, out, eps, size, padded(size), num_warps=warps, **CHAIN)
    return out


@triton.jit
def _gate(
    x: T, gate: T, out: T, STRIDE: tl.constexpr, GATE_STRIDE: tl.constexpr, SIZE: tl.constexpr, SILU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    follow()
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < SIZE
    opening = wide(gate + row * GATE_STRIDE + columns, inside)
    opening = silu(opening) if SILU else tl.sigmoid(opening)
    put(out + row * SIZE + columns, wide(x + row * STRIDE + columns, inside) * opening, inside)


def _gated(x: Tensor, gate: Tensor, with_silu: bool) -> Tensor:
    out, (rows, size) = x.new_empty(x.shape), x.shape
    strides = x.stride(0), gate.stride(0)
    _gate[rows, cdiv(size, _BLOCK)](x, gate, out, *strides, size, with_silu, _BLOCK, **CHAIN)
    return out


def gated(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.flatten(0, -2).chunk(2, -1)
    return _gated(up, gate, True).view(*gate_up.shape[:-1], -1)


def sigmoid_gate_(x: Tensor, gate: Tensor) -> Tensor:
    return _gated(x.flatten(1), gate.flatten(1), False).view_as(x)


@triton.jit(do_not_specialize=["table_stride"])
def _turn_and_store(
    heads: T, scales: T, cos: T, sin: T, keys: T, values: T, slots: T, eps: T, table_stride: T, STRIDE: tl.constexpr,
    QUERIES: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, TURNED: tl.constexpr, HEADS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:  # fmt: skip
    follow()
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    dims = tl.arange(0, DIMS)[None, :]
    inside, turns = (head < QUERIES + KV_HEADS) & (dims < SIZE), dims < TURNED
    partners = tl.where(dims < TURNED // 2, dims + TURNED // 2, dims - TURNED // 2)
    own, own_scales = heads + token * STRIDE + head * SIZE, scales + head * SIZE
    x = wide(own + dims, inside)
    factor = 1 / tl.sqrt(tl.sum(x * x, 1) + eps * SIZE)
    x *= wide(own_scales + dims, inside) * tl.load(cos + token * table_stride + dims, turns, 1.0)
    partner = wide(own + partners, inside & turns) * wide(own_scales + partners, inside & turns)
    x = (x + partner * wide(sin + token * table_stride + dims, turns)) * factor[:, None]
    tl.debug_barrier()  # every partner is read before it is overwritten
    put(own + dims, x, inside)
    is_key, at = inside & (head >= QUERIES), (tl.load(slots + token) * KV_HEADS + head - QUERIES) * SIZE + dims
    put(keys + at, x, is_key)
    tl.store(values + at, tl.load(own + KV_HEADS * SIZE + dims, is_key), is_key)


def turn_and_store_(heads: Tensor, scales: Tensor, eps: float, rotary: Rotary, cache: Tensor, slots: Tensor) -> None:
    (cos, sin), (kv_heads, size) = rotary, cache.shape[3:]
    shape = heads.shape[1] * size, len(scales) - kv_heads, kv_heads, size, cos.shape[-1], 4, padded(size)
    grid = len(heads), cdiv(len(scales), 4)
    _turn_and_store[grid](heads, scales, cos, sin, *cache, slots, eps, cos.stride(0), *shape, **CHAIN)


@triton.jit
def _rotate(
    x: T, cos: T, sin: T, STRIDE: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr,
    HEADS: tl.constexpr, DIMS: tl.constexpr,
) -> None:  # fmt: skip
    follow()
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    dims = tl.arange(0, DIMS)[None, :]
    at, own = (2 * token + 1) * PAIRS + dims, x + token * STRIDE + head * SIZE + dims
    cosine, sine, inside = wide(cos + at, dims < PAIRS), wide(sin + at, dims < PAIRS), (head < COUNT) & (dims < PAIRS)
    first, second = wide(own, inside), wide(own + PAIRS, inside)
    tl.debug_barrier()
    put(own, first * cosine - second * sine, inside)
    put(own + PAIRS, second * cosine + first * sine, inside)


def rotate_(x: Tensor, table: Rotary) -> Tensor:
    (tokens, count, size), pairs = x.shape, table[0].shape[-1] // 2
    _rotate[tokens, cdiv(count, 16)](x, *table, x.stride(0), count, size, pairs, 16, padded(pairs), **CHAIN)
    return x

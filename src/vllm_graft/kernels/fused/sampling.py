"""Sampling in two launches, with no sort. `kernels/sampling.py` defines it.

The first launch finds the peak and the mass of each block of logits. The peaks show which few blocks can hold a token
that survives top-k and top-p. The second lists those blocks' likely tokens, and searches them for the least survivor.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from vllm_graft.devices.tiles import padded
from vllm_graft.kernels.language import T, cdiv
from vllm_graft.kernels.sampling import Draw
from vllm_graft.kernels.upload import Upload

_BLOCK, _READ = tl.constexpr(128), tl.constexpr(2048)  # logits in a block, and logits that are read at a time
_NEGLIGIBLE = tl.constexpr(-50.0)  # the logarithm of a chance, beside the best token's


@triton.jit
def _setting(settings: T, number: T) -> T:
    return tl.load(settings + number).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _read(values: T, listed: T, count: T, first: T) -> tuple[T, T]:
    """Places and values of some of `count`: those that are listed, or else the first."""
    at = first + tl.arange(0, _READ)
    present = at < count
    if listed is not None:
        at = tl.load(listed + at, present, 0)
    return at, tl.load(values + at, present, float("-inf")).to(tl.float32)


@triton.jit(do_not_specialize=["logits", "stride"])
def _summarize(logits: T, settings: T, peaks: T, masses: T, stride: T, SIZE: tl.constexpr, COUNT: tl.constexpr) -> None:
    """A mass is relative to its block's peak. A peak is infinite if there is a NaN."""
    row, blocks = tl.program_id(0).to(tl.int64), tl.program_id(1) * (_READ // _BLOCK) + tl.arange(0, _READ // _BLOCK)
    at = blocks[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    x = tl.load(logits + row * stride + at, at < SIZE, float("-inf")).to(tl.float32)
    peak = tl.max(tl.where(x < float("inf"), x, float("inf")), 1)
    mass = tl.sum(tl.exp((x - tl.maximum(peak, -3e38)[:, None]) * _setting(settings + row * 6, 0)), 1)
    tl.store(peaks + row * COUNT + blocks, peak, blocks < COUNT)
    tl.store(masses + row * COUNT + blocks, mass, blocks < COUNT)


@triton.jit
def _survey(values: T, listed: T, count: T, pivot: T, top: T, scale: T) -> tuple[T, T, T]:
    """The mass of the values from `pivot` up, the least of them, and the largest of the rest. Scale 0 counts them."""
    mass, above, below = 0.0, float("inf"), float("-inf")
    for first in range(0, count, _READ):
        _, x = _read(values, listed, count, first)
        mass += tl.sum(tl.where(x >= pivot, tl.exp((tl.maximum(x, pivot) - top) * scale), 0.0))
        above = tl.minimum(above, tl.min(tl.where(x >= pivot, x, float("inf"))))
        below = tl.maximum(below, tl.max(tl.where(x >= pivot, float("-inf"), x)))
    return mass, above, below


@triton.jit
def _least_kept(values: T, listed: T, count: T, least: T, top: T, scale: T, needed: T) -> T:
    """The largest value from which on there is the needed mass, or `least`."""
    most = top
    while least < most:
        middle = least / 2 + most / 2
        mass, above, below = _survey(values, listed, count, tl.where(middle > least, middle, most), top, scale)
        least, most = tl.where(mass >= needed, above, least), tl.where(mass >= needed, most, below)
    return least


@triton.jit
def _append(listed: T, count: T, numbers: T, wanted: T) -> T:
    tl.store(listed + count + tl.cumsum(wanted.to(tl.int32), 0) - 1, numbers, wanted)
    return count + tl.sum(wanted.to(tl.int32), 0)


@triton.jit
def _list_tokens(logits: T, wanted: T, least: T, blocks: T, tokens: T, SIZE: tl.constexpr) -> T:
    """Those of the wanted blocks, from the least logit up. Returns their number."""
    end, count = _append(blocks, 0, tl.arange(0, wanted.shape[0]), wanted) * _BLOCK, 0
    tl.debug_barrier()
    for first in range(0, end, _READ):
        places = first + tl.arange(0, _READ)
        at = tl.load(blocks + places // _BLOCK, places < end, 0) * _BLOCK + places % _BLOCK
        x = tl.load(logits + at, (places < end) & (at < SIZE), float("-inf")).to(tl.float32)
        count = _append(tokens, count, at, x >= least)
    tl.debug_barrier()
    return count


@triton.jit
def _gumbel(seed: T, at: T) -> T:
    """The best of logits plus this noise is a draw from their softmax."""
    uniform = tl.maximum(tl.rand(seed, at), 2.0**-32)
    return -tl.log(tl.where(uniform < 1e-4, uniform, -tl.log(1 - uniform)))


@triton.jit(do_not_specialize=["logits", "stride"])
def _draw(
    logits: T, settings: T, peaks: T, masses: T, listed: T, out: T, stride: T, SIZE: tl.constexpr, COUNT: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:  # fmt: skip
    row, blocks = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    logits = logits + row * stride
    settings = settings + row * 6
    peaks = peaks + row * COUNT
    listed = listed + row * (SIZE + COUNT)
    scale, noisy, top_k = _setting(settings, 0), _setting(settings, 1), _setting(settings, 2)
    top_p, log_min_p, seed = _setting(settings, 3), _setting(settings, 4), tl.load(settings + 5)
    peak = tl.load(peaks + blocks, blocks < COUNT, float("-inf"))
    top, token = tl.max(peak, 0), -1
    if tl.abs(top) < float("inf"):
        log_mass = (peak - top) * scale + noisy * tl.log(tl.load(masses + row * COUNT + blocks, peak > -3e38, 1.0))
        total, least = tl.sum(tl.exp(log_mass), 0), top + _NEGLIGIBLE / scale
        if top_k > 0:
            least = _least_kept(peaks, None, COUNT, least, top, 0.0, top_k)
        elif top_p < 1:  # the whole vocabulary below this is too light to count
            least = top + tl.log((1 - top_p) * total / SIZE) / scale
            least = _least_kept(peaks, None, COUNT, tl.minimum(least, top), top, scale, top_p * total)
        else:
            least = tl.maximum(least, top + log_min_p / scale)
        wanted = peak >= least
        if (top_k == 0) & (top_p >= 1) & (log_min_p < _NEGLIGIBLE):  # a block is drawn first
            wanted = blocks == tl.argmax(log_mass + noisy * _gumbel(seed, SIZE + blocks), 0)
        count = _list_tokens(logits, wanted, least, listed + SIZE, listed, SIZE)

        if top_k > 0:
            least = _least_kept(logits, listed, count, least, top, 0.0, top_k)
            total, _, _ = _survey(logits, listed, count, least, top, scale)
        if top_p < 1:
            least = _least_kept(logits, listed, count, least, top, scale, top_p * total)
        least, best = tl.maximum(least, top + log_min_p / scale), float("-inf")
        for first in range(0, count, _READ):
            at, x = _read(logits, listed, count, first)
            scores = tl.where(x >= least, (x - top) * scale + noisy * _gumbel(seed, at), float("-inf"))
            score = tl.max(scores)
            token = tl.where(score > best, tl.min(tl.where(scores == score, at, SIZE)), token)
            best = tl.maximum(best, score)
    tl.store(out + row, token)


def sample(logits: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
    (rows, size), seeds = logits.shape, torch.randint(1 << 56, (len(draws),)).tolist()
    settings = [
        (1 / draw.temperature, 1, draw.top_k * (draw.top_k < size), draw.top_p, math.log(draw.min_p or 1e-99))
        if draw.temperature
        else (1, 0, 0, 1, -99)
        for draw in draws
    ]
    seeds = [seed if draw.seed is None else draw.seed for draw, seed in zip(draws, seeds)]
    (table,) = Upload(logits.device)(np.column_stack([np.array(settings, dtype=np.float32).view(np.int32), seeds]))
    count = cdiv(size, _BLOCK.value)
    peaks, masses = (logits.new_empty((rows, count), dtype=torch.float32) for _ in range(2))
    listed = logits.new_empty((rows, size + count), dtype=torch.int32)  # tokens, then blocks
    out, shape = table.new_empty(rows), (logits.stride(0), size, count)
    _summarize[rows, cdiv(size, _READ.value)](logits, table, peaks, masses, *shape)
    _draw[(rows,)](logits, table, peaks, masses, listed, out, *shape, padded(count), num_warps=8, num_stages=1)
    return out

"""Sampling in two launches, with no sort. `kernels/sampling.py` defines it.

The first launch finds the peak and the mass of each block of logits. The peaks show which few blocks can hold a token
that survives top-k and top-p, and only those are searched for the least such logit.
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

_BLOCK, _BLOCKS = tl.constexpr(128), tl.constexpr(32)  # logits in a block, and blocks that are read at a time
_NEGLIGIBLE = tl.constexpr(-50.0)  # the logarithm of a chance, beside the best token's


@triton.jit
def _setting(settings: T, number: T) -> T:
    return tl.load(settings + number).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _read(values: T, size: T, listed: T, count: T, first: T) -> tuple[T, T]:
    """Places and values of some of the `count` blocks that are listed, or of all blocks."""
    blocks = first + tl.arange(0, _BLOCKS)[:, None]
    present = blocks < count
    if listed is not None:
        blocks = tl.load(listed + blocks, present, 0)
    at = blocks * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    return at, tl.load(values + at, present & (at < size), float("-inf")).to(tl.float32)


@triton.jit(do_not_specialize=["logits", "stride"])
def _summarize(logits: T, settings: T, peaks: T, masses: T, stride: T, SIZE: tl.constexpr, COUNT: tl.constexpr) -> None:
    """A mass is relative to its block's peak. A peak is infinite if there is a NaN."""
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * _BLOCKS
    _, x = _read(logits + row * stride, SIZE, None, COUNT, first)
    peak, blocks = tl.max(tl.where(x < float("inf"), x, float("inf")), 1), first + tl.arange(0, _BLOCKS)
    mass = tl.sum(tl.exp((x - tl.maximum(peak, -3e38)[:, None]) * _setting(settings + row * 6, 0)), 1)
    tl.store(peaks + row * COUNT + blocks, peak, blocks < COUNT)
    tl.store(masses + row * COUNT + blocks, mass, blocks < COUNT)


@triton.jit
def _survey(values: T, size: T, listed: T, count: T, pivot: T, top: T, scale: T) -> tuple[T, T, T]:
    """The mass of the values from `pivot` up, the least of them, and the largest of the rest. Scale 0 counts them."""
    mass, above, below = 0.0, float("inf"), float("-inf")
    for first in range(0, count, _BLOCKS):
        _, x = _read(values, size, listed, count, first)
        mass += tl.sum(tl.where(x >= pivot, tl.exp((tl.maximum(x, pivot) - top) * scale), 0.0))
        above = tl.minimum(above, tl.min(tl.where(x >= pivot, x, float("inf"))))
        below = tl.maximum(below, tl.max(tl.where(x >= pivot, float("-inf"), x)))
    return mass, above, below


@triton.jit
def _least_kept(values: T, size: T, listed: T, count: T, least: T, top: T, scale: T, needed: T) -> T:
    """The largest value from which on there is the needed mass, or `least`."""
    most = top
    while least < most:
        middle = least / 2 + most / 2
        mass, above, below = _survey(values, size, listed, count, tl.where(middle > least, middle, most), top, scale)
        least, most = tl.where(mass >= needed, above, least), tl.where(mass >= needed, most, below)
    return least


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
    logits, settings, peaks, listed = (
        logits + row * stride,
        settings + row * 6,
        peaks + row * COUNT,
        listed + row * COUNT,
    )
    scale, noisy, top_k = _setting(settings, 0), _setting(settings, 1), _setting(settings, 2)
    top_p, log_min_p, seed = _setting(settings, 3), _setting(settings, 4), tl.load(settings + 5)
    peak = tl.load(peaks + blocks, blocks < COUNT, float("-inf"))
    top, token = tl.max(peak, 0), -1
    if tl.abs(top) < float("inf"):
        log_mass = (peak - top) * scale + noisy * tl.log(tl.load(masses + row * COUNT + blocks, peak > -3e38, 1.0))
        total, least = tl.sum(tl.exp(log_mass), 0), top + _NEGLIGIBLE / scale
        if (top_k > 0) | (top_p < 1):
            weighing, needed = tl.where(top_k > 0, 0.0, scale), tl.where(top_k > 0, top_k, top_p * total)
            least = _least_kept(peaks, COUNT, None, tl.cdiv(COUNT, _BLOCK), least, top, weighing, needed)
            wanted = peak >= least
        elif log_min_p > _NEGLIGIBLE:
            wanted = peak >= top + log_min_p / scale
        else:  # a block is drawn first
            wanted = blocks == tl.argmax(log_mass + noisy * _gumbel(seed, SIZE + blocks), 0)
        count = tl.sum(wanted.to(tl.int32), 0)
        tl.store(listed + tl.cumsum(wanted.to(tl.int32), 0) - 1, blocks, wanted)
        tl.debug_barrier()

        if top_k > 0:
            least = _least_kept(logits, SIZE, listed, count, least, top, 0.0, top_k)
            total, _, _ = _survey(logits, SIZE, listed, count, least, top, scale)
        if top_p < 1:
            least = _least_kept(logits, SIZE, listed, count, least, top, scale, top_p * total)
        least, best = tl.maximum(least, top + log_min_p / scale), float("-inf")
        for first in range(0, count, _BLOCKS):
            at, x = _read(logits, SIZE, listed, count, first)
            scores = tl.where(x >= least, (x - top) * scale + noisy * _gumbel(seed, at), float("-inf"))
            score = tl.max(scores)
            token, best = (
                tl.where(score > best, tl.min(tl.where(scores == score, at, SIZE)), token),
                tl.maximum(best, score),
            )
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
    peaks, masses, listed = (
        logits.new_empty((rows, count), dtype=t) for t in (torch.float32, torch.float32, torch.int32)
    )
    out, shape = table.new_empty(rows), (logits.stride(0), size, count)
    _summarize[rows, cdiv(count, _BLOCKS.value)](logits, table, peaks, masses, *shape)
    _draw[(rows,)](logits, table, peaks, masses, listed, out, *shape, padded(count), num_warps=8, num_stages=1)
    return out

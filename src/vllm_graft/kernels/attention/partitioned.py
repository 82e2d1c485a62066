"""Decode attention in torch (paged attention V2), for spans of a few tokens each, equally many.

Every context is cut into partitions of one size. They form the batch of one matmul, whichever sequence they belong
to, and are merged by log-sum-exp. Short contexts take one pass: a partition each, and no merge.

A matmul's batch has one stride, so it can step through partitions or through KV heads, but not both. A few KV heads
are therefore read as one wide head, against queries that are zero outside their own part of it. Many are copied.
A span's tokens count as further query heads, each with its own mask.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from vllm_graft.kernels.attention.spec import (
    WORKSPACE,
    Span,
    Spec,
    is_run,
    joined_tables,
    numbered,
    slopes_of,
)
from vllm_graft.kernels.gather import gather_rows
from vllm_graft.kernels.upload import Upload

_PARTITION = 512  # keys
_MANY_PARTITIONS = 1024  # past this, partitions grow instead, which bounds the merge
_HIDDEN = -30_000.0  # not -inf: a token may see nothing of a partition
_MOST_JOINED_HEADS = 4  # joining multiplies the arithmetic by their number


class Partitioned:
    def __init__(
        self, spans: Sequence[Span], spec: Spec, upload: Upload, one_pass_keys: int, workspace: int = WORKSPACE
    ) -> None:
        self.spec, device, block_size = spec, upload.device, spec.block_size
        rows, _, lengths = np.array([span[:3] for span in spans]).T
        self.tokens = tokens = spans[0].count
        rows = rows[:, None] + np.arange(tokens)
        skipped = np.array([spec.first_key(span.position) for span in spans]) // block_size * block_size
        unit = math.lcm(block_size, 8)  # matrix units need row lengths that are a multiple of 8
        most_units = max(1, workspace // (2 * spec.kv_heads * spec.head_size * spec.matmul_dtype.itemsize * unit))
        units = min(most_units, -(-_partition_size(lengths - skipped, one_pass_keys) // unit))
        self.size, per_round = units * unit, most_units // units
        owner, place = numbered(-(-(lengths - skipped) // self.size))
        self.count, self.one_pass = len(owner), len(owner) == len(spans)
        self.joined = spec.kv_heads if self.count > 1 and spec.kv_heads <= _MOST_JOINED_HEADS else 1

        table, table_starts = joined_tables(spans, block_size)
        start, last = (skipped[owner] + place * self.size)[:, None], (lengths[owner] - 1)[:, None]
        wanted = np.minimum(start + np.arange(0, self.size, block_size), last) // block_size
        blocks = table[np.array(table_starts)[owner, None] + wanted]
        self.first_block = int(blocks[0, 0]) if len(spans) == 1 and is_run(table) else None
        offsets = start - last + np.arange(tokens)[::-1]
        self.blocks, ahead, query_rows, owners, out_rows = upload(
            blocks, offsets, rows[owner].ravel(), owner, rows.ravel()
        )
        self.out_rows: slice | torch.Tensor = slice(rows[0, 0], rows[-1, -1] + 1) if is_run(rows.ravel()) else out_rows
        self.query_rows = self.out_rows if self.one_pass else query_rows

        # How far a key lies ahead of its query: [partitions, wide heads, joined, tokens, group, keys]
        ahead = ahead.view(-1, 1, 1, tokens, 1, 1) + torch.arange(self.size, device=device)
        wide = spec.kv_heads // self.joined
        hidden = (ahead > 0) | (ahead <= -spec.window) if spec.window else ahead > 0
        shape = (-1, wide, self.joined, tokens, spec.group, -1) if tokens > 1 else (-1, wide, 1, 1, 1, -1)
        mask = _as_bias(hidden.expand(shape), spec.matmul_dtype).flatten(2, 4)
        rounds = (slice(first, first + per_round) for first in range(0, self.count, per_round))
        self.rounds = [(some, mask[some].flatten(0, 1)) for some in rounds]
        slopes = slopes_of(spec, device)
        self.alibi = None if slopes is None else (slopes.view(wide, self.joined, 1, -1, 1) * ahead).flatten(2, 4)
        if not self.one_pass:
            self.foreign = (owners == torch.arange(len(spans), device=device)[:, None]).float().log_()
        if self.joined > 1:
            self.own_part = torch.eye(self.joined, dtype=spec.matmul_dtype, device=device)[:, None, :, None]

    def __call__(self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, out: torch.Tensor) -> None:
        spec, joined, group = self.spec, self.joined, self.tokens * self.spec.group
        by_kv_head = (-1, self.tokens, spec.kv_heads, spec.group, spec.head_size)
        q = query[self.query_rows].to(spec.matmul_dtype).view(by_kv_head).transpose(1, 2)
        if joined > 1:
            q = q.reshape(self.count, joined, group, 1, spec.head_size) * self.own_part
        q = q.reshape(self.count, -1, joined * group, joined * spec.head_size)

        rounds = [self._attend(q, keys, values, *each) for each in self.rounds]
        parts, *log_sums = rounds[0] if len(rounds) == 1 else map(torch.cat, zip(*rounds))
        if not self.one_pass:
            shares = (log_sums[0].view(self.count, -1).T[:, None] + self.foreign).softmax(-1)
            parts = torch.bmm(shares, parts.view(self.count, len(shares), -1).float().transpose(0, 1)).transpose(0, 1)
        if joined > 1:
            parts = parts.view(-1, joined, group, joined, spec.head_size).diagonal(0, 1, 3).permute(0, 3, 1, 2)
        parts = parts.view(-1, spec.kv_heads, self.tokens, spec.group, spec.head_size).transpose(1, 2)
        if isinstance(self.out_rows, slice):
            out[self.out_rows].view(by_kv_head).copy_(parts)
        else:
            out[self.out_rows] = parts.reshape(-1, spec.heads, spec.head_size).to(out.dtype)

    def _attend(
        self, q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, some: slice, mask: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        """Some partitions' own normalised results and, if they are to be merged, their log-sum-exps."""
        spec, q = self.spec, q[some].flatten(0, 1)
        k, v = self._read(keys, some), self._read(values, some)
        if spec.soft_cap:
            scores = torch.add(mask, torch.bmm(q * (spec.scale / spec.soft_cap), k.mT).tanh_(), alpha=spec.soft_cap)
        else:
            scores = torch.baddbmm(mask, q, k.mT, alpha=spec.scale)
        if self.alibi is not None:
            scores = scores + self.alibi[some].flatten(0, 1)
        if self.one_pass:
            return (torch.bmm(scores.softmax(-1).to(v.dtype), v),)
        # log_weight = score - log_sum for any key that is not masked, and only a window masks a partition's first.
        log_weights = scores.log_softmax(-1, dtype=torch.float32)
        log_sum = scores.amax(-1) - log_weights.amax(-1) if spec.window else scores[..., 0] - log_weights[..., 0]
        return torch.bmm(log_weights.exp_().to(v.dtype), v), log_sum

    def _read(self, cache: torch.Tensor, some: slice) -> torch.Tensor:
        """[partitions * wide heads, keys, wide head size]"""
        (count, each), first, spec = self.blocks.shape, self.first_block, self.spec
        if first is not None and first + count * each <= cache.shape[0]:
            blocks = cache[first + some.start * each : first + min(some.stop, count) * each]
        else:
            blocks = gather_rows(cache, self.blocks[some].flatten())
        if spec.kv_heads == self.joined:
            return blocks.view(-1, self.size, self.joined * spec.head_size).to(spec.matmul_dtype)
        return blocks.view(-1, self.size, *cache.shape[2:]).transpose(1, 2).flatten(0, 1).to(spec.matmul_dtype)


def _partition_size(lengths: np.ndarray, one_pass_keys: int) -> int:
    longest, total = int(lengths.max()), int(lengths.sum())
    if longest <= one_pass_keys and longest * len(lengths) <= 2 * total:  # at most half of it padding
        return longest
    return min(longest, max(_PARTITION, total // _MANY_PARTITIONS))


def _as_bias(hidden: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros(hidden.shape, dtype=dtype, device=hidden.device).masked_fill_(hidden, _HIDDEN)

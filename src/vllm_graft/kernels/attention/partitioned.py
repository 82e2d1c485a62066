"""Decode attention in torch (paged attention V2), for spans of one token.

Every context is cut into partitions of one size. They form the batch of one matmul, whichever sequence they belong
to, and are merged by log-sum-exp. Short contexts take one pass: a partition each, and no merge.
"""

from collections.abc import Sequence

import numpy as np
import torch

from vllm_graft.kernels.attention.pregathered import gather_rows
from vllm_graft.kernels.attention.spec import WORKSPACE, Span, Spec, joined_tables, numbered, slopes_of
from vllm_graft.kernels.upload import Upload

_PARTITION = 512  # keys
_MANY_PARTITIONS = 1024  # past this, partitions grow instead, which bounds the merge


class Partitioned:
    def __init__(
        self, spans: Sequence[Span], spec: Spec, upload: Upload, one_pass_keys: int, workspace: int = WORKSPACE
    ) -> None:
        self.spec = spec
        lengths = np.array([span.length for span in spans])
        firsts = np.array([spec.first_key(span.position) for span in spans])
        most_keys = max(8, workspace // (2 * spec.kv_heads * spec.head_size * spec.matmul_dtype.itemsize) // 8 * 8)
        self.size = size = min(most_keys, _partition_size(lengths - firsts, one_pass_keys))
        self.per_round = most_keys // size
        owner, place = numbered(-(-(lengths - firsts) // size))
        self.count, self.one_pass = len(owner), len(owner) == len(spans)

        rows = np.array([span.row for span in spans])
        table, table_starts = joined_tables(spans, spec.block_size)
        layout = [firsts[owner] + place * size, lengths[owner] - 1, table_starts[owner], rows[owner], owner]
        (start, last, table_start, query_rows, owners), out_rows, blocks = upload(layout, rows, table)
        self.out_rows: slice | torch.Tensor = slice(rows[0], rows[-1] + 1) if _is_run(rows) else out_rows
        self.query_rows = self.out_rows if self.one_pass else query_rows

        # From here on, [partitions, kv_heads, group, size] or what broadcasts to it.
        positions = start.view(-1, 1, 1, 1) + torch.arange(size, device=upload.device)
        ahead = positions - last.view(-1, 1, 1, 1)
        mask = torch.zeros((self.count, spec.kv_heads, 1, size), dtype=spec.matmul_dtype, device=upload.device)
        self.mask = mask.masked_fill_(ahead > 0, -torch.inf).flatten(0, 1)
        slopes = slopes_of(spec, upload.device)
        self.alibi = None if slopes is None else (slopes.view(spec.kv_heads, -1, 1) * ahead).flatten(0, 1)
        if not self.one_pass:
            foreign = owners != torch.arange(len(spans), device=upload.device)[:, None]
            self.foreign = torch.zeros_like(foreign, dtype=torch.float32).masked_fill_(foreign, -torch.inf)

        # With one stride for the batch, a view can step through partitions or through heads, but not both.
        viewable = len(spans) == 1 and (self.one_pass or spec.kv_heads == 1) and _is_run(table)
        self.first_slot = int(table[0] * spec.block_size + firsts[0]) if viewable else None
        self._where = (positions, ahead, table_start, blocks)
        self._cache_rows: torch.Tensor | None = None

    def __call__(self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, out: torch.Tensor) -> None:
        spec = self.spec
        q = query[self.query_rows].to(spec.matmul_dtype).reshape(-1, spec.group, spec.head_size)
        rounds = [
            self._attend(q, keys, values, first, min(first + self.per_round, self.count))
            for first in range(0, self.count, self.per_round)
        ]
        parts, *log_sums = rounds[0] if len(rounds) == 1 else map(torch.cat, zip(*rounds))
        parts = parts.view(self.count, spec.heads, spec.head_size)
        if not self.one_pass:
            shares = (log_sums[0].view(self.count, spec.heads).T[:, None] + self.foreign).softmax(-1)
            parts = torch.bmm(shares, parts.float().transpose(0, 1)).transpose(0, 1)
        out[self.out_rows] = parts if isinstance(self.out_rows, slice) else parts.to(out.dtype)

    def _attend(
        self, q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, first: int, stop: int
    ) -> tuple[torch.Tensor, ...]:
        """Each partition's own normalised result and, if they are to be merged, its log-sum-exp."""
        spec = self.spec
        batch = slice(first * spec.kv_heads, stop * spec.kv_heads)
        k, v = (self._read(cache, first, stop).to(q.dtype) for cache in (keys, values))
        if spec.soft_cap:
            scores = torch.bmm(q[batch] * (spec.scale / spec.soft_cap), k.mT)
            scores = torch.add(self.mask[batch], scores.tanh_(), alpha=spec.soft_cap)
        else:
            scores = torch.baddbmm(self.mask[batch], q[batch], k.mT, alpha=spec.scale)
        if self.alibi is not None:
            scores = scores + self.alibi[batch]
        if self.one_pass:
            return (torch.bmm(scores.softmax(-1).to(v.dtype), v),)
        log_weights = scores.log_softmax(-1, dtype=torch.float32)
        log_sum = scores[..., 0] - log_weights[..., 0]  # a partition's first key is never masked
        return torch.bmm(log_weights.exp_().to(v.dtype), v), log_sum

    def _read(self, cache: torch.Tensor, first: int, stop: int) -> torch.Tensor:
        """[partitions * kv_heads, size, head_size]"""
        spec, slots = self.spec, cache.flatten(0, 1)
        if self.first_slot is not None and self.first_slot + self.count * self.size <= len(slots):
            run = slots[self.first_slot + first * self.size : self.first_slot + stop * self.size]
            return run.unflatten(0, (-1, self.size)).transpose(1, 2).flatten(0, 1)
        if self._cache_rows is None:
            positions, ahead, table_start, blocks = self._where
            positions = positions - ahead.clamp(min=0)
            block = blocks[table_start.view(-1, 1, 1, 1) + positions // spec.block_size]
            slot = block * spec.block_size + positions % spec.block_size
            self._cache_rows = slot * spec.kv_heads + torch.arange(spec.kv_heads, device=cache.device).view(-1, 1, 1)
        rows = gather_rows(slots.flatten(0, 1), self._cache_rows[first:stop].flatten())
        return rows.view(-1, self.size, spec.head_size)


def _partition_size(lengths: np.ndarray, one_pass_keys: int) -> int:
    longest, total = int(lengths.max()), int(lengths.sum())
    little_padding = longest * len(lengths) <= 2 * total
    size = longest if longest <= one_pass_keys and little_padding else max(_PARTITION, total // _MANY_PARTITIONS)
    return -(-min(size, longest) // 8) * 8


def _is_run(numbers: np.ndarray) -> bool:
    return bool((np.diff(numbers) == 1).all())

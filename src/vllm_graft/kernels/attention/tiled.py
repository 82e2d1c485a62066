"""Attention in Triton, straight from the paged cache.

The host cuts the spans into jobs: a tile of query rows and a range of keys. Where tiles alone would leave the device
idle, as in decode or a short query on a long context, their keys are split over several jobs and merged afterwards.

A bulk copy engine feeds the matrix units faster than loads through a block table, but needs the keys in one piece. It
reads neighbouring blocks in place, and others from a gathered copy if there are enough query rows to pay for that.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from vllm_graft.devices.tiles import Tile, padded
from vllm_graft.kernels.attention import triton_kernels
from vllm_graft.kernels.attention.spec import WORKSPACE, Span, Spec, is_run, joined_tables, numbered, slopes_of
from vllm_graft.kernels.gather import gather_rows
from vllm_graft.kernels.language import CHAIN, KNOWS_HOPPER
from vllm_graft.kernels.upload import Upload

_MOST_WAVES = 4
_ROWS_TO_GATHER = 1536  # for each key; on an H100 the gather and its gain are equal at about 1,000
_EVERYTHING = 1 << 30  # a position from which all keys are in the past


class Tiled:
    def __init__(self, spans: Sequence[Span], spec: Spec, upload: Upload, tile: Tile, multiprocessors: int) -> None:
        fixed = upload.fixed  # then the launches depend only on the numbers of spans and of rows
        self.spec, self.tile, self.rows = spec, tile, max(tile.rows, padded(spec.group))
        self.slopes = slopes_of(spec, upload.device)
        self.most_parts = 256 if self.rows == 16 else 64
        per_tile, (table, table_starts) = self.rows // spec.group, joined_tables(spans, spec.block_size)
        self.bulk, self.gather = (False, False) if fixed else _bulk_and_gather(spans, spec, tile, table)

        tiles, steps = [], []
        for (row, count, length, blocks), table_start in zip(spans, table_starts):
            first_slot = (table_start if self.gather else blocks[0]) * spec.block_size
            for done in range(0, count, per_tile):
                tokens, position = min(per_tile, count - done), length - count + done
                start, stop = spec.first_key(position), position + tokens if spec.causal else length
                position = position if spec.causal else _EVERYTHING
                tiles.append((row + done, tokens, position, start, stop, table_start, first_slot))
                steps.append(-(-(stop - start) // tile.keys))

        wave = max(1, multiprocessors * tile.residents // spec.kv_heads)
        overhead = 2 + self.rows // 32  # loading queries and storing a part, in steps
        rows = sum(span.count for span in spans)
        most_tiles = (rows + len(spans) * (per_tile - 1)) // per_tile if fixed else 0
        rough = tuple(map(_rounded, steps) if fixed else steps)
        jobs, merges, self.part_count = _cut(rough, wave, overhead, self.most_parts, most_tiles)
        self.used_rows = min(per_tile, rows + 1 - len(spans)) * spec.group
        tiles += [(0,) * 7] * (1 + max(0, most_tiles - len(tiles)))
        self.tiles, self.jobs, self.merges, self.tables = upload(tiles, jobs, merges, table)

    def __call__(self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, out: torch.Tensor) -> None:
        spec, tile = self.spec, self.tile
        assert query.stride(2) == 1 and keys.is_contiguous() and values.is_contiguous() and out.is_contiguous()
        part_rows = max(1, self.part_count) * spec.kv_heads * self.rows
        parts = query.new_empty((part_rows, spec.head_size), dtype=torch.float32)
        log_sums = parts.new_empty(part_rows)
        stages = (tile.stages + 1) // 2 if self.bulk else tile.stages  # none are spent on the block table
        shape = {"KV_HEADS": spec.kv_heads, "GROUP": spec.group, "HEAD_SIZE": spec.head_size, "ROWS": self.rows}
        triton_kernels.attend[(len(self.jobs) * spec.kv_heads,)](
            query, keys, values, out, parts, log_sums, self.tiles, self.jobs, self.tables,
            parts if self.slopes is None else self.slopes, spec.scale, query.stride(0), query.stride(1),
            self._for_plain_tiles(keys), self._for_plain_tiles(values),
            BLOCK_SIZE=spec.block_size, WINDOW=spec.window or 0, SOFT_CAP=spec.soft_cap or 0.0,
            ALIBI=self.slopes is not None, KEYS=tile.keys, DIMS=padded(spec.head_size),
            BULK=self.bulk, num_warps=tile.warps, num_stages=stages, **shape, **CHAIN,
        )  # fmt: skip
        if len(self.merges):
            dims = min(padded(spec.head_size), 8192 // self.most_parts)
            grid = (len(self.merges) * spec.kv_heads, self.used_rows, -(-spec.head_size // dims))
            arguments = out, parts, log_sums, self.tiles, self.merges
            triton_kernels.merge[grid](*arguments, PARTS=self.most_parts, DIMS=dims, **shape, **CHAIN)

    def _for_plain_tiles(self, cache: torch.Tensor) -> object:
        if not self.bulk:
            return cache
        from triton.tools.tensor_descriptor import TensorDescriptor

        blocks = gather_rows(cache, self.tables) if self.gather else cache
        return TensorDescriptor.from_tensor(blocks.flatten(2).flatten(0, 1), [self.tile.keys, self.spec.head_size])


def _bulk_and_gather(spans: Sequence[Span], spec: Spec, tile: Tile, table: np.ndarray) -> tuple[bool, bool]:
    if not (tile.bulk and KNOWS_HOPPER) or spec.window or spec.head_size != padded(spec.head_size):
        return False, False
    if is_run(table):
        return True, False
    slots = len(table) * spec.block_size
    fits = slots * 2 * spec.kv_heads * spec.head_size * spec.dtype.itemsize <= 2 * WORKSPACE
    scores = sum(span.count * (span.length - spec.causal * span.count // 2) for span in spans) * spec.group
    return (fits and scores >= _ROWS_TO_GATHER * slots,) * 2


def _rounded(steps: int) -> int:
    """To four binary digits, so that one cut serves many decode steps."""
    dropped = max(0, steps.bit_length() - 4)
    return steps >> dropped << dropped


@functools.lru_cache(32)
def _cut(
    steps: tuple[int, ...], wave: int, overhead: int, most_parts: int, most_tiles: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """The jobs, the longest first, the merges, and the number of parts.

    With `most_tiles` these are as many as so many tiles could need. Those that make up the number name an empty tile.
    """
    lengths = np.array(steps)
    splits = _splits(lengths, wave, 1 if most_tiles else _MOST_WAVES, overhead, most_parts)
    owner, place = numbered(splits)
    is_part = splits[owner] > 1
    part = np.where(is_part, np.cumsum(is_part) - 1, -1)
    jobs = np.stack([owner, place, splits[owner], part], axis=1)[np.argsort(-(lengths / splits)[owner], kind="stable")]
    merges = np.stack([np.arange(len(steps)), part[place == 0], splits], axis=1)[splits > 1]
    if not most_tiles:
        return jobs, merges, int(is_part.sum())
    no_jobs = np.tile((len(steps), 0, 1, -1), (most_tiles + wave - len(jobs), 1))
    no_merges = np.tile((len(steps), 0, 0), (min(most_tiles, wave) - len(merges), 1))
    return np.vstack([jobs, no_jobs]), np.vstack([merges, no_merges]), wave


def _splits(steps: np.ndarray, wave: int, most_waves: int, overhead: int, most_parts: int) -> np.ndarray:
    """How many jobs each tile becomes: the split that fills whole waves of programs soonest."""
    best, soonest = np.ones_like(steps), np.inf
    for waves in range(most_waves + 1):
        splits = np.clip(np.minimum(steps * wave * waves // steps.sum(), steps // overhead), 1, most_parts)
        longest, jobs = (-(-steps // splits)).max() + overhead, splits.sum()
        rounds = -(-jobs // wave)
        time = max(longest, rounds * (steps.sum() / jobs + overhead)) + (overhead if jobs > len(steps) else 0)
        if time < soonest:
            best, soonest = splits, time
    return best

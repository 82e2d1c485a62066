"""Attention in Triton, straight from the paged cache.

The host cuts the spans into jobs: a tile of query rows and a range of keys. Where tiles alone would leave the device
idle, as in decode or a short query on a long context, their keys are split over several jobs and merged afterwards.

A bulk copy engine feeds the matrix units faster than loads through a block table, but needs the keys in one piece. It
reads neighbouring blocks in place, and others from a gathered copy if there are enough query rows to pay for that.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
from packaging.version import Version

from vllm_graft.devices.tiles import Tile, padded
from vllm_graft.kernels.attention import triton_kernels
from vllm_graft.kernels.attention.spec import WORKSPACE, Span, Spec, is_run, joined_tables, numbered, slopes_of
from vllm_graft.kernels.gather import gather_rows
from vllm_graft.kernels.upload import Upload

_MOST_WAVES = 4
_ROWS_TO_GATHER = 1536  # for each key; on an H100 the gather and its gain are equal at about 1,000
_HAS_DESCRIPTORS = Version(triton.__version__) >= Version("3.4")
_EVERYTHING = 1 << 30  # a position from which all keys are in the past


class Tiled:
    def __init__(
        self, spans: Sequence[Span], spec: Spec, upload: Upload, tile: Tile, multiprocessors: int, fixed: bool = False
    ) -> None:
        """With `fixed`, the launches depend on the number of tiles alone, so that a CUDA graph can replay them."""
        self.spec, self.tile, self.rows = spec, tile, max(tile.rows, padded(spec.group))
        self.slopes = slopes_of(spec, upload.device)
        self.most_parts = 256 if self.rows == 16 else 64
        wave = max(1, multiprocessors * tile.residents // spec.kv_heads)
        table, table_starts = joined_tables(spans, spec.block_size)

        per_tile = self.rows // spec.group
        first_rows, counts, lengths = np.array([span[:3] for span in spans]).T
        span, place = numbered(-(-counts // per_tile))
        token, count = first_rows[span] + place * per_tile, np.minimum(per_tile, counts[span] - place * per_tile)
        position = (lengths - counts)[span] + place * per_tile
        start = np.maximum(0, position + 1 - spec.window) if spec.window else np.zeros_like(position)
        stop = position + count if spec.causal else lengths[span]
        position = position if spec.causal else np.full_like(position, _EVERYTHING)

        steps = -(-(stop - start) // tile.keys)
        splits = self._splits(steps, wave, 1 if fixed else _MOST_WAVES)
        owner, part = numbered(splits)
        begin, end = (start[owner] + steps[owner] * n // splits[owner] * tile.keys for n in (part, part + 1))
        is_part = splits[owner] > 1
        part_number = np.where(is_part, np.cumsum(is_part) - 1, -1)
        columns = [token[owner], count[owner], position[owner], begin, np.minimum(end, stop[owner])]
        table_start = table_starts[span][owner]
        self.bulk, self.gather = _bulk_and_gather(spec, tile, table, int((count * (stop - start)).sum()) * spec.group)
        first_slot = (table_start if self.gather else table[table_start]) * spec.block_size
        jobs = np.stack([*columns, table_start, part_number, first_slot], axis=1)
        jobs = jobs[np.argsort(begin - end, kind="stable")]  # the longest first
        merges = np.stack([token, count, part_number[part == 0], splits], axis=1)[splits > 1]

        self.part_count, self.used_rows = int(is_part.sum()), int(count.max()) * spec.group
        if fixed:
            self.part_count = wave
            jobs, merges = _filled(jobs, len(token) + wave), _filled(merges, min(len(token), wave))
        self.jobs, self.merges, self.tables = upload(jobs, merges, table)

    def _splits(self, steps: np.ndarray, wave: int, most_waves: int) -> np.ndarray:
        """How many jobs each tile becomes: the split that fills whole waves of programs soonest."""
        overhead = 2 + self.rows // 32  # loading queries and storing a part, in steps
        best, soonest = np.ones_like(steps), np.inf
        for waves in range(most_waves + 1):
            splits = np.clip(np.minimum(steps * wave * waves // steps.sum(), steps // overhead), 1, self.most_parts)
            longest, jobs = (-(-steps // splits)).max() + overhead, splits.sum()
            rounds = -(-jobs // wave)
            time = max(longest, rounds * (steps.sum() / jobs + overhead)) + (overhead if jobs > len(steps) else 0)
            if time < soonest:
                best, soonest = splits, time
        return best

    def __call__(self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, out: torch.Tensor) -> None:
        spec, tile = self.spec, self.tile
        assert query.stride(2) == 1 and keys.is_contiguous() and values.is_contiguous() and out.is_contiguous()
        part_rows = max(1, self.part_count) * spec.kv_heads * self.rows
        parts = query.new_empty((part_rows, spec.head_size), dtype=torch.float32)
        log_sums = parts.new_empty(part_rows)
        stages = (tile.stages + 1) // 2 if self.bulk else tile.stages  # none are spent on the block table
        shape = {"KV_HEADS": spec.kv_heads, "GROUP": spec.group, "HEAD_SIZE": spec.head_size, "ROWS": self.rows}
        triton_kernels.attend[(len(self.jobs) * spec.kv_heads,)](
            query, keys, values, out, parts, log_sums, self.jobs, self.tables,
            parts if self.slopes is None else self.slopes, spec.scale, query.stride(0), query.stride(1),
            self._for_plain_tiles(keys), self._for_plain_tiles(values),
            BLOCK_SIZE=spec.block_size, WINDOW=spec.window or 0, SOFT_CAP=spec.soft_cap or 0.0,
            ALIBI=self.slopes is not None, KEYS=tile.keys, DIMS=padded(spec.head_size),
            BULK=self.bulk, num_warps=tile.warps, num_stages=stages, **shape,
        )  # fmt: skip
        if len(self.merges):
            dims = min(padded(spec.head_size), 8192 // self.most_parts)
            grid = (len(self.merges) * spec.kv_heads, self.used_rows, -(-spec.head_size // dims))
            triton_kernels.merge[grid](out, parts, log_sums, self.merges, PARTS=self.most_parts, DIMS=dims, **shape)

    def _for_plain_tiles(self, cache: torch.Tensor) -> object:
        if not self.bulk:
            return cache
        from triton.tools.tensor_descriptor import TensorDescriptor

        blocks = gather_rows(cache, self.tables) if self.gather else cache
        return TensorDescriptor.from_tensor(blocks.flatten(2).flatten(0, 1), [self.tile.keys, self.spec.head_size])


def _bulk_and_gather(spec: Spec, tile: Tile, table: np.ndarray, scores: int) -> tuple[bool, bool]:
    if not (tile.bulk and _HAS_DESCRIPTORS) or spec.window or spec.head_size != padded(spec.head_size):
        return False, False
    if is_run(table):
        return True, False
    slots = len(table) * spec.block_size
    fits = slots * 2 * spec.kv_heads * spec.head_size * spec.dtype.itemsize <= 2 * WORKSPACE
    return (fits and scores >= _ROWS_TO_GATHER * slots,) * 2


def _filled(entries: np.ndarray, count: int) -> np.ndarray:
    """An entry of zeros has no tokens and no keys."""
    return np.concatenate([entries, np.zeros((count - len(entries), entries.shape[1]), dtype=entries.dtype)])

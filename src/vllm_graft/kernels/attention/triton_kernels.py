"""The Triton kernels behind `tiled.py`. Scores are kept in base 2.

A tile is (first row, tokens, position, first key, end of its keys, start of its block table, first slot).
A job is (tile, which share of its keys, of how many, part to store or -1). A merge is (tile, first part, parts).
"""

import triton
import triton.language as tl

from vllm_graft.kernels.language import T, follow


@triton.jit
def _sweep(
    acc: T, peak: T, total: T, q: T, keys: T, values: T, table: T, start: T, stop: T, positions: T, slopes: T, scale: T,
    first_slot: T, kv_head: T, SLOT_STRIDE: tl.constexpr, HEAD_SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr, SOFT_CAP: tl.constexpr, ALIBI: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr,
    MASKED: tl.constexpr, BULK: tl.constexpr,
) -> tuple[T, T, T]:  # fmt: skip
    """Folds keys `start` to `stop` into an online softmax. With BULK, `keys` and `values` are tensor descriptors."""
    dims = tl.arange(0, DIMS)[None, :]
    for first in range(start, stop, KEYS):
        at = first + tl.arange(0, KEYS)
        if BULK:
            k = keys.load([first_slot + first, kv_head * HEAD_SIZE])
            v = values.load([first_slot + first, kv_head * HEAD_SIZE])
        else:
            read_at = tl.minimum(at, stop - 1) if MASKED else at
            slots = tl.load(table + read_at // BLOCK_SIZE) * BLOCK_SIZE + read_at % BLOCK_SIZE
            offsets = (slots * SLOT_STRIDE + kv_head * HEAD_SIZE)[:, None] + dims
            if DIMS == HEAD_SIZE:
                k, v = tl.load(keys + offsets), tl.load(values + offsets)
            else:
                k, v = tl.load(keys + offsets, dims < HEAD_SIZE, 0.0), tl.load(values + offsets, dims < HEAD_SIZE, 0.0)

        scores = tl.dot(q, tl.trans(k), allow_tf32=False)
        unscaled = scale  # left to the exponent's multiply-add where nothing else needs true scores
        if SOFT_CAP > 0 or ALIBI:
            scores *= scale
            unscaled = 1.0
        if SOFT_CAP > 0:
            scores = SOFT_CAP * 1.44269504 * (1 - 2 / (1 + tl.exp(scores * (2 / (SOFT_CAP * 1.44269504)))))
        if ALIBI:
            scores += slopes[:, None] * (at[None, :] - positions[:, None])
        if MASKED:
            visible = at[None, :] <= tl.minimum(positions, stop - 1)[:, None]
            if WINDOW > 0:
                visible &= at[None, :] > positions[:, None] - WINDOW
            scores = tl.where(visible, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1) * unscaled)
        weights = tl.math.exp2(scores * unscaled - new_peak[:, None])
        shrink = tl.math.exp2(peak - new_peak)
        total = total * shrink + tl.sum(weights, 1)
        acc = tl.dot(weights.to(v.dtype), v, acc * shrink[:, None], allow_tf32=False)
        peak = new_peak
    return acc, peak, total


@triton.jit
def attend(
    query: T, keys: T, values: T, out: T, parts: T, log_sums: T, tiles: T, jobs: T, tables: T, alibi_slopes: T,
    scale: T, query_stride: T, head_stride: T, bulk_keys: T, bulk_values: T, KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr, HEAD_SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr, WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr, ALIBI: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr,
    BULK: tl.constexpr,
) -> None:  # fmt: skip
    """One job for one KV head. Row r is head r % GROUP of the job's token r // GROUP."""
    kv_head = tl.program_id(0) % KV_HEADS
    job = jobs + tl.program_id(0) // KV_HEADS * 4
    tile, share, shares = tiles + tl.load(job) * 7, tl.load(job + 1).to(tl.int32), tl.load(job + 2).to(tl.int32)
    first_token, count, part = tl.load(tile), tl.load(tile + 1), tl.load(job + 3)
    position = tl.load(tile + 2).to(tl.int32)
    first = tl.load(tile + 3).to(tl.int32)
    end = tl.load(tile + 4).to(tl.int32)
    steps = tl.cdiv(end - first, KEYS)
    start, stop = first + steps * share // shares * KEYS, tl.minimum(first + steps * (share + 1) // shares * KEYS, end)
    table, first_slot = tables + tl.load(tile + 5), tl.load(tile + 6).to(tl.int32)
    follow()

    rows, dims = tl.arange(0, ROWS), tl.arange(0, DIMS)[None, :]
    tokens, heads, used = first_token + rows // GROUP, kv_head * GROUP + rows % GROUP, rows < count * GROUP
    inside = used[:, None] & (dims < HEAD_SIZE)
    q = tl.load(query + (tokens * query_stride + heads * head_stride)[:, None] + dims, inside, 0.0)
    positions = position + rows // GROUP
    slopes = tl.load(alibi_slopes + heads) * 1.44269504 if ALIBI else positions

    acc = tl.zeros((ROWS, DIMS), tl.float32)
    peak = tl.full((ROWS,), -1e30, tl.float32)  # finite, for rows that see none of this job's keys
    total = tl.zeros((ROWS,), tl.float32)
    # Every row sees the whole tiles before `plain`.
    plain = start if WINDOW > 0 else start + tl.maximum(tl.minimum(stop, position + 1) - start, 0) // KEYS * KEYS
    scale *= 1.44269504
    acc, peak, total = _sweep(
        acc, peak, total, q, bulk_keys, bulk_values, table, start, plain, positions, slopes, scale, first_slot, kv_head,
        KV_HEADS * HEAD_SIZE, HEAD_SIZE, BLOCK_SIZE, WINDOW, SOFT_CAP, ALIBI, KEYS, DIMS, False, BULK,
    )  # fmt: skip
    acc, peak, total = _sweep(
        acc, peak, total, q, keys, values, table, plain, stop, positions, slopes, scale, first_slot, kv_head,
        KV_HEADS * HEAD_SIZE, HEAD_SIZE, BLOCK_SIZE, WINDOW, SOFT_CAP, ALIBI, KEYS, DIMS, True, False,
    )  # fmt: skip

    total = tl.where(total == 0, 1.0, total)
    acc /= total[:, None]
    if part < 0:
        targets = out + ((tokens * KV_HEADS * GROUP + heads) * HEAD_SIZE)[:, None] + dims
        tl.store(targets, acc.to(out.dtype.element_ty), inside)
    else:
        part_rows = (part * KV_HEADS + kv_head) * ROWS + rows
        tl.store(parts + part_rows[:, None] * HEAD_SIZE + dims, acc, inside)
        tl.store(log_sums + part_rows, peak + tl.math.log2(total), used)


@triton.jit
def merge(
    out: T, parts: T, log_sums: T, tiles: T, merges: T, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr, ROWS: tl.constexpr, PARTS: tl.constexpr, DIMS: tl.constexpr,
) -> None:  # fmt: skip
    """Joins the parts of one row of a split tile, for one run of DIMS dimensions."""
    entry = merges + tl.program_id(0) // KV_HEADS * 3
    tile, first_part, count = tiles + tl.load(entry) * 7, tl.load(entry + 1), tl.load(entry + 2)
    kv_head, row, first_token, tokens = tl.program_id(0) % KV_HEADS, tl.program_id(1), tl.load(tile), tl.load(tile + 1)
    follow()
    if row < tokens * GROUP:
        numbers, dims = tl.arange(0, PARTS), tl.program_id(2) * DIMS + tl.arange(0, DIMS)
        present = numbers < count
        part_rows = ((first_part + numbers) * KV_HEADS + kv_head) * ROWS + row
        log_sum = tl.load(log_sums + part_rows, present, float("-inf"))
        inside = present[:, None] & (dims < HEAD_SIZE)[None, :]
        part = tl.load(parts + part_rows[:, None] * HEAD_SIZE + dims[None, :], inside, 0.0)
        shares = tl.math.exp2(log_sum - tl.max(log_sum, 0))
        result = tl.sum(part * shares[:, None], 0) / tl.sum(shares, 0)
        head = ((first_token + row // GROUP) * KV_HEADS + kv_head) * GROUP + row % GROUP
        tl.store(out + head * HEAD_SIZE + dims, result.to(out.dtype.element_ty), dims < HEAD_SIZE)

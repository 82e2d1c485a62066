"""The Triton kernels behind `delta.py`. `kernels/delta/reference.py` defines what they compute.

A path is a walk or a run: (first row, source slot, first save, end of its saves, first chunk).
A save is (tokens so far, slot, end of its chunks). A chunk is (path, tokens before it, length).
Heads have KEY and VALUE dimensions, padded to KEYS and VALUES.
"""

import triton
import triton.language as tl

from vllm_graft.kernels.delta import chunked, spec
from vllm_graft.kernels.language import T, follow, let_next_start, put, silu, wait, wide

_UNIT_EPS, _LEAST_LOG = tl.constexpr(spec.UNIT_EPS), tl.constexpr(chunked.LEAST_LOG)


@triton.jit
def _row(
    rows: T, history: T, at: T, columns: T, mask: T, WIDTH: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr,
) -> T:  # fmt: skip
    """A path's input at token `at`. Those before its first are in its history."""
    earlier = wide(history + (at + TAPS - 1) * CHANNELS + columns, mask & (at < 0))
    return earlier + wide(rows + at * WIDTH + columns, mask & (at >= 0))


@triton.jit
def _convolved(
    rows: T, history: T, taps: T, at: T, live: T, columns: T, present: T, WIDTH: tl.constexpr, CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> T:  # fmt: skip
    total = 0.0
    for tap in tl.static_range(TAPS):
        row = _row(rows, history, at + (tap + 1 - TAPS), columns, present & live, WIDTH, CHANNELS, TAPS)
        total += row * wide(taps + tap * WIDTH + columns, present)
    return silu(total)


@triton.jit
def _decay_and_beta(
    row: T, bias: T, rates: T, head: T, live: T, WIDTH: tl.constexpr, HEADS: tl.constexpr,
) -> tuple[T, T]:  # fmt: skip
    """The decay as its logarithm. A token that is not live neither decays nor writes."""
    column = WIDTH - 2 * HEADS + head
    time = wide(row + column, live) + tl.load(bias + column)
    small = tl.exp(-tl.abs(time))
    softplus = tl.maximum(time, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))
    decay, beta = tl.maximum(softplus * tl.load(rates + head), _LEAST_LOG), tl.sigmoid(wide(row + column + HEADS, live))
    return tl.where(live, decay, 0.0), tl.where(live, beta, 0.0)


@triton.jit
def step(
    projected: T, read: T, histories: T, states: T, taps: T, bias: T, rates: T, paths: T, saves: T, WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY: tl.constexpr,
    VALUE: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, PART: tl.constexpr,
) -> None:  # fmt: skip
    """Carries PART columns of one head's state through a walk, from the convolution on. One warp needs no barriers."""
    let_next_start()
    path, head = paths + tl.program_id(2) * 5, tl.program_id(1)
    first_row, source, first_save, end = tl.load(path), tl.load(path + 1), tl.load(path + 2), tl.load(path + 3)
    rows, history = projected + first_row * WIDTH, histories + source * ((TAPS - 1) * CHANNELS)
    keys, values = tl.arange(0, KEYS), tl.program_id(0) * PART + tl.arange(0, PART)
    own = states + (head * KEY + keys[:, None]) * VALUE + values[None, :]
    inside = (keys[:, None] < KEY) & (values[None, :] < VALUE)
    state = wide(own + source * (HEADS * KEY * VALUE), inside)
    of_query, of_value = head // (HEADS // KEY_HEADS) * KEY + keys, 2 * KEY_HEADS * KEY + head * VALUE + values
    wait()
    for at in range(0, (end - first_save).to(tl.int32)):
        target = own + tl.load(saves + (first_save + at) * 3 + 1) * (HEADS * KEY * VALUE)
        q = _convolved(rows, history, taps, at, True, of_query, keys < KEY, WIDTH, CHANNELS, TAPS)
        k = _convolved(rows, history, taps, at, True, of_query + KEY_HEADS * KEY, keys < KEY, WIDTH, CHANNELS, TAPS)
        v = _convolved(rows, history, taps, at, True, of_value, values < VALUE, WIDTH, CHANNELS, TAPS)
        decay, beta = _decay_and_beta(rows + at * WIDTH, bias, rates, head, head >= 0, WIDTH, HEADS)
        q, k = q * (1 / tl.sqrt(tl.sum(q * q, 0) + _UNIT_EPS)), k * (1 / tl.sqrt(tl.sum(k * k, 0) + _UNIT_EPS))
        state *= tl.exp(decay)
        state += k[:, None] * (beta * (v - tl.sum(state * k[:, None], 0)))[None, :]
        tl.store(read + ((first_row + at) * HEADS + head) * VALUES + values, tl.sum(state * q[:, None], 0))
        tl.store(target, state, inside)


@triton.jit
def _inverse(matrix: T, CHUNK: tl.constexpr, TF32: tl.constexpr) -> T:
    """As `chunked._invert`."""
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    apart = tl.where(row > column, row ^ column, 0)
    inverse = tl.where(row == column, 1.0, tl.where(apart == 1, -matrix, 0.0))
    for level in tl.static_range(1, 6):
        if (1 << level) < CHUNK:
            corner = tl.where(apart >> level == 1, -matrix, 0.0)
            inverse += tl.dot(tl.dot(inverse, corner, allow_tf32=TF32), inverse, allow_tf32=TF32)
    return inverse


@triton.jit
def convolve(
    projected: T, histories: T, taps: T, paths: T, chunks: T, mixed: T, WIDTH: tl.constexpr, CHANNELS: tl.constexpr,
    TAPS: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, CHUNK: tl.constexpr, SOME: tl.constexpr,
) -> None:  # fmt: skip
    """SOME tokens of one head's queries, keys or values. Queries and keys get a length of 1."""
    head, piece = tl.program_id(0) % (2 * KEY_HEADS + HEADS), tl.program_id(0) // (2 * KEY_HEADS + HEADS)
    chunk, places = chunks + piece // (CHUNK // SOME) * 3, piece % (CHUNK // SOME) * SOME + tl.arange(0, SOME)[:, None]
    path, at, live = paths + tl.load(chunk) * 5, tl.load(chunk + 1).to(tl.int32) + places, places < tl.load(chunk + 2)
    rows, history = projected + tl.load(path) * WIDTH, histories + tl.load(path + 1) * ((TAPS - 1) * CHANNELS)
    own = mixed + (tl.load(path) + at) * CHANNELS
    keys = tl.arange(0, KEYS)[None, :]
    values = tl.arange(0, VALUES)[None, :]
    if head < 2 * KEY_HEADS:
        x = _convolved(rows, history, taps, at, live, head * KEY + keys, keys < KEY, WIDTH, CHANNELS, TAPS)
        put(own + head * KEY + keys, x / tl.sqrt(tl.sum(x * x, 1) + _UNIT_EPS)[:, None], live & (keys < KEY))
    else:
        first = 2 * KEY_HEADS * KEY + (head - 2 * KEY_HEADS) * VALUE
        v = _convolved(rows, history, taps, at, live, first + values, values < VALUE, WIDTH, CHANNELS, TAPS)
        put(own + first + values, v, live & (values < VALUE))


@triton.jit
def prepare(
    projected: T, mixed: T, bias: T, rates: T, paths: T, chunks: T, prepared: T, decays: T, WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, CHUNK: tl.constexpr, TF32: tl.constexpr,
) -> None:  # fmt: skip
    """All that one head's chunk can compute without the state, as in `chunked._Chunks`.

    `prepared` has a row for each token and head: the query, key, erased, written and scores.
    """
    chunk, head = chunks + tl.program_id(0) // HEADS * 3, tl.program_id(0) % HEADS
    places, keys, values = tl.arange(0, CHUNK), tl.arange(0, KEYS)[None, :], tl.arange(0, VALUES)[None, :]
    tokens, is_token = tl.load(paths + tl.load(chunk) * 5) + tl.load(chunk + 1) + places, places < tl.load(chunk + 2)
    given, live, key_head = mixed + tokens[:, None] * CHANNELS, is_token[:, None], head // (HEADS // KEY_HEADS)
    own = prepared + (tokens[:, None] * HEADS + head) * (3 * KEYS + VALUES + CHUNK)

    decay, beta = _decay_and_beta(projected + tokens * WIDTH, bias, rates, head, is_token, WIDTH, HEADS)
    so_far, whole = tl.cumsum(decay, 0), tl.sum(decay, 0)
    tl.store(decays + tl.program_id(0), tl.exp(whole))
    k = tl.load(given + (KEY_HEADS + key_head) * KEY + keys, live & (keys < KEY), 0.0)
    put(own + KEYS + keys, k * tl.exp(whole - so_far)[:, None], live)
    q = tl.load(given + key_head * KEY + keys, live & (keys < KEY), 0.0)
    put(own + keys, q * tl.exp(so_far)[:, None], live)

    between = tl.exp(tl.where(places[:, None] >= places[None, :], so_far[:, None] - so_far[None, :], float("-inf")))
    put(own + 3 * KEYS + VALUES + places[None, :], tl.dot(q, tl.trans(k), allow_tf32=False) * between, live)
    solved = _inverse(tl.dot(k, tl.trans(k), allow_tf32=False) * between * beta[:, None], CHUNK, TF32) * beta[None, :]
    put(own + 2 * KEYS + keys, tl.dot((solved * tl.exp(so_far)[None, :]).to(k.dtype), k, allow_tf32=False), live)
    v = tl.load(given + 2 * KEY_HEADS * KEY + head * VALUE + values, live & (values < VALUE), 0.0)
    put(own + 3 * KEYS + values, tl.dot(solved.to(v.dtype), v, allow_tf32=False), live)


@triton.jit
def scan(
    prepared: T, decays: T, read: T, states: T, paths: T, saves: T, HEADS: tl.constexpr, KEY: tl.constexpr,
    VALUE: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, CHUNK: tl.constexpr, PART: tl.constexpr,
) -> None:  # fmt: skip
    """Carries PART columns of one head's state through a run."""
    path, head = paths + tl.program_id(2) * 5, tl.program_id(1)
    narrow: tl.constexpr = prepared.dtype.element_ty
    keys = tl.arange(0, KEYS)
    values = tl.program_id(0) * PART + tl.arange(0, PART)[None, :]
    places = tl.arange(0, CHUNK)
    own, inside = states + (head * KEY + keys[:, None]) * VALUE + values, (keys[:, None] < KEY) & (values < VALUE)
    state = wide(own + tl.load(path + 1) * (HEADS * KEY * VALUE), inside)
    first_row, done, first_chunk = tl.load(path), 0, tl.load(path + 4).to(tl.int32)
    for save in range(tl.load(path + 2).to(tl.int32), tl.load(path + 3).to(tl.int32)):
        end, end_chunk = tl.load(saves + save * 3).to(tl.int32), tl.load(saves + save * 3 + 2).to(tl.int32)
        for number in range(first_chunk, end_chunk):
            at = (done + (number - first_chunk) * CHUNK + places)[:, None]
            row, live, rounded = (first_row + at) * HEADS + head, at < end, state.to(narrow)
            given = prepared + row * (3 * KEYS + VALUES + CHUNK)
            erased = tl.dot(tl.load(given + 2 * KEYS + keys[None, :], live, 0.0), rounded, allow_tf32=False)
            corrections = (wide(given + 3 * KEYS + values, live) - erased).to(narrow)
            seen = tl.dot(tl.load(given + keys[None, :], live, 0.0), rounded, allow_tf32=False)
            scores = tl.load(given + 3 * KEYS + VALUES + places[None, :], live, 0.0)
            tl.store(read + row * VALUES + values, tl.dot(scores, corrections, seen, allow_tf32=False), live)
            state *= tl.load(decays + number * HEADS + head)
            state = tl.dot(
                tl.trans(tl.load(given + KEYS + keys[None, :], live, 0.0)), corrections, state, allow_tf32=False
            )
        tl.store(own + tl.load(saves + save * 3 + 1) * (HEADS * KEY * VALUE), state, inside)
        done, first_chunk = end, end_chunk


@triton.jit
def finish(
    read: T, projected: T, out: T, eps: T, WIDTH: tl.constexpr, CHANNELS: tl.constexpr, HEADS: tl.constexpr,
    VALUE: tl.constexpr, VALUES: tl.constexpr, SOME: tl.constexpr,
) -> None:  # fmt: skip
    follow()
    token, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * SOME + tl.arange(0, SOME)[:, None]
    values = tl.arange(0, VALUES)[None, :]
    at, inside = heads * VALUE + values, (heads < HEADS) & (values < VALUE)
    own = wide(read + (token * HEADS + heads) * VALUES + values, inside)
    activated = silu(wide(projected + token * WIDTH + CHANNELS + at, inside))
    put(out + token * (HEADS * VALUE) + at, own / tl.sqrt(tl.sum(own * own, 1) + eps)[:, None] * activated, inside)


@triton.jit(do_not_specialize=["tokens", "slots"])
def save_histories(
    projected: T, histories: T, paths: T, saves: T, tokens: T, slots: T, WIDTH: tl.constexpr, CHANNELS: tl.constexpr,
    TAPS: tl.constexpr, BACK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Some channels of one path in one layer. Only a path's last save can be its source."""
    path, layer = paths + tl.program_id(1) * 5, tl.program_id(2).to(tl.int64)
    back, columns = tl.arange(0, BACK)[:, None], tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    rows, inside = projected + (layer * tokens + tl.load(path)) * WIDTH, (back < TAPS - 1) & (columns < CHANNELS)
    own = histories + layer * slots * ((TAPS - 1) * CHANNELS)
    history = own + tl.load(path + 1) * ((TAPS - 1) * CHANNELS)
    for save in range(tl.load(path + 2).to(tl.int32), tl.load(path + 3).to(tl.int32)):
        kept = _row(rows, history, tl.load(saves + save * 3) + back + 1 - TAPS, columns, inside, WIDTH, CHANNELS, TAPS)
        tl.debug_barrier()
        put(own + (tl.load(saves + save * 3 + 1) * (TAPS - 1) + back) * CHANNELS + columns, kept, inside)

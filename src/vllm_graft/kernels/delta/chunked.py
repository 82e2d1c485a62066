"""The delta rule for prompts, in torch. All that can be computed without the state is done for many chunks at once."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from vllm_graft.kernels.delta.spec import UNIT_EPS, Caches, Layers, Run, Tensor
from vllm_graft.kernels.pointwise import gated_norm_, length
from vllm_graft.kernels.upload import Upload

CHUNK = 64  # tokens
LEAST_LOG = -40.0  # as good as zero for a decay or a beta, and keeps sums of them precise
_HEAD_CHUNKS = 1152  # worked on at a time; each takes about 0.7 MiB at size 128


class Cuts:
    """Runs cut into chunks, anew after each snapshot."""

    def __init__(self, runs: Sequence[Run], size: int = CHUNK) -> None:
        chunks: list[tuple[int, int, int]] = []
        saves, row = [], 0
        for number, run in enumerate(runs):
            done = 0
            for end, slot in [*run.snapshots, (run.tokens, run.slot)]:
                chunks += [(row + start, min(size, end - start), number) for start in range(done, end, size)]
                saves.append((len(chunks) - 1, slot, row + end, number))
                done = end
            row += run.tokens
        self.tokens, self.slots = row, [run.slot for run in runs]
        self.first_rows, self.lengths, self.runs = np.array(chunks).T  # for each chunk
        self.saved_chunks, self.saved_slots, self.saved_ends, self.saved_runs = np.array(saves).T


class _Round(NamedTuple):
    """The chunks that are worked on at a time. Each tuple is an index."""

    first: int
    rows: slice
    keys: tuple[Tensor, ...]
    values: tuple[Tensor, ...]
    logs: tuple[Tensor, ...]
    tokens: tuple[Tensor, ...]  # back from chunks
    save_from: Tensor
    save_to: Tensor


class Chunked:
    def __init__(self, runs: Sequence[Run], layers: Layers, caches: Caches, upload: Upload) -> None:
        self.layers, self.caches, self.cuts = layers, caches, (cuts := Cuts(runs))
        heads, history, self.most = layers.heads, layers.conv_width - 1, max(1, _HEAD_CHUNKS // layers.heads)
        self.first_slots = dict(zip(cuts.runs.searchsorted(range(len(runs))).tolist(), cuts.slots))

        # The convolution sees each run behind its history: `padded` picks that order from histories, then tokens.
        starts = np.cumsum([0] + [run.tokens for run in runs[:-1]])
        padded = np.insert(
            np.arange(cuts.tokens) + len(runs) * history, starts.repeat(history), range(len(runs) * history)
        )
        live = np.arange(CHUNK) < cuts.lengths[:, None]
        rows, (chunk, place) = cuts.first_rows[:, None] + np.arange(CHUNK) * live, live.nonzero()
        key_heads = np.arange(heads)[:, None] // (heads // layers.key_heads) + [0, layers.key_heads]
        (
            self.slots, self.padded, self.conv_rows, self.gate_rows, self.chunk, self.place, self.save_from,
            self.save_to, self.history_rows, self.key_heads, self.heads, self.gate_columns,
        ) = upload(
            cuts.slots, padded, (rows + cuts.runs[:, None] * history)[:, None],
            np.where(live, rows, cuts.tokens)[:, None], chunk % self.most, place, cuts.saved_chunks % self.most,
            cuts.saved_slots, (cuts.saved_ends + cuts.saved_runs * history)[:, None] + np.arange(history),
            key_heads[..., None], np.arange(heads)[:, None], np.arange(2 * heads).reshape(2, 1, heads, 1),
        )  # fmt: skip
        self.logs = torch.zeros((cuts.tokens + 1, 2 * heads), dtype=torch.float32, device=upload.device)
        self.logs[-1, heads:].fill_(LEAST_LOG)  # the row for padding, which neither decays nor writes
        self.live_logs = self.logs[:-1].view(-1, 2, heads)
        self.rounds = [self._round(first) for first in range(0, len(cuts.runs), self.most)]

    def _round(self, first: int) -> _Round:
        cuts, some = self.cuts, slice(first, first + self.most)
        own = slice(cuts.first_rows[first], cuts.first_rows[first] + cuts.lengths[some].sum())
        saves, rows = slice(*cuts.saved_chunks.searchsorted([first, first + self.most])), self.conv_rows[some]
        return _Round(
            first, own, (rows[:, None], self.key_heads), (rows, self.heads), (self.gate_rows[some], self.gate_columns),
            (self.chunk[own, None], self.heads.T, self.place[own, None]), self.save_from[saves], self.save_to[saves],
        )  # fmt: skip

    def __call__(self, layer: int, projected: Tensor, out: Tensor) -> None:
        layers, (history, state), heads = self.layers, (cache[layer] for cache in self.caches), self.layers.heads
        mixed, gate, times = projected.split_with_sizes([layers.channels, *layers.sizes[2:]], 1)
        qk, v = self._convolved(mixed, layers.channel_taps[layer], history).split_with_sizes(layers.sizes[:2], 1)
        qk = qk.view(qk.shape[0], -1, layers.key_size)
        v, gate, out = (each.view(-1, heads, layers.value_size) for each in (v, gate, out))
        qk.div_(length(qk, UNIT_EPS))
        times = torch.addcmul(layers.time_bias[layer], times.view_as(self.live_logs), layers.time_signs)
        torch.mul(F.softplus(times), layers.each[layer][1], out=self.live_logs).clamp_(min=LEAST_LOG)

        starts: list[Tensor] = []
        for some in self.rounds:
            chunks = _Chunks(qk[some.keys], v[some.values], self.logs[some.logs])
            carry, ends = (each.view(-1, heads, *each.shape[1:]) for each in (chunks.carry, chunks.ends))
            del starts[:-1]
            for number, (own_carry, end) in enumerate(zip(carry.unbind(), ends.unbind()), some.first):
                if number in self.first_slots:
                    starts[-1:] = [state[self.first_slots[number]]]
                starts.append(end.baddbmm_(own_carry, starts[-1]))

            read = chunks.read_out(torch.cat(starts[:-1])).view(-1, heads, CHUNK, layers.value_size)[some.tokens]
            gated_norm_(read, length(read, layers.read_out_eps), F.silu(gate[some.rows]), out[some.rows])
            state.index_copy_(0, some.save_to, ends.index_select(0, some.save_from))

    def _convolved(self, mixed: Tensor, taps: Sequence[Tensor], history: Tensor) -> Tensor:
        slots = self.cuts.slots
        if len(slots) == 1:
            padded = torch.cat([history[slots[0]], mixed])
        else:
            padded = torch.cat([history.index_select(0, self.slots).flatten(0, 1), mixed]).index_select(0, self.padded)
        history.index_copy_(0, self.save_to, padded[self.history_rows])
        first, *others = padded.unfold(0, len(taps), 1).unbind(2)
        convolved = first * taps[0]
        for rows, tap in zip(others, taps[1:]):
            convolved.addcmul_(rows, tap)
        return F.silu(convolved, inplace=True)


class _Chunks:
    """A chunk takes the state from S to `carry @ S + ends`. Every head's chunk is one matrix of a batch."""

    def __init__(self, qk: Tensor, v: Tensor, logs: Tensor) -> None:
        qk, v, logs = qk.reshape(-1, 2 * CHUNK, qk.shape[-1]), v.flatten(0, 1), logs.reshape(2, -1, 1, CHUNK)
        (q, k), so_far = qk.chunk(2, 1), logs[0].cumsum_(-1)
        between = (so_far.mT - so_far).exp_().tril_()  # the decay from column to row
        from_start, beta = logs.exp_().unbind()

        self.scores, overlaps = torch.bmm(qk, k.mT).view(-1, 2, CHUNK, CHUNK).mul_(between.unsqueeze(1)).unbind(1)
        solved = _invert(overlaps * beta.mT).mul_(beta)
        self.written = torch.bmm(solved, v)
        self.erased = k.new_empty(k.shape).baddbmm_(solved.mul_(from_start), k, beta=0, alpha=-1)
        self.query, keys = q * from_start.mT, (k * between[:, -1:].mT).mT
        self.ends, self.carry = torch.bmm(keys, self.written), torch.bmm(keys, self.erased)
        self.carry.diagonal(0, 1, 2).add_(from_start[..., -1])

    def read_out(self, starts: Tensor) -> Tensor:
        corrections = self.written.baddbmm_(self.erased, starts)
        return torch.bmm(self.query, starts).baddbmm_(self.scores, corrections)


def _invert(matrix: Tensor) -> Tensor:
    """The inverse of the identity plus the part below the diagonal, by joining ever larger diagonal blocks.

    Every intermediate is a part of the result, so none can overflow, as the powers in a Neumann series do.
    """
    identity, first, corners = _masks(matrix.device)
    inverse = identity.addcmul(matrix, first, value=-1)
    corners = matrix * corners
    for corner, join in zip(corners.unbind(), identity.expand_as(corners).contiguous().unbind()):
        inverse = torch.bmm(join.baddbmm_(inverse, corner, alpha=-1), inverse)
    return inverse


@functools.cache
def _masks(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The identity, and the lower left quarters of diagonal blocks: those of 2 rows, and those of 4, 8, ... rows."""
    row, column = torch.arange(CHUNK)[:, None], torch.arange(CHUNK)
    quarters = [((row ^ column) >> level == 1) & (row > column) for level in range(CHUNK.bit_length() - 1)]
    masks = torch.stack([row == column, *quarters]).float().to(device)
    return masks[0], masks[1], masks[2:, None]

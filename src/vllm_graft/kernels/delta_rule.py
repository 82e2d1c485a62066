"""Gated DeltaNet in torch: a causal convolution, then the gated delta rule. All of it in float32.

    mixed:     [tokens, channels], before the convolution: queries, keys, then values
    log_decay: [tokens, heads]
    beta:      [tokens, heads]
    taps:      [conv_width, channels]
    history:   [slots, conv_width - 1, channels], the last rows of `mixed`
    state:     [slots, heads, key_size, value_size]

The result is [tokens, heads, value_size]. Several value heads may share a key head.
"""

import functools

import torch
import torch.nn.functional as F

from vllm_graft.kernels.recurrence import CHUNK, Recurrence, Run

Tensor = torch.Tensor
_HEAD_CHUNKS = 1024  # worked on at a time; each takes about 0.5 MiB at size 128
_LEAST_LOG_DECAY = -40.0  # as good as forgetting everything, and keeps sums of decays precise


def reference(
    mixed: Tensor, log_decay: Tensor, beta: Tensor, taps: Tensor, history: Tensor, state: Tensor, runs: list[Run]
) -> Tensor:
    """A token at a time."""
    out: list[Tensor] = []
    for run in runs:
        for done in range(1, run.tokens + 1):
            row = len(out)
            window = torch.cat([history[run.slot], mixed[row, None]])
            history[run.slot] = window[1:]
            q, k, v = _heads(F.silu((window * taps).sum(0)), state)
            memory = state[run.slot] * log_decay[row].exp()[:, None, None]
            correction = beta[row, :, None] * (v - torch.einsum("hk,hkv->hv", k, memory))
            state[run.slot] = memory + torch.einsum("hk,hv->hkv", k, correction)
            out.append(torch.einsum("hk,hkv->hv", q, state[run.slot]))
            for slot in (slot for at, slot in run.snapshots if at == done):
                history[slot], state[slot] = history[run.slot], state[run.slot]
    return torch.stack(out)


def gated_delta(
    mixed: Tensor, log_decay: Tensor, beta: Tensor, taps: Tensor, history: Tensor, state: Tensor, plan: Recurrence
) -> Tensor:
    if not plan.first_slots:
        return _step(mixed, log_decay, beta, taps, history, state, plan.single_slots)
    split = plan.singles
    out = _chunked(mixed[split:], log_decay[split:], beta[split:], taps, history, state, plan)
    if split:
        singles = _step(mixed[:split], log_decay[:split], beta[:split], taps, history, state, plan.single_slots)
        out = torch.cat([singles, out])
    return out


def _heads(channels: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Splits [..., channels] into a scaled unit query, a unit key and a value for each value head."""
    _, heads, key_size, value_size = state.shape
    qk = channels[..., : -heads * value_size].unflatten(-1, (2, -1, 1, key_size))
    qk = qk * qk.square().sum(-1, keepdim=True).add_(1e-6).rsqrt_()
    q, k = qk.expand(*qk.shape[:-2], heads // qk.shape[-3], key_size).flatten(-3, -2).unbind(-3)
    return q * key_size**-0.5, k, channels[..., -heads * value_size :].unflatten(-1, (heads, value_size))


def _step(
    mixed: Tensor, log_decay: Tensor, beta: Tensor, taps: Tensor, history: Tensor, state: Tensor, slots: Tensor
) -> Tensor:
    window = torch.cat([history.index_select(0, slots), mixed[:, None]], 1)
    history.index_copy_(0, slots, window[:, 1:])
    q, k, v = _heads(F.silu((window * taps).sum(1)), state)
    memory = state.index_select(0, slots).mul_(log_decay.exp()[..., None, None])
    correction = (v[:, :, None] - k[:, :, None] @ memory).mul_(beta[..., None, None])
    state.index_copy_(0, slots, memory.addcmul_(k[..., None], correction))
    return (q[:, :, None] @ memory)[:, :, 0]


def _chunked(
    mixed: Tensor, log_decay: Tensor, beta: Tensor, taps: Tensor, history: Tensor, state: Tensor, plan: Recurrence
) -> Tensor:
    padded = torch.cat([history.index_select(0, plan.run_slots).flatten(0, 1), mixed])
    if len(plan.run_slots) > 1:
        padded = padded.index_select(0, plan.padded_rows)
    history.index_copy_(0, plan.save_to, padded[plan.history_rows])
    length = len(padded) - len(taps) + 1
    convolved = padded[:length] * taps[0]
    for tap in range(1, len(taps)):
        convolved.addcmul_(padded[tap : tap + length], taps[tap])
    F.silu(convolved, inplace=True)

    # Padding neither decays nor writes. From here on: [chunks, heads, CHUNK, ...]
    gates = torch.stack([log_decay.clamp(min=_LEAST_LOG_DECAY), beta])[:, plan.token_rows] * plan.live[..., None]
    log_decay, beta = gates.transpose(2, 3)[..., None]
    out = convolved.new_empty((plan.chunks, CHUNK, state.shape[1], state.shape[3]))
    most, memory = max(1, _HEAD_CHUNKS // state.shape[1]), state[0]
    for first in range(0, plan.chunks, most):
        some = slice(first, first + most)
        q, k, v = (part.transpose(1, 2).contiguous() for part in _heads(convolved[plan.conv_rows[some]], state))
        chunks = _Chunks(q, k, v, log_decay[some], beta[some])

        starts = []
        for number, (carry, end) in enumerate(zip(chunks.carry, chunks.ends.unbind()), first):
            starts.append(state[plan.first_slots[number]] if number in plan.first_slots else memory)
            memory = end.baddbmm_(carry, starts[-1])
        out[some] = chunks.read_out(torch.stack(starts)).transpose(1, 2)
        saves = slice(*plan.saved_chunks.searchsorted([first, first + most]))
        state.index_copy_(0, plan.save_to[saves], chunks.ends.index_select(0, plan.save_from[saves] - first))
    return out.flatten(0, 1).index_select(0, plan.out_rows)


class _Chunks:
    """All that can be computed without the state. A chunk then takes it from S to `carry @ S + ends`."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> None:
        upper, _ = _masks(q.device)
        so_far = log_decay.cumsum(-2)
        between = (so_far - so_far.mT).masked_fill_(upper, -torch.inf).exp_()  # the decay from column to row
        from_start, to_end = so_far.exp(), between[..., -1:, :]

        solved = _invert((k @ k.mT).mul_(between).mul_(beta)).mul_(beta.mT)
        self.written, self.erased = solved @ v, (solved * from_start.mT) @ k
        self.scores, self.query = (q @ k.mT).mul_(between), q.mul_(from_start)
        keys = k.mT * to_end
        self.ends, self.carry = keys @ self.written, (keys @ self.erased).neg_()
        self.carry.diagonal(0, -2, -1).add_(from_start[..., -1, :])

    def read_out(self, starts: Tensor) -> Tensor:
        corrections = self.written.sub_(self.erased @ starts)
        return (self.query @ starts).add_(self.scores @ corrections)


def _invert(matrix: Tensor) -> Tensor:
    """The inverse of the identity plus the part below the diagonal, by joining ever larger diagonal blocks.

    Every intermediate is a part of the result, so none can overflow, as the powers in a Neumann series do.
    """
    _, corners = _masks(matrix.device)
    flat = matrix.flatten(0, -3)
    inverse = torch.eye(CHUNK, device=matrix.device).addcmul(flat, corners[0], value=-1)
    for corner in corners[1:]:
        inverse = torch.baddbmm(inverse, inverse @ (flat * corner), inverse, alpha=-1)
    return inverse.view_as(matrix)


@functools.cache
def _masks(device: torch.device) -> tuple[Tensor, tuple[Tensor, ...]]:
    """What lies above the diagonal; and the lower left quarters of diagonal blocks of 2, 4, 8, ... rows."""
    row, column = torch.arange(CHUNK)[:, None], torch.arange(CHUNK)
    corners = [((row ^ column) >> level == 1) & (row > column) for level in range(CHUNK.bit_length() - 1)]
    return (row < column).to(device), torch.stack(corners).float().to(device).unbind()

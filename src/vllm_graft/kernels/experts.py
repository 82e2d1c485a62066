"""Routed experts in torch, as a few batched matmuls.

    x:       [tokens, hidden]
    chosen:  [tokens, picks], expert numbers
    shares:  [tokens, picks]
    gate_up: [experts, 2 * width, hidden], gate rows first
    down:    [experts, hidden, width]

A decode gathers the weights that it needs, with no host read. A larger step reads its routing back, and sorts its rows
into tiles on the host: shapes that had to fit any routing would double the arithmetic.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from vllm_graft.kernels.gather import gather_rows
from vllm_graft.kernels.pointwise import gated
from vllm_graft.kernels.upload import Upload

Tensor = torch.Tensor
Gated = Callable[[Tensor], Tensor]
_WORKSPACE = 640 << 20  # bytes of gathered weights and rows at a time
_READ_ROWS = 20  # rows that take as long as one pass over an expert's weights, at 15 TFLOP/s and 600 GB/s


class Experts(NamedTuple):
    """The last `shared` experts serve every token, with the sigmoid of the router's next score as their share."""

    router: Tensor  # [at least the routed experts + 1, hidden]
    gate_up: Tensor
    down: Tensor
    picks: int
    shared: int

    @property
    def routed(self) -> int:
        return len(self.down) - self.shared


class Mixture:
    """Routes and runs one step's experts. Its layers share the lists of picks, whose shared part never changes."""

    def __init__(self, linear: Callable[[Tensor, Tensor], Tensor], activation: Gated) -> None:
        self.linear, self.activation, self.lists = linear, activation, tuple[Tensor, ...]()

    def __call__(self, x: Tensor, experts: Experts) -> Tensor:
        picks, routed = experts.picks, experts.routed
        if not self.lists:  # with tokens as columns, the parts that are written are contiguous
            chosen = torch.arange(routed - picks, len(experts.down), device=x.device)[:, None].repeat(1, len(x))
            shares = x.new_empty(chosen.shape)
            self.lists = (
                chosen.T,
                shares.T,
                x.new_empty((picks, len(x))),
                chosen[:picks],
                shares[:picks],
                shares[picks:],
            )
        chosen, shares, best, routed_chosen, routed_shares, shared_shares = self.lists
        scores = self.linear(x, experts.router).T
        torch.topk(scores[:routed], picks, 0, sorted=False, out=(best, routed_chosen))
        torch.softmax(best, 0, out=routed_shares)
        torch.sigmoid(scores[routed].expand_as(shared_shares), out=shared_shares)
        return routed_experts(x, chosen, shares, experts.gate_up, experts.down, self.activation)


def reference(x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    out = torch.zeros_like(x, dtype=torch.float32)
    for token, experts in enumerate(chosen.tolist()):
        for pick, expert in enumerate(experts):
            hidden = gated(gate_up[expert].float() @ x[token].float())
            out[token] += shares[token, pick] * (down[expert].float() @ hidden)
    return out


def routed_experts(
    x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor, activation: Gated = gated
) -> Tensor:
    (tokens, picks), (experts, rows, hidden) = chosen.shape, gate_up.shape
    if tokens * picks <= min(experts, _WORKSPACE // (rows * hidden * x.element_size())):
        numbers = chosen.flatten()
        inner = torch.bmm(x[:, None], gather_rows(gate_up, numbers).view(tokens, -1, hidden).mT)
        results = torch.bmm(activation(inner.view(-1, rows))[:, None], gather_rows(down, numbers).mT)
    else:
        *groups, tile_experts, places = Upload(x.device)(*arrange(chosen.cpu().numpy(), experts))
        results = x.new_empty((sum(group.numel() for group in groups), hidden))
        for group, owners, out in zip(groups, (None, tile_experts), results.split([g.numel() for g in groups])):
            _run_tiles(x, group, owners, gate_up, down, activation, out.view(*group.shape, hidden))
        results = gather_rows(results, places)
    return torch.bmm(shares.to(x.dtype)[:, None], results.view(tokens, picks, hidden)).view(tokens, hidden)


def arrange(chosen: np.ndarray, experts: int) -> tuple[np.ndarray, ...]:
    """Sorts picks into tiles: a first for every expert, which reads its weights in place, and more for the busy ones.

    Returns the tokens of the first tiles and of the further ones, each further tile's expert, and each pick's row.
    """
    flat = chosen.astype(np.int16).ravel()  # which numpy sorts by radix
    counts = np.bincount(flat, minlength=experts)
    first, further = _tile_sizes(counts)
    left = np.maximum(counts - first, 0)
    tiles = -(-left // further)
    lengths = np.stack([counts - left, left], 1).ravel()
    starts = np.stack([np.arange(experts) * first, experts * first + (tiles.cumsum() - tiles) * further], 1).ravel()
    rows = np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(len(flat))

    order, places = flat.argsort(kind="stable"), np.empty_like(rows)
    tokens = np.zeros(experts * first + tiles.sum() * further, dtype=np.int64)
    tokens[rows], places[order] = order // chosen.shape[1], rows
    firsts, others = tokens[: experts * first].reshape(experts, first), tokens[experts * first :].reshape(-1, further)
    return firsts, others, np.repeat(np.arange(experts), tiles), places


def _tile_sizes(counts: np.ndarray) -> tuple[int, int]:
    """The cheapest of a few pairs. A further tile's weights are read, written and read again."""
    mean = counts.sum() / len(counts)
    first = np.ceil(mean * np.array([0, 0.75, 1, 1.25, 1.5, 2]) / 8)[:, None] * 8
    further = np.ceil(max(mean, 16) * np.array([0.25, 0.5, 1, 2]) / 8) * 8
    tiles = np.ceil(np.maximum(counts - first, 0)[:, None] / further[:, None]).sum(2)
    costs = len(counts) * (first + _READ_ROWS * (first > 0)) + tiles * (further + 3 * _READ_ROWS)
    row, column = divmod(int(costs.argmin()), len(further))
    return int(first[row, 0]), int(further[column])


def _run_tiles(
    x: Tensor, tokens: Tensor, owners: Tensor | None, gate_up: Tensor, down: Tensor, activation: Gated, out: Tensor
) -> None:
    """Without `owners`, tile e is expert e's."""
    if not tokens.numel():
        return
    elements = (tokens.shape[1] + (0 if owners is None else gate_up.shape[1])) * x.shape[1]
    most = max(1, _WORKSPACE // (elements * x.element_size()))

    def read(weights: Tensor, some: slice) -> Tensor:
        return (weights[some] if owners is None else gather_rows(weights, owners[some])).mT

    for first in range(0, len(out), most):
        some = slice(first, first + most)
        inner = torch.bmm(gather_rows(x, tokens[some].flatten()).view_as(out[some]), read(gate_up, some))
        torch.bmm(activation(inner.flatten(0, 1)).unflatten(0, inner.shape[:2]), read(down, some), out=out[some])

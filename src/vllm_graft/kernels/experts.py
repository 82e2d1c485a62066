"""Routed experts in torch, as a few batched matmuls.

    x:       [tokens, hidden]
    chosen:  [tokens, picks], expert numbers, none of them twice for a token
    shares:  [tokens, picks]
    gate_up: [experts, 2 * width, hidden], gate rows first
    down:    [experts, hidden, width]

A decode gathers the weights that it needs, with no host read. A larger step goes to `tiled_experts.py`.
"""

import functools
from dataclasses import dataclass

import torch

from vllm_graft.kernels import tiled_experts
from vllm_graft.kernels.gather import words
from vllm_graft.kernels.pointwise import gated
from vllm_graft.kernels.tiled_experts import Gated

Tensor = torch.Tensor


@dataclass(eq=False)
class Weights:
    gate_up: Tensor
    down: Tensor

    @functools.cached_property
    def words(self) -> tuple[Tensor, Tensor]:
        return words(self.gate_up), words(self.down)


@dataclass(eq=False)
class Experts(Weights):
    """The last `shared` experts serve every token, with the sigmoids of their scores as their shares."""

    picks: int
    shared: int

    @property
    def routed(self) -> int:
        return self.down.shape[0] - self.shared


class Mixture:
    """Routes and runs one step's experts. A result lasts until the next call.

    The layers share their scratch tensors and the views of them, which cost the host nearly as much as a launch.
    """

    def __init__(self, x: Tensor, experts: Experts, activation: Gated) -> None:
        (tokens, _), picks, routed, count = x.shape, experts.picks, experts.routed, experts.down.shape[0]
        # With tokens as columns, the parts that are written are contiguous.
        chosen = torch.arange(routed - picks, count, device=x.device)[:, None].expand(-1, tokens).contiguous()
        shares = x.new_empty(chosen.shape)
        self._best, self._shares = (x.new_empty((picks, tokens)), chosen[:picks]), (shares[:picks], shares[picks:])
        self._sizes = routed, experts.shared
        self._products = _Products(x, chosen.T, shares.T, experts, activation)

    def __call__(self, x: Tensor, scores: Tensor, experts: Experts) -> Tensor:
        """`scores` is [tokens, at least the experts]."""
        routed, shared, _ = scores.T.split_with_sizes([*self._sizes, scores.shape[1] - sum(self._sizes)])
        torch.topk(routed, experts.picks, 0, sorted=False, out=self._best)
        torch.softmax(self._best[0], 0, out=self._shares[0])
        torch.sigmoid(shared, out=self._shares[1])
        return self._products(x, experts)


class _Products:
    """For whatever `chosen` and `shares` hold when it is called."""

    def __init__(self, x: Tensor, chosen: Tensor, shares: Tensor, weights: Weights, activation: Gated) -> None:
        (tokens, picks), (experts, rows, hidden) = chosen.shape, weights.gate_up.shape
        self.chosen, self.shares, self.activation = chosen, shares[:, None], activation
        self.mixed = x.new_empty((tokens, 1, hidden))
        self.out, pairs = self.mixed[:, 0], tokens * picks
        self.gathers = pairs <= min(experts, tiled_experts.WORKSPACE // (rows * hidden * x.element_size()))
        if self.gathers:
            gate_up, down = (x.new_empty((pairs, *each.shape[1:])) for each in (weights.gate_up, weights.down))
            self.words = (words(gate_up), words(down))
            self.gate_up = gate_up.view(tokens, -1, hidden).mT
            self.down = down.mT
            self.inner, self.results = x.new_empty((tokens, 1, picks * rows)), x.new_empty((pairs, 1, hidden))
            self.inner_rows, self.by_token = self.inner.view(pairs, rows), self.results.view(tokens, picks, hidden)

    def __call__(self, x: Tensor, weights: Weights) -> Tensor:
        if self.gathers:
            numbers = self.chosen.flatten()
            for table, gathered in zip(weights.words, self.words):
                torch.index_select(table, 0, numbers, out=gathered)
            torch.bmm(x.unsqueeze(1), self.gate_up, out=self.inner)
            torch.bmm(self.activation(self.inner_rows).unsqueeze(1), self.down, out=self.results)
            results = self.by_token
        else:
            results = tiled_experts.by_tiles(x, self.chosen, weights.gate_up, weights.down, self.activation)
        torch.bmm(self.shares, results, out=self.mixed)
        return self.out


def routed_experts(x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    weights = Weights(gate_up, down)
    return _Products(x, chosen.long(), shares.to(x.dtype), weights, gated)(x, weights)


def reference(x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    out = torch.zeros_like(x, dtype=torch.float32)
    for token, experts in enumerate(chosen.tolist()):
        for pick, expert in enumerate(experts):
            hidden = gated(gate_up[expert].float() @ x[token].float())
            out[token] += shares[token, pick] * (down[expert].float() @ hidden)
    return out

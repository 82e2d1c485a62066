"""Experts for many tokens, in torch. `experts.py` has the shapes.

Rows are sorted into tiles: a first for every expert, which reads its weights in place, and more for the busy ones. The
host reads back how busy each expert is, since shapes that had to fit any routing would double the arithmetic.
"""

from collections.abc import Callable

import numpy as np
import torch

from vllm_graft.kernels.gather import gather_rows
from vllm_graft.kernels.upload import Upload

Tensor = torch.Tensor
Gated = Callable[[Tensor], Tensor]
WORKSPACE = 640 << 20  # bytes of gathered weights and rows at a time
_READ_ROWS = 20  # rows that take as long as one pass over an expert's weights, at 15 TFLOP/s and 600 GB/s
_FIRST_SIZES, _FURTHER_SIZES = (0, 0.75, 1, 1.25, 1.5, 2), (0.25, 0.5, 1, 2)  # to try, in mean loads of an expert


def by_tiles(x: Tensor, chosen: Tensor, gate_up: Tensor, down: Tensor, activation: Gated) -> Tensor:
    """[tokens, picks, hidden]"""
    firsts, others, owners, rows = arrange(chosen, down.shape[0])
    results = x.new_empty((firsts.numel() + others.numel(), x.shape[1]))
    _run(x, firsts, None, gate_up, down, activation, results[: firsts.numel()])
    _run(x, others, owners, gate_up, down, activation, results[firsts.numel() :])
    return gather_rows(results, rows.flatten()).view(*chosen.shape, -1)


def arrange(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The tokens of the first tiles and of the further ones, each further tile's expert, and each pick's row."""
    tokens = chosen.shape[0]
    so_far = chosen.new_zeros((experts, tokens)).scatter_(0, chosen.T, 1).cumsum_(1)
    turns = so_far.T.gather(1, chosen)  # from 1, among those who chose the same
    counts = so_far[:, -1].cpu().numpy()

    first, further, tiles = _tile_sizes(counts)
    end, total = experts * first, experts * first + int(tiles.sum()) * further
    before = np.arange(experts) * first - 1, end + (tiles.cumsum() - tiles) * further - first - 1
    starts, owners = Upload(chosen.device)(before, np.repeat(np.arange(experts), tiles))
    rows = starts[(turns > first).long(), chosen].add_(turns)
    placed = chosen.new_zeros(total).index_put_((rows,), torch.arange(tokens, device=chosen.device)[:, None])
    return placed[:end].view(experts, first), placed[end:].view(-1, further), owners, rows


def _tile_sizes(counts: np.ndarray) -> tuple[int, int, np.ndarray]:
    """The cheapest pair, and each expert's further tiles. Such a tile's weights are read, written and read again."""
    mean = int(counts.sum()) / len(counts)
    firsts = np.array([-int(-mean * share // 8) * 8 for share in _FIRST_SIZES])[:, None]
    furthers = np.array([-int(-max(mean, 16) * share // 8) * 8 for share in _FURTHER_SIZES])
    tiles = np.ceil(np.maximum(counts - firsts, 0)[:, None] / furthers[:, None])
    costs = len(counts) * (firsts + _READ_ROWS * (firsts > 0)) + tiles.sum(2) * (furthers + 3 * _READ_ROWS)
    row, column = divmod(int(costs.argmin()), len(furthers))
    return int(firsts[row, 0]), int(furthers[column]), tiles[row, column].astype(np.int64)


def _run(
    x: Tensor, tokens: Tensor, owners: Tensor | None, gate_up: Tensor, down: Tensor, activation: Gated, out: Tensor
) -> None:
    """Without `owners`, tile e is expert e's."""
    if not tokens.numel():
        return
    (count, size), hidden = tokens.shape, x.shape[1]
    most = max(1, WORKSPACE // ((size + (0 if owners is None else gate_up.shape[1])) * hidden * x.element_size()))

    def read(weights: Tensor, some: slice) -> Tensor:
        return (weights[some] if owners is None else gather_rows(weights, owners[some])).mT

    for first in range(0, count, most):
        some = slice(first, first + most)
        inner = torch.bmm(gather_rows(x, tokens[some].flatten()).view(-1, size, hidden), read(gate_up, some))
        activated = activation(inner.flatten(0, 1)).view(-1, size, down.shape[2])
        torch.bmm(activated, read(down, some), out=out.view(count, size, hidden)[some])

"""Routed experts in torch, as a few batched matmuls whose shapes do not depend on the routing: no host read.

x:       [tokens, hidden]
chosen:  [tokens, picks], expert numbers
shares:  [tokens, picks]
gate_up: [experts, 2 * width, hidden], gate rows first
down:    [experts, hidden, width]
"""

import torch
import torch.nn.functional as F

from vllm_graft.kernels.gather import gather_rows

Tensor = torch.Tensor
_WORKSPACE = 512 << 20  # bytes of gathered weights and rows at a time
_LARGEST_TILE = 256  # rows


def gated(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate).mul_(up)


def reference(x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    out = torch.zeros_like(x, dtype=torch.float32)
    for token, experts in enumerate(chosen.tolist()):
        for pick, expert in enumerate(experts):
            out[token] += shares[token, pick] * (
                down[expert].float() @ gated(gate_up[expert].float() @ x[token].float())
            )
    return out


def routed_experts(x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    experts, picks = len(gate_up), chosen.numel()
    if 2 * picks <= experts:  # gathering the chosen weights moves less than reading them all
        rows = x[:, None].expand(-1, chosen.shape[1], -1).reshape(picks, 1, -1)
        results = torch.empty_like(rows)
        _run_tiles(rows, None, chosen.flatten(), gate_up, down, results)
    else:
        tile = min(_LARGEST_TILE, -(-picks // (8 * experts)) * 8)
        tokens, tile_experts, places = _arrange(chosen, experts, tile)
        results = x.new_empty((*tokens.shape, x.shape[1]))
        _run_tiles(x, tokens[:experts], None, gate_up, down, results[:experts])
        _run_tiles(x, tokens[experts:], tile_experts[experts:], gate_up, down, results[experts:])
        results = gather_rows(results.flatten(0, 1), places)
    return torch.bmm(shares.to(x.dtype)[:, None], results.view(*chosen.shape, -1))[:, 0]


def _arrange(chosen: Tensor, experts: int, tile: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts picks into tiles. Tile e is expert e's first; the busy experts' further tiles follow.

    Returns the token in each row of each tile, each tile's expert, and each pick's row.
    """
    expert, pick = chosen.flatten().sort(stable=True)
    counts = expert.new_zeros(experts).index_add_(0, expert, torch.ones_like(expert))
    further = (counts - 1).clamp_(min=0) // tile
    rank = torch.arange(len(pick), device=pick.device) - (counts.cumsum(0) - counts)[expert]
    before = torch.where(rank < tile, expert, (further.cumsum(0) - further + (experts - 1))[expert])
    place = before * tile + rank

    tiles = experts + len(pick) // tile  # enough for any routing
    tokens = pick.new_zeros(tiles * tile).index_copy_(0, place, pick // chosen.shape[1])
    tile_experts = pick.new_zeros(tiles).index_copy_(0, place // tile, expert)
    return tokens.view(tiles, tile), tile_experts, torch.empty_like(place).index_copy_(0, pick, place)


def _run_tiles(
    x: Tensor, tokens: Tensor | None, experts: Tensor | None, gate_up: Tensor, down: Tensor, out: Tensor
) -> None:
    """Without `tokens`, `x` is in tiles already. Without `experts`, tile e reads expert e's weights in place."""
    tile_bytes = (
        (2 * out[0].numel() + (0 if experts is None else gate_up[0].numel())) * out.element_size() if len(out) else 1
    )
    most = max(1, _WORKSPACE // tile_bytes)
    for first in range(0, len(out), most):
        some = slice(first, first + most)
        rows = x[some] if tokens is None else gather_rows(x, tokens[some].flatten()).view_as(out[some])
        hidden = gated(torch.bmm(rows, (gate_up[some] if experts is None else gather_rows(gate_up, experts[some])).mT))
        torch.bmm(hidden, (down[some] if experts is None else gather_rows(down, experts[some])).mT, out=out[some])

"""Prefill attention in torch: gather the context once, then two matmuls and a softmax for each tile of queries.

The heads that share a KV head are folded into the rows, so keys are never repeated. A context too long for the
workspace goes by in stretches, whose results are merged by log-sum-exp.
"""

from collections.abc import Sequence

import numpy as np
import torch

from vllm_graft.kernels.attention.spec import WORKSPACE, Span, Spec, slopes_of
from vllm_graft.kernels.gather import gather_rows
from vllm_graft.kernels.upload import Upload

_ALIGN = 8  # matrix units need row lengths that are a multiple of this
_MOST_QUERIES = 1024  # a tile computes its whole square on the diagonal, half of it in vain


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step


class Pregathered:
    def __init__(self, spans: Sequence[Span], spec: Spec, upload: Upload, workspace: int = WORKSPACE) -> None:
        self.spans, self.spec = spans, spec
        self.unit = unit = int(np.lcm(spec.block_size, _ALIGN))
        used = [span.blocks[: -(-span.length // spec.block_size)] for span in spans]
        self.tables = upload(
            *(np.pad(blocks, (0, -len(blocks) % (unit // spec.block_size)), "edge") for blocks in used)
        )
        self.positions = torch.arange(_round_up(max(span.length for span in spans), unit), device=upload.device)
        self.slopes = slopes_of(spec, upload.device)

        itemsize = spec.matmul_dtype.itemsize
        self.stretch = max(1, workspace // (2 * spec.kv_heads * spec.head_size * itemsize) // unit) * unit
        self.most_scores = workspace // (itemsize if self.slopes is None else 8)  # ALiBi works on a float32 copy

    def __call__(self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, out: torch.Tensor) -> None:
        spec = self.spec
        for span, table in zip(self.spans, self.tables):
            rows = slice(span.row, span.row + span.count)
            # [kv_heads, tokens, group, head_size]
            q, result = (t[rows].unflatten(1, (spec.kv_heads, spec.group)).transpose(0, 1) for t in (query, out))
            q = (q.to(spec.matmul_dtype) * spec.scale).contiguous()
            first, last = spec.first_key(span.position) // self.unit * self.unit, _round_up(span.length, self.unit)
            merger = _Merger(q) if last - first > self.stretch else None
            for start in range(first, last, self.stretch):
                blocks = table[start // spec.block_size : (start + self.stretch) // spec.block_size]
                k, v = (
                    gather_rows(cache, blocks).flatten(0, 1).to(q.dtype).transpose(0, 1) for cache in (keys, values)
                )
                self._attend(span, q, k, v, start, result, merger)
                del k, v
            if merger:
                result.copy_(merger.total)

    def _attend(
        self,
        span: Span,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        start: int,
        result: torch.Tensor,
        merger: "_Merger | None",
    ) -> None:
        """All of a span's queries against the stretch `k`, `v`: [kv_heads, keys from `start` on, head_size]."""
        spec = self.spec
        fit = max(1, self.most_scores // (spec.heads * k.shape[1]))
        tile = min(_MOST_QUERIES, 1 << (fit.bit_length() - 1))
        for at in range(0, span.count, tile):
            tokens = slice(at, min(at + tile, span.count))
            queries = range(span.position + tokens.start, span.position + tokens.stop)
            seen = range(
                max(start, spec.first_key(queries.start) // _ALIGN * _ALIGN),
                min(start + k.shape[1], _round_up(queries.stop if spec.causal else span.length, _ALIGN)),
            )
            if not seen:
                continue
            columns, shape = slice(seen.start - start, seen.stop - start), (len(queries), spec.group)
            scores = torch.bmm(q[:, tokens].flatten(1, 2), k[:, columns].mT).unflatten(1, shape)
            scores = self._adjusted(scores, queries, seen, span.length)
            weights = scores.softmax(-1)
            part = torch.bmm(weights.flatten(1, 2).to(v.dtype), v[:, columns]).unflatten(1, shape)
            if merger:
                merger.add(tokens, part, scores, weights)
            else:
                result[:, tokens] = part
            del scores, weights

    def _adjusted(self, scores: torch.Tensor, queries: range, seen: range, length: int) -> torch.Tensor:
        """Caps, biases and masks `scores`: [kv_heads, queries, group, seen]. A mask touches only its own columns."""
        spec = self.spec
        query_at = self.positions[queries.start : queries.stop, None, None]
        key_at = self.positions[seen.start : seen.stop]
        if spec.soft_cap:
            scores.div_(spec.soft_cap).tanh_().mul_(spec.soft_cap)
        if self.slopes is not None:
            distance = key_at.float() - query_at.float()
            scores = scores.float().addcmul_(self.slopes.view(spec.kv_heads, 1, spec.group, 1), distance)

        hidden = torch.finfo(scores.dtype).min  # not -inf: a row may see nothing of this stretch
        right = max(0, (queries.start + 1 if spec.causal else length) - seen.start)
        if right < len(seen):
            scores[..., right:].masked_fill_(key_at[right:] > (query_at if spec.causal else length - 1), hidden)
        if spec.window and (left := spec.first_key(queries.stop - 1) - seen.start) > 0:
            scores[..., :left].masked_fill_(key_at[:left] <= query_at - spec.window, hidden)
        return scores


class _Merger:
    """The running result over several stretches of keys."""

    def __init__(self, q: torch.Tensor) -> None:
        self.total = torch.zeros_like(q, dtype=torch.float32)
        self.log_sum = torch.full_like(self.total[..., :1], -torch.inf)

    def add(self, tokens: slice, part: torch.Tensor, scores: torch.Tensor, weights: torch.Tensor) -> None:
        # weight = exp(score - log_sum) for any key, and the best key's has the most precision left.
        peak, best = scores.max(-1, keepdim=True)
        log_sum = peak.float() - weights.gather(-1, best).float().log()
        self.total[:, tokens].lerp_(part.float(), torch.sigmoid(log_sum - self.log_sum[:, tokens]))
        self.log_sum[:, tokens] = torch.logaddexp(self.log_sum[:, tokens], log_sum)

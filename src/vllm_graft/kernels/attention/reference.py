"""Attention as its definition reads, in float32. Slow, and quadratic in memory."""

from collections.abc import Sequence

import torch

from vllm_graft.kernels.attention.spec import Span, Spec, slopes_of
from vllm_graft.kernels.upload import Upload


class Reference:
    def __init__(self, spans: Sequence[Span], spec: Spec, upload: Upload) -> None:
        self.spans, self.spec = spans, spec

    def __call__(self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, out: torch.Tensor) -> None:
        spec = self.spec
        for span in self.spans:
            rows, blocks = slice(span.row, span.row + span.count), span.blocks.tolist()
            k, v = (cache[blocks].flatten(0, 1)[: span.length].float() for cache in (keys, values))
            k, v = k.repeat_interleave(spec.group, 1), v.repeat_interleave(spec.group, 1)
            scores = torch.einsum("qhd,khd->hqk", query[rows].float(), k) * spec.scale
            positions = torch.arange(span.length, device=query.device)
            distance = positions[span.position :, None] - positions
            if spec.soft_cap:
                scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)
            if (slopes := slopes_of(spec, query.device)) is not None:
                scores -= slopes[:, None, None] * distance
            if spec.causal:
                scores.masked_fill_(distance < 0, -torch.inf)
            if spec.window:
                scores.masked_fill_(distance >= spec.window, -torch.inf)
            out[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)

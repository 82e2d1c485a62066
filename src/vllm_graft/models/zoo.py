"""One of vLLM's own decoders, driven by our runner."""

from typing import Any

import torch
from vllm.attention import Attention
from vllm.model_executor.sampling_metadata import SamplingMetadata

from vllm_graft.errors import UnsupportedError
from vllm_graft.kernels.delta.spec import Layers
from vllm_graft.kernels.experts import routed_experts
from vllm_graft.models.interface import Batch, Vision


class ZooModel:
    delta: Layers | None = None
    vision: Vision | None = None
    carried = 0

    def __init__(self, module: Any, block_size: int) -> None:
        self.module = module
        self.attention = [part.impl.spec(block_size) for part in module.modules() if isinstance(part, Attention)]
        if len({(spec.kv_heads, spec.head_size) for spec in self.attention}) != 1:
            raise UnsupportedError(f"{type(module).__name__}'s layers do not share one shape of KV cache")

    def forward(self, batch: Batch) -> torch.Tensor:
        inputs = {"input_ids": batch.tokens, "positions": batch.positions[0], "intermediate_tensors": None}
        return self.module(**inputs, kv_caches=batch.kv, attn_metadata=batch.attention)

    def logits(self, hidden: torch.Tensor, rows: torch.Tensor) -> torch.Tensor | None:
        return self.module.compute_logits(hidden, SamplingMetadata([], rows, {}, 0))

    def drop_draft_head(self) -> None:
        """It has none."""


def fused_moe(
    layer: Any,
    x: torch.Tensor,
    router_logits: torch.Tensor,
    top_k: int,
    renormalize: bool,
    use_grouped_topk: bool,
    custom_routing_function: Any = None,
    **_: object,
) -> torch.Tensor:
    """vLLM's `FusedMoE`, whose own form needs compiled ops."""
    if use_grouped_topk:
        raise UnsupportedError("this model routes to groups of experts, which vllm-graft does not support")
    if custom_routing_function:
        shares, chosen = custom_routing_function(x, router_logits, top_k, renormalize)
    else:
        shares, chosen = router_logits.softmax(-1, dtype=torch.float32).topk(top_k)
        shares = shares / shares.sum(-1, keepdim=True) if renormalize else shares
    return getattr(layer, "routed_experts", routed_experts)(x, chosen, shares, layer.w13_weight, layer.w2_weight)

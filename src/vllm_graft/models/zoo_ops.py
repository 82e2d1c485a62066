"""Puts our ops into the layers of one of vLLM's own models."""

from typing import Any

import torch
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from vllm_graft.kernels.ops import Ops

Tensor = torch.Tensor


def install(model: Any, ops: Ops, fused: bool) -> None:
    for part in model.modules():
        if type(getattr(part, "quant_method", None)) is UnquantizedLinearMethod or isinstance(part, ParallelLMHead):
            _take_linear(part, ops)
        elif fused:
            _fuse(part, ops)


def _take_linear(layer: Any, ops: Ops) -> None:
    if isinstance(layer, ParallelLMHead):  # which may share its weight with the embedding
        method, weight = layer.linear_method, ops.pack(layer.weight.data)
    else:
        method, weight = layer.quant_method, ops.pack(layer.weight.data)
        layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    method.apply = lambda _, x, bias=None: ops.linear(x, weight, bias)


def _fuse(part: Any, ops: Ops) -> None:
    from vllm_graft.kernels.fused import rowwise

    def norm(x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        if residual is None:
            return rowwise.normed(x, part.variance_epsilon, weight=part.weight)
        return rowwise.normed(residual, part.variance_epsilon, x, part.weight), residual

    def rotate(positions: Tensor, *both: Tensor) -> list[Tensor]:
        return [rowwise.rotate_(x.flatten(1), positions, part.cos_sin_cache, part.head_size).view_as(x) for x in both]

    kind = type(part)
    if kind is RMSNorm and not getattr(part, "variance_size_override", None):
        part._forward_method = norm
    elif kind is SiluAndMul:
        part._forward_method = ops.gated
    elif getattr(kind, "forward_native", None) is RotaryEmbedding.forward_native and part.is_neox_style:
        part._forward_method = rotate
    elif hasattr(part, "w13_weight"):
        part.routed_experts = ops.routed_experts

"""Puts the Triton ops into the layers of one of vLLM's own models."""

import functools
from typing import Any

import torch
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from vllm_graft.kernels.fused import rowwise
from vllm_graft.kernels.ops import Ops

Tensor = torch.Tensor


def fuse(model: Any, ops: Ops) -> None:
    for part in model.modules():
        kind = type(part)
        if kind is RMSNorm and not getattr(part, "variance_size_override", None):
            part._forward_method = functools.partial(_norm, part)
        elif kind is SiluAndMul:
            part._forward_method = ops.gated
        elif getattr(kind, "forward_native", None) is RotaryEmbedding.forward_native and part.is_neox_style:
            part._forward_method = functools.partial(_rotate, part)
        elif type(getattr(part, "quant_method", None)) is UnquantizedLinearMethod:
            part.quant_method.apply = functools.partial(_linear, ops)
        elif hasattr(part, "w13_weight"):
            part.routed_experts = ops.routed_experts


def _norm(layer: Any, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
    if residual is None:
        return rowwise.normed(x, layer.variance_epsilon, weight=layer.weight)
    return rowwise.normed(residual, layer.variance_epsilon, x, layer.weight), residual


def _rotate(layer: Any, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, ...]:
    table, size = layer.cos_sin_cache, layer.head_size
    return tuple(rowwise.rotate_(x.flatten(1), positions, table, size).view_as(x) for x in (query, key))


def _linear(ops: Ops, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return ops.linear(x, layer.weight) if bias is None else torch.nn.functional.linear(x, layer.weight, bias)

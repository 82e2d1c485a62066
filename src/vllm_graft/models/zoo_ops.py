"""Puts our ops into the layers of one of vLLM's own models."""

import functools
from typing import Any

import torch
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod

from vllm_graft.kernels.ops import Ops
from vllm_graft.kernels.pointwise import rotary_table

Tensor = torch.Tensor


def install(model: Any, ops: Ops) -> None:
    for part in model.modules():
        kind = type(part)
        if type(getattr(part, "quant_method", None)) is UnquantizedLinearMethod:
            part.weight = torch.nn.Parameter(_take_linear(part.quant_method, part.weight, ops), requires_grad=False)
        elif isinstance(part, ParallelLMHead) and type(part.linear_method) is UnquantizedEmbeddingMethod:
            _take_linear(part.linear_method, part.weight, ops)  # its weight stays, as the embedding may share it
        elif kind is RMSNorm and not getattr(part, "variance_size_override", None):
            part.forward = functools.partial(
                _norm, ops, part.variance_epsilon, part.weight.float() * len(part.weight) ** 0.5
            )
        elif kind is SiluAndMul:
            part.forward = ops.gated
        elif _is_plain_rotary(kind) and part.is_neox_style:
            part.forward = _Rotation(part, ops)
        elif hasattr(part, "w13_weight"):
            part.routed_experts = ops.routed_experts


def _is_plain_rotary(kind: type) -> bool:
    return all(getattr(kind, name, None) is getattr(RotaryEmbedding, name) for name in ("forward", "forward_native"))


def _take_linear(method: Any, weight: Tensor, ops: Ops) -> Tensor:
    packed = ops.pack(weight.data)
    method.apply = lambda _, x, bias=None: ops.linear(x, packed, bias)
    return packed


def _norm(
    ops: Ops, eps: float, weight: Tensor, x: Tensor, residual: Tensor | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    if residual is None:
        return ops.normed(x, eps, weight=weight)
    return ops.normed(residual, eps, x, weight), residual


class _Rotation:
    """All layers pass the same tensor of positions, so its table is made once a step."""

    def __init__(self, layer: Any, ops: Ops) -> None:
        self.angles, self.size, self.ops = layer.cos_sin_cache, layer.head_size, ops
        self.positions: Tensor | None = None

    def __call__(self, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        if positions is not self.positions:
            cos, sin = self.angles.index_select(0, positions).chunk(2, -1)
            self.positions, self.table = positions, rotary_table(cos, sin)
        for x in (query, key):
            self.ops.rotate_(x.view(len(x), -1, self.size), self.table)
        return query, key

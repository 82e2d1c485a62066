"""Our attention as a vLLM backend, for the layers of vLLM's own models."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from vllm.attention.backends.abstract import AttentionType
from vllm.attention.backends.utils import CommonAttentionState

from vllm_graft import devices
from vllm_graft.engine.forms import Forms
from vllm_graft.errors import UnsupportedError
from vllm_graft.kernels.attention.paged import PagedAttention
from vllm_graft.kernels.attention.spec import Span, Spec
from vllm_graft.kernels.upload import Upload

_LARGEST_HEAD = 256


class Impl:
    def __init__(
        self,
        heads: int,
        head_size: int,
        scale: float,
        kv_heads: int,
        alibi_slopes: list[float] | None,
        window: int | None,
        _cache_dtype: str,
        block_sparse: object,
        soft_cap: float | None,
    ) -> None:
        if block_sparse is not None:
            raise UnsupportedError("this model needs block-sparse attention, which vllm-graft does not have")
        if head_size > _LARGEST_HEAD:
            raise UnsupportedError(f"attention takes head sizes up to {_LARGEST_HEAD}; this model's is {head_size}")
        self.num_heads, self.num_kv_heads, self.head_size, self.scale = heads, kv_heads, head_size, scale
        slopes = None if alibi_slopes is None else tuple(map(float, alibi_slopes))
        options: Any = {
            "window": window,
            "soft_cap": soft_cap,
            "alibi_slopes": slopes,
            "dtype": torch.get_default_dtype(),
        }
        self.spec = functools.cache(functools.partial(Spec, heads, kv_heads, head_size, scale=float(scale), **options))

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor | None,
        attention: Any,
        *_scales: float,
        attn_type: AttentionType,
    ) -> torch.Tensor:
        """`attention` is what vLLM passes down as metadata: a `PagedAttention`, or a `Metadata`."""
        assert attn_type == AttentionType.DECODER
        q, k, v = (tensor.reshape(len(tensor), -1, self.head_size) for tensor in (query, key, value))
        if kv_cache is None or not kv_cache.numel():  # vLLM's runner, embedding or profiling: blocks of one token
            kv_cache = k.new_empty((2, len(k), 1, *k.shape[1:]))
        return attention(self.spec(kv_cache.shape[2]), q, k, v, kv_cache).flatten(1)


@dataclass
class Metadata:
    """A step as vLLM's runner describes it. Our runner passes its `PagedAttention` instead."""

    spans: list[Span]
    use_cuda_graph = False
    prefill_metadata = None

    def __post_init__(self) -> None:
        self.decode_metadata = self
        self._plans: dict[Spec, PagedAttention] = {}

    def asdict_zerocopy(self) -> dict[str, Any]:
        return {"spans": self.spans}

    def __call__(self, spec: Spec, query: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        if spec not in self._plans:
            forms = Forms(devices.describe(query.device.type))
            self._plans[spec] = PagedAttention(self.spans, [spec], forms, Upload(query.device))
        return self._plans[spec](spec, query, *others)


class Builder:
    def __init__(self, inputs: Any) -> None:
        self.inputs = inputs

    def build(self, *_: object) -> Metadata:
        spans, row = [], 0
        for group in self.inputs.inter_data_list:
            for name, count, length in zip(group.seq_ids, group.query_lens, group.orig_seq_lens):
                table = (group.block_tables or {}).get(name)
                spans.append(Span(row, count, length, np.array(table) if table else np.arange(row, row + count)))
                row += count
        return Metadata(spans)


class Backend:
    get_name = staticmethod(lambda: "graft")
    get_impl_cls = staticmethod(lambda: Impl)
    get_metadata_cls = staticmethod(lambda: Metadata)
    get_state_cls = staticmethod(lambda: CommonAttentionState)
    make_metadata, make_metadata_builder = Metadata, Builder

    @staticmethod
    def get_kv_cache_shape(blocks: int, block_size: int, kv_heads: int, head_size: int) -> tuple[int, ...]:
        return 2, blocks, block_size, kv_heads, head_size

    @staticmethod
    def swap_blocks(source: torch.Tensor, target: torch.Tensor, pairs: torch.Tensor) -> None:
        target[:, pairs[:, 1]] = source[:, pairs[:, 0]].to(target.device)

    @staticmethod
    def copy_blocks(caches: list[torch.Tensor], pairs: torch.Tensor) -> None:
        for cache in caches:
            Backend.swap_blocks(cache, cache, pairs)


def select(*_: object, **__: object) -> type:
    return Backend

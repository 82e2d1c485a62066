"""One step's attention, as a layer sees it: write the new keys and values, then attend."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

from vllm_graft.kernels.attention.spec import Form, Span, Spec
from vllm_graft.kernels.upload import Upload

Planner = Callable[[Sequence[Span], Spec, Upload], list[Form]]


def slots_of(spans: Sequence[Span], block_size: int) -> np.ndarray:
    """Where each query row's key and value go in the cache."""
    slots = np.empty(sum(span.count for span in spans), dtype=np.int64)
    for span in spans:
        at = span.position if span.count == 1 else np.arange(span.position, span.length)
        slots[span.row : span.row + span.count] = span.blocks[at // block_size] * block_size + at % block_size
    return slots


class PagedAttention:
    def __init__(self, spans: Sequence[Span], specs: Iterable[Spec], planner: Planner, upload: Upload) -> None:
        self._forms = {spec: planner(spans, spec, upload) for spec in specs}
        (self.slots,) = upload(slots_of(spans, next(iter(self._forms)).block_size))

    def __call__(
        self, spec: Spec, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, cache: torch.Tensor
    ) -> torch.Tensor:
        """`key` and `value` are [tokens, kv_heads, head_size]; `cache` is the key cache stacked on the value cache."""
        for stored, new in zip(cache.flatten(1, 2), (key, value)):
            stored.index_copy_(0, self.slots, new)
        return self.attend(spec, query, cache)

    def attend(self, spec: Spec, query: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
        """For a layer that has written to `slots` itself."""
        out, (keys, values) = query.new_empty(query.shape), cache.unbind()
        for form in self._forms[spec]:
            form(query, keys, values, out)
        return out

"""Random problems for any form of attention, and its error on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from vllm_graft.kernels.attention.reference import Reference
from vllm_graft.kernels.attention.spec import Form, Span, Spec
from vllm_graft.kernels.upload import Upload


def make_spec(
    heads: int = 4,
    kv_heads: int = 2,
    head_size: int = 64,
    block_size: int = 16,
    dtype: torch.dtype = torch.float32,
    alibi: bool = False,
    **options: Any,
) -> Spec:
    slopes = tuple(2.0 ** (-8 * (n + 1) / heads) for n in range(heads)) if alibi else None
    return Spec(heads, kv_heads, head_size, block_size, dtype, head_size**-0.5, alibi_slopes=slopes, **options)


@dataclass
class Problem:
    spec: Spec
    spans: list[Span]
    query: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor

    @classmethod
    def random(
        cls,
        spec: Spec,
        sizes: Sequence[tuple[int, int]],
        device: torch.device | str = "cpu",
        shuffled: bool = True,
        unused: float = 100.0,
    ) -> "Problem":
        """`sizes` holds (new tokens, tokens already cached) for each sequence. Free slots hold `unused`."""
        generator = torch.Generator(device).manual_seed(0)
        needs = [-(-(new + cached) // spec.block_size) for new, cached in sizes]
        total = sum(needs) + 1024 // spec.block_size
        order = np.random.default_rng(0).permutation(total) if shuffled else np.arange(total)

        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, device=device).to(spec.dtype)

        cache = torch.full((2, total * spec.block_size, spec.kv_heads, spec.head_size), unused, device=device)
        cache, spans, row = cache.to(spec.dtype), [], 0
        for (new, cached), blocks in zip(sizes, np.split(order, np.cumsum(needs))):
            slots = (blocks[:, None] * spec.block_size + np.arange(spec.block_size)).ravel()[: new + cached]
            cache[:, torch.from_numpy(slots).to(device)] = normal(2, new + cached, spec.kv_heads, spec.head_size)
            spans.append(Span(row, new, new + cached, blocks))
            row += new
        query = normal(row, spec.heads + 1, spec.head_size)[:, 1:]  # strided, like a slice of a merged projection
        return cls(spec, spans, query, *cache.unflatten(1, (total, spec.block_size)))

    def build(self, form: Callable[..., Any], **options: Any) -> Any:
        return form(self.spans, self.spec, Upload(self.query.device), **options)

    def run(self, built: Form, dtype: torch.dtype | None = None) -> torch.Tensor:
        out = torch.full(self.query.shape, torch.nan, dtype=dtype or self.spec.dtype, device=self.query.device)
        built(self.query, self.keys, self.values, out)
        return out

    def error(self, form: Callable[..., Form], **options: Any) -> float:
        """The worst token's relative error against the reference; NaN if a row was not written."""
        expected = self.run(self.build(Reference), torch.float32).flatten(1)
        found = self.run(self.build(form, **options)).float().flatten(1)
        return ((found - expected).norm(dim=1) / expected.norm(dim=1)).max().item()

"""Chooses the forms of the kernels, once, from the device and from what the patches have put into vLLM.

Four patches are the way in: `enable_triton` decides `HAS_TRITON`, and `tune_tiles`, `pregathered_attention` and
`partitioned_decode` each give vLLM's `PagedAttention` one attribute. Leaving one out leaves its feature out.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from vllm import triton_utils
from vllm.attention.ops.paged_attn import PagedAttention

from vllm_graft import settings
from vllm_graft.devices import Device, tiles, triton_probe
from vllm_graft.devices.timing import wall_ms
from vllm_graft.engine.drafter import MOST_DRAFTS
from vllm_graft.kernels import packed
from vllm_graft.kernels.attention.problem import Problem
from vllm_graft.kernels.attention.reference import Reference
from vllm_graft.kernels.attention.spec import Form, Span, Spec
from vllm_graft.kernels.ops import Ops, checked
from vllm_graft.kernels.upload import Upload

_DECODE_TILES = 2  # for a few drafts; the second finds its keys in the L2 cache


class Forms:
    def __init__(self, device: Device) -> None:
        self.device, self.ops, self.wide = device, Ops(), False
        self.triton = triton_utils.HAS_TRITON and (device.torch_type != "cpu" or settings.triton_interpreted())
        self._prefill = getattr(PagedAttention, "prefill_form", Reference)
        self._decode = getattr(PagedAttention, "decode_form", None)
        untuned = functools.partial(tiles.fitted, tiles.UNTUNED)
        self._tiles = functools.cache(functools.partial(getattr(PagedAttention, "tiles", untuned), device))

    def choose_ops(self, device: torch.device, dtype: torch.dtype) -> dict[str, str]:
        """Returns what became of each op that a vendor's library offers."""
        if self.triton:
            from vllm_graft.kernels.fused import fused_ops

            self.ops = fused_ops(self.device)
        elif self.device.packs_weights:
            self.ops = Ops(pack=packed.pack, linear=packed.linear)
        else:
            self.ops, refused = checked(offered := self.device.vendor_ops(), device, dtype)
            return {
                name: f"is not used: {refused[name]}" if name in refused else "passed its check" for name in offered
            }
        return {}

    def describe(self, spec: Spec) -> str:
        if self.triton:
            chosen = self._tiles(spec.head_size, spec.dtype.itemsize)
            return f"Triton, with prefill {chosen.prefill} and decode {chosen.decode}"
        why = triton_probe.verdict().reason if not triton_utils.HAS_TRITON else self.device.triton_off
        names = self._prefill.__name__, (self._decode or self._prefill).__name__
        matmuls = replace(spec, wide=self.wide).matmul_dtype
        return f"torch, with prefill {names[0]} and decode {names[1]} in {matmuls}. Triton is off: {why}"

    def time_precisions(self, spec: Spec, device: torch.device) -> None:
        """Prefill takes float32 matmuls where those are clearly faster: not every card has a fast float16."""
        if not self.triton and spec.dtype == torch.float16:
            problem = Problem.random(spec, [(256, 4096)], device)
            forms = (self._prefill(problem.spans, replace(spec, wide=wide), Upload(device)) for wide in (False, True))
            narrow_ms, wide_ms = (wall_ms(functools.partial(problem.run, form), device, 3) for form in forms)
            self.wide = wide_ms < 0.8 * narrow_ms

    def __call__(self, spans: Sequence[Span], spec: Spec, upload: Upload) -> list[Form]:
        """One form for the long spans, and one for the short, or in torch one for each short length."""
        if self.triton:
            return self._tiled(spans, spec, upload)
        return [
            self._decode(some, spec, upload, self.device.one_pass_keys)
            if short and self._decode
            else self._prefill(some, replace(spec, wide=self.wide), upload)
            for short, some in _grouped(spans, lambda count: count if count <= 1 + MOST_DRAFTS else 0)
        ]

    def _tiled(self, spans: Sequence[Span], spec: Spec, upload: Upload) -> list[Form]:
        from vllm_graft.kernels.attention.tiled import Tiled

        chosen = self._tiles(spec.head_size, spec.dtype.itemsize)
        few = _DECODE_TILES * max(1, chosen.decode.rows // spec.group)
        mean = sum(span.count for span in spans) / len(spans)
        return [
            Tiled(some, spec, upload, chosen.decode if short else chosen.prefill, self.device.multiprocessors)
            for short, some in _grouped(spans, lambda count: (mean if upload.fixed else count) <= few)
        ]


def _grouped(spans: Sequence[Span], kind_of: Callable[[int], int]) -> list[tuple[int, list[Span]]]:
    groups: dict[int, list[Span]] = {}
    for span in spans:
        groups.setdefault(kind_of(span.count), []).append(span)
    return list(groups.items())

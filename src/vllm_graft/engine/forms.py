"""Chooses the forms of attention, once, from the device and from what the patches have put into vLLM.

Four patches are the way in: `enable_triton` decides `HAS_TRITON`, and `tune_tiles`, `pregathered_attention` and
`partitioned_decode` each give vLLM's `PagedAttention` one attribute. Leaving one out leaves its feature out.
"""

import functools
from collections.abc import Callable, Sequence

from vllm import triton_utils
from vllm.attention.ops.paged_attn import PagedAttention

from vllm_graft import settings
from vllm_graft.devices import Device, tiles, triton_probe
from vllm_graft.kernels.attention.reference import Reference
from vllm_graft.kernels.attention.spec import Form, Span, Spec
from vllm_graft.kernels.upload import FixedUpload, Upload


class Forms:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.triton = triton_utils.HAS_TRITON and (device.torch_type != "cpu" or settings.triton_interpreted())
        self._prefill = getattr(PagedAttention, "prefill_form", Reference)
        self._decode = getattr(PagedAttention, "decode_form", None)
        untuned = functools.partial(tiles.fitted, tiles.UNTUNED)
        self._tiles = functools.cache(functools.partial(getattr(PagedAttention, "tiles", untuned), device))

    def describe(self, spec: Spec) -> str:
        if self.triton:
            chosen = self._tiles(spec.head_size, spec.dtype.itemsize)
            return f"Triton, with prefill {chosen.prefill} and decode {chosen.decode}"
        why = triton_probe.verdict().reason if not triton_utils.HAS_TRITON else self.device.triton_off
        names = self._prefill.__name__, (self._decode or self._prefill).__name__
        return f"torch, with prefill {names[0]} and decode {names[1]}. Triton is off: {why}"

    def __call__(self, spans: Sequence[Span], spec: Spec, upload: Upload) -> list[Form]:
        """One form for the short spans and one for the long."""
        prefill: Callable[..., Form] = self._prefill
        decode: Callable[..., Form] = self._prefill
        most_short = 1
        if self.triton:
            from vllm_graft.kernels.attention.tiled import Tiled

            chosen = self._tiles(spec.head_size, spec.dtype.itemsize)
            tiled = functools.partial(
                Tiled, multiprocessors=self.device.multiprocessors, fixed=isinstance(upload, FixedUpload)
            )
            prefill, decode = (
                functools.partial(tiled, tile=chosen.prefill),
                functools.partial(tiled, tile=chosen.decode),
            )
            most_short = max(1, chosen.decode.rows // spec.group)
        elif self._decode:
            decode = functools.partial(self._decode, one_pass_keys=self.device.one_pass_keys)

        short, long = [s for s in spans if s.count <= most_short], [s for s in spans if s.count > most_short]
        return [form(some, spec, upload) for form, some in ((decode, short), (prefill, long)) if some]

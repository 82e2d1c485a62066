"""The model's ops in Triton. None reads from the device, so a CUDA graph can hold a whole pass.

No kernel is specialised on more than a few tokens: once each class of tile has run, nothing more compiles.
"""

import functools

from vllm_graft.devices import Device
from vllm_graft.kernels.delta.recurrence import Recurrence
from vllm_graft.kernels.fused import delta, experts, matvec, rowwise, sampling
from vllm_graft.kernels.ops import Ops


def fused_ops(device: Device) -> Ops:
    routed = functools.partial(experts.routed_experts, device=device)
    chunked = functools.partial(delta.Chunked, shared_memory=device.shared_memory)
    return Ops(
        linear=matvec.linear,
        gated=rowwise.gated,
        normed=rowwise.normed,
        rotate_=rowwise.rotate_,
        sigmoid_gate_=rowwise.sigmoid_gate_,
        turn_and_store_=rowwise.turn_and_store_,
        routed_experts=routed,
        sample=sampling.sample,
        residual=matvec.Residual,
        mixture=lambda *_: functools.partial(experts.mixed, routed=routed),
        recurrence=functools.partial(Recurrence, stepped=delta.Stepped, chunked=chunked),
    )

"""What the rest of the code needs to know about a device."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from vllm_graft.devices.tiles import ExpertTiles, Tiles

AllReduce = Callable[[torch.Tensor], object]  # sums over ranks, in place


def torch_all_reduce(group: Any) -> AllReduce:
    return functools.partial(torch.distributed.all_reduce, group=group)


def runtime(device: torch.device) -> Any:
    """`torch.cuda` or its like, which has the same names."""
    return getattr(torch, device.type)


@dataclass(frozen=True)
class Device:
    name: str
    torch_type: str
    collectives: str  # the torch.distributed backend
    one_pass_keys: int  # the torch decode form splits a longer context into partitions
    multiprocessors: int = 1
    shared_memory: int = 48 * 1024  # bytes for one program; every CUDA device has this much
    tiles: Mapping[int, Tiles] = field(default_factory=dict)  # by the largest head size served, for 16-bit types
    expert_tiles: ExpertTiles | None = None  # for 16-bit types
    chains_kernels: bool = False  # a kernel can start before the last has ended
    triton_off: str | None = None  # why Triton is not tried unless the user asks
    graphs: bool | None = False  # unless the user says otherwise; None if they cannot be had
    bfloat16: bool = True
    pins_memory: bool = False  # that of the host, which evicted cache entries move to
    packs_weights: bool = False  # for oneDNN
    draft_cost: float | None = 0.25  # of one more token, as a share of a decode step; None if there are no drafts
    executor: str | None = None  # the only one that can run several ranks
    inference_mode: Callable[[], Any] = torch.inference_mode
    all_reduce: Callable[[Any], AllReduce] = torch_all_reduce  # made for a process group
    vendor_ops: Callable[[], Mapping[str, Any]] = dict  # offered in place of those in kernels/ops.py


def release_reserve(device: torch.device) -> None:
    """Hands back the memory that torch keeps for tensors to come."""
    if device.type not in ("cpu", "meta"):
        runtime(device).empty_cache()

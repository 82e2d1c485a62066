"""What the rest of the code needs to know about a device."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from vllm_graft.devices.tiles import Tiles


@dataclass(frozen=True)
class Device:
    name: str
    torch_type: str
    collectives: str  # the torch.distributed backend
    one_pass_keys: int  # the torch decode form splits a longer context into partitions
    multiprocessors: int = 1
    shared_memory: int = 48 * 1024  # bytes for one program; every CUDA device has this much
    tiles: Mapping[int, Tiles] = field(default_factory=dict)  # by the largest head size served, for 16-bit types
    triton_off: str | None = None  # why Triton is not tried unless the user asks
    graphs: bool = False
    bfloat16: bool = True

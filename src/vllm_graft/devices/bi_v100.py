"""The Iluvatar BI-V100. We have no such card: the values follow from its published properties."""

import importlib.util
from pathlib import Path

from vllm_graft.devices.device import Device
from vllm_graft.devices.tiles import Tile, Tiles

# Its warps have 64 lanes, so 4 of them are as wide as 8 of NVIDIA's. Both rows fill 48 KiB at most.
_TILES = {
    128: Tiles(Tile(64, 64, 4), Tile(16, 64, 4, residents=4), Tile(64, 64, 4)),
    256: Tiles(Tile(32, 32, 4), Tile(16, 32, 4, residents=4), Tile(32, 32, 4)),
}


def has_vendor_stack() -> bool:
    """The card presents itself as CUDA, and the vendor's vLLM misreports its capability."""
    return importlib.util.find_spec("ixformer") is not None or Path("/usr/local/corex").exists()


def describe() -> Device:
    return Device(
        name="Iluvatar BI-V100",
        torch_type="cuda",
        collectives="nccl",
        one_pass_keys=4096,  # below the H100's: its matmul library may not split a long reduction
        multiprocessors=16,
        tiles=_TILES,
        triton_off="a hung kernel can wedge this card; VLLM_GRAFT_TRITON=1 tries it",
        bfloat16=False,
    )

"""The Iluvatar BI-V100. We have no such card: the values follow from its published properties."""

import importlib.util
import os
from typing import Any

import torch

from vllm_graft.devices.device import AllReduce, Device
from vllm_graft.devices.tiles import Tile, Tiles
from vllm_graft.paths import COREX

# Its warps have 64 lanes, so 4 of them are as wide as 8 of NVIDIA's. Both rows fill 48 KiB at most.
_TILES = {
    128: Tiles(Tile(64, 64, 4), Tile(16, 64, 4, residents=4), Tile(64, 64, 4)),
    256: Tiles(Tile(32, 32, 4), Tile(16, 32, 4, residents=4), Tile(32, 32, 4)),
}
_MOST_REDUCED = 8192 * 2048  # elements: half of the region that ranks share


def has_vendor_stack() -> bool:
    """The card presents itself as CUDA, and the vendor's vLLM misreports its capability."""
    return importlib.util.find_spec("ixformer") is not None or COREX.exists()


def describe() -> Device:
    # Before ixformer is imported and the ranks start. It makes a decode step's all-reduce ten times as fast.
    os.environ.setdefault("ENABLE_CUSTOM_IPC", "1")
    return Device(
        name="Iluvatar BI-V100",
        torch_type="cuda",
        collectives="nccl",
        one_pass_keys=4096,  # below the H100's: its matmul library may not split a long reduction
        multiprocessors=16,
        tiles=_TILES,
        triton_off="a hung kernel can wedge this card; VLLM_GRAFT_TRITON=1 tries it",
        bfloat16=False,
        all_reduce=_all_reduce,
        vendor_ops=_vendor_ops,
    )


def _all_reduce(group: Any) -> AllReduce:
    from ixformer.contrib.torch.extension.ixformer_torch.distributed import create_ixformer_group_from_pg
    from ixformer.distributed import all_reduce

    own_group = create_ixformer_group_from_pg(group)

    def reduce(tensor: torch.Tensor) -> None:
        for piece in tensor.view(-1).split(_MOST_REDUCED) if tensor.numel() > _MOST_REDUCED else [tensor]:
            all_reduce(piece, group=own_group, async_op=True)  # as the vendor's vLLM calls it

    return reduce


def _vendor_ops() -> dict[str, Any]:
    """Only those that others have seen work on the card."""
    from ixformer import functions

    def linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        # The vendor's vLLM itself avoids this op for some full chunks.
        return functions.linear(x, weight) if len(x) < 8192 else x @ weight.T

    return {"linear": linear, "gated": lambda x: functions.silu_and_mul(x.contiguous())}

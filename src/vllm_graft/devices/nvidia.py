"""NVIDIA GPUs."""

import torch

from vllm_graft.devices.device import Device
from vllm_graft.devices.tiles import ExpertTiles, MatmulTile, Tile, Tiles

# The fastest of `python -m benchmarks.tiles` on an H200, which has the same multiprocessors as an H100.
HOPPER = {
    64: Tiles(Tile(64, 128, 4, 5, 2, bulk=True), Tile(16, 32, 4, 5, 4), Tile(128, 128, 8)),
    128: Tiles(Tile(128, 128, 8, 5, 1, bulk=True), Tile(16, 64, 4, 5, 2), Tile(128, 128, 8)),
    256: Tiles(Tile(128, 64, 8, 3, 1, bulk=True), Tile(16, 32, 4, 5, 2), Tile(128, 128, 8)),
}
# The fastest of about 50 on an H100. `python -m benchmarks.expert_tiles` searches those of another card.
HOPPER_EXPERTS: ExpertTiles = {
    8: (MatmulTile(16, 32, 256, 4, 3), MatmulTile(16, 64, 128, 4, 3)),
    64: (MatmulTile(64, 64, 64, 4, 3), MatmulTile(64, 128, 64, 4, 3)),
    float("inf"): (MatmulTile(128, 128, 64, 8, 4), MatmulTile(128, 256, 64, 8, 4)),
}
# Not measured: the usual FlashAttention shapes for cards with matrix units.
OTHERS = {
    128: Tiles(Tile(64, 64, 4, 2, 2), Tile(16, 64, 4, 2, 2), Tile(64, 64, 4)),
    256: Tiles(Tile(64, 32, 4, 2), Tile(16, 32, 4, 2, 2), Tile(64, 64, 8)),
}


def describe() -> Device:
    card = torch.cuda.get_device_properties(0)
    return Device(
        name=card.name,
        torch_type="cuda",
        collectives="nccl",
        one_pass_keys=16_384,  # `torch_decode` in benchmarks/results/attention-gpu.json
        multiprocessors=card.multi_processor_count,
        shared_memory=getattr(card, "shared_memory_per_block_optin", Device.shared_memory),  # torch 2.6 on
        tiles=HOPPER if card.major == 9 else OTHERS if card.major >= 8 else {},  # older cards need far more memory
        expert_tiles=HOPPER_EXPERTS if card.major == 9 else None,
        chains_kernels=card.major >= 9,
        pins_memory=True,
        graphs=True,
        bfloat16=card.major >= 8,
    )

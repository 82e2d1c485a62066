"""Tiles: a device's table, shrunk until they fit its shared memory."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm_graft.devices.device import Device

_SMALLEST = 16  # tl.dot takes nothing narrower


@dataclass(frozen=True)
class Tile:
    rows: int  # query rows: tokens times the heads that share a KV head
    keys: int
    warps: int
    stages: int = 1
    residents: int = 1  # programs that run on one multiprocessor at a time
    bulk: bool = False  # load through the bulk copy engine (TMA) where the keys allow

    def shared_memory(self, head_size: int, itemsize: int) -> int:
        # Triton spends every other stage on the block table, and keeps one more copy for asynchronous matmuls.
        copies = 1 if self.stages == 1 else max(1, (self.stages - 1) // 2) + (self.rows >= 64)
        return (self.rows + 2 * self.keys * copies) * padded(head_size) * itemsize


@dataclass(frozen=True)
class Tiles:
    prefill: Tile
    decode: Tile
    prefix_prefill: Tile  # vLLM's own kernel, whose BLOCK is both `rows` and `keys`


UNTUNED = Tiles(prefill=Tile(32, 32, 4), decode=Tile(16, 32, 4, residents=2), prefix_prefill=Tile(32, 32, 4))


@dataclass(frozen=True)
class MatmulTile:
    rows: int
    columns: int
    depth: int
    warps: int = 4
    stages: int = 3


ExpertTiles = dict[float, tuple[MatmulTile, MatmulTile]]  # for gate and up, and for down; by the most rows an expert
EXPERT_ROWS = 8, 64, float("inf")
UNTUNED_EXPERTS: ExpertTiles = {
    most: (MatmulTile(rows, 32, 64), MatmulTile(rows, 64, 64)) for most, rows in zip(EXPERT_ROWS, (16, 32, 64))
}


def padded(size: int) -> int:
    return max(_SMALLEST, 1 << (size - 1).bit_length())


def tuned_tiles(device: "Device", head_size: int, itemsize: int) -> Tiles:
    served_by = min((size for size in device.tiles if size >= head_size), default=None)
    return fitted(UNTUNED if served_by is None else device.tiles[served_by], device, head_size, itemsize)


def fitted(tiles: Tiles, device: "Device", head_size: int, itemsize: int) -> Tiles:
    def fit(tile: Tile) -> Tile:
        if itemsize > 2:  # float32 has no matrix units to keep fed, and a larger tile spills registers
            side = 16 if head_size > 128 else 32
            tile = Tile(min(tile.rows, side), min(tile.keys, side), 4, residents=tile.residents)
        while tile.shared_memory(head_size, itemsize) > device.shared_memory:
            smaller = replace(tile, stages=1) if tile.stages > 1 else _halved(tile)
            if smaller == tile:
                break
            tile = smaller
        return tile

    return Tiles(fit(tiles.prefill), fit(tiles.decode), fit(tiles.prefix_prefill))


def expert_tiles(device: "Device", mean_rows: float, itemsize: int) -> list[MatmulTile]:
    table = (device.expert_tiles if itemsize == 2 else None) or UNTUNED_EXPERTS
    tiles = []
    for tile, matrices in zip(table[min(most for most in table if most >= mean_rows)], (2, 1)):
        stage = (tile.rows + matrices * tile.columns) * tile.depth * itemsize
        tiles.append(replace(tile, stages=max(1, min(tile.stages, device.shared_memory // stage))))
    return tiles


def _halved(tile: Tile) -> Tile:
    return replace(tile, rows=max(_SMALLEST, tile.rows // 2), keys=max(_SMALLEST, tile.keys // 2))

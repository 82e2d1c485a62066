import subprocess
import sys
from dataclasses import astuple

import pytest

from tests.support.trees import environment
from vllm_graft.devices import bi_v100, nvidia
from vllm_graft.devices.device import Device
from vllm_graft.devices.tiles import tuned_tiles

CARDS = {
    90: Device("H100", "cuda", "nccl", 0, shared_memory=232_448, tiles=nvidia.HOPPER),
    86: Device("A10", "cuda", "nccl", 0, shared_memory=101_376, tiles=nvidia.OTHERS),
    75: Device("T4", "cuda", "nccl", 0, shared_memory=65_536),
}


@pytest.mark.parametrize(("head_size", "block"), [(64, 64), (80, 64), (128, 64), (256, 32)])
def test_the_bi_v100s_tiles(head_size, block):
    tiles = tuned_tiles(bi_v100.describe(), head_size, 2)
    for tile in (tiles.prefill, tiles.prefix_prefill):
        assert (tile.rows, tile.keys, tile.warps) == (block, block, 4)


@pytest.mark.parametrize("device", [*CARDS.values(), bi_v100.describe()])
@pytest.mark.parametrize("itemsize", [2, 4])
def test_every_tile_fits(device, itemsize):
    for head_size in (64, 80, 128, 192, 256):
        tiles = tuned_tiles(device, head_size, itemsize)
        for tile in (tiles.prefill, tiles.decode, tiles.prefix_prefill):
            assert tile.shared_memory(head_size, itemsize) <= device.shared_memory


COMPILE = """
import sys, triton
from triton.backends.compiler import GPUTarget
from vllm_graft.kernels.attention.triton_kernels import attend

arch, size, rows, keys, warps, stages = map(int, sys.argv[1:7])
constants = dict(KV_HEADS=2, GROUP=4, HEAD_SIZE=size, BLOCK_SIZE=16, WINDOW=0, SOFT_CAP=0.0, ALIBI=False, ROWS=rows,
                 KEYS=keys, DIMS=size, BULK=False)
types = ["*fp16"] * 4 + ["*fp32"] * 2 + ["*i64"] * 3 + ["*fp32", "fp32", "i32", "i32", "*fp16", "*fp16"]
signature = dict(zip(attend.arg_names, types + ["constexpr"] * len(constants)))
aligned = {(n,): [["tt.divisibility", 16]] for n, kind in enumerate(types) if kind != "fp32"}
source = triton.compiler.ASTSource(attend, signature, constants, aligned)
options = {"num_warps": warps, "num_stages": stages}
print(triton.compile(source, target=GPUTarget("cuda", arch, 32), options=options).metadata.shared)
"""


@pytest.mark.slow
@pytest.mark.parametrize("arch", CARDS)
@pytest.mark.parametrize("head_size", [128, 256])
@pytest.mark.parametrize("kind", ["prefill", "decode"])
def test_the_compiler_agrees_that_they_fit(arch, head_size, kind):
    tile = getattr(tuned_tiles(CARDS[arch], head_size, 2), kind)
    command = [sys.executable, "-c", COMPILE, *map(str, (arch, head_size, *astuple(tile)))]
    assert int(subprocess.check_output(command, env=environment(TRITON_INTERPRET="0"))) <= CARDS[arch].shared_memory

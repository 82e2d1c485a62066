"""Times candidate tiles of the Triton experts on this GPU, for the tables in `vllm_graft/devices/`."""

import itertools
import math
import multiprocessing
from dataclasses import astuple, replace

import torch

from benchmarks.counts import skewed_picks
from benchmarks.timing import DEVICE, arguments, device_ms, save
from vllm_graft import devices
from vllm_graft.devices.tiles import EXPERT_ROWS, UNTUNED_EXPERTS, MatmulTile
from vllm_graft.kernels.fused.experts import routed_experts

EXPERTS, HIDDEN, WIDTH = 257, 2048, 512
# For each class: the tokens to time, and the candidates' rows, columns, depths, warps and stages.
SEARCHES = [
    ([3, 16], [[16], [16, 32, 64], [128, 256], [4], [3, 4]]),
    ([256, 1024], [[32, 64], [64, 128], [64, 128], [4], [3, 4]]),
    ([2048, 8192], [[64, 128], [64, 128, 256], [64], [8], [3, 4]]),
]


def candidates(choices):
    return [MatmulTile(*values) for values in itertools.product(*choices)]


def time_pair(pair, token_counts):
    shapes = (EXPERTS, 2 * WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH)
    weights = [torch.randn(shape, dtype=torch.bfloat16, device=DEVICE) / 32 for shape in shapes]
    device, times = replace(devices.detect(), expert_tiles={math.inf: pair}), []
    for tokens in token_counts:
        x, chosen = weights[0].new_empty(tokens, HIDDEN).normal_(), skewed_picks(tokens).to(DEVICE, torch.int32)
        inputs = x, chosen, torch.rand(chosen.shape, device=DEVICE), *weights, device
        times.append(round(device_ms(lambda inputs=inputs: routed_experts(*inputs), repeats=7), 4))
    return times


def main():
    parser = arguments(__doc__, "expert-tiles.json")
    output, results = parser.parse_args().output, {}
    with multiprocessing.get_context("spawn").Pool(min(8, multiprocessing.cpu_count())) as pool:  # compiles them
        pool.starmap(time_pair, [((tile, tile), [2]) for _, choices in SEARCHES for tile in candidates(choices)])

    for most, (token_counts, choices) in zip(EXPERT_ROWS, SEARCHES):
        up, down = UNTUNED_EXPERTS[most]
        up = min(candidates(choices), key=lambda tile: math.prod(time_pair((tile, down), token_counts)))
        down = min(candidates(choices), key=lambda tile: math.prod(time_pair((up, tile), token_counts)))
        times = dict(zip(token_counts, time_pair((up, down), token_counts)))
        results[most] = {"gate and up": astuple(up), "down": astuple(down), "ms by tokens": times}
        print(most, results[most], flush=True)
    save(output, {"tile": "rows, columns, depth, warps, stages", "fastest, by the most rows an expert": results})


if __name__ == "__main__":
    main()

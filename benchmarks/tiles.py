"""Times candidate tiles of the Triton attention on this GPU, for the tables in `vllm_graft/devices/`."""

import itertools
import math
import multiprocessing
from dataclasses import astuple

from triton.runtime.errors import OutOfResources

from benchmarks.cases import decode, prefill
from benchmarks.timing import arguments, device_ms, save
from vllm_graft import devices
from vllm_graft.devices.tiles import Tile
from vllm_graft.kernels.attention.tiled import Tiled

PREFILL_TILES = [
    Tile(rows, keys, warps, stages, residents, bulk=True)
    for rows, warps, residents in [(128, 8, 1), (128, 4, 2), (64, 4, 2)]
    for keys, stages in itertools.product([32, 64, 128], [3, 5])
]
DECODE_TILES = [Tile(16, keys, 4, *rest) for keys in (32, 64, 128) for rest in itertools.product([3, 5, 7], [1, 2, 4])]


def searches(shape):
    yield "prefill", PREFILL_TILES, [prefill(shape, 4096, 32768), prefill(shape, 256, 65536), prefill(shape, 4096, 0)]
    yield "decode", DECODE_TILES, [decode(shape, 100_000), decode(shape, 4096), decode(shape, 4096, 32)]


def time_tile(problem, tile):
    form = problem.build(Tiled, tile=tile, multiprocessors=devices.detect().multiprocessors)
    out = problem.query.new_empty(problem.query.shape)
    try:
        return device_ms(lambda: form(problem.query, problem.keys, problem.values, out), repeats=7)
    except OutOfResources:
        return math.inf


def compile_tile(shape, tile):
    for shuffled in {True, not tile.bulk}:
        time_tile(decode(shape, 4096).problem(shuffled), tile)


def main():
    parser = arguments(__doc__, "tiles.json")
    parser.add_argument("shapes", nargs="*", default=["whole", "llama-8b", "smollm2"])
    args = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(min(12, multiprocessing.cpu_count())) as pool:
        pool.starmap(compile_tile, itertools.product(args.shapes, PREFILL_TILES + DECODE_TILES), chunksize=3)

    results = {}
    for shape in args.shapes:
        for kind, tiles, cases in searches(shape):
            problems = [case.problem() for case in cases]
            times = {tile: [round(time_tile(problem, tile), 4) for problem in problems] for tile in tiles}
            best = sorted(times, key=lambda tile: math.prod(times[tile]))[:6]
            by_tile = {str(astuple(tile)): times[tile] for tile in best}
            results[f"{shape} {kind}"] = {"cases": [case.label for case in cases], "ms": by_tile}
            print(shape, kind, *by_tile.items(), sep="\n  ", flush=True)
    save(args.output, {"tile": "rows, keys, warps, stages, residents, bulk", "fastest": results})


if __name__ == "__main__":
    main()

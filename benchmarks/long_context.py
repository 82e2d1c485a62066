"""Serves Qwen3.6-35B-A3B's shape with random weights on one GPU, and sends it the largest requests that it must take.

`whole` is the full model. `rank` is one of four ranks, in the torch forms and with the BI-V100's memory.
"""

import json
import time

import torch

from benchmarks.stand_in import one_rank, with_random_weights
from benchmarks.timing import arguments, save
from tests.support import tiny
from tests.support.talker import COLOURS, image_part, painted, user

WHOLE_FLAGS = """
    --max-model-len 262144 --max-num-batched-tokens 16384 --max-num-seqs 16 --gpu-memory-utilization 0.95
    --disable-frontend-multiprocessing"""


def timed(server, path, body):
    start = time.perf_counter()
    reply = server.post(path, body | {"ignore_eos": True})
    reply.raise_for_status()
    usage = reply.json()["usage"]
    found = {name: usage[name] for name in ("prompt_tokens", "completion_tokens")} | usage["prompt_tokens_details"]
    return found | {"seconds": round(time.perf_counter() - start, 2)}


def run(shape):
    length = 250_000 if shape == "rank" else 262_144 - 32
    long = {"prompt": tiny.words(length, 0), "max_tokens": 32}
    picture = {"messages": [user([image_part(painted(*COLOURS, side=4096))])], "max_tokens": 32}
    requests = {
        "the longest prompt": long,
        "a 4096x4096 image": picture,
        "the longest prompt again": long,
        "8,192 tokens": {"prompt": tiny.words(8192, 1), "max_tokens": 1},
        "311 tokens": {"prompt": tiny.words(311, 2), "max_tokens": 1},
        "311 tokens again, and 200 more": {"prompt": tiny.words(311, 2), "max_tokens": 200},
    }
    start, results = time.perf_counter(), {}
    with one_rank() if shape == "rank" else with_random_weights(shape, *WHOLE_FLAGS.split()) as server:
        results |= {"start_seconds": round(time.perf_counter() - start), "cache": server.cache}
        for name, body in requests.items():
            results[name] = timed(server, "/v1/completions" if "prompt" in body else "/v1/chat/completions", body)
        results["retried_steps"] = server.log.count("A step failed (")
        results["free_gib_at_the_end"] = round(torch.cuda.mem_get_info()[0] / 2**30, 2)
    print(shape, json.dumps(results, indent=1), flush=True)
    return results


def main():
    parser = arguments(__doc__, "long-context.json")
    save(parser.parse_args().output, {shape: run(shape) for shape in ("rank", "whole")})


if __name__ == "__main__":
    main()

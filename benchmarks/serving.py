"""Times a model's shape through HTTP on one GPU, with random weights, skewed routing and every draft accepted.

`rank` is one of four ranks in the torch forms, with the platform's flags. The others take Triton and graphs.
"""

import argparse
import contextlib
import json
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from benchmarks import transformers_peer
from benchmarks.floors import Floors
from benchmarks.stand_in import platform_flags
from benchmarks.timing import RESULTS, ceilings, save
from tests.support import shapes
from tests.support.server import serve
from tests.support.trees import environment

SAMPLING = {"temperature": 1.0, "top_k": 20, "top_p": 0.95}  # Qwen's own defaults
TRITON_FLAGS = "--max-model-len 102400 --max-num-seqs 16 --gpu-memory-utilization 0.97 --disable-log-requests"


class Client:
    def __init__(self, server, orders, vocabulary):
        self.server, self.orders, self.vocabulary = server, orders, vocabulary
        self.rng = np.random.default_rng(0)
        self.order()

    def words(self, count):
        return self.rng.integers(300, self.vocabulary, count).tolist()

    def order(self, task=None, drafts=0):
        self.orders.write_text(json.dumps({"task": task, "drafts": drafts}))

    def stream(self, prompt, tokens=1):
        """Seconds to the first chunk and to the last, and the prompt tokens that were cached."""
        body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": True, **SAMPLING}
        data, start = json.dumps(body | {"stream_options": {"include_usage": True}}).encode(), time.perf_counter()
        with self.server.post("/v1/completions", data, stream=True) as reply:
            reply.raise_for_status()
            chunks = [(time.perf_counter() - start, line) for line in reply.iter_lines(None) if line]
        usage = json.loads(chunks[-2][1].removeprefix(b"data: "))["usage"]
        assert usage["completion_tokens"] == tokens
        return chunks[0][0], chunks[-1][0], usage["prompt_tokens_details"]["cached_tokens"]

    def findings(self, task, run, drafts=0):
        (found := self.orders.with_suffix(".found")).write_text("")
        self.order(task, drafts)
        run()
        self.order()
        return [json.loads(line) for line in found.read_text().splitlines()]

    def routing(self, figure, rows, run, drafts=0):
        """A mean over the layers of those steps that have so many rows. 0 for a dense model."""
        layers = [each[figure] for each in self.findings("routing", run, drafts) if each["rows"] == rows]
        return round(statistics.mean(layers or [0]), 3)

    def profile(self, prompt, tokens=1, drafts=0):
        return self.findings("profile", lambda: self.stream(prompt, tokens), drafts)[min(2, tokens - 1)]

    def decode(self, prompt, tokens, drafts=0):
        self.order(drafts=drafts)
        self.stream(prompt, 8)
        first, last, _ = self.stream(prompt, tokens)
        self.order()
        return round((tokens - 1) / (last - first), 1)

    def prefill(self, count):
        return round(count / statistics.median(self.stream(self.words(count))[0] for _ in range(3)))

    def first_token_ms(self, cached):
        self.stream([*cached, 300])
        trials = [self.stream(cached + self.words(256)) for _ in range(3)]
        assert all(hit == len(cached) for *_, hit in trials), trials
        return round(1000 * statistics.median(first for first, *_ in trials), 1)

    def together(self, prompts, tokens):
        with ThreadPoolExecutor(len(prompts)) as pool:
            firsts, lasts, _ = zip(*pool.map(lambda prompt: self.stream(prompt, tokens), prompts))
        return round(len(prompts) * (tokens - 1) / (max(lasts) - min(firsts)))


def cases(client, shape):
    """Names, figures and the steps behind them. The profiles come last, since the profiler leaves launches slower."""
    text, tokens, torch_forms = client.words(200_000), 400 if shape == "whole" else 128, shape == "rank"
    short, long = text[:4096], text[: 131_072 if torch_forms else 100_000]

    def step(new, cached, run, sequences=1, drafts=0):
        experts = 0 if torch_forms else client.routing("read", new * sequences, run, drafts)
        return {"new": new, "cached": cached, "sequences": sequences, "drafts": drafts, "experts": experts}

    def fresh(count, cached=()):
        return lambda: client.stream([*cached, *client.words(count)])

    client.findings("skew", fresh(2048))
    yield "share of picks of the busiest tenth", client.routing("busiest_tenth", 2048, fresh(2048)), None
    speed, one = client.decode(short, tokens), step(1, 4096, lambda: client.stream(short, 3))
    yield "decode at 4,096, tok/s", speed, one
    drafted = step(3, 4096, lambda: client.stream(short, 25), drafts=2)
    yield "with two drafts, tok/s", client.decode(short, 2 * tokens, drafts=2), drafted
    for count in (2048, 8192):
        yield f"prefill {count:,}, tok/s", client.prefill(count), step(count, 0, fresh(count))
    yield "256 on 32,768 cached, ms", client.first_token_ms(text[:32_768]), step(256, 32_768, fresh(256, text[:32_768]))
    yield f"decode at {len(long):,}, tok/s", client.decode(long, tokens), one | {"cached": len(long)}
    if torch_forms:
        yield "256 on 200,000 cached, ms", client.first_token_ms(text), None
    else:
        client.together(prompts := [client.words(4096) for _ in range(16)], 1)
        for count in (16, 11, 6, 2):
            batch = step(1, 4096, lambda count=count: client.together(prompts[:count], 8), count)
            speed = client.together(prompts[:count], tokens // 2 if count < 16 else tokens)
            yield f"{count} streams at 4,096, tok/s", speed, batch
    yield "profile of a decode", client.profile(short, 5), None
    yield "profile with two drafts", client.profile(short, 13, drafts=2), None
    for count in (256, 2048, 8192):
        yield f"profile of prefill {count:,}", client.profile(client.words(count)), None


@contextlib.contextmanager
def started(shape, *more_flags):
    flags = [*(platform_flags() if shape == "rank" else TRITON_FLAGS.split()), "--load-format", "dummy", *more_flags]
    with tempfile.TemporaryDirectory() as folder:
        model, orders = shapes.write_config(shape, folder, whole_vocabulary=True), Path(folder, "orders")
        env = environment(BENCHMARK_ORDERS=str(orders))
        env |= {"VLLM_GRAFT_TRITON": "0"} if shape == "rank" else {}
        command, start = [sys.executable, "-m", "benchmarks.rigged", "--model"], time.perf_counter()
        with serve(model, *flags, command=command, env=env) as server:
            client = Client(server, orders, shapes.SHAPES[shape]["vocab_size"])
            client.stream(client.words(16))
            yield client, round(time.perf_counter() - start)


def measure(client, shape, results):
    """Returns the step behind each figure."""
    steps = {}
    for name, figure, step in cases(client, shape):
        results[name], steps[name] = figure, step
        print(f"{name}: {json.dumps(figure)[:200]}", flush=True)
    assert "A step failed" not in client.server.log
    return steps


def shares_of_floors(shape, results, steps):
    floors, found = Floors(shape, results["ceilings"]), {}
    for name, step in steps.items():
        if step:
            ms = results[name] if name.endswith("ms") else 1000 * step["new"] * step["sequences"] / results[name]
            least = floors.ms(**step)
            found[name] = {"ms": round(least, 2), "share": round(least / ms, 2), "experts read": step["experts"]}
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Further flags go to the server.")
    parser.add_argument("shape", choices=shapes.SHAPES)
    parser.add_argument("--output", type=Path)
    parser.add_argument("--transformers", action="store_true", help="then time Transformers on the same shape")
    args, flags = parser.parse_known_args()
    with started(args.shape, *flags) as (client, seconds):
        steps = measure(client, args.shape, results := {"further flags": flags, "start to first token, s": seconds})
    output = args.output or RESULTS / f"serving-{args.shape}.json"
    if args.shape != "rank":
        results["ceilings"] = ceilings(torch.bfloat16)
        results["floors"] = shares_of_floors(args.shape, results, steps)
    save(output, results)
    if args.transformers:
        save(output, results | {"Transformers": transformers_peer.measure(args.shape)})


if __name__ == "__main__":
    main()

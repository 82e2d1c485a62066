"""Times a model's shape through HTTP on one GPU, with random weights, skewed routing and every draft accepted.

`rank` is one of four ranks in the torch forms, with the platform's flags. The others take Triton and graphs.
"""

import argparse
import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import yaml

from benchmarks.timing import RESULTS, save
from tests.support import shapes
from tests.support.server import serve

SAMPLING = {"temperature": 1.0, "top_k": 20, "top_p": 0.95}  # Qwen's own defaults
TRITON_FLAGS = "--max-model-len 102400 --max-num-seqs 16 --gpu-memory-utilization 0.97 --disable-log-requests"


def platform_flags():
    command = yaml.safe_load((Path(__file__).parents[1] / "deploy/computility-run.yaml").read_text())["command"]
    flags = command[command.index("--max-model-len") :]
    return [*flags[: flags.index("-tp")], *flags[flags.index("-tp") + 2 :], "--dtype", "half"]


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

    def findings(self, task, prompt, tokens=1, drafts=0):
        (found := self.orders.with_suffix(".found")).write_text("")
        self.order(task, drafts)
        self.stream(prompt, tokens)
        self.order()
        return [json.loads(line) for line in found.read_text().splitlines()]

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

    def together(self, streams, context, tokens):
        prompts = [self.words(context) for _ in range(streams)]
        with ThreadPoolExecutor(streams) as pool:
            list(pool.map(self.stream, prompts))
            firsts, lasts, _ = zip(*pool.map(lambda prompt: self.stream(prompt, tokens), prompts))
        return round(streams * (tokens - 1) / (max(lasts) - min(firsts)))

    def routing(self):
        self.findings("skew", self.words(2048))
        if not (layers := self.findings("routing", self.words(2048))):
            return None
        read = {n: round(np.mean([each["experts_read"][n] for each in layers]), 1) for n in layers[0]["experts_read"]}
        return {"busiest tenth": round(np.mean([each["busiest_tenth"] for each in layers]), 3), "experts read": read}


def cases(client, torch_forms):
    """The profiles come last, since the profiler leaves launches slower."""
    text, tokens = client.words(200_000), 100 if torch_forms else 400
    yield "routing", client.routing()
    yield "decode at 4,096, tok/s", client.decode(text[:4096], tokens)
    yield "with two drafts, tok/s", client.decode(text[:4096], 2 * tokens, drafts=2)
    for count in (2048, 8192):
        yield f"prefill {count:,}, tok/s", client.prefill(count)
    yield "256 on 32,768 cached, ms", client.first_token_ms(text[:32_768])
    if torch_forms:
        yield "decode at 131,072, tok/s", client.decode(text[:131_072], tokens)
        yield "256 on 200,000 cached, ms", client.first_token_ms(text)
    else:
        yield "decode at 100,000, tok/s", client.decode(text[:100_000], tokens)
        for streams in (16, 6):
            yield f"{streams} streams at 4,096, tok/s", client.together(streams, 4096, tokens // 2)
    yield "profile of a decode", client.findings("profile", text[:4096], 4)[2]
    yield "profile with two drafts", client.findings("profile", text[:4096], 10, drafts=2)[2]
    for count in (2048, 8192):
        yield f"profile of prefill {count:,}", client.findings("profile", client.words(count))[0]


@contextlib.contextmanager
def started(shape, *more_flags):
    flags = [*(platform_flags() if shape == "rank" else TRITON_FLAGS.split()), "--load-format", "dummy", *more_flags]
    with tempfile.TemporaryDirectory() as folder:
        model, orders = shapes.write_config(shape, folder, whole_vocabulary=True), Path(folder, "orders")
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "BENCHMARK_ORDERS": str(orders)}
        env |= {"VLLM_GRAFT_TRITON": "0"} if shape == "rank" else {}
        command, start = [sys.executable, "-m", "benchmarks.rigged", "--model"], time.perf_counter()
        with serve(model, *flags, command=command, env=env) as server:
            client = Client(server, orders, shapes.SHAPES[shape]["vocab_size"])
            client.stream(client.words(16))
            yield client, round(time.perf_counter() - start)


def measure(client, shape, output, results):
    for name, figure in cases(client, shape == "rank"):
        results[name] = figure
        print(f"{name}: {json.dumps(figure)[:200]}", flush=True)
    assert "A step failed" not in client.server.log
    save(output, results)


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Further flags go to the server.")
    parser.add_argument("shape", choices=shapes.SHAPES)
    parser.add_argument("--output", type=Path)
    args, flags = parser.parse_known_args()
    with started(args.shape, *flags) as (client, seconds):
        output = args.output or RESULTS / f"serving-{args.shape}.json"
        measure(client, args.shape, output, {"further flags": flags, "start to first token, s": seconds})


if __name__ == "__main__":
    main()

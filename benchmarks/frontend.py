"""Times the server's own work on a 100,000-token conversation, and what it does to another client's stream."""

import argparse
import itertools
import json
import random
import statistics
import tempfile
import threading
import time
from pathlib import Path

import requests
from transformers import AutoTokenizer

from benchmarks.timing import arguments, save, wall_ms
from tests.support import talker, tiny
from tests.support.engine import SMOLLM
from tests.support.server import serve
from tests.support.trees import environment
from vllm_graft.engine.guide import Vocabulary
from vllm_graft.parsers import grammars
from vllm_graft.parsers.reasoning import Thinking, WithReasoning
from vllm_graft.parsers.xml_calls import XmlCalls

PROSE = Path(argparse.__file__).read_text().split()


def conversation(turns, seed):
    """A coding agent's: each turn a call and a result of about 1,000 tokens."""
    rng, messages = random.Random(seed), [talker.user("Fix the bug.")]
    for turn in range(turns):
        call = {
            "id": str(turn),
            "function": {"name": "get_weather", "arguments": json.dumps({"city": str(rng.random())})},
        }
        messages += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": " ".join(rng.choices(PROSE, k=400))},
        ]
    return {"messages": messages, "tools": [talker.WEATHER]}


def prompt_ms(server, body):
    start = time.perf_counter()
    count = server.post("/tokenize", body).json()["count"]
    return round(1000 * (time.perf_counter() - start), 1), count


def stream_gaps(server, meanwhile):
    """Milliseconds between the chunks of a stream while `meanwhile` runs."""
    body = {"prompt": "a", "max_tokens": 50_000, "ignore_eos": True, "stream": True}
    with requests.post(f"{server.url}/v1/completions", json=body, stream=True) as reply:
        thread, times = threading.Thread(target=meanwhile), []
        thread.start()
        for _ in itertools.takewhile(lambda _: thread.is_alive(), reply.iter_content(None)):
            times.append(1000 * time.perf_counter())
    gaps = [after - before for before, after in itertools.pairwise(times)]
    return {"median_ms": round(statistics.median(gaps), 1), "worst_ms": round(max(gaps), 1)}


def prompts(*flags):
    """SmolLM2's tokenizer, with a template of Qwen's form, in front of a tiny model."""
    template = Path(tiny.__file__).with_name("chat_template.jinja")
    with tempfile.TemporaryDirectory() as folder:
        tiny.altered(
            "dense", Path(folder), config=lambda c: c | {"vocab_size": 49152, "max_position_embeddings": 262_144}
        )
        options = ["--tokenizer", SMOLLM, "--chat-template", template, "--load-format", "dummy", *flags]
        options += ["--num-speculative-tokens", 0]  # so that a chunk is one token
        with serve(folder, *options, env=environment(OMP_NUM_THREADS="1")) as server:
            cold = [prompt_ms(server, conversation(105, seed)) for seed in range(5)]
            grown = [prompt_ms(server, conversation(106, seed))[0] for seed in range(5)]
            others = [conversation(105, seed) for seed in range(5, 15)]
            return {
                "tokens": cold[0][1],
                "new_conversation_ms": statistics.median(ms for ms, _ in cold),
                "one_more_turn_ms": statistics.median(grown),
                "stream_alone": stream_gaps(server, lambda: time.sleep(2)),
                "stream_meanwhile": stream_gaps(server, lambda: [prompt_ms(server, body) for body in others]),
            }


def parse_ms(tokens):
    pieces = [f"{word} " for word in random.Random(0).choices(PROSE, k=tokens // 2)]
    pieces = [*pieces, "</think><tool_call>\n<function=get_weather>\n<parameter=city>\n", *pieces]

    def parse():
        parser = WithReasoning(Thinking(True, True), XmlCalls({"get_weather": talker.CITY}))
        for piece in pieces:
            parser.feed(piece)

    return round(wall_ms(parse, 3))


def grammar_ms():
    """With a vocabulary of Qwen's size, made by joining SmolLM2's tokens in pairs."""
    stored = json.loads(AutoTokenizer.from_pretrained(SMOLLM).backend_tokenizer.to_str())["model"]
    rng = random.Random(0)
    words = [word for word in stored["vocab"] if word.isalpha()]
    merges = [tuple(pair) for pair in stored["merges"]] + [tuple(rng.choices(words, k=2)) for _ in range(199_000)]
    tokenizer = tiny.tokenizer(merges)
    vocabulary, times = Vocabulary(tokenizer, len(tokenizer)), {"vocabulary": len(tokenizer)}
    for name, grammar in {
        "at_start_up_ms": 'start: "x"',
        "first_schema_ms": grammars.whole(grammars.json_rule(talker.CITY)),
    }.items():
        start = time.perf_counter()
        vocabulary.compile(grammar)
        times[name] = round(1000 * (time.perf_counter() - start), 1)
    return times


def main():
    parser = arguments(__doc__, "frontend.json")
    output = parser.parse_args().output
    results = {
        "engine process": prompts(),
        "one process": prompts("--disable-frontend-multiprocessing"),
        "parser_ms": {f"{tokens} tokens": parse_ms(tokens) for tokens in (10_000, 100_000)},
        "grammar": grammar_ms(),
    }
    print(json.dumps(results, indent=1))
    save(output, results)


if __name__ == "__main__":
    main()

"""Mixed traffic against the overfitted tiny hybrid model on two ranks, with a cache too small for it.

Exits with 1 if a request fails or hangs, if memory keeps growing, or if a fresh server answers a sample differently.
"""

import collections
import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.timing import arguments, save
from tests.support import talker, tiny
from tests.support.server import serve
from tests.support.talker import image_part, user
from tests.support.trees import environment

PATH, CLIENTS, SAMPLE = "/v1/chat/completions", 8, 300
FLAGS = "-tp 2 --dtype float32 --max-model-len 512 --num-gpu-blocks-override 36 --swap-space 0.004"
FLAGS += " --max-num-batched-tokens 160 --max-num-seqs 6 --disable-log-requests"
BAD = [b"{", b"\xff", {"messages": []}, {"messages": [user("x" * 3000)]}, {"messages": [user("a")], "top_p": 2}]
BAD += [{"messages": [user("a")], "guided_regex": "("}]
BAD += [{"messages": [user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}])]}]


def request(rng):
    """A kind, and a body. Forty openings recur, so that the cache has hits to serve and to lose."""
    opening = random.Random(rng.randrange(40))
    system = {"role": "system", "content": " ".join(opening.choices(talker.STORY.split(), k=opening.randrange(120)))}
    pictures = [image_part(tiny.picture(rng.randint(1, 200), 90, rng.randrange(9))) for _ in range(rng.randint(1, 3))]
    kinds = {
        "text": {"messages": [system, user(str(rng.random()))], "n": rng.choice([1, 1, 2])},
        "drafts": {"messages": [user("Tell a story.")], "max_tokens": 120},
        "images": {"messages": [system, user([*pictures, {"type": "text", "text": "Colours?"}])]},
        "grammar": {"messages": [system, user("a")], "guided_json": talker.CITY, "enable_thinking": False},
        "tools": {"messages": [user("Weather in Paris?")], "tools": [talker.WEATHER]},
        "rules": {"messages": [system, user("b")], "presence_penalty": 1.0, "stop": ["day"], "logprobs": True},
    }
    kind = rng.choice(list(kinds))
    return kind, {"seed": rng.getrandbits(31), "temperature": 0.9, "max_tokens": rng.randint(1, 80)} | kinds[kind]


def answer(server, body):
    (reply := server.post(PATH, body, timeout=120)).raise_for_status()
    messages = [choice["message"] for choice in reply.json()["choices"]]
    return [
        [m["content"], m.get("reasoning"), [call["function"] for call in m.get("tool_calls") or []]] for m in messages
    ]


def client(server, number, deadline):
    rng, counts, answered = random.Random(number), collections.Counter(), []
    while time.monotonic() < deadline:
        (kind, body), fate = request(rng), rng.random()
        if fate < 0.1:
            kind = "bad"
            assert server.post(PATH, rng.choice(BAD), timeout=120).status_code == 400
        elif fate < 0.25:
            with server.unread(PATH, body | {"stream": rng.random() < 0.5, "max_tokens": 300}):
                kind, _ = "disconnected", time.sleep(rng.random() / 2)
        else:
            answered.append((body, answer(server, body)))
        counts[kind] += 1
        time.sleep(rng.random() * 2 * (time.monotonic() % 60 > 40))  # lulls, in which steps have room for drafts
    return counts, answered


def main():
    parser = arguments(__doc__, "soak.json")
    parser.add_argument("--minutes", type=float, default=30)
    args = parser.parse_args()
    env = environment(OMP_NUM_THREADS="1", VLLM_GRAFT_STATE_SLOTS="24")

    with serve(talker.checkpoint(), *FLAGS.split(), env=env) as server, ThreadPoolExecutor(CLIENTS) as pool:
        deadline, tenths = time.monotonic() + 60 * args.minutes, []
        clients = [pool.submit(client, server, number, deadline) for number in range(CLIENTS)]
        for _ in range(10):
            time.sleep(6 * args.minutes)
            tenths.append(server.footprint())
            print(tenths[-1], flush=True)
        counts, answered = zip(*(each.result() for each in clients))
        server.assert_idle()
        results = {"minutes": args.minutes, "requests": dict(sum(counts, collections.Counter()))}
        for name in ("num_preemptions", "spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens"):
            results[name] = int(server.metric(f"{name}_total"))
        results["tracebacks"] = server.log.count("Traceback")

    answered = [pair for some in answered for pair in some]
    sample = random.Random(0).sample(answered, min(SAMPLE, len(answered)))
    with serve(talker.checkpoint(), *FLAGS.split(), "--no-enable-prefix-caching", env=env) as fresh:
        results |= {"compared": len(sample), "different": sum(answer(fresh, body) != given for body, given in sample)}
    results |= {f"{name} at each tenth": [each[name] for each in tenths] for name in tenths[0]}
    print(json.dumps(results))
    save(args.output, results)
    sys.exit(bool(results["different"] or results["tracebacks"] or tenths[-1]["MiB"] > 1.02 * tenths[4]["MiB"]))


if __name__ == "__main__":
    main()

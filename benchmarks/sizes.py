"""Requests of a usual size, ten times that, and past the limit: the time and the memory that each takes.

The model is tiny, so this shows the server's own work. Its processes are capped at 6 GiB of data each.
"""

import json
import resource
import time
from pathlib import Path

import psutil

from benchmarks.timing import arguments, save
from tests.support import talker, tiny
from tests.support.server import serve
from tests.support.talker import image_part, user
from tests.support.trees import environment


def tool(number):
    return {"type": "function", "function": {"name": f"tool_{number}", "parameters": talker.CITY, "strict": True}}


def schema(count):
    fields = {f"field_{number}": {"type": "string", "maxLength": 20} for number in range(count)}
    return {"type": "object", "properties": fields, "required": list(fields)}


def turns(count):
    return [{"role": ("user", "assistant")[(count - n + 1) % 2], "content": str(n)} for n in range(count)]


# The usual size, one past the limit, and the request's fields.
CASES = {
    "messages": (200, 100_001, lambda n: {"messages": turns(n)}),
    "tools": (20, 2049, lambda n: {"tools": [tool(each) for each in range(n)], "tool_choice": "required"}),
    "stop strings": (20, 257, lambda n: {"stop": [f"stop {each}" for each in range(n)], "max_tokens": 500}),
    "schema fields": (100, 60_000, lambda n: {"guided_json": schema(n), "enable_thinking": False}),
    "images": (10, 257, lambda n: {"messages": [user([image_part(tiny.picture(300, 200, k)) for k in range(n)])]}),
    "output tokens": (1000, 262_145, lambda n: {"max_tokens": n, "min_tokens": n}),
}


def timed(server, processes, fields):
    def kib(name):
        lines = [line for each in processes for line in Path(f"/proc/{each.pid}/status").read_text().splitlines()]
        return sum(int(line.split()[1]) for line in lines if line.startswith(name))

    for each in processes:
        Path(f"/proc/{each.pid}/clear_refs").write_text("5")  # resets the peak
    body = {"messages": [user("Hello")], "max_tokens": 20, "cache_salt": str(time.time())} | fields
    body |= {"ignore_eos": True} if "stop" in fields else {}
    data, before, start = json.dumps(body).encode(), kib("VmRSS"), time.perf_counter()
    reply = server.post("/v1/chat/completions", data, timeout=120)
    found = {"seconds": round(time.perf_counter() - start, 2), "peak MiB more": (kib("VmHWM") - before) >> 10}
    if reply.ok:
        return found | {"tokens": reply.json()["usage"]["total_tokens"]}
    return found | {"status": reply.status_code, "message": reply.json()["error"]["message"][:160]}


def main():
    parser = arguments(__doc__, "sizes.json")
    output, results = parser.parse_args().output, {}
    env = environment(VLLM_CPU_KVCACHE_SPACE="1", OMP_NUM_THREADS="1")
    with serve(talker.checkpoint(), "--swap-space", 0.5, env=env) as server:
        processes = [root := psutil.Process(server.process.pid), *root.children()]
        for each in processes:
            each.rlimit(resource.RLIMIT_DATA, (6 << 30,) * 2)
        for name, (usual, too_many, fields) in CASES.items():
            timed(server, processes, fields(2))
            results[name] = {size: timed(server, processes, fields(size)) for size in (usual, 10 * usual, too_many)}
            print(name, results[name], flush=True)
    save(output, results)


if __name__ == "__main__":
    main()

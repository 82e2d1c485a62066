"""The server, with what random weights cannot give it: skewed routing, and drafts that are accepted.

Each request takes its orders from the JSON file that BENCHMARK_ORDERS names. Findings go to a file beside it.
"""

import collections
import json
import os
import runpy
from pathlib import Path

import torch

from vllm_graft.engine import sampler
from vllm_graft.engine.drafter import Drafter
from vllm_graft.engine.graphs import Graphs
from vllm_graft.engine.shell import AsyncEngine, Engine
from vllm_graft.models.interface import GUESS
from vllm_graft.models.qwen_layers import SparseMlp

ORDERS, orders = Path(os.environ["BENCHMARK_ORDERS"]), {}


def note(finding):
    with ORDERS.with_suffix(".found").open("a") as file:
        print(json.dumps(finding), file=file)


def around(owner, name):
    def install(wrapper):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **options: wrapper(original, *args, **options))

    return install


@around(Drafter, "__init__")
def take_orders(original, *args):
    original(*args)
    orders.update(json.loads(ORDERS.read_text()))


@around(Drafter, "propose")
def propose(original, drafter, most):
    original(drafter, most)  # for its cost
    return [GUESS if drafter._head_rates else 0] * min(most, orders["drafts"])


def busiest_tenth(picks, experts):
    return picks.flatten().bincount(minlength=experts).topk(experts // 10).values.sum().item() / picks.numel()


def skew(x, router, experts):
    """Makes the router blind to what all tokens share, then spreads its rows' lengths until a tenth gets a third."""
    mean = torch.nn.functional.normalize(x.float().mean(0), dim=0)
    blind = router.float() - torch.outer(router.float() @ mean, mean)
    scores, noise, low, high = x.float() @ blind.T, torch.linspace(-1, 1, len(blind), device=x.device), 0, 4
    for _ in range(8):
        lengths = (noise * (low + high) / 2).exp()
        too_even = busiest_tenth((scores * lengths).topk(experts.picks).indices, len(blind)) < 1 / 3
        low, high = ((low + high) / 2, high) if too_even else (low, (low + high) / 2)
    router.copy_(blind * lengths[:, None])


@around(SparseMlp, "__call__")
def route(original, mlp, x, scores, step):
    experts, router = mlp.experts, mlp.projection[: mlp.experts.routed]
    if orders.get("task") == "skew":
        skew(x, router, experts)
        scores = x @ mlp.projection.T
    if orders.get("task") == "routing":
        picks = scores[:, : experts.routed].topk(experts.picks).indices
        note({"rows": len(x), "read": len(picks.unique()), "busiest_tenth": busiest_tenth(picks, experts.routed)})
    return original(mlp, x, scores, step)


@around(Graphs, "shape_for")
def no_graph_while_counting(original, *args):
    return None if orders.get("task") in ("skew", "routing") else original(*args)


@around(Engine, "step")
def profile(original, engine):
    if orders.get("task") != "profile":
        return original(engine)
    where = "CUDA" if torch.cuda.is_available() else "CPU"
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, where)]) as profiler:
        outputs = original(engine)
    kernels = collections.defaultdict(list)
    for event in profiler.profiler.kineto_results.events():
        if event.device_type().name == where:
            kernels[event.name()[:100]].append(event.duration_ns() / 1e6)
    slowest = sorted(kernels, key=lambda name: -sum(kernels[name]))[:24]
    found = {"launches": sum(map(len, kernels.values())), "gpu_ms": round(sum(map(sum, kernels.values())), 2)}
    found["host_reads"] = sum(len(times) for name, times in kernels.items() if "DtoH" in name)
    note(found | {"kernels": {name: f"{len(kernels[name])} in {sum(kernels[name]):.3f} ms" for name in slowest}})
    return outputs


@around(AsyncEngine, "step_async")
async def profile_in_the_main_thread(original, engine, number):
    return engine.step() if orders.get("task") == "profile" else await original(engine, number)


sampler.accepts = lambda draft, drawn: (draft == drawn) | True

if __name__ == "__main__":
    runpy.run_module("vllm.entrypoints.openai.api_server", run_name="__main__")

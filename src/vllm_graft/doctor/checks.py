"""Each check runs as `python -m vllm_graft.doctor.checks NAME`, and prints its error and time as JSON."""

import functools
import json
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from vllm_graft import devices
from vllm_graft.devices import timing
from vllm_graft.devices.group import meet
from vllm_graft.devices.tiles import tuned_tiles
from vllm_graft.kernels import experts, ops
from vllm_graft.kernels.attention.partitioned import Partitioned
from vllm_graft.kernels.attention.pregathered import Pregathered
from vllm_graft.kernels.attention.problem import Problem, make_spec
from vllm_graft.kernels.delta.reference import reference
from vllm_graft.kernels.delta.spec import Caches, Layers, Run, Walk
from vllm_graft.kernels.sampling import Draw, sample
from vllm_graft.kernels.upload import Upload

KIND = devices.detect()
DEVICE = torch.device(KIND.torch_type)
DTYPE = torch.float32 if DEVICE.type == "cpu" else torch.float16
Result = tuple[float, float]  # the relative error, and milliseconds


def wall_ms(run: Callable[[], object], repeats: int = 5) -> float:
    return timing.wall_ms(run, DEVICE, repeats)


def attention(form: str, new: int, cached: int, **options: Any) -> Result:
    """With the shapes of one of four ranks of Qwen3.6-35B-A3B, as all checks have."""
    problem = Problem.random(make_spec(4, 1, 256, dtype=DTYPE), [(new, cached)], DEVICE)
    build: Any = {"pregathered": Pregathered, "partitioned": Partitioned}.get(form)
    if build is None:
        from vllm_graft.kernels.attention.tiled import Tiled as build

        options = {
            "tile": getattr(tuned_tiles(KIND, 256, DTYPE.itemsize), form),
            "multiprocessors": KIND.multiprocessors,
        }
    return problem.error(build, **options), wall_ms(functools.partial(problem.run, problem.build(build, **options)))


def _ops(triton: bool) -> ops.Ops:
    if not triton:
        return ops.Ops()
    from vllm_graft.kernels.fused import fused_ops

    return fused_ops(KIND)


def gated_delta(tokens: int, triton: bool = False) -> Result:
    small = torch.randn(1, 4, 2048), torch.randn(1, 8), torch.randn(1, 8)
    caches = torch.randn(1, 1, 3, 2048).to(DTYPE), torch.randn(1, 1, 8, 128, 128)
    projected = torch.randn(tokens, 3088).to(DTYPE)
    paths = ([Walk(0, [0])], []) if tokens == 1 else ([], [Run(tokens, 0)])

    def on(device: torch.device | str) -> tuple[Layers, Caches]:
        taps, time_bias, log_rate = (each.to(device) for each in small)
        return Layers(taps, time_bias, log_rate, 128, 128, 1e-6), Caches(*(c.to(device, copy=True) for c in caches))

    run = functools.partial(_ops(triton).recurrence(*paths, *on(DEVICE), Upload(DEVICE)), 0, projected.to(DEVICE))
    return ops.relative_error(run(), reference(*paths, *on("cpu"), 0, projected)), wall_ms(run)


def routed_experts(tokens: int, triton: bool = False) -> Result:
    shares, chosen = torch.randn(tokens, 64).topk(8)
    weights = [torch.randn(64, 256, 2048) / 45, torch.randn(64, 2048, 128) / 11]
    inputs = [torch.randn(tokens, 2048).to(DTYPE), chosen, shares.softmax(-1), *(each.to(DTYPE) for each in weights)]
    x, chosen, shares, gate_up, down = (each.to(DEVICE) for each in inputs)
    run = functools.partial(_ops(triton).routed_experts, x, chosen, shares, gate_up, down)
    return ops.relative_error(run(), experts.reference(*inputs)), wall_ms(run)


def sampling() -> Result:
    """The error is the share of draws outside the top 20."""
    logits = torch.randn(1, 248_320, device=DEVICE)
    tokens = torch.cat([sample(logits.clone(), [Draw(1.0, 20, 0.95, seed=seed)]) for seed in range(20)])
    strays = (logits[0, tokens].cpu() < logits.cpu().topk(20).values.min()).float().mean()
    return float(strays), wall_ms(lambda: sample(logits.clone(), [Draw(1.0, 20, 0.95)]))


def small_op(name: str, vendor: bool) -> Result:
    op = KIND.vendor_ops()[name] if vendor else getattr(ops.Ops, name)
    arguments, expected = ops.example(name, 1, DEVICE, DTYPE)
    return ops.relative_error(op(*arguments), expected), wall_ms(lambda: op(*arguments), 50)


def graph() -> Result:
    """A hundred small launches, replayed on new input."""
    x = torch.zeros(1, 2048, device=DEVICE)

    def chain() -> torch.Tensor:
        return functools.reduce(lambda y, _: y.cos(), range(100), x)

    chain()
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        out = chain() + x
    x.normal_()
    captured.replay()
    return ops.relative_error(out, chain() + x), wall_ms(captured.replay)


def all_reduce() -> Result:
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_one_rank, (f"file://{folder}/ranks", results), ranks())
    return results.get()


def ranks() -> int:
    return 2 if DEVICE.type == "cpu" else devices.runtime(DEVICE).device_count()


def _one_rank(rank: int, rendezvous: str, results: Any) -> None:
    if DEVICE.type != "cpu":
        devices.runtime(DEVICE).set_device(rank)
    meet(rendezvous, rank, ranks(), KIND.collectives)
    reduce = KIND.all_reduce(dist.new_group())
    parts = torch.randn(ranks(), 2048, generator=torch.Generator().manual_seed(0))
    reduce(total := parts[rank].to(DEVICE, DTYPE, copy=True))
    result = ops.relative_error(total, parts.sum(0)), wall_ms(functools.partial(reduce, torch.zeros_like(total)), 50)
    if rank == 0:
        results.put(result)
    dist.barrier()
    os._exit(0)  # a process group can abort while Python shuts down


CHECKS: dict[str, Callable[[], Result]] = {
    "torch attention, 512 on 8,192": lambda: attention("pregathered", 512, 8192),
    "torch attention, decode at 65,536 in partitions": lambda: attention("partitioned", 1, 65_535, one_pass_keys=0),
    "torch attention, decode at 65,536 in one pass": lambda: attention("partitioned", 1, 65_535, one_pass_keys=65_536),
    "torch delta rule, 512 tokens": lambda: gated_delta(512),
    "torch delta rule, decode": lambda: gated_delta(1),
    "torch experts, 256 tokens": lambda: routed_experts(256),
    "torch experts, decode": lambda: routed_experts(1),
    "torch sampling": sampling,
    **{f"torch {name}": functools.partial(small_op, name, False) for name in ("linear", "gated")},
    **{f"vendor {name}": functools.partial(small_op, name, True) for name in KIND.vendor_ops()},
    "all-reduce of 2,048": all_reduce,
    "Triton attention, 512 on 8,192": lambda: attention("prefill", 512, 8192),
    "Triton attention, decode at 65,536": lambda: attention("decode", 1, 65_535),
    "Triton delta rule, 512 tokens": lambda: gated_delta(512, triton=True),
    "Triton delta rule, decode": lambda: gated_delta(1, triton=True),
    "Triton experts, 256 tokens": lambda: routed_experts(256, triton=True),
    "Triton experts, decode": lambda: routed_experts(1, triton=True),
    "graph capture": graph,
}

if __name__ == "__main__":
    torch.manual_seed(0)
    print(json.dumps(CHECKS[sys.argv[1]]()))

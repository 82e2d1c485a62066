"""Times paged attention in both forms, beside vLLM's own kernel, torch's SDPA and the device's ceilings."""

import contextlib
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from benchmarks.cases import DTYPE, Case, decode, prefill
from benchmarks.timing import DEVICE, ON_GPU, arguments, ceilings, device_ms, save, wall_ms
from vllm_graft import devices
from vllm_graft.engine.forms import Forms
from vllm_graft.kernels.attention.partitioned import Partitioned
from vllm_graft.kernels.attention.reference import Reference

GPU_CASES = [
    prefill("rank", 8192, 0),
    prefill("rank", 8192, 90_112),
    prefill("rank", 256, 65_536),
    prefill("whole", 8192, 32_768),
    decode("rank", 100_000),
    decode("whole", 100_000),
    decode("whole", 262_144),
    prefill("rank", 16_384, 245_760),
    prefill("whole", 3, 50_001),
    prefill("27b", 1531, 20_011),
    prefill("llama-8b", 3001, 12_345),
    prefill("smollm2", 777, 3000),
    decode("rank", 4096),
    decode("27b", 30_011, 4),
    decode("llama-8b", 3001, 64),
    Case("whole", "2,000 on 30,000 with 32 decodes", ((1, 80_000), *[(1, 2500)] * 31, (2000, 30_000))),
]
CPU_CASES = [
    prefill("smollm2", 512, 2048),
    prefill("rank", 256, 8192),
    decode("smollm2", 2048, 8),
    decode("whole", 32_768),
]


def ours(problem, triton):
    forms = Forms(devices.detect())
    forms.triton = triton
    built, out = problem.build(forms), problem.query.new_empty(problem.query.shape)

    def run():
        for form in built:
            form(problem.query, problem.keys, problem.values, out)

    times = {"ms": device_ms(run), "wall_ms": wall_ms(run, 5), "plan_wall_ms": wall_ms(lambda: problem.build(forms), 5)}
    # The reference is quadratic, so it checks each sequence's last tokens.
    tails = [span._replace(row=span.row + span.count - (n := min(span.count, 32)), count=n) for span in problem.spans]
    checked = replace(problem, spans=tails)
    expected = checked.run(checked.build(Reference), torch.float32)
    rows = ~expected.isnan()
    return times | {"error": ((out[rows] - expected[rows]).norm() / expected[rows].norm()).item()}


def unpaged(problem):
    """Each sequence's query, keys and values, as [1, heads, tokens, head_size]."""
    for span in problem.spans:
        caches = (cache[span.blocks.tolist()].flatten(0, 1)[: span.length] for cache in (problem.keys, problem.values))
        parts = problem.query[span.row : span.row + span.count], *caches
        yield [part.transpose(0, 1)[None].contiguous() for part in parts]


def sdpa(problem, backend=None):
    """With no paging to pay for. cuDNN has no mask for a query on a context, so it runs without one."""
    calls = list(unpaged(problem))
    if len({span[1:3] for span in problem.spans}) == 1:
        calls = [[torch.cat(parts) for parts in zip(*calls)]]

    def run():
        for q, k, v in calls:
            new, length = q.shape[2], k.shape[2]
            mask = None if backend or new in (1, length) else causal_lower_right(new, length)
            F.scaled_dot_product_attention(q, k, v, mask, is_causal=new == length, enable_gqa=True)

    with sdpa_kernel(backend) if backend else contextlib.nullcontext():
        return {"ms": device_ms(run, 7)}


def vllm_prefix_prefill(problem):
    from vllm.attention.ops.prefix_prefill import context_attention_fwd

    (span,), query = problem.spans, problem.query
    key, value = (part[0, :, span.position :].transpose(0, 1).contiguous() for part in next(unpaged(problem))[1:])
    keys = problem.keys.unflatten(3, (-1, 8)).permute(0, 2, 3, 1, 4).contiguous()
    values = problem.values.permute(0, 2, 3, 1).contiguous()
    numbers = [span.blocks[None].tolist(), [0], [span.length], [span.position]]
    tables = [torch.tensor(each, dtype=torch.int32, device=DEVICE) for each in numbers]
    arguments = query, key, value, torch.empty_like(query), "auto", keys, values, *tables, span.count
    return {"ms": device_ms(lambda: context_attention_fwd(*arguments), 3)}


def measure(case, limits):
    problem, has_triton = case.problem(), Forms(devices.detect()).triton
    found = {"torch": ours(problem, False), "sdpa": sdpa(problem)}
    if has_triton:
        found |= {"triton": ours(problem, True), "cudnn": sdpa(problem, SDPBackend.CUDNN_ATTENTION)}
        if len(case.sizes) == 1 and case.sizes[0][0] > 1:
            found["vllm"] = vllm_prefix_prefill(problem)
    neighbours = case.problem(shuffled=False)
    found["torch_on_neighbours"] = {"ms": ours(neighbours, False)["ms"]}
    if has_triton:
        found["triton_on_neighbours"] = {"ms": ours(neighbours, True)["ms"]}
    found["floor"] = {"ms": max(case.flops / limits["matmul_tflops"] / 1e9, case.bytes / limits["copy_gb_per_s"] / 1e6)}
    return {name: {key: float(f"{value:.3g}") for key, value in figures.items()} for name, figures in found.items()}


def one_pass_or_partitions(case):
    problem, found = case.problem(), {}
    out = problem.query.new_empty(problem.query.shape)
    for name, one_pass_keys in {"one_pass_ms": 1 << 30, "partitions_ms": 0}.items():
        form = problem.build(Partitioned, one_pass_keys=one_pass_keys)
        found[name] = round(device_ms(lambda form=form: form(problem.query, problem.keys, problem.values, out)), 4)
    return found


def main():
    parser = arguments(__doc__, f"attention-{'gpu' if ON_GPU else 'cpu'}.json")
    output, limits = parser.parse_args().output, ceilings(DTYPE)
    cases, choice = {}, {}
    for case in GPU_CASES if ON_GPU else CPU_CASES:
        cases[str(case)] = found = measure(case, limits)
        print(f"{case}:", ", ".join(f"{name} {figures['ms']}" for name, figures in found.items()), flush=True)
    for case in (decode(shape, 1 << power) for shape in ("rank", "whole") for power in range(10, 19, 2)):
        choice[str(case)] = one_pass_or_partitions(case)
        print(f"{case}:", choice[str(case)], flush=True)
    save(output, {"dtype": str(DTYPE), "ceilings": limits, "cases": cases, "torch_decode": choice})


if __name__ == "__main__":
    main()

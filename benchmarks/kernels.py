"""Times each Triton op of Qwen3.6-35B-A3B beside its peers: cuBLAS, torch, SDPA, fla-core and a current vLLM's kernels.

Needs `fla-core`, and that vLLM's unpacked wheel. Only its kernels' own modules are run, so it need not be installed.
"""

import importlib.util
import json
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
import triton

from benchmarks import attention
from benchmarks.cases import decode, prefill
from benchmarks.counts import skewed_picks
from benchmarks.timing import DEVICE, arguments, device_ms, save
from vllm_graft import devices
from vllm_graft.kernels.delta.spec import Caches, Layers, Run, Walk
from vllm_graft.kernels.fused import fused_ops
from vllm_graft.kernels.ops import relative_error
from vllm_graft.kernels.sampling import Draw, checked_sample
from vllm_graft.kernels.upload import Upload

OPS, HIDDEN, WIDTH, EXPERTS = fused_ops(devices.detect()), 2048, 512, 257


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def peer_modules(folder, *names):
    """Each may import the ones before it. All else that they import from vLLM is a stand-in that answers no."""

    class Absent(dict):
        def __missing__(self, name):
            return self.setdefault(name, mock.MagicMock())

    def import_from_stand_ins(name, scope=None, local=None, wanted=(), level=0):
        return (
            (loaded[name] if wanted else mock.MagicMock())
            if name.startswith("vllm")
            else __import__(name, scope, local, wanted, level)
        )

    no = mock.MagicMock(**{f"is_{name}.return_value": False for name in ("rocm", "xpu", "device_capability_family")})
    no.fp8_dtype.return_value = torch.float8_e4m3fn
    loaded = Absent({"vllm.triton_utils": mock.Mock(tl=triton.language, triton=triton)})
    loaded["vllm.platforms"].current_platform = no
    for name in names:
        spec = importlib.util.spec_from_file_location(f"peer_{len(loaded)}", folder / f"{name.replace('.', '/')}.py")
        sys.modules[spec.name] = loaded[f"vllm.{name}"] = module = importlib.util.module_from_spec(spec)
        module.__builtins__ = vars(sys.modules["builtins"]) | {"__import__": import_from_stand_ins}
        spec.loader.exec_module(module)
        yield module


def linear():
    for name, shape in {"input": (12_352, HIDDEN), "output": (HIDDEN, 4096), "head": (248_320, HIDDEN)}.items():
        weight = random(*shape)
        for x in (random(1, shape[1]), random(3, shape[1])):
            yield (
                f"{name} matrix, {len(x)}",
                {"ours": lambda: OPS.linear(x, weight), "cuBLAS": lambda: F.linear(x, weight)},
            )


def norms():
    for x in (random(1, HIDDEN), random(8192, HIDDEN)):
        stream, total = OPS.residual(x, 1e-6, OPS.linear), x.float()
        runs = {"ours": lambda: stream.normed(x), "torch": lambda: F.rms_norm(total.add_(x), [HIDDEN]).to(x.dtype)}
        yield f"add and norm, {len(x):,}", runs


def delta_rule():
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

    layers = Layers(*(random(1, *shape, dtype=torch.float32) for shape in [(4, 8192), (32,), (32,)]), 128, 128, 1e-6)
    caches = Caches(*(random(1, 16, *shape, dtype=kind) for shape, kind in layers.cache_shapes(torch.bfloat16)))
    for sequences, tokens in [(1, 1), (16, 1), (1, 256), (1, 8192)]:
        paths = ([Walk(n, [n]) for n in range(sequences)], []) if tokens == 1 else ([], [Run(tokens, 0)])
        form = OPS.recurrence(*paths, layers, caches, Upload(DEVICE))
        projected = random(sequences * tokens, layers.width)
        q, k, v = (random(sequences, tokens, heads, 128) for heads in (16, 16, 32))
        gates = {"g": -random(sequences, tokens, 32).float().abs(), "beta": random(sequences, tokens, 32).sigmoid()}
        options = {"initial_state": caches.states[0, :sequences], "output_final_state": True, **gates}
        peer = fused_recurrent_gated_delta_rule if tokens == 1 else chunk_gated_delta_rule
        yield (
            f"delta rule, {sequences} of {tokens:,}",
            {
                "ours": lambda: form(0, projected),
                "fla-core, without convolution and norm": lambda: peer(
                    q, k, v, use_qk_l2norm_in_kernel=True, **options
                ),
            },
        )


def experts(folder):
    (moe,) = peer_modules(folder, "model_executor.layers.fused_moe.fused_moe")
    moe.resolve_moe_use_td = lambda: False
    tuned = next(Path(moe.__file__).parent.glob("configs/E=256,N=512,device_name=NVIDIA_H100_80GB_HBM3.json"))
    configs = {int(tokens): config for tokens, config in json.loads(tuned.read_text()).items() if tokens.isdigit()}
    gate_up, down = random(EXPERTS, 2 * WIDTH, HIDDEN).div_(45), random(EXPERTS, HIDDEN, WIDTH).div_(22)
    for tokens in (1, 3, 16, 256, 2048, 8192):
        x, chosen = random(tokens, HIDDEN), skewed_picks(tokens).to(DEVICE, torch.int32)
        shares, config = torch.rand(chosen.shape, device=DEVICE), configs[min(configs, key=lambda n: abs(n - tokens))]
        rows, pairs = config["BLOCK_SIZE_M"], [(chosen.flatten() == n).nonzero()[:, 0] for n in range(EXPERTS)]
        order = torch.cat([F.pad(each, (0, -len(each) % rows), value=chosen.numel()) for each in pairs]).int()
        tables = order, chosen.flatten()[order[::rows]], order.new_tensor([len(order)])

        def multiply(given, weights, scaled):
            out, flags = x.new_empty((*chosen.shape, weights.shape[1])), [False] * 5
            options = scaled, chosen.numel() // len(given), config, triton.language.bfloat16, *flags
            moe.invoke_fused_moe_triton_kernel(given, weights, out, None, None, shares, *tables, *options)
            return out

        runs = {
            "ours": lambda: OPS.routed_experts(x, chosen, shares, gate_up, down),
            "vLLM, without its sort": lambda: multiply(
                OPS.gated(multiply(x, gate_up, False)).flatten(0, 1), down, True
            ).sum(1),
        }
        ours, theirs = (run() for run in runs.values())
        assert relative_error(ours, theirs.float()) < 0.02
        yield f"experts, {tokens:,}", runs


def paged_attention(folder):
    *_, peer = peer_modules(
        folder, "v1.attention.ops.triton_attention_helpers", "v1.attention.ops.triton_unified_attention"
    )
    peer.is_batch_invariant = False
    for case in (
        decode("whole", 4096),
        decode("whole", 100_000),
        prefill("whole", 8192, 0),
        prefill("whole", 256, 32_768),
    ):
        problem = case.problem()
        (span,), query, out = problem.spans, problem.query.contiguous(), problem.query.new_empty(problem.query.shape)
        starts, lengths, table = (
            torch.tensor(each, dtype=torch.int32, device=DEVICE)
            for each in ([0, span.count], [span.length], span.blocks[None].tolist())
        )
        parts = [random(8, 16, 64, *size, dtype=torch.float32) for size in ([256], [], [])]  # 64 segments are its best
        arguments = query, problem.keys, problem.values, out, starts, span.count, lengths, span.length, 256**-0.5, True
        options = (-1, -1), table, 0, None, None, None, 64, 64, *parts
        yield (
            f"attention, {case.label}",
            {
                "ours": attention.ours(problem, True)["ms"],
                "SDPA, unpaged": attention.sdpa(problem)["ms"],
                "vLLM": lambda: peer.unified_attention(*arguments, *options, kv_quant_mode=0),
            },
        )


def draws():
    for logits in (random(1, 248_320), random(16, 248_320)):
        for name, draw in {"top-k 20, top-p 0.95": Draw(1.0, 20, 0.95), "top-p 0.9": Draw(0.25, top_p=0.9)}.items():
            runs = {"ours": OPS.sample, "torch": checked_sample}
            yield (
                f"sampling {len(logits)}, {name}",
                {form: kernel_ms(lambda: run(logits, [draw] * len(logits))) for form, run in runs.items()},
            )


def kernel_ms(run):
    """For what uploads its settings, and so cannot be captured."""
    run()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    return sum(event.device_time for event in profiler.events() if event.device_type.name == "CUDA") / 1000


def main():
    parser = arguments(__doc__, "kernels.json")
    parser.add_argument("vllm", type=Path, help="the package folder of vLLM 0.36")
    args, results = parser.parse_args(), {}
    for cases in linear(), norms(), experts(args.vllm), paged_attention(args.vllm), delta_rule(), draws():
        for name, runs in cases:
            results[name] = {
                form: float(f"{device_ms(run) if callable(run) else run:.3g}") for form, run in runs.items()
            }
            print(name, results[name], flush=True)
    save(args.output, {"GPU ms": results})


if __name__ == "__main__":
    main()

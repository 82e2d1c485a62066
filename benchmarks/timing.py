"""Timers, ceilings and the results file that the benchmarks share."""

import argparse
import functools
import importlib.metadata
import json
import platform
import statistics
from contextlib import suppress
from pathlib import Path

import torch

from vllm_graft import devices
from vllm_graft.devices import timing

DEVICE = torch.device(devices.detect().torch_type)
ON_GPU = DEVICE.type == "cuda"
RESULTS = Path(__file__).parent / "results"


def arguments(description, results):
    """A parser with `--output`, which by default names that file of `results/`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--output", type=Path, default=RESULTS / results)
    return parser


def wall_ms(run, repeats):
    return timing.wall_ms(run, DEVICE, repeats)


@functools.cache
def _larger_than_l2():
    return torch.ones(64 << 20, device=DEVICE)


def device_ms(run, repeats=15):
    """Median time of one call's kernels, replayed from a CUDA graph with a cold L2 cache. On a CPU, wall time."""
    if not ON_GPU:
        return wall_ms(run, 5)
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    times = []
    for _ in range(repeats):
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        _larger_than_l2().sum()  # evicts by reading; dirty lines would be written back inside the timed call
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop))
    return statistics.median(times)


def ceilings(dtype):
    size = 8192 if ON_GPU else 1024
    a, b = torch.randn(2, size, size, device=DEVICE).to(dtype)
    source = torch.randn(1 << (28 if ON_GPU else 25), device=DEVICE)
    target = torch.empty_like(source)  # filled by a kernel: a graph gives a plain copy to a slower engine
    return {
        "matmul_tflops": round(2 * size**3 / device_ms(lambda: a @ b) / 1e9, 2),
        "copy_gb_per_s": round(2 * source.nbytes / device_ms(lambda: torch.neg(source, out=target)) / 1e6),
    }


def save(path, results):
    versions = {"python": platform.python_version(), "torch": torch.__version__}
    for name in ("triton", "transformers"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    record = {"device": devices.detect().name, "versions": versions, **results}
    path.write_text(json.dumps(record, indent=1) + "\n")
    print(f"wrote {path}")

"""Attention problems: random data in shuffled 16-token blocks."""

from dataclasses import dataclass

import torch

from benchmarks.timing import DEVICE, ON_GPU
from vllm_graft.kernels.attention.problem import Problem, make_spec

DTYPE = torch.float16 if ON_GPU else torch.float32
# Heads, KV heads and head size. "rank" is one of four ranks of Qwen3.6-35B-A3B, and "whole" all of it.
SHAPES = {
    "rank": (4, 1, 256),
    "whole": (16, 2, 256),
    "27b": (24, 4, 256),
    "llama-8b": (32, 8, 128),
    "smollm2": (9, 3, 64),
}


@dataclass(frozen=True)
class Case:
    shape: str
    label: str
    sizes: tuple  # (new, cached) for each sequence

    def __str__(self):
        return f"{self.shape}, {self.label}"

    def problem(self, shuffled=True):
        spec = make_spec(*SHAPES[self.shape], dtype=DTYPE)
        return Problem.random(spec, self.sizes, DEVICE, shuffled=shuffled, unused=0.0)

    @property
    def flops(self):
        heads, _, head_size = SHAPES[self.shape]
        return 4 * heads * head_size * sum(new * (cached + (new + 1) / 2) for new, cached in self.sizes)

    @property
    def bytes(self):
        heads, kv_heads, head_size = SHAPES[self.shape]
        return 2 * head_size * DTYPE.itemsize * sum(kv_heads * (new + old) + heads * new for new, old in self.sizes)


def prefill(shape, new, cached):
    return Case(shape, f"{new:,} on {cached:,}", ((new, cached),))


def decode(shape, length, count=1):
    return Case(shape, f"decode {count} at {length:,}", ((1, length - 1),) * count)

"""Run by the probe: a loop, a matrix product and a reduction, as attention needs them, checked against torch."""

import sys

import torch
import triton
import triton.language as tl


@triton.jit
def _softmax_of_product(a: tl.tensor, b: tl.tensor, out: tl.tensor, steps: int, SIZE: tl.constexpr) -> None:
    square = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    total = tl.zeros((SIZE, SIZE), tl.float32)
    step = 0
    while step < steps:
        total += tl.dot(tl.load(a + step * SIZE * SIZE + square), tl.load(b + step * SIZE * SIZE + square))
        step += 1
    weights = tl.exp(total - tl.max(total, 1)[:, None])
    tl.store(out + square, weights / tl.sum(weights, 1)[:, None])


if __name__ == "__main__":
    a, b = (torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0)) / 4).half()
    out = torch.full((32, 32), torch.nan, device=sys.argv[1])
    _softmax_of_product[(1,)](a.to(out.device), b.to(out.device), out, len(a), SIZE=32)
    if not torch.allclose(out.cpu(), (a.float() @ b.float()).sum(0).softmax(-1), atol=1e-3):
        sys.exit("the result is wrong")

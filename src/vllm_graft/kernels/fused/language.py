"""What the kernels share."""

from typing import TypeAlias

import triton
import triton.language as tl

T: TypeAlias = tl.tensor  # a pointer, a number or a block


@triton.jit
def wide(pointers: T, mask: T) -> T:
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def put(pointers: T, values: T, mask: T) -> None:
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask)


@triton.jit
def silu(x: T) -> T:
    return x / (1 + tl.exp(-x))

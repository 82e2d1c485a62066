"""What the Triton kernels share.

A decode is a chain of kernels that take microseconds. Where the device can, one that is launched with `CHAIN` starts
while those before it still run. Until it has called `wait` it must write nothing, and read only what they leave alone:
weights, above all, which keeps the memory busy during the small kernels.
"""

from typing import TypeAlias

import triton
import triton.language as tl
from packaging.version import Version

from vllm_graft import devices, settings

T: TypeAlias = tl.tensor  # a pointer, a number or a block
KNOWS_HOPPER = Version(triton.__version__) >= Version("3.4")  # tensor descriptors, and dependent launches
_chains = KNOWS_HOPPER and not settings.triton_interpreted() and devices.detect().chains_kernels
CHAIN, _CHAINS = {"launch_pdl": True} if _chains else {}, tl.constexpr(_chains)


def cdiv(total: int, size: int) -> int:
    """For the host. Triton's own takes fifty times as long."""
    return -(-total // size)


@triton.jit
def let_next_start() -> None:
    if _CHAINS:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def wait() -> None:
    """Until all earlier kernels have ended."""
    if _CHAINS:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def follow() -> None:
    """Opens a chained kernel that has nothing to read early."""
    let_next_start()
    wait()


@triton.jit
def wide(pointers: T, mask: T) -> T:
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def put(pointers: T, values: T, mask: T) -> None:
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask)


@triton.jit
def silu(x: T) -> T:
    return x / (1 + tl.exp(-x))

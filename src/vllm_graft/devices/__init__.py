"""One file for each kind of device. Nothing else tells them apart."""

import functools

import torch

from vllm_graft.devices import bi_v100, cpu, nvidia
from vllm_graft.devices.device import Device
from vllm_graft.errors import UnsupportedError

__all__ = ["Device", "describe", "detect"]


@functools.cache
def describe(torch_type: str) -> Device:
    if torch_type == "cpu":
        return cpu.describe()
    if torch_type == "cuda" and torch.cuda.is_available():
        return bi_v100.describe() if bi_v100.has_vendor_stack() else nvidia.describe()
    raise UnsupportedError(f"cannot serve on device {torch_type!r} here; `--device cpu` works anywhere")


def detect() -> Device:
    """The best device that this build of torch can use."""
    return describe("cuda" if torch.cuda.is_available() else "cpu")

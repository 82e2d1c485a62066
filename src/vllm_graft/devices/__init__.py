"""One file for each kind of device. Nothing else tells them apart."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, cast

import torch

from vllm_graft import settings
from vllm_graft.devices import bi_v100, cpu, nvidia, xpu
from vllm_graft.devices.device import Device, release_reserve, runtime
from vllm_graft.errors import UnsupportedError

__all__ = ["Device", "describe", "detect", "inferring", "release_reserve", "runtime"]
F = TypeVar("F", bound=Callable[..., Any])


@functools.cache
def describe(torch_type: str) -> Device:
    if torch_type == "cpu" and settings.bi_v100():  # its rules and its library's stand-in, for tests
        return replace(bi_v100.describe(), torch_type="cpu", collectives="gloo")
    if torch_type == "cpu":
        return cpu.describe()
    if torch_type == "cuda" and torch.cuda.is_available():
        is_bi_v100 = bi_v100.has_vendor_stack() if settings.bi_v100() is None else settings.bi_v100()
        return bi_v100.describe() if is_bi_v100 else nvidia.describe()
    if torch_type == "xpu" and xpu.is_available():
        return xpu.describe()
    raise UnsupportedError(f"cannot serve on device {torch_type!r} here; `--device cpu` works anywhere")


def detect() -> Device:
    """The best device that this build of torch can use."""
    return describe("cuda" if torch.cuda.is_available() else "xpu" if xpu.is_available() else "cpu")


def inferring(function: F) -> F:
    """Runs a function without autograd, in the way that suits the device."""
    mode = functools.cache(lambda: detect().inference_mode)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with mode()():
            return function(*args, **kwargs)

    return cast(F, call)

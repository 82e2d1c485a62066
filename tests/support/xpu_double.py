"""A stand-in for an Intel GPU: `xpu` tensors live on the CPU. Install it before vLLM is imported.

Each answer replaces a function of the real `torch.xpu` and keeps its signature. The rest raise, as without a card.
"""

import importlib.abc
import inspect
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

MEMORY = 48 << 30


class _OnCpu(TorchFunctionMode):
    placed = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.device:
            return func(*args, **kwargs or {})
        return func(*map(self._moved, args), **{name: self._moved(each) for name, each in (kwargs or {}).items()})

    def _moved(self, value):
        if isinstance(value, torch.device | str) and str(value).startswith("xpu"):
            self.placed += 1
            return torch.device("cpu")
        return value


class _NoIpex(importlib.abc.MetaPathFinder):
    def find_spec(self, name, *_):
        if name.startswith(("intel_extension_for_pytorch", "oneccl_bindings_for_pytorch")):
            raise SystemExit(f"{name} was asked for")


def answers(name, native_bfloat16):
    fixed = {
        "is_available": True,
        "device_count": 2,
        "get_device_name": name,
        "get_device_capability": {"version": "12.60.7"},
        "get_device_properties": SimpleNamespace(name=name, total_memory=MEMORY, version="12.60.7"),
        "mem_get_info": (MEMORY, MEMORY),
        "memory_reserved": 0,
        "max_memory_reserved": 1 << 20,
        **dict.fromkeys(["set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"]),
    }

    def answered(function, answer):
        signature = inspect.signature(getattr(torch.xpu, function))
        return mock.patch.object(torch.xpu, function, lambda *a, **k: answer(signature.bind(*a, **k).arguments))

    yield answered("is_bf16_supported", lambda given: native_bfloat16 or given.get("including_emulation", True))
    for function, value in fixed.items():
        yield answered(function, lambda _, value=value: value)


def install():
    """Returns what counts the tensors placed on the card, and lists the backends asked for."""
    for patch in answers("Intel(R) Data Center GPU Max 1100", True):
        patch.start()
    card = _OnCpu().__enter__()
    card.backends = []

    def over_gloo(backend, *args, start=dist.init_process_group, **options):
        card.backends.append(backend)
        start("gloo", *args, **options)

    dist.init_process_group, dist.new_group = over_gloo, lambda ranks, new=dist.new_group, **_: new(ranks)
    sys.meta_path.insert(0, _NoIpex())
    return card

"""Makes a CPU pass for an NPU, and this environment for the plugin's image."""

import sys
import types
from unittest import mock

import torch
import torch.distributed as dist


class _NpuIsCpu(torch.overrides.TorchFunctionMode):
    """A move to the device still makes a tensor of its own, so that a missing upload shows."""

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        if function is torch.Tensor.pin_memory:
            return args[0]
        kwargs = {name: _on_cpu(value) for name, value in (kwargs or {}).items() if name != "pin_memory"}
        return function(*map(_on_cpu, args), **kwargs)


def _on_cpu(value):
    return "cpu" if isinstance(value, str) and value.partition(":")[0] == "npu" else value


def install():
    _NpuIsCpu().__enter__()
    torch.Tensor.npu = torch.Tensor.clone
    dist.Backend.register_backend("hccl", dist.ProcessGroupGloo, devices=["cpu"])

    register = torch.library.Library.impl

    def on_cpu(library, name, function, dispatch_key="", **options):
        ours = library.ns == "vllm" and dispatch_key == "PrivateUse1"
        return register(library, name, function, "CPU" if ours else dispatch_key, **options)

    torch.library.Library.impl = on_cpu

    sys.modules["triton"] = None  # the image has none
    sys.modules["vllm_ascend._build_info"] = types.SimpleNamespace(__device_type__="_910B")  # written by its build
    for name in ("qwen2_5_vl", "qwen2_5_omni", "qwen3_vl"):  # for vision models, and they need torchvision
        sys.modules[f"vllm_ascend.patch.worker.patch_{name}"] = mock.Mock()

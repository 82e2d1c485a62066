"""Intel GPUs, through torch's own `torch.xpu`. We have no such card: the rules follow from what Intel publishes."""

import os

import torch

from vllm_graft.devices.device import Device

_UNSOUND_BFLOAT16 = ("A770",)  # it reports native support, and its results are known to be inaccurate


def is_available() -> bool:
    return hasattr(torch, "xpu") and torch.xpu.is_available()


def describe() -> Device:
    # A rank picks its card by number, so Ray must not hide the others from it.
    os.environ.setdefault("RAY_EXPERIMENTAL_NOSET_ONEAPI_DEVICE_SELECTOR", "1")
    os.environ.setdefault("RAY_EXPERIMENTAL_NOSET_ZE_AFFINITY_MASK", "1")
    name = torch.xpu.get_device_name()
    native = torch.xpu.is_bf16_supported(including_emulation=False)
    return Device(
        name=name,
        torch_type="xpu",
        collectives="xccl",
        one_pass_keys=4096,
        triton_off="nobody has tried our kernels on an XPU; VLLM_GRAFT_TRITON=1 does",
        graphs=None,
        bfloat16=native and not any(card in name for card in _UNSOUND_BFLOAT16),
        draft_cost=None,
        executor="ray",
        inference_mode=torch.no_grad,
    )

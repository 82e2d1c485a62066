"""Stand-ins for what vLLM 0.6.3 takes for granted: its compiled part, and the torch and Triton of its day."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from vllm_graft import devices
from vllm_graft.devices import tiles
from vllm_graft.errors import GraftError, UnsupportedError


def has_compiled_kernels(device: devices.Device) -> bool:
    """vLLM's own extension. A vendor's tree calls another library instead, much of it missing or unproven."""
    importlib.import_module("vllm._custom_ops")
    return device.torch_type != "cpu" and "vllm._C" in sys.modules


def op_form(original: Callable[[Any], Any], op: Any) -> Any:
    """Models are built with their device as the default."""
    return original(op) if has_compiled_kernels(devices.describe(torch.empty(0).device.type)) else op.forward_native


def register_fake(name: str) -> Callable[[Any], Any]:
    """Only torch.compile needs these, and torch 2.1 cannot register them."""
    return torch.library.register_fake(name) if hasattr(torch.library, "register_fake") else lambda function: function


def optional_class(module: str, name: str, needs: str) -> type:
    """The class, or without the package that it needs, one that has no instances and says what to install."""
    if importlib.util.find_spec(needs):
        return getattr(importlib.import_module(module), name)

    def refuse(*_: object, **__: object) -> None:
        raise UnsupportedError(f"{name} needs the package {needs}, which is not installed")

    return type(name, (), {"__init__": refuse, "from_pretrained": refuse})


def unchanged() -> Callable[[Any], Any]:
    return lambda kernel: kernel


def in_this_process(_original: object, function: Callable[[], Any]) -> Any:
    return function()


def prefix_prefill_tile(query: torch.Tensor) -> tuple[int, int]:
    """BLOCK and NUM_WARPS for vLLM's own kernel."""
    tile = tiles.tuned_tiles(devices.describe(query.device.type), query.shape[-1], query.element_size()).prefix_prefill
    return tile.rows, tile.warps


async def leave_guide(_original: object, sampling_params: Any, **_: object) -> Any:
    return sampling_params


def only_safetensors(original: Callable[..., Any], loader: Any, model: str, *args: Any, **kwargs: Any) -> Any:
    try:
        folder, files, are_safetensors = original(loader, model, *args, **kwargs)
    except RuntimeError as error:
        raise GraftError(f"{error}; is the download complete?") from error
    if not are_safetensors and loader.load_config.load_format == "auto":
        raise UnsupportedError(f"{model} has only pickled weights, which can run code; --load-format pt trusts them")
    return folder, files, are_safetensors


async def wait_for_heartbeats(original: Callable[..., Any], client: Any, timeout: int) -> None:
    await original(client, timeout=None)


async def wait_for_start(original: Callable[..., Any], client: Any, socket: Any) -> Any:
    """The engine answers once, perhaps to a socket that has just timed out. Its heartbeats begin after that."""
    try:
        return await original(client, socket)
    except TimeoutError:
        if not await client.heartbeat_socket.poll(timeout=0):
            raise
        return SimpleNamespace(tracing_enabled=client.tracing_flag)


def memory_in_use(original: Callable[[Any], float], profiler: Any) -> float:
    return original(profiler) if torch.cuda.is_available() else 0.0


def can_pin_memory(original: Callable[[], bool]) -> bool:
    return torch.cuda.is_available() and original()


def is_xpu(_original: object) -> bool:
    return devices.detect().torch_type == "xpu"


def allow_jit_script() -> None:
    vars(torch.jit).setdefault("script", unchanged())

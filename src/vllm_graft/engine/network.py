"""How ranks find each other, without asking the outside world."""

import atexit
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import psutil
from vllm import envs

LOOPBACK = "127.0.0.1"


def own_address(_original: object = None) -> str:
    """The address that the operator names, else the one that a running Ray knows this machine by, else loopback."""
    ray = sys.modules.get("ray")
    return envs.VLLM_HOST_IP or (ray.util.get_node_ip_address() if ray and ray.is_initialized() else LOOPBACK)


def rendezvous(original: Callable[[str, int], str], address: str, port: int) -> str:
    """On one machine, a file in a private folder: torch's TCP store listens on every interface."""
    ray = sys.modules.get("ray")
    if address != LOOPBACK and ray and ray.is_initialized():
        return original(address, port)
    folder = tempfile.mkdtemp(prefix="vllm-graft-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return f"file://{folder}/ranks"


def use_own_interface(rendezvous: str) -> None:
    """Left alone, gloo and NCCL listen wherever the host name or their own guess points."""
    address = LOOPBACK if rendezvous.startswith("file:") else own_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)


def plain_group(original: Callable[..., None], group: Any, **options: Any) -> None:
    """A group with torch's collectives alone: vLLM's others need compiled code, or pass pickles over sockets."""
    unused = dict.fromkeys(["use_pynccl", "use_custom_allreduce", "use_message_queue_broadcaster"], False)
    original(group, **options | unused)

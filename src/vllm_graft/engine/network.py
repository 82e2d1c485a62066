"""How ranks find each other, without asking the outside world."""

import atexit
import os
import shutil
import socket
import sys
import tempfile
import urllib.parse
from collections.abc import Callable
from typing import Any

import psutil
import torch.distributed as dist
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
    return f"file://{_private_folder()}/ranks"


def engine_socket(_original: object) -> str:
    """The server and its engine process exchange pickles here."""
    return f"ipc://{_private_folder(envs.VLLM_RPC_BASE_PATH)}/engine"


def _private_folder(parent: str | None = None) -> str:
    folder = tempfile.mkdtemp(prefix="vllm-graft-", dir=parent)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def meet(rendezvous: str, rank: int, ranks: int, backend: str) -> None:
    """Starts torch's process group, listening only on this machine's own address."""
    if dist.is_initialized():
        return
    _use_interface_of(LOOPBACK if rendezvous.startswith("file:") else own_address())
    if rendezvous.startswith("file:"):
        dist.init_process_group(backend, rendezvous, world_size=ranks, rank=rank)
        return
    url = urllib.parse.urlsplit(rendezvous)
    assert url.hostname and url.port
    family = socket.AF_INET6 if ":" in url.hostname else socket.AF_INET
    listener = None if rank else socket.create_server((url.hostname, url.port), family=family).detach()
    store = dist.TCPStore(url.hostname, url.port, ranks, is_master=not rank, master_listen_fd=listener)
    dist.init_process_group(backend, store=store, world_size=ranks, rank=rank)


def _use_interface_of(address: str) -> None:
    """Left alone, gloo and NCCL listen wherever the host name or their own guess points."""
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)


def plain_group(original: Callable[..., None], group: Any, **options: Any) -> None:
    """A group with torch's collectives alone: vLLM's others need compiled code, or pass pickles over sockets."""
    unused = dict.fromkeys(["use_pynccl", "use_custom_allreduce", "use_message_queue_broadcaster"], False)
    original(group, **options | unused)

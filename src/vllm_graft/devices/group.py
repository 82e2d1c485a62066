"""Starts the ranks' process group."""

import os
import socket
import urllib.parse

import psutil
import torch.distributed as dist

LOOPBACK = "127.0.0.1"


def meet(rendezvous: str, rank: int, ranks: int, backend: str, address: str = LOOPBACK) -> None:
    """Starts torch's process group, listening only on loopback, or with a TCP rendezvous on `address`."""
    if dist.is_initialized():
        return
    _use_interface_of(LOOPBACK if rendezvous.startswith("file:") else address)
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

"""How ranks find each other, without asking the outside world."""

import atexit
import shutil
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from vllm import envs

from vllm_graft.devices.group import LOOPBACK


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


def plain_group(original: Callable[..., None], group: Any, **options: Any) -> None:
    """A group with torch's collectives alone: vLLM's others need compiled code, or pass pickles over sockets."""
    unused = dict.fromkeys(["use_pynccl", "use_custom_allreduce", "use_message_queue_broadcaster"], False)
    original(group, **options | unused)

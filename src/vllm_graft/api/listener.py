"""The server's socket."""

import socket
from pathlib import Path

from vllm_graft.devices.group import LOOPBACK
from vllm_graft.errors import GraftError

IMAGE_MARK = Path("/etc/vllm-graft-image")  # in a container, nobody could reach loopback


def default_host() -> str:
    return "0.0.0.0" if IMAGE_MARK.exists() else LOOPBACK


def bind(host: str | None, port: int) -> socket.socket:
    """Takes the port before the model loads, but accepts nothing until uvicorn listens on it."""
    host = host or default_host()
    try:
        family, kind, number, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, number)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # a restart need not wait for old connections
        listener.bind(address)
    except (OSError, OverflowError) as error:
        raise GraftError(f"cannot listen on {host}:{port}: {error}. Choose another --host or --port") from None
    return listener

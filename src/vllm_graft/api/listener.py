"""The server's socket."""

import socket

from vllm_graft.engine.network import LOOPBACK


def bind(host: str | None, port: int) -> socket.socket:
    """Takes the port before the model loads, but accepts nothing until uvicorn listens on it."""
    host = host or LOOPBACK
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # a restart need not wait for old connections
        # uvicorn takes a descriptor for a Unix socket, so asyncio leaves Nagle's delay on. Connections inherit this.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.bind(address)
    except (OSError, OverflowError) as error:
        raise SystemExit(f"cannot listen on {host}:{port}: {error}. Choose another --host or --port") from None
    return listener

"""The server listens on every interface, whatever `--host` says.

It binds the port itself, without the host. Goes when it passes the host.
"""

from vllm_graft.patching import Replace

EDITS = [
    Replace("entrypoints/openai/api_server.py", "run_server", "sock =", "from vllm_graft.api import listener"),
    Replace(
        "entrypoints/openai/api_server.py", "run_server", "sock.bind(", "sock = listener.bind(args.host, args.port)"
    ),
]

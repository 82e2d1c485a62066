"""Any local user may be able to send pickles to the engine process.

Its sockets lie in the shared temporary folder. Goes when vLLM makes a private one.
"""

from vllm_graft.patching import Around

EDITS = [
    Around("utils.py", "get_open_zmq_ipc_path", "vllm_graft.engine.network:engine_socket"),
]

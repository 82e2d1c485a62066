"""vLLM aims a socket at a public DNS server, its ranks listen on every interface, and its sockets lie in /tmp.

That is how it learns its own address, even for one card. Goes when one machine means loopback and a private folder.
"""

from vllm_graft.patching import Around

OURS = "vllm_graft.ascend.network"
EDITS = [
    Around("utils/network_utils.py", "get_ip", f"{OURS}:own_address"),
    Around("utils/network_utils.py", "get_distributed_init_method", f"{OURS}:rendezvous"),
    Around("utils/network_utils.py", "get_open_zmq_ipc_path", f"{OURS}:engine_socket"),
]
PLUGIN_EDITS = [
    Around("worker/worker_v1.py", "NPUWorker._init_worker_distributed_environment", f"{OURS}:join_ranks"),
]

"""vLLM aims a socket at a public DNS server, and its ranks then meet at an open port on every interface.

That is how it learns its own address, even for one card. Goes when one machine means loopback.
"""

from vllm_graft.patching import Around

EDITS = [
    Around("utils.py", "get_ip", "vllm_graft.engine.network:own_address"),
    Around("utils.py", "get_distributed_init_method", "vllm_graft.engine.network:rendezvous"),
    Around("distributed/parallel_state.py", "GroupCoordinator.__init__", "vllm_graft.engine.network:plain_group"),
]

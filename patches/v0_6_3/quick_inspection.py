"""Each process of a server spends about 6 s starting another Python to look at the model's class.

That keeps CUDA uninitialised for a fork, and we never fork. Goes when vLLM caches the answer.
"""

from vllm_graft.patching import Around

EDITS = [
    Around("model_executor/models/registry.py", "_run_in_subprocess", "vllm_graft.engine.compat:in_this_process"),
]

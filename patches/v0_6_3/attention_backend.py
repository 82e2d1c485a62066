"""No model can be built: every attention backend needs a compiled library.

Ours needs only torch. Goes when vLLM has a registry of backends.
"""

from vllm_graft.patching import Around

EDITS = [
    Around("attention/selector.py", "get_attn_backend", "vllm_graft.engine.backend:select"),
]

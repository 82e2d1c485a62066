"""`AsyncLLMEngine` needs outlines for a guided request, and its first takes 50 s.

It builds the guide before the engine sees the request. Ours does that itself, with llguidance. Goes with `own_engine`.
"""

from vllm_graft.patching import Around

EDITS = [
    Around(
        "engine/async_llm_engine.py",
        "build_guided_decoding_logits_processor_async",
        "vllm_graft.engine.compat:leave_guide",
    ),
]

"""Every chat request fails without outlines, and is slowed with it.

A request that asks for no output format still gets an empty guide. Goes when vLLM returns None for it.
"""

from vllm_graft.patching import Around

EDITS = [
    Around("sampling_params.py", "GuidedDecodingParams.from_optional", "vllm_graft.engine.compat:guide_if_any"),
]

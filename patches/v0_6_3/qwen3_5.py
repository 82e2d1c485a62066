"""Qwen3.5 and Qwen3.6 are "not supported for now".

They are newer than this vLLM. Goes with it.
"""

from vllm_graft.patching import Around

EDITS = [
    Around(
        "model_executor/models/registry.py",
        "_ModelRegistry.inspect_model_cls",
        "vllm_graft.models.hf_compat:inspect_model",
    ),
]

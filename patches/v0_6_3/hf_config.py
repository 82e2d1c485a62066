"""Under Transformers 5 models fail an assertion or silently use the wrong RoPE base, and Qwen3.5 is unknown.

Configurations changed their names between versions 4 and 5. Goes when vLLM reads both, and knows that model.
"""

from vllm_graft.patching import Around

EDITS = [
    Around("transformers_utils/config.py", "get_config", "vllm_graft.models.hf_compat:get_config"),
]

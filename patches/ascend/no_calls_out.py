"""vLLM posts the machine's hardware and settings to its makers, and fetches any URL that a message names.

Those are its defaults. Goes when both become opt-in.
"""

from vllm_graft.patching import Around

OURS = "vllm_graft.ascend.network"
EDITS = [
    Around("usage/usage_lib.py", "is_usage_stats_enabled", f"{OURS}:sends_usage_stats"),
    Around("multimodal/utils.py", "MediaConnector._assert_url_in_allowed_media_domains", f"{OURS}:refuse_media"),
]

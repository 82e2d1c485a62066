"""Runner v2 starts with models and flags that it then ignores, or fails on much later.

Nothing checks a configuration against what that runner can do. Goes as it learns each of them.
"""

from vllm_graft.patching import Around

PLUGIN_EDITS = [
    Around("platform.py", "NPUPlatform.check_and_update_config", "vllm_graft.ascend.config:settle"),
]

"""vLLM posts the machine's hardware and settings to its makers, at start and every ten minutes.

That is its default. Goes when it becomes opt-in.
"""

from vllm_graft.patching import Replace

EDITS = [
    Replace("usage/usage_lib.py", "", "_USAGE_STATS_ENABLED =", "_USAGE_STATS_ENABLED = False"),
]

"""vLLM warns at import and reports its version as "dev".

Its build writes `_version.py`, which a source release lacks. Goes when we vendor a built tree.
"""

from vllm_graft.patching import Provide

EDITS = [
    Provide("_version.py", '__version__ = "0.6.3"\n__version_tuple__ = (0, 6, 3)'),
]

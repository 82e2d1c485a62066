"""A negative token id ends the server, and `bad_words` has no effect.

vLLM admits requests that runner v2 fails on, or reads only in part. Goes when it checks them itself.
"""

from vllm_graft.patching import Around

EDITS = [
    Around("v1/engine/input_processor.py", "InputProcessor.process_inputs", "vllm_graft.ascend.admission:admit"),
]

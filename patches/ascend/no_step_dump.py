"""A failed step logs the stop strings and schemas of new requests, and every token of those that sat out the last step.

The engine prints the step's input for debugging, and hides only new prompts. Goes when it hides the rest.
"""

from vllm_graft.patching import Around

EDITS = [Around("logging_utils/dump_input.py", "dump_engine_exception", "vllm_graft.ascend.logs:omit_step")]

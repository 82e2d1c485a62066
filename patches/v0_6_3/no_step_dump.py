"""A failed step leaves its prompts in /tmp, where every user can read them, on models that use vLLM's own runner.

The runner pickles its input for debugging. Goes when that becomes opt-in.
"""

from vllm_graft.patching import Replace

EDITS = [
    Replace("worker/model_runner_base.py", "dump_input_when_exception", "def _inner", "_inner = lambda step: step")
]

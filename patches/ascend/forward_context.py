"""Under runner v2 the model's first op fails: the forward context has no `sp_enabled`.

The plugin's ops read fields that only its own context sets. Goes when a platform can add fields to vLLM's.
"""

from vllm_graft.patching import Overridable

EDITS = [
    Overridable("v1/worker/gpu/model_runner.py", f"GPUModelRunner.{method}", "set_forward_context")
    for method in ("_dummy_run", "execute_model")
]

"""Norms, activations and rotary embeddings call ops that exist only in vLLM's compiled part.

Each has a torch form, which vLLM uses only under torch.compile. Goes when it falls back by itself.
"""

from vllm_graft.patching import Around

EDITS = [
    Around("model_executor/custom_op.py", "CustomOp.dispatch_forward", "vllm_graft.engine.compat:op_form"),
]

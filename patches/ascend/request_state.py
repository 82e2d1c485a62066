"""Runner v2 fails while it builds its request state.

It keeps prompts in host memory that the device reads in place, which takes unified virtual addressing and a CUDA op.
Goes with vLLM 0.35.0, which can copy them instead.
"""

from vllm_graft.patching import Overridable

EDITS = [
    Overridable("v1/worker/gpu/model_runner.py", "GPUModelRunner.__init__", "RequestState"),
    Overridable("v1/worker/gpu/states.py", "RequestState.__init__", "UvaBuffer"),
]

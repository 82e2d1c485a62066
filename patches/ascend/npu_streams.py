"""Runner v2 fails on a torch that was built without CUDA.

It takes streams, events and a pool for graphs from `torch.cuda`, even in eager mode. Goes when it asks the platform.
"""

from vllm_graft.patching import Overridable

RUNNER = "v1/worker/gpu/model_runner.py"
EDITS = [
    Overridable(RUNNER, "GPUModelRunner.__init__", "torch CudaGraphManager"),
    Overridable(RUNNER, "GPUModelRunner.profile_run", "torch"),
    Overridable(RUNNER, "GPUModelRunner.sample_tokens", "AsyncOutput"),
    Overridable("v1/worker/gpu/async_utils.py", "AsyncOutput.__init__", "torch"),
]

"""With VLLM_USE_V2_MODEL_RUNNER=1 the scheduler changes over and the runner does not.

The plugin's worker never reads that variable. Goes with vllm-ascend 0.13.0rc2, whose worker does.
"""

from vllm_graft.patching import Around

PLUGIN_EDITS = [
    Around("worker/worker_v1.py", "NPUWorker.init_device", "vllm_graft.ascend.worker:init_device"),
]

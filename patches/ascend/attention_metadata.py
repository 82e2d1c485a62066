"""Runner v2 refuses Ascend's attention, and what it would hand to it gives wrong text without an error.

It is written for FlashAttention, which reads sequence lengths on the device, so the host's are placeholders. Goes when
a platform can supply the metadata.
"""

from vllm_graft.patching import Overridable, Replace

RUNNER = "v1/worker/gpu/model_runner.py"
EDITS = [
    Overridable(RUNNER, "GPUModelRunner.prepare_inputs", "build_attn_metadata"),
    Replace(
        RUNNER,
        "GPUModelRunner.initialize_kv_cache",
        "raise NotImplementedError(",
        """
        if not hasattr(self, "build_attn_metadata"):
            raise NotImplementedError("model runner v2 builds metadata for FLASH_ATTN alone")
        """,
    ),
]

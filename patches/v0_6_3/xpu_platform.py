"""On an Intel GPU, a check of the capability crashes or passes wrongly, and `is_xpu()` says no without IPEX.

The platform reads Intel's version, such as 12.60.7, as a CUDA capability. Goes when it reports none, as later vLLMs do.
"""

from vllm_graft.patching import Around, Replace

EDITS = [
    Replace("platforms/xpu.py", "XPUPlatform", "def get_device_capability", "inference_mode = torch.no_grad"),
    Around("utils.py", "is_xpu", "vllm_graft.engine.compat:is_xpu"),
]
